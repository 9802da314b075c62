//! The calls on files that take a guest's arguments as they are, and `getauxval`.

#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, BorrowedFd};

use nix::errno::Errno as HostErrno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::errno::{Errno, Result};

/// The kernel's `struct termios`, which is shorter than glibc's.
const TERMIOS_LEN: usize = 36;

/// `struct flock`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct RangeLock {
    pub(super) kind: i16,
    pub(super) whence: i16,
    padding: i32,
    pub(super) start: i64,
    len: i64,
    pub(super) pid: i32,
    more_padding: i32,
}

/// `F_OFD_GETLK`.
pub(super) fn test_lock(fd: BorrowedFd<'_>, mut lock: RangeLock) -> Result<RangeLock> {
    // SAFETY: the kernel reads and writes one `struct flock`.
    HostErrno::result(unsafe { libc::fcntl(fd.as_raw_fd(), libc::F_OFD_GETLK, &raw mut lock) })?;
    Ok(lock)
}

/// `F_OFD_SETLK`.
pub(super) fn set_lock(fd: BorrowedFd<'_>, lock: RangeLock) -> Result<()> {
    // SAFETY: the kernel reads one `struct flock`.
    HostErrno::result(unsafe { libc::fcntl(fd.as_raw_fd(), libc::F_OFD_SETLK, &raw const lock) })?;
    Ok(())
}

/// The answer to a request for a terminal's modes or size.
pub(super) fn ask_terminal(fd: BorrowedFd<'_>, request: u32) -> Result<Vec<u8>> {
    let len = match request.into() {
        libc::TCGETS => TERMIOS_LEN,
        libc::TCGETS2 => size_of::<libc::termios2>(),
        libc::TIOCGWINSZ => size_of::<libc::winsize>(),
        _ => return Err(Errno::ENOTTY),
    };
    let mut answer = vec![0u8; len];
    // SAFETY: each of those requests writes one structure of that length.
    HostErrno::result(unsafe { libc::ioctl(fd.as_raw_fd(), request.into(), answer.as_mut_ptr()) })?;
    Ok(answer)
}

/// What the host has told the sentry in its auxiliary vector, or 0.
pub(super) fn auxiliary_value(kind: u64) -> u64 {
    // SAFETY: it takes no pointer.
    unsafe { libc::getauxval(kind) }
}
