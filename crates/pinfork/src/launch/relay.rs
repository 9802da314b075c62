//! Launching with the supervisor as the command's parent.
//!
//! The supervisor must outlive the command for the sake of its daemons, and the caller must not be
//! kept waiting for that. So there are three processes. The *front*, which the caller started,
//! sends its signals down to the supervisor, which passes them to the command. When the command
//! stops, continues or ends, the supervisor sends up its wait status, and the front does the same.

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
use nix::unistd::{Pid, getpgid, getpgrp, getppid, getsid};
use pinfork_seccomp::{Stop, Supervisor};
use rustix::process::{WaitOptions, wait};

use super::mark::SERVER_NAME;
use super::{
    become_guest, become_supervisor, channel, finish_with, fork, leave_job, release_all_but_stderr,
    release_stderr, sys,
};

pub(super) fn launch(
    mut supervisor: Supervisor,
    command: &[OsString],
) -> anyhow::Result<Infallible> {
    let inherited_mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let sigchld_was_ignored = sys::set_ignored(Signal::SIGCHLD, false);
    let (front_end, parent_end) = channel()?;
    let front = Pid::this();
    if let Some(parent) = fork()? {
        drop((parent_end, supervisor));
        return be_front(parent, &Link(front_end));
    }
    drop(front_end);
    finish_with(|| {
        prctl::set_child_subreaper(true)?;
        prctl::set_name(SERVER_NAME)?;
        let (guest_end, supervisor_end) = channel()?;
        let Some(guest) = fork()? else {
            sys::set_ignored(Signal::SIGCHLD, sigchld_was_ignored);
            inherited_mask.thread_set_mask()?;
            match become_guest(&guest_end, command)? {}
        };
        drop(guest_end);
        leave_job()?;
        become_supervisor(&mut supervisor, supervisor_end)?;
        be_parent(supervisor, guest, front, &Link(parent_end))
    })
}

fn be_front(parent: Pid, link: &Link) -> anyhow::Result<Infallible> {
    let signals = signal_fd(&SigSet::all())?;
    release_all_but_stderr()?;
    loop {
        wait_for([signals.as_fd(), link.0.as_fd()])?;
        while let Some(info) = signals.read_signal()? {
            let signal = info.ssi_signo.cast_signed();
            let sender = Pid::from_raw(info.ssi_pid.cast_signed());
            if signal == libc::SIGCHLD && info.ssi_code > 0 {
                // As an init or a subreaper, we are given other people's orphans.
                while changed_child().is_some() {}
            } else if info.ssi_code == libc::SI_USER && [parent, Pid::this()].contains(&sender) {
                // It was sent to make us stop or continue with the command, not for the command.
            } else if !went_to_whole_group(&info) {
                link.send(signal);
            } else if getpgrp() == Pid::this() {
                link.send(-signal);
            }
        }
        match link.receive() {
            Err(Errno::EAGAIN) => {}
            Err(_) => bail!("the supervisor ended before the command did"),
            Ok(status) if libc::WIFCONTINUED(status) => {}
            Ok(status) if libc::WIFSTOPPED(status) => {
                // The command may have continued meanwhile. The supervisor sends that status and
                // then a SIGCONT, so either we see the status, or the SIGCONT cancels our stop.
                sys::make_pending(libc::WSTOPSIG(status));
                if !link.has_more() {
                    sys::let_through(libc::WSTOPSIG(status));
                }
            }
            Ok(status) if libc::WIFEXITED(status) => sys::exit_now(libc::WEXITSTATUS(status)),
            Ok(status) => {
                // A core of ours would overwrite the command's.
                setrlimit(Resource::RLIMIT_CORE, 0, 0)?;
                prctl::set_dumpable(false)?;
                sys::make_pending(libc::WTERMSIG(status));
                sys::let_through(libc::WTERMSIG(status));
                // An init cannot kill itself.
                sys::exit_now(128 + libc::WTERMSIG(status))
            }
        }
    }
}

/// A terminal signals its whole foreground group, except that a hang-up goes to the session leader.
fn went_to_whole_group(info: &siginfo) -> bool {
    let by_terminal = info.ssi_code == libc::SI_KERNEL;
    match info.ssi_signo.cast_signed() {
        libc::SIGHUP | libc::SIGCONT => by_terminal && getsid(None) != Ok(Pid::this()),
        libc::SIGINT | libc::SIGQUIT | libc::SIGWINCH => by_terminal,
        libc::SIGTSTP | libc::SIGTTIN | libc::SIGTTOU => by_terminal,
        _ => false,
    }
}

