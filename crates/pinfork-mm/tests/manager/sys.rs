//! A real fork of the test process, and raw access to a pin's host address.

#![allow(unsafe_code)]

use std::panic::{self, AssertUnwindSafe};

use pinfork_mm::manager::Pin;

/// Runs `work` on `value` in a forked child, and gives the parent's `value` back.
pub(crate) fn in_child<T>(value: T, work: impl FnOnce(T)) -> T {
    // SAFETY: the child takes no lock but malloc's, which the C library makes safe across fork.
    let pid = unsafe { libc::fork() };
    if pid == 0 {
        // SAFETY: this takes no pointer. It turns a hang into a failure.
        unsafe { libc::alarm(120) };
        let failed = panic::catch_unwind(AssertUnwindSafe(|| work(value))).is_err();
        // SAFETY: the child must not return into the test harness.
        unsafe { libc::_exit(failed.into()) };
    }
    let mut status = 0;
    // SAFETY: `status` is a valid place for the answer.
    assert_eq!(unsafe { libc::waitpid(pid, &raw mut status, 0) }, pid);
    assert_eq!(status, 0, "the child failed or hung");
    value
}

/// Replaces the byte at `offset` from a pin's host address, and returns the old one.
pub(crate) fn swap_on_host(pin: &Pin, offset: usize, byte: u8) -> u8 {
    assert!((offset as u64) < pin.size());
    let at = pin.host_address().unwrap().as_ptr().wrapping_add(offset);
    // SAFETY: the byte is within the pin, which is alive, and no other thread uses it.
    unsafe { at.replace(byte) }
}

/// Has Linux give this process no transparent huge page.
pub(crate) fn refuse_huge_pages() {
    // SAFETY: this takes no pointer.
    let result = unsafe { libc::prctl(libc::PR_SET_THP_DISABLE, 1, 0, 0, 0) };
    assert_eq!(result, 0);
}
