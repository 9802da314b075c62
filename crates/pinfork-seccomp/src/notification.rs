//! One trapped system call, and the ways to end it.

use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

use nix::errno::Errno;
use nix::unistd::Pid;
use pinfork_provider::syscall::{Arch, Call};

use crate::filter::NATIVE_ARCH;
use crate::sys;

/// How a call ends, unless it fails with an errno.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    /// The kernel runs the call as if it had not been trapped.
    Continue,
    /// The call returns this.
    Return(u64),
}

impl Ending {
    pub(crate) fn descriptor(number: RawFd) -> Self {
        Self::Return(number.cast_unsigned().into())
    }
}

/// A guest thread that waits in a system call.
#[derive(Debug)]
pub(crate) struct Notification<'a> {
    listener: BorrowedFd<'a>,
    raw: libc::seccomp_notif,
}

impl<'a> Notification<'a> {
    /// Blocks unless `listener` has polled readable. Fails if a signal has withdrawn the call.
    pub(crate) fn receive(listener: BorrowedFd<'a>) -> nix::Result<Self> {
        let raw = sys::receive(listener)?;
        Ok(Self { listener, raw })
    }

    pub(crate) fn number(&self) -> libc::c_long {
        self.raw.data.nr.into()
    }

    /// It is 0 for a thread outside our PID namespace.
    pub(crate) fn thread(&self) -> Pid {
        Pid::from_raw(self.raw.pid.cast_signed())
    }

    pub(crate) fn arguments(&self) -> [u64; 6] {
        self.raw.data.args
    }

    /// Where the thread goes on after the call.
    pub(crate) fn instruction_pointer(&self) -> u64 {
        self.raw.data.instruction_pointer
    }

    /// The call as the provider takes it, unless it can only be the kernel's.
    pub(crate) fn decode(&self) -> Option<Call> {
        if self.raw.data.arch != NATIVE_ARCH {
            return None;
        }
        let number = self.number().cast_unsigned();
        Call::decode(Arch::NATIVE, number, self.arguments())
    }

    /// False once a signal has interrupted or killed the thread.
    pub(crate) fn still_waits(&self) -> bool {
        sys::id_valid(self.listener, self.raw.id)
    }

    /// Puts `file` into the guest's table and returns its number there. The call goes on waiting.
    pub(crate) fn add_file(&self, file: NewFile<'_>) -> nix::Result<RawFd> {
        self.add(file, 0)
    }

    /// As [`add_file`](Self::add_file), and in the same step the call returns that number. Before
    /// Linux 5.14 this fails with EINVAL. Our signals must be blocked, or the call may return 0.
    pub(crate) fn return_file(&self, file: NewFile<'_>) -> nix::Result<RawFd> {
        const SECCOMP_ADDFD_FLAG_SEND: u32 = 2;
        self.add(file, SECCOMP_ADDFD_FLAG_SEND)
    }

    fn add(&self, file: NewFile<'_>, flags: u32) -> nix::Result<RawFd> {
        const SECCOMP_ADDFD_FLAG_SETFD: u32 = 1;
        let request = libc::seccomp_notif_addfd {
            id: self.raw.id,
            flags: flags | file.number.map_or(0, |_| SECCOMP_ADDFD_FLAG_SETFD),
            srcfd: file.ours.as_raw_fd().cast_unsigned(),
            newfd: file.number.unwrap_or(0).cast_unsigned(),
            newfd_flags: u32::from(file.closes_on_exec) * libc::O_CLOEXEC.cast_unsigned(),
        };
        sys::add_fd(self.listener, &request)
    }

    /// Returns false if the thread has left the call, and so never learns the result.
    pub(crate) fn finish(&self, result: nix::Result<Ending>) -> bool {
        const SECCOMP_USER_NOTIF_FLAG_CONTINUE: u32 = 1;
        tracing::trace!(thread = %self.thread(), number = self.number(), ?result, "call");
        let (val, error, flags) = match result {
            Ok(Ending::Continue) => (0, 0, SECCOMP_USER_NOTIF_FLAG_CONTINUE),
            Ok(Ending::Return(value)) => (value.cast_signed(), 0, 0),
            Err(errno) => (0, -(errno as i32), 0),
        };
        let response = libc::seccomp_notif_resp {
            id: self.raw.id,
            val,
            error,
            flags,
        };
        loop {
            match sys::send(self.listener, &response) {
                Err(Errno::EINTR) => {}
                result => return result.is_ok(),
            }
        }
    }
}

/// A file that a guest is to get.
#[derive(Clone, Copy, Debug)]
pub(crate) struct NewFile<'a> {
    pub(crate) ours: BorrowedFd<'a>,
    /// `None` for the lowest that is free. Otherwise, whatever has this number is closed.
    pub(crate) number: Option<RawFd>,
    pub(crate) closes_on_exec: bool,
}

/// The provider's error, in the one type that this crate works with.
pub(crate) fn errno(error: impl Into<pinfork_provider::Errno>) -> Errno {
    Errno::from_raw(error.into().raw())
}
