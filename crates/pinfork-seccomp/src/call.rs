//! One trapped system call, and the ways to end it.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::rc::Rc;

use nix::errno::Errno;
use nix::sys::signal::{SigSet, SigmaskHow};
use nix::unistd::Pid;
use pinfork_provider::syscall::{self, Arch};

use crate::filter::NATIVE_ARCH;
use crate::sys;
use crate::window::Window;

/// A seccomp listener, and what its filter traps.
#[derive(Debug)]
pub(crate) struct Listener {
    pub(crate) fd: OwnedFd,
    /// `None` for a filter of the first release.
    pub(crate) window: Option<Window>,
}

/// How a call ends, unless it fails with an errno.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    /// The kernel runs the call as if it had not been trapped.
    Continue,
    /// The call returns this.
    Return(u64),
    /// The guest has its result already.
    Delivered,
    /// The guest takes its pending signal, and then fails with EINTR or repeats the call, as its
    /// handler asks.
    #[doc(alias = "ERESTARTSYS")]
    Restart,
}

impl Ending {
    pub(crate) fn descriptor(number: RawFd) -> Self {
        Self::Return(number.cast_unsigned().into())
    }
}

/// What a restarted call has in common with its first attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Signature {
    pub(crate) thread: Pid,
    number: libc::c_long,
    /// Registers that are not among its arguments count as 0.
    arguments: [u64; 6],
}

/// A guest thread that waits in a system call.
#[derive(Debug)]
pub(crate) struct Call {
    listener: Rc<Listener>,
    notification: libc::seccomp_notif,
}

impl Call {
    /// Blocks unless `listener` has polled readable. Fails if a signal has withdrawn the call.
    pub(crate) fn receive(listener: &Rc<Listener>) -> nix::Result<Self> {
        Ok(Self {
            notification: sys::receive(listener.fd.as_fd())?,
            listener: listener.clone(),
        })
    }

    pub(crate) fn window(&self) -> Option<Window> {
        self.listener.window
    }

    pub(crate) fn is_native(&self) -> bool {
        self.notification.data.arch == NATIVE_ARCH
    }

    pub(crate) fn number(&self) -> libc::c_long {
        self.notification.data.nr.into()
    }

    /// It is 0 for a thread outside our PID namespace.
    pub(crate) fn thread(&self) -> Pid {
        Pid::from_raw(self.notification.pid.cast_signed())
    }

    pub(crate) fn arguments(&self) -> [u64; 6] {
        self.notification.data.args
    }

    /// An argument of type `int`, whose upper half Linux ignores.
    #[expect(clippy::cast_possible_truncation)]
    pub(crate) fn int(&self, index: usize) -> i32 {
        self.arguments()[index] as i32
    }

    pub(crate) fn signature(&self) -> Signature {
        let count = match self.number() {
            libc::SYS_sendto | libc::SYS_recvfrom => 6,
            libc::SYS_getsockopt | libc::SYS_setsockopt | libc::SYS_recvmmsg => 5,
            libc::SYS_sendmmsg | libc::SYS_epoll_ctl => 4,
            libc::SYS_dup => 1,
            _ => 3,
        };
        let mut arguments = self.arguments();
        arguments[count..].fill(0);
        Signature {
            thread: self.thread(),
            number: self.number(),
            arguments,
        }
    }

    pub(crate) fn instruction_pointer(&self) -> u64 {
        self.notification.data.instruction_pointer
    }

    /// The call as the provider takes it, unless the provider leaves it to us.
    pub(crate) fn decode(&self) -> Option<syscall::Call> {
        let number = self.number().cast_unsigned();
        syscall::Call::decode(Arch::NATIVE, number, self.arguments())
    }

    /// If it asks for another descriptor of the same file: whether that closes on exec.
    pub(crate) fn duplicates(&self) -> Option<bool> {
        match (self.number(), self.int(1)) {
            (libc::SYS_dup, _) | (libc::SYS_fcntl, libc::F_DUPFD) => Some(false),
            (libc::SYS_fcntl, libc::F_DUPFD_CLOEXEC) => Some(true),
            _ => None,
        }
    }

    /// False once a signal has interrupted or killed the thread.
    pub(crate) fn still_waits(&self) -> bool {
        sys::id_valid(self.listener.fd.as_fd(), self.notification.id)
    }

    /// Gives the guest a copy of `file`, as `number` or else the lowest free one. Whatever had
    /// `number` is closed. With `at_once`, the call ends in the same step if the kernel can do that.
    pub(crate) fn add_file(
        &self,
        file: BorrowedFd<'_>,
        number: Option<RawFd>,
        close_on_exec: bool,
        at_once: bool,
    ) -> nix::Result<Ending> {
        const SETFD: u32 = 1;
        const SEND: u32 = 2;
        let add = |flags: u32| {
            let request = libc::seccomp_notif_addfd {
                id: self.notification.id,
                flags: flags | number.map_or(0, |_| SETFD),
                srcfd: file.as_raw_fd().cast_unsigned(),
                newfd: number.unwrap_or(0).cast_unsigned(),
                newfd_flags: u32::from(close_on_exec) * libc::O_CLOEXEC.cast_unsigned(),
            };
            sys::add_fd(self.listener.fd.as_fd(), &request)
        };
        // If a signal to us interrupted ADDFD with SEND, the guest's call would return 0.
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        let result = match at_once.then(|| add(SEND)) {
            // SEND came with Linux 5.14.
            None | Some(Err(Errno::EINVAL)) => add(0).map(Ending::descriptor),
            Some(result) => result.map(|_| Ending::Delivered),
        };
        mask.thread_set_mask()?;
        result
    }

    /// Returns false if the thread has left the call, and so never learns the result.
    pub(crate) fn finish(&self, result: nix::Result<Ending>) -> bool {
        const CONTINUE: u32 = 1;
        const ERESTARTSYS: i32 = 512;
        tracing::trace!(thread = %self.thread(), number = self.number(), ?result, "call");
        let (val, error, flags) = match result {
            Ok(Ending::Delivered) => return true,
            Ok(Ending::Continue) => (0, 0, CONTINUE),
            Ok(Ending::Return(value)) => (value.cast_signed(), 0, 0),
            Ok(Ending::Restart) => (0, -ERESTARTSYS, 0),
            Err(errno) => (0, -(errno as i32), 0),
        };
        let response = libc::seccomp_notif_resp {
            id: self.notification.id,
            val,
            error,
            flags,
        };
        loop {
            match sys::send(self.listener.fd.as_fd(), &response) {
                Err(Errno::EINTR) => {}
                result => return result.is_ok(),
            }
        }
    }
}

pub(crate) fn errno(errno: pinfork_provider::Errno) -> Errno {
    Errno::from_raw(errno.raw())
}
