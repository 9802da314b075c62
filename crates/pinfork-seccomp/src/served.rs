//! One of the provider's sockets, with calls that are safe to repeat.

use std::time::Duration;

use nix::errno::Errno;
use nix::unistd::Pid;
use pinfork_provider::Socket;
use pinfork_provider::syscall::{self, Outcome};

use crate::answers::Answers;
use crate::call::{Call, Ending, errno};
use crate::memory::Memory;
use crate::responder::Responder;

#[derive(Debug)]
pub(crate) struct Served {
    pub(crate) socket: Socket,
    pub(crate) answers: Answers,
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

impl Served {
    pub(crate) fn new(socket: Socket) -> Self {
        Self {
            socket,
            answers: Answers::default(),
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
        if self.answers.repeat_unheard(call)
            || (call.number() == libc::SYS_bind && self.answers.repeat_last(call))
        {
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
        let (result, raised) = match self.socket.call_with(
            decoded,
            pinfork_provider::Sender::new(pid, &pinfork_mm::Identity::HOST),
            &memory,
            before_request,
        ) {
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
        let result = result.map(|value| success.unwrap_or(Ending::Return(value)));
        self.answers.give(call, memory.into_accesses(), result);
        Progress::Finished { raised }
    }

    /// Answers a blocked receive again, once, if it looks like one whose answer was dropped: it
    /// repeats the last call, its own thread sent the request, and no event can come.
    pub(crate) fn recover_lost_answer(&mut self, call: &Call) -> bool {
        let is_lost = self.asker == Some(call.thread())
            && !self.socket.hears_events()
            && self.answers.repeat_last(call);
        if is_lost {
            self.asker = None;
        }
        is_lost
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
