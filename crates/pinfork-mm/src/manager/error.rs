//! Why a call failed, and what the guest hears of it.

use std::io;

use super::{Address, Limit};
use crate::host::{PinError, PinErrorKind};

pub(super) type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. A guest gets [`errno`](Self::errno), or [`signal`](Self::signal) for a fault.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An access reached this address, where nothing is mapped.
    #[error("nothing is mapped at {0}")]
    #[doc(alias = "SEGV_MAPERR")]
    Unmapped(Address),
    /// An access reached this address, whose protection forbids it.
    #[error("the protection at {0} forbids that access")]
    #[doc(alias = "SEGV_ACCERR")]
    Protected(Address),
    /// An access reached this address, which is past the end of the mapped file.
    #[error("{0} is past the end of the mapped file")]
    #[doc(alias = "BUS_ADRERR")]
    PastEnd(Address),
    /// Linux refuses this request too.
    #[error("{reason}")]
    #[non_exhaustive]
    Refused {
        /// Linux's answer.
        errno: i32,
        /// What is wrong with the request.
        reason: &'static str,
    },
    /// The request would exceed one of the manager's limits.
    #[error("the limit on {0} is reached; release some, or raise it with Options::limit")]
    Limit(Limit),
    /// The host or the cgroup has too little memory left, and would kill a process for more.
    #[error(
        "the host or the cgroup has no memory to spare; free some, or raise the cgroup's limit"
    )]
    HostMemory,
    /// The manager was about to part a device from its guest, and stopped itself. Nothing has
    /// changed, except that all evidence about the manager is withdrawn.
    #[error("{0}; this is a bug in pinfork's memory manager, so please report it")]
    Guard(&'static str),
    /// The host kernel or the [`Platform`](super::Platform) failed.
    #[error("cannot {action}: {cause}")]
    #[non_exhaustive]
    Host {
        /// What was being done.
        action: &'static str,
        /// What the host said.
        cause: io::Error,
    },
    /// No source could pin a [`Mirror`](super::Mirror)'s frames.
    #[error("cannot pin frames on the host: {0}")]
    HostPin(PinError),
    /// This process is a forked child of the one that made the manager.
    #[error("this memory manager belongs to the process that forked this one; make a new Manager")]
    Inherited,
    /// A thread panicked inside this address space or one that maps the same file, most likely in
    /// a [`Platform`](super::Platform).
    #[error("a thread panicked inside this memory manager; end its guests and make a new Manager")]
    Poisoned,
}

impl Error {
    /// What a system call that failed this way returns.
    pub fn errno(&self) -> i32 {
        match self {
            Self::Unmapped(_) | Self::Protected(_) | Self::PastEnd(_) => libc::EFAULT,
            Self::Refused { errno, .. } => *errno,
            Self::Limit(_) | Self::HostMemory | Self::Guard(_) | Self::Host { .. } => libc::ENOMEM,
            Self::HostPin(error) => match error.kind() {
                PinErrorKind::Unavailable | PinErrorKind::Refused => libc::EOPNOTSUPP,
                _ => error.raw_os_error().unwrap_or(libc::EIO),
            },
            Self::Inherited | Self::Poisoned => libc::EIO,
        }
    }

    /// The signal and `si_addr` for a bad access, or `None` if the access was not at fault.
    pub fn signal(&self) -> Option<(i32, Address)> {
        match *self {
            Self::Unmapped(address) | Self::Protected(address) => Some((libc::SIGSEGV, address)),
            Self::PastEnd(address) => Some((libc::SIGBUS, address)),
            _ => None,
        }
    }

    pub(super) fn refused(errno: i32, reason: &'static str) -> Self {
        Self::Refused { errno, reason }
    }

    pub(super) fn invalid(reason: &'static str) -> Self {
        Self::refused(libc::EINVAL, reason)
    }

    pub(super) fn host(action: &'static str) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Host { action, cause }
    }
}
