//! Receives on virtual sockets that wait for a datagram. Their threads stay in the trap meanwhile.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use pinfork_provider::syscall;

use super::socket::VirtualSocket;
use crate::call::{Call, Ending, errno};
use crate::responder::Responder;
use crate::served::Progress;

/// Nothing tells us that a waiting thread has a signal, so we look this often.
const SIGNAL_CHECK: Duration = Duration::from_millis(20);

/// After this long, a receive that repeats the last one is taken to have lost that one's answer.
/// Linux drops an answer that meets a signal, unless it is 6.17 or later and the filter has
/// WAIT_KILLABLE_RECV, and does not tell us. libibverbs would then wait for ever.
const LOST_AFTER: Duration = Duration::from_secs(2);

#[derive(Debug, Default)]
pub(super) struct WaitingCalls {
    /// Oldest first. There is one at most for each guest thread, apart from interrupted ones.
    calls: Vec<Waiting>,
    next_check: Option<Instant>,
}

#[derive(Debug)]
struct Waiting {
    call: Call,
    decoded: syscall::Call,
    socket: Rc<RefCell<VirtualSocket>>,
    since: Instant,
    timeout: Option<Duration>,
}

impl WaitingCalls {
    /// Runs a call, and keeps it if it blocks.
    pub(super) fn run(
        &mut self,
        responder: &mut Responder,
        call: Call,
        decoded: syscall::Call,
        socket: Rc<RefCell<VirtualSocket>>,
    ) {
        if self.attempt(responder, call, decoded, socket) {
            self.resume(responder);
        }
    }

    /// Returns whether the call raised an event.
    fn attempt(
        &mut self,
        responder: &mut Responder,
        call: Call,
        mut decoded: syscall::Call,
        socket: Rc<RefCell<VirtualSocket>>,
    ) -> bool {
        let progress = socket.borrow_mut().run(responder, (&call, &mut decoded));
        match progress {
            Progress::Finished { raised } => raised != 0,
            Progress::Blocked { timeout } => {
                self.keep(Waiting {
                    call,
                    decoded,
                    socket,
                    since: Instant::now(),
                    timeout,
                });
                false
            }
        }
    }

    fn keep(&mut self, waiting: Waiting) {
        let timeout = waiting.timeout.unwrap_or(Duration::MAX);
        let check =
            Instant::now() + SIGNAL_CHECK.min(timeout.saturating_sub(waiting.since.elapsed()));
        self.next_check = Some(self.next_check.map_or(check, |next| next.min(check)));
        self.calls.push(waiting);
    }

    /// Goes on with the calls whose sockets have something for them.
    pub(super) fn resume(&mut self, responder: &mut Responder) {
        for waiting in std::mem::take(&mut self.calls) {
            if waiting.socket.borrow().is_readable() {
                self.try_again(responder, waiting);
            } else {
                self.calls.push(waiting);
            }
        }
    }

    fn try_again(&mut self, responder: &mut Responder, mut waiting: Waiting) {
        if waiting.call.still_waits() {
            waiting.decoded.waited(waiting.since.elapsed());
            self.attempt(responder, waiting.call, waiting.decoded, waiting.socket);
        }
    }

    pub(super) fn time_to_check(&self) -> Option<Duration> {
        (self.next_check).map(|next| next.saturating_duration_since(Instant::now()))
    }

    /// Ends the calls that have timed out or have a signal.
    pub(super) fn check(&mut self, responder: &mut Responder) {
        if self
            .next_check
            .take_if(|next| *next <= Instant::now())
            .is_none()
        {
            return;
        }
        for waiting in std::mem::take(&mut self.calls) {
            let (call, waited) = (&waiting.call, waiting.since.elapsed());
            if waiting.timeout.is_some_and(|timeout| timeout <= waited) {
                self.try_again(responder, waiting);
            } else if responder.procfs.has_signal_pending(call.thread()) {
                call.finish(waiting.interrupted());
            } else if call.still_waits() && !waiting.recover_lost_answer() {
                self.keep(waiting);
            }
        }
    }
}

impl Waiting {
    fn interrupted(&self) -> nix::Result<Ending> {
        match self.decoded.interrupted().map_err(errno) {
            Err(Errno::EINTR) if self.timeout.is_none() => Ok(Ending::Restart),
            result => result.map(Ending::Return),
        }
    }

    /// Returns whether that finished the call.
    fn recover_lost_answer(&self) -> bool {
        let served = &mut self.socket.borrow_mut().served;
        self.timeout.is_none()
            && self.since.elapsed() >= LOST_AFTER
            && served.recover_lost_answer(&self.call)
    }
}
