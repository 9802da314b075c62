//! A real fork.

#![allow(unsafe_code)]

use std::panic::{AssertUnwindSafe, catch_unwind};

use nix::unistd::{ForkResult, Pid, fork};

/// Runs `child` in a forked process, which exits with what that returns or is killed in a minute.
pub(super) fn spawn(child: impl FnOnce() -> i32) -> Pid {
    // SAFETY: the child uses only the provider, whose behaviour after a fork is what is tested,
    // and malloc, which glibc and musl keep usable. It never returns into the test harness.
    match unsafe { fork() }.unwrap() {
        ForkResult::Parent { child } => child,
        ForkResult::Child => {
            // SAFETY: `alarm` takes no pointer.
            unsafe { libc::alarm(60) };
            let status = catch_unwind(AssertUnwindSafe(child)).unwrap_or(101);
            // SAFETY: `_exit` runs nothing that the parent owns.
            unsafe { libc::_exit(status) }
        }
    }
}