fn be_parent(
    mut supervisor: Supervisor,
    guest: Pid,
    front: Pid,
    link: &Link,
) -> anyhow::Result<()> {
    let children = signal_fd(&Signal::SIGCHLD.into())?;
    let either = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
    either.add(&children, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
    either.add(&link.0, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;

    let mut running = true;
    loop {
        let hung_up = supervisor.serve_until(either.0.as_fd())? == Stop::HungUp;
        if hung_up && running {
            wait_for([either.0.as_fd()])?;
        }
        if running {
            pass_down(link, guest);
        }
        while children.read_signal()?.is_some() {}
        while let Some((child, status)) = changed_child() {
            if running && child == guest {
                running = libc::WIFSTOPPED(status) || libc::WIFCONTINUED(status);
                if !running {
                    release_stderr()?;
                    either.delete(&link.0)?;
                }
                pass_up(link, front, status);
            }
        }
        if hung_up && !running {
            return Ok(());
        }
    }
}

/// Gives the command the next signal that the front was sent.
fn pass_down(link: &Link, guest: Pid) {
    match link.receive() {
        Ok(signal @ 0..) => sys::kill(guest, signal),
        // It went to the group that the front leads. Under `env` the command would lead that
        // group, so making one of its own, as `timeout` does, must not take it out of reach.
        Ok(negated) if getpgid(Some(guest)) == Ok(guest) => {
            sys::kill(Pid::from_raw(-guest.as_raw()), -negated);
        }
        Ok(_) | Err(Errno::EAGAIN) => {}
        // Only SIGKILL ends the front first, and it was meant for the command.
        Err(_) => sys::kill(guest, libc::SIGKILL),
    }
}

/// Makes the front follow a change of the command's. A stopped front cannot receive, so it is woken.
fn pass_up(link: &Link, front: Pid, status: i32) {
    let signal = |signal: i32| {
        // Once it is gone, its id may be a stranger's.
        if getppid() == front {
            sys::kill(front, signal);
        }
    };
    if !libc::WIFSTOPPED(status) {
        link.send(status);
        signal(libc::SIGCONT);
    } else if libc::WSTOPSIG(status) == libc::SIGSTOP {
        // The front cannot block SIGSTOP and check first, so we send it, in order with SIGCONT.
        signal(libc::SIGSTOP);
    } else {
        link.send(status);
    }
}

/// The next child to have exited, stopped or continued, with its raw status. nix cannot decode one
/// for a real-time signal.
fn changed_child() -> Option<(Pid, i32)> {
    let changes = WaitOptions::NOHANG | WaitOptions::UNTRACED | WaitOptions::CONTINUED;
    let (child, status) = wait(changes).ok()??;
    Some((Pid::from_raw(child.as_raw_pid()), status.as_raw()))
}

fn signal_fd(signals: &SigSet) -> anyhow::Result<SignalFd> {
    let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
    SignalFd::with_flags(signals, flags).context("cannot open a signalfd")
}

fn wait_for<const N: usize>(fds: [std::os::fd::BorrowedFd<'_>; N]) -> nix::Result<()> {
    let mut fds = fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN));
    match poll(&mut fds, PollTimeout::NONE) {
        Err(Errno::EINTR) => Ok(()),
        result => result.map(drop),
    }
}

/// One end of the link between the front and the supervisor. Signals go down it, negated if they
/// were for a whole process group, and wait statuses come up.
struct Link(OwnedFd);

impl Link {
    /// A peer that is gone shows in [`receive`](Self::receive).
    fn send(&self, value: i32) {
        let _ = send(
            self.0.as_raw_fd(),
            &value.to_ne_bytes(),
            MsgFlags::MSG_NOSIGNAL,
        );
    }

    fn receive(&self) -> nix::Result<i32> {
        self.receive_with(MsgFlags::empty())
    }

    fn has_more(&self) -> bool {
        self.receive_with(MsgFlags::MSG_PEEK) != Err(Errno::EAGAIN)
    }

    fn receive_with(&self, flags: MsgFlags) -> nix::Result<i32> {
        let mut value = [0; 4];
        match recv(
            self.0.as_raw_fd(),
            &mut value,
            flags | MsgFlags::MSG_DONTWAIT,
        ) {
            // The peer left a message of ours unread. What it sent before it left is still to come.
            Err(Errno::ECONNRESET) => self.receive_with(flags),
            Ok(0) => Err(Errno::EPIPE),
            result => result.map(|_| i32::from_ne_bytes(value)),
        }
    }
}
