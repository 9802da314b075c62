//! The process-wide settings that these tests change or look at.

#![allow(unsafe_code)]

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};

pub(crate) static SIGNALS: AtomicUsize = AtomicUsize::new(0);
pub(crate) static FORK_HANDLERS: AtomicUsize = AtomicUsize::new(0);

pub(crate) fn count_sigchld_and_fork_handlers() {
    extern "C" fn on_signal(_: libc::c_int) {
        SIGNALS.fetch_add(1, Ordering::SeqCst);
    }
    extern "C" fn on_fork() {
        FORK_HANDLERS.fetch_add(1, Ordering::SeqCst);
    }
    // SAFETY: both handlers only add to a counter.
    unsafe {
        libc::signal(libc::SIGCHLD, on_signal as *const () as usize);
        libc::pthread_atfork(Some(on_fork), None, None);
    }
}

pub(crate) fn ignore_sigchld() {
    // SAFETY: no handler is involved.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
}

pub(crate) fn unshare_pid_namespace() {
    // SAFETY: it changes only where later children go.
    assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWPID) }, 0);
}

/// Whether there is any child at all, living or not.
pub(crate) fn has_children() -> bool {
    // SAFETY: a null status is allowed.
    let result = unsafe { libc::waitpid(-1, std::ptr::null_mut(), libc::WNOHANG | libc::__WALL) };
    result != -1 || io::Error::last_os_error().raw_os_error() != Some(libc::ECHILD)
}

/// Whether `check` holds in a forked child.
pub(crate) fn in_child(check: impl FnOnce() -> bool) -> bool {
    // SAFETY: callers have no other thread at work, and the child never returns.
    let pid = unsafe { libc::fork() };
    if pid == 0 {
        let held = std::panic::catch_unwind(std::panic::AssertUnwindSafe(check));
        // SAFETY: it ends the child.
        unsafe { libc::_exit(i32::from(!matches!(held, Ok(true)))) };
    }
    let mut status = -1;
    // SAFETY: `status` is valid for writing.
    while unsafe { libc::waitpid(pid, &mut status, 0) } == -1 {
        assert_eq!(
            io::Error::last_os_error().kind(),
            io::ErrorKind::Interrupted
        );
    }
    status == 0
}
