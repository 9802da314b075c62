//! Why a guest's system call fails.

use std::{fmt, io};

use pinfork_mm::manager;

/// What a system call returns. Most return a number.
pub(crate) type Result<T = u64> = std::result::Result<T, Errno>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Errno(pub(crate) i32);

macro_rules! errnos {
    ($($name:ident)*) => { $(pub(crate) const $name: Self = Self(libc::$name);)* };
}

impl Errno {
    errnos! {
        E2BIG EACCES EADDRINUSE EAFNOSUPPORT EAGAIN EBADF EBUSY ECHILD ECONNREFUSED EEXIST EFAULT
        EINPROGRESS EINTR EINVAL EIO EISDIR ELOOP EMFILE EMSGSIZE ENAMETOOLONG ENOBUFS ENODEV ENOENT
        ENOEXEC ENOMEM ENOPROTOOPT ENOSPC ENOSYS ENOTDIR ENOTEMPTY ENOTSOCK ENOTTY ENXIO EOPNOTSUPP
        EPERM EPIPE EPROTONOSUPPORT ERANGE EROFS ESPIPE ESRCH ETIMEDOUT ETOOMANYREFS EXDEV
    }

    /// A signal has interrupted the call. It is made again if the handler has `SA_RESTART`, and
    /// otherwise gives `EINTR`. No guest sees this number.
    #[doc(alias = "ERESTARTSYS")]
    pub(crate) const RESTART: Self = Self(512);

    /// For the calls that a handler interrupts even with `SA_RESTART`.
    pub(crate) fn never_restarted(self) -> Self {
        match self {
            Self::RESTART => Self::EINTR,
            other => other,
        }
    }
}

/// Fails with `errno` unless `condition` holds.
pub(crate) fn require(condition: bool, errno: Errno) -> Result<()> {
    if condition { Ok(()) } else { Err(errno) }
}

impl fmt::Display for Errno {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        io::Error::from_raw_os_error(self.0).fmt(f)
    }
}

impl std::error::Error for Errno {}

impl From<Errno> for io::Error {
    fn from(errno: Errno) -> Self {
        Self::from_raw_os_error(errno.0)
    }
}

impl From<manager::Error> for Errno {
    fn from(error: manager::Error) -> Self {
        Self(error.errno())
    }
}

impl From<rustix::io::Errno> for Errno {
    fn from(errno: rustix::io::Errno) -> Self {
        Self(errno.raw_os_error())
    }
}

impl From<nix::errno::Errno> for Errno {
    fn from(errno: nix::errno::Errno) -> Self {
        Self(errno as i32)
    }
}

impl From<io::Error> for Errno {
    fn from(error: io::Error) -> Self {
        error.raw_os_error().map_or(Self::EIO, Self)
    }
}
