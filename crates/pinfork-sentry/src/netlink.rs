//! `NETLINK_RDMA` sockets, through the provider's system-call layer.

use std::cell::RefCell;
use std::time::Instant;

use pinfork_nldev::{Command, Messages};
use pinfork_provider::Socket;
use pinfork_provider::syscall::{Arch, Call, Outcome};
use rustix::event::PollFlags;

use crate::file::{self, File, Status};
use crate::kernel::Kernel;
use crate::task::{CallError, CallResult, Task};

struct Netlink(RefCell<Socket>);

impl File for Netlink {
    fn status(&self) -> CallResult<Status> {
        Ok(file::status(libc::S_IFSOCK, 0, 0))
    }

    fn events(&self) -> PollFlags {
        let mut socket = self.0.borrow_mut();
        socket.deliver_events();
        PollFlags::from_bits_truncate(socket.poll().cast_unsigned())
    }
}

impl Kernel {
    /// `None` if the call is not for the provider.
    pub(crate) fn netlink_call(
        &mut self,
        task: &mut Task,
        number: u64,
        arguments: [u64; 6],
    ) -> Option<CallResult> {
        let mut call = match task.wait.netlink.take() {
            Some((mut call, tried)) => {
                call.waited(tried.elapsed());
                call
            }
            None => Call::decode(Arch::X86_64, number, arguments)?,
        };
        let Some(fd) = call.descriptor() else {
            return Some(self.open_netlink(task, &call));
        };
        let open = task.descriptors.get(fd).ok()?;
        let Netlink(socket) = open.as_a()?;
        let prepare = |request: &[u8]| {
            let mut commands = Messages::new(request).map(|message| message.header().command());
            if commands.any(|command| command == Some(Command::SYS_GET)) {
                self.earn_evidence();
            }
            if let Some(host) = &mut self.host_devices {
                host.devices.refresh(&self.provider, request);
            }
        };
        // There is nobody to wake, since the scheduler tries every blocked call again.
        let outcome = socket
            .borrow_mut()
            .call_with(&mut call, task.pid, &task.space, prepare);
        Some(match outcome {
            Outcome::Done { result, .. } => result.map_err(CallError::from),
            Outcome::Wait { timeout, .. } => {
                let now = Instant::now();
                task.wait.deadline = timeout.and_then(|timeout| now.checked_add(timeout));
                task.wait.netlink = Some((call, now));
                Err(CallError::Blocked)
            }
        })
    }

    fn open_netlink(&self, task: &Task, call: &Call) -> CallResult {
        let socket = Netlink(RefCell::new(self.provider.open(call)?));
        let close_on_exec = if call.closes_on_exec() {
            libc::O_CLOEXEC
        } else {
            0
        };
        task.descriptors.open(socket, libc::O_RDWR | close_on_exec)
    }
}

impl Task {
    /// Whether an event of the host's devices could end its wait.
    pub(crate) fn waits_for_netlink(&self) -> bool {
        self.wait.netlink.is_some()
            || (self.wait.files.iter()).any(|(open, _)| open.as_a::<Netlink>().is_some())
    }
}
