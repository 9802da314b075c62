//! Answers that are kept so that a call is safe to repeat.
//!
//! A signal can take a thread out of a call that is being served, and the thread then makes the same
//! call again. What the first attempt did must not be done twice, nor what it received be lost.

use std::collections::VecDeque;

use nix::errno::Errno;

use crate::call::{Call, Ending, Signature};
use crate::memory::Accesses;

/// How many unheard answers a socket keeps, and their bytes together. Each waits only for a signal
/// handler to return, so few are ever needed at once.
const MAX_UNHEARD: usize = 64;
const MAX_UNHEARD_BYTES: usize = 2 << 20;

/// The most that is kept of an answer which was very likely heard. A dump's datagram fits.
const MAX_LAST_BYTES: usize = 64 << 10;

/// Those of one socket.
#[derive(Debug, Default)]
pub(crate) struct Answers {
    /// Those whose threads had left their calls: oldest first, and one at most for each thread.
    unheard: VecDeque<Answer>,
    /// The latest call's, if the kernel took it. A signal in that very instant can still make it drop it.
    last: Option<Answer>,
}

#[derive(Debug)]
struct Answer {
    signature: Signature,
    accesses: Accesses,
    result: nix::Result<Ending>,
}

impl Answers {
    /// Makes the writes and finishes `call`.
    pub(crate) fn give(&mut self, call: &Call, accesses: Accesses, result: nix::Result<Ending>) {
        self.forget(call);
        let was_taken = call.finish(accesses.write(call).and(result));
        // Other failures changed nothing, so such a call may simply run again.
        if !matches!(result, Ok(_) | Err(Errno::ENOBUFS)) {
            return;
        }
        let answer = Answer {
            signature: call.signature(),
            accesses,
            result,
        };
        if was_taken {
            self.last = Some(answer).filter(|last| last.accesses.size() <= MAX_LAST_BYTES);
            return;
        }
        self.unheard.push_back(answer);
        while self.unheard.len() > MAX_UNHEARD || self.unheard_bytes() > MAX_UNHEARD_BYTES {
            self.unheard.pop_front();
        }
    }

    fn unheard_bytes(&self) -> usize {
        self.unheard.iter().map(|kept| kept.accesses.size()).sum()
    }

    /// Finishes `call`, and returns true, if it repeats one whose answer its thread did not hear.
    pub(crate) fn repeat_unheard(&mut self, call: &Call) -> bool {
        let index = self.unheard.iter().position(|kept| kept.is_for(call));
        let answer = index.and_then(|index| self.unheard.remove(index));
        self.repeat(call, answer)
    }

    /// Finishes `call`, and returns true, if it repeats the latest.
    pub(crate) fn repeat_last(&mut self, call: &Call) -> bool {
        let answer = self.last.take_if(|last| last.is_for(call));
        self.repeat(call, answer)
    }

    fn repeat(&mut self, call: &Call, answer: Option<Answer>) -> bool {
        (answer.map(|answer| self.give(call, answer.accesses, answer.result))).is_some()
    }

    /// Notes a new call, after which none of its thread's is a repeat.
    pub(crate) fn forget(&mut self, call: &Call) {
        self.last = None;
        (self.unheard).retain(|kept| kept.signature.thread != call.thread());
    }
}

impl Answer {
    fn is_for(&self, call: &Call) -> bool {
        self.signature == call.signature() && self.accesses.are_current(call)
    }
}
