//! Process calls that have no safe wrapper.
#![allow(unsafe_code)]

use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs, io, ptr};

use nix::errno::Errno;
use nix::sys::signal::{SigHandler, Signal, signal};
use nix::unistd::{ForkResult, Pid};

// Before `main`, Rust ignores SIGPIPE and opens /dev/null over closed standard streams. A guest
// must inherit what we were given, so that is noted earlier still.
static SIGPIPE_WAS_IGNORED: AtomicBool = AtomicBool::new(false);
static STREAM_WAS_CLOSED: [AtomicBool; 3] = [const { AtomicBool::new(false) }; 3];

#[used]
// SAFETY: the C runtime calls each entry of this section once, and this one needs nothing of Rust's.
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = note_inheritance;

extern "C" fn note_inheritance() {
    // SAFETY: all zeros is a valid `sigaction`.
    let mut action: libc::sigaction = unsafe { std::mem::zeroed() };
    // SAFETY: with no new action, this only writes `action`.
    unsafe { libc::sigaction(libc::SIGPIPE, ptr::null(), &mut action) };
    SIGPIPE_WAS_IGNORED.store(action.sa_sigaction == libc::SIG_IGN, Ordering::Relaxed);
    for (fd, closed) in (0..).zip(&STREAM_WAS_CLOSED) {
        closed.store(descriptor_flags(fd).is_err(), Ordering::Relaxed);
    }
}

/// Arranges for the next `exec` to see SIGPIPE and the standard streams as we inherited them.
pub(super) fn restore_inheritance() {
    set_ignored(Signal::SIGPIPE, SIGPIPE_WAS_IGNORED.load(Ordering::Relaxed));
    for (fd, closed) in (0..).zip(&STREAM_WAS_CLOSED) {
        if closed.load(Ordering::Relaxed) {
            // SAFETY: this sets a flag, and the descriptor stays open for as long as we run.
            unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) };
        }
    }
}

fn descriptor_flags(fd: RawFd) -> nix::Result<i32> {
    // SAFETY: this only reads a flag, and fails if there is no such descriptor.
    Errno::result(unsafe { libc::fcntl(fd, libc::F_GETFD) })
}

/// Ignores a signal or gives it its default action. Returns whether it was ignored before.
pub(super) fn set_ignored(which: Signal, ignored: bool) -> bool {
    let action = match ignored {
        true => SigHandler::SigIgn,
        false => SigHandler::SigDfl,
    };
    // SAFETY: neither action runs code of ours, and the old one is only looked at.
    matches!(unsafe { signal(which, action) }, Ok(SigHandler::SigIgn))
}

/// Returns the child's id in the parent, and nothing in the child.
pub(super) fn fork() -> nix::Result<Option<Pid>> {
    // SAFETY: `run` starts no thread, so the child inherits no lock that is held.
    Ok(match unsafe { nix::unistd::fork() }? {
        ForkResult::Parent { child } => Some(child),
        ForkResult::Child => None,
    })
}

/// Ends a forked process without running what the original registered for its own exit.
pub(super) fn exit_now(status: i32) -> ! {
    // SAFETY: it has no preconditions.
    unsafe { libc::_exit(status) }
}

/// Closes the descriptors above 2 that came from whoever started us.
pub(super) fn close_inherited() -> io::Result<()> {
    for entry in fs::read_dir("/proc/self/fd")? {
        let fd: Option<RawFd> = entry?.file_name().to_str().and_then(|n| n.parse().ok());
        if let Some(fd) = fd.filter(|&fd| fd > 2 && descriptor_flags(fd) == Ok(0)) {
            // SAFETY: all that this program opens is close-on-exec, so nothing in it owns `fd`.
            drop(unsafe { OwnedFd::from_raw_fd(fd) });
        }
    }
    Ok(())
}

/// `kill` by number, since nix cannot name real-time signals.
pub(super) fn kill(process: Pid, signal: i32) {
    // SAFETY: the arguments are plain integers.
    unsafe { libc::kill(process.as_raw(), signal) };
}

/// Sends this process a `signal` that it has blocked, to take its default action when let through.
pub(super) fn make_pending(signal: i32) {
    // SAFETY: the default action runs no code of ours.
    unsafe { libc::signal(signal, libc::SIG_DFL) };
    kill(Pid::this(), signal);
}

/// Unblocks `signal` for a moment.
pub(super) fn let_through(signal: i32) {
    let mut only = *nix::sys::signal::SigSet::empty().as_ref();
    // SAFETY: `only` is an initialised set.
    unsafe { libc::sigaddset(&mut only, signal) };
    for how in [libc::SIG_UNBLOCK, libc::SIG_BLOCK] {
        // SAFETY: it only reads `only`.
        unsafe { libc::sigprocmask(how, &only, ptr::null_mut()) };
    }
}

/// A blocked SIGCHLD would stay pending across `exec`, and tell the guest of a child it never had.
pub(super) fn discard_pending_sigchld() {
    // Setting a signal to be ignored, or this one to its default, discards it.
    set_ignored(Signal::SIGCHLD, set_ignored(Signal::SIGCHLD, false));
}
