//! Launching with the supervisor as the command's parent.
//!
//! The supervisor must outlive the command for the sake of its daemons, and the caller must not be
//! kept waiting for that. So there are three processes. The *front*, which the caller started,
//! sends its signals down to the supervisor, which passes them to the command. The supervisor sends
//! the command's stops and its end up to the front, which does the same to itself.

use std::convert::Infallible;
use std::ffi::OsString;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use anyhow::{Context, bail};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::prctl;
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd, siginfo};
use nix::sys::socket::{MsgFlags, recv, send};
use nix::unistd::{Pid, getsid};
use pinfork_seccomp::{Stop, Supervisor};

use super::{become_guest, become_supervisor, channel, finish_with, fork, release_stderr, sys};

pub(super) fn launch(supervisor: Supervisor, command: &[OsString]) -> anyhow::Result<Infallible> {
    let inherited_mask: SigSet = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let sigchld_was_ignored: bool = sys::set_ignored(Signal::SIGCHLD, false);
    let (front_end, parent_end) = channel()?;
    if fork()?.is_some() {
        drop((parent_end, supervisor));
        return be_front(&front_end);
    }
    drop(front_end);
    finish_with(|| {
        prctl::set_child_subreaper(true)?;
        let (guest_end, supervisor_end) = channel()?;
        let Some(guest) = fork()? else {
            sys::set_ignored(Signal::SIGCHLD, sigchld_was_ignored);
            inherited_mask.thread_set_mask()?;
            match become_guest(&guest_end, command)? {}
        };
        drop(guest_end);
        let mut supervisor: Supervisor = supervisor;
        become_supervisor(&mut supervisor, supervisor_end)?;
        be_parent(supervisor, guest, &parent_end)
    })
}

fn be_front(parent: &OwnedFd) -> anyhow::Result<Infallible> {
    let signals: SignalFd = signal_fd(&SigSet::all())?;
    sys::close_inherited()?;
    loop {
        wait_for([signals.as_fd(), parent.as_fd()])?;
        while let Some(info) = signals.read_signal()? {
            if info.ssi_signo == Signal::SIGCHLD as u32 && info.ssi_code > 0 {
                // As an init or a subreaper, we are given other people's orphans.
                while sys::changed_child().is_some() {}
            } else if !reached_command_too(&info) {
                tell(parent, info.ssi_signo.cast_signed());
            }
        }
        match listen(parent) {
            Err(Errno::EAGAIN) => {}
            Err(_) => bail!("the supervisor ended before the command did"),
            Ok(status) if libc::WIFSTOPPED(status) => sys::suffer(libc::WSTOPSIG(status)),
            Ok(status) if libc::WIFEXITED(status) => sys::exit_now(libc::WEXITSTATUS(status)),
            Ok(status) => {
                // A core of ours would overwrite the command's.
                setrlimit(Resource::RLIMIT_CORE, 0, 0)?;
                prctl::set_dumpable(false)?;
                sys::suffer(libc::WTERMSIG(status));
                // An init cannot kill itself.
                sys::exit_now(128 + libc::WTERMSIG(status))
            }
        }
    }
}

/// A terminal signals its whole foreground group, except that a hang-up goes to the session leader.
fn reached_command_too(info: &siginfo) -> bool {
    let by_terminal: bool = info.ssi_code == libc::SI_KERNEL;
    match info.ssi_signo.cast_signed() {
        libc::SIGHUP | libc::SIGCONT => by_terminal && getsid(None) != Ok(Pid::this()),
        libc::SIGINT | libc::SIGQUIT | libc::SIGWINCH => by_terminal,
        libc::SIGTSTP | libc::SIGTTIN | libc::SIGTTOU => by_terminal,
        _ => false,
    }
}

fn be_parent(mut supervisor: Supervisor, guest: Pid, front: &OwnedFd) -> anyhow::Result<()> {
    let children: SignalFd = signal_fd(&Signal::SIGCHLD.into())?;
    let either = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
    either.add(&children, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
    either.add(front, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;

    let mut running: bool = true;
    loop {
        let hung_up: bool = supervisor.serve_until(either.0.as_fd())? == Stop::HungUp;
        if hung_up && running {
            wait_for([either.0.as_fd()])?;
        }
        match listen(front) {
            _ if !running => {}
            Ok(signal) => sys::kill(guest, signal),
            Err(Errno::EAGAIN) => {}
            // Only SIGKILL ends the front first, and it was meant for the command.
            Err(_) => sys::kill(guest, libc::SIGKILL),
        }
        while children.read_signal()?.is_some() {}
        while let Some((child, status)) = sys::changed_child() {
            if running && child == guest {
                running = libc::WIFSTOPPED(status);
                if !running {
                    release_stderr()?;
                    either.delete(front)?;
                }
                tell(front, status);
            }
        }
        if hung_up && !running {
            return Ok(());
        }
    }
}

fn signal_fd(signals: &SigSet) -> anyhow::Result<SignalFd> {
    let flags: SfdFlags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
    SignalFd::with_flags(signals, flags).context("cannot open a signalfd")
}

fn wait_for<const N: usize>(fds: [std::os::fd::BorrowedFd<'_>; N]) -> nix::Result<()> {
    let mut fds: [PollFd<'_>; N] = fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN));
    match poll(&mut fds, PollTimeout::NONE) {
        Err(Errno::EINTR) => Ok(()),
        result => result.map(drop),
    }
}

/// A peer that is gone shows in [`listen`].
fn tell(peer: &OwnedFd, value: i32) {
    let _ = send(
        peer.as_raw_fd(),
        &value.to_ne_bytes(),
        MsgFlags::MSG_NOSIGNAL,
    );
}

fn listen(peer: &OwnedFd) -> nix::Result<i32> {
    let mut value: [u8; 4] = [0; 4];
    match recv(peer.as_raw_fd(), &mut value, MsgFlags::MSG_DONTWAIT) {
        // The peer left a message of ours unread. What it sent before it left is still to come.
        Err(Errno::ECONNRESET) => listen(peer),
        Ok(0) => Err(Errno::EPIPE),
        result => result.map(|_| i32::from_ne_bytes(value)),
    }
}
