//! One of the provider's sockets, with calls that are safe to repeat.
//!
//! A signal can take a thread out of a call that is being served, and the thread then makes the same
//! call again. What the first attempt did must not be done twice, nor what it received be lost. So
//! the last answer is kept, and given again to a call that repeats it.

use std::time::Duration;

use nix::errno::Errno;
use nix::unistd::Pid;
use pinfork_provider::Socket;
use pinfork_provider::syscall::{self, Outcome};

use crate::call::{Call, Ending, errno};
use crate::memory::{Accesses, Memory};
use crate::responder::Responder;

#[derive(Debug)]
pub(crate) struct Served {
    pub(crate) socket: Socket,
    last: Option<Answered>,
    /// The thread that sent the last request.
    asker: Option<Pid>,
}

/// What became of a call.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Progress {
    /// It is over, and raised these `poll` events.
    Finished { raised: i16 },
    /// It waits for a datagram, for at most this long.
    Blocked { timeout: Option<Duration> },
}

#[derive(Debug)]
struct Answered {
    signature: Signature,
    accesses: Accesses,
    result: nix::Result<Ending>,
    /// The kernel took the answer. A signal in that very instant can still make it drop it.
    was_accepted: bool,
}

/// The thread, the call's number and those registers that are its arguments.
type Signature = (Pid, libc::c_long, [u64; 6]);

fn signature(call: &Call) -> Signature {
    let count = match call.number() {
        libc::SYS_sendto | libc::SYS_recvfrom => 6,
        libc::SYS_getsockopt | libc::SYS_setsockopt | libc::SYS_recvmmsg => 5,
        libc::SYS_sendmmsg => 4,
        _ => 3,
    };
    let mut arguments = call.arguments();
    arguments[count..].fill(0);
    (call.thread(), call.number(), arguments)
}

impl Served {
    pub(crate) fn new(socket: Socket) -> Self {
        Self {
            socket,
            last: None,
            asker: None,
        }
    }

    /// Runs `call`, and finishes it unless it blocks. `success` replaces a result that is no error.
    ///
    /// `show` gets the changed socket and the `poll` events that were raised, before the guest can go on.
    pub(crate) fn run(
        &mut self,
        responder: &mut Responder,
        (call, decoded): (&Call, &mut syscall::Call),
        success: Option<Ending>,
        show: impl FnOnce(&Socket, i16),
    ) -> Progress {
        // Binding twice to port 0 is an error, which a repeat must not be told.
        let may_be_lost = |last: &Answered| !last.was_accepted || call.number() == libc::SYS_bind;
        if self.last.as_ref().is_some_and(may_be_lost) && self.is_repeat(call) {
            self.give_last_answer(call);
            return Progress::Finished { raised: 0 };
        }
        let memory = Memory::of(call);
        let pid = match may_bind_to_pid(&self.socket, call, &memory) {
            true => responder.procfs.process(call.thread()).own_id,
            false => 0,
        };
        let before_request = |request: &[u8]| {
            self.asker = Some(call.thread());
            responder.before_request(request);
        };
        let (result, raised) = match self.socket.call_with(decoded, pid, &memory, before_request) {
            Outcome::Done { result, wake, .. } => (result.map_err(errno), wake),
            Outcome::Wait { timeout, .. } => {
                // A `recvmmsg` may have some datagrams already.
                let _ = memory.into_accesses().write(call);
                show(&self.socket, 0);
                return Progress::Blocked { timeout };
            }
        };
        show(&self.socket, raised);
        if result == Err(Errno::EINTR) {
            // The thread had left before its arguments were read, so it may yet repeat the last call.
            call.finish(Err(Errno::EINTR));
            return Progress::Finished { raised };
        }
        self.last = Some(Answered {
            signature: signature(call),
            accesses: memory.into_accesses(),
            result: result.map(|value| success.unwrap_or(Ending::Return(value))),
            was_accepted: false,
        });
        self.give_last_answer(call);
        Progress::Finished { raised }
    }

    /// Whether `call` is the same as the last one, and that succeeded.
    fn is_repeat(&self, call: &Call) -> bool {
        self.last.as_ref().is_some_and(|last| {
            let took_effect = matches!(last.result, Ok(_) | Err(Errno::ENOBUFS));
            took_effect && last.signature == signature(call) && last.accesses.are_current(call)
        })
    }

    /// Answers a blocked receive again, once, if it looks like one whose answer was dropped: it
    /// repeats the last call, its own thread sent the request, and no event can come.
    pub(crate) fn recover_lost_answer(&mut self, call: &Call) -> bool {
        let is_lost = self.asker == Some(call.thread())
            && !self.socket.hears_events()
            && self.is_repeat(call);
        if is_lost {
            self.asker = None;
            self.give_last_answer(call);
        }
        is_lost
    }

    fn give_last_answer(&mut self, call: &Call) {
        if let Some(last) = &mut self.last {
            last.was_accepted = call.finish(last.accesses.write(call).and(last.result));
        }
    }

    /// Notes a call that did not go through [`run`](Self::run), after which none is a repeat.
    pub(crate) fn forget_last(&mut self) {
        self.last = None;
    }
}

/// Looking up a process id is slow, and libnl chooses its own port.
fn may_bind_to_pid(socket: &Socket, call: &Call, memory: &Memory<'_>) -> bool {
    const PORT_OFFSET: u64 = 4;
    let port = || memory.array(call.arguments()[1].wrapping_add(PORT_OFFSET));
    socket.port().is_none()
        && match call.number() {
            libc::SYS_bind => port() == Ok([0; 4]),
            libc::SYS_setsockopt | libc::SYS_getsockopt | libc::SYS_fcntl => false,
            _ => true,
        }
}
