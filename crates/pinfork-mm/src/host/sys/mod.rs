//! The system calls behind [`host`](super), each behind a safe function.

#![allow(unsafe_code)]

pub(super) mod child;
pub(super) mod mapping;
pub(super) mod owner;
pub(super) mod pipe;
pub(super) mod ring;
pub(super) mod span;
pub(super) mod verbs;

use std::ffi::CStr;
use std::{io, mem};

/// Turns C's -1 into the errno that goes with it.
pub(crate) fn check<T: PartialEq + From<i8>>(result: T) -> io::Result<T> {
    match result == T::from(-1) {
        true => Err(io::Error::last_os_error()),
        false => Ok(result),
    }
}

/// Makes `call` again for as long as a signal interrupts it.
pub(crate) fn uninterrupted<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match call() {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            result => return result,
        }
    }
}

pub(super) fn page_size() -> usize {
    // SAFETY: sysconf has no preconditions.
    usize::try_from(unsafe { libc::sysconf(libc::_SC_PAGESIZE) }).unwrap_or(4096)
}

/// The soft `RLIMIT_MEMLOCK` in bytes, or `None` if there is none.
pub(super) fn memlock_limit() -> Option<u64> {
    let mut limit = libc::rlimit64 {
        rlim_cur: libc::RLIM64_INFINITY,
        rlim_max: 0,
    };
    // SAFETY: `limit` is valid for writing.
    unsafe { libc::getrlimit64(libc::RLIMIT_MEMLOCK, &mut limit) };
    (limit.rlim_cur != libc::RLIM64_INFINITY).then_some(limit.rlim_cur)
}

/// What `uname -r` prints.
pub(super) fn kernel_release() -> String {
    // SAFETY: the structure is arrays of bytes.
    let mut name: libc::utsname = unsafe { mem::zeroed() };
    // SAFETY: `name` is valid for writing.
    unsafe { libc::uname(&mut name) };
    // SAFETY: the field is terminated, by the kernel or else by the zeros.
    let release = unsafe { CStr::from_ptr(name.release.as_ptr()) };
    release.to_string_lossy().into_owned()
}
