//! What the sentry's first thread does while guests run: timers, and signals from outside.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::PollFlags;

use super::Kernel;
use super::process::{FIRST, Table};
use super::signal::Info;

/// What a terminal, `timeout` or a batch system sends to a job.
const FORWARDED: [Signal; 6] = [
    Signal::SIGHUP,
    Signal::SIGINT,
    Signal::SIGQUIT,
    Signal::SIGTERM,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
];
/// How often the sentry looks whether every task is waiting for another.
const DEADLOCK_CHECK: Duration = Duration::from_millis(500);

/// The signals that the sentry takes on its guest's behalf.
pub(crate) struct HostSignals(SignalFd);

impl HostSignals {
    /// Call this before the first task starts, so that its thread leaves them alone too.
    pub(crate) fn take() -> io::Result<Self> {
        let signals = SigSet::from_iter(FORWARDED);
        signals.thread_block()?;
        let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
        Ok(Self(SignalFd::with_flags(&signals, flags)?))
    }
}

impl Table {
    /// Sends a signal to the first process, or to all once that has ended.
    ///
    /// A terminal's goes to the first process's whole group, as it would without the sentry.
    fn forward(&mut self, signal: i32, is_from_terminal: bool) {
        let first = self.processes.get(&FIRST).filter(|first| first.is_alive());
        let group = first.map(|first| first.group);
        let targets = self
            .processes
            .iter()
            .filter(|&(&pid, process)| match group {
                Some(group) if is_from_terminal => process.group == group,
                Some(_) => pid == FIRST,
                None => true,
            });
        for pid in targets.map(|(&pid, _)| pid).collect::<Vec<_>>() {
            self.signal_process(pid, Info::from_kernel(signal));
        }
    }

    /// Whether a timer, or a signal from outside that is expected, can still end a wait.
    fn expects_a_signal(&self) -> bool {
        let is_expected = |&signal: &Signal| self.expects(FIRST, signal as i32);
        FORWARDED.iter().any(is_expected) || self.next_timer().is_some()
    }
}

impl Kernel {
    /// Returns once every process has ended, with the first one's status as a shell would give it.
    pub(crate) fn supervise(&self, signals: &HostSignals) -> Result<u8> {
        let bell = Arc::clone(&self.table.lock().supervisor);
        loop {
            let mut table = self.table.lock();
            while let Some(info) = signals.0.read_signal()? {
                let is_from_terminal = info.ssi_code == libc::SI_KERNEL;
                table.forward(info.ssi_signo.cast_signed(), is_from_terminal);
            }
            table.fire_timers();
            if table.threads.is_empty() {
                return Ok(u8::try_from(match table.first_status {
                    status if libc::WIFSIGNALED(status) => 128 + libc::WTERMSIG(status),
                    status => libc::WEXITSTATUS(status),
                })?);
            }
            let timeout = table
                .next_timer()
                .unwrap_or(Duration::MAX)
                .min(DEADLOCK_CHECK);
            drop(table);

            let is_woken = bell.listen(&[(signals.0.as_fd(), PollFlags::IN)], Some(timeout))?;
            bell.silence();
            if !is_woken && self.is_deadlocked() {
                bail!("every process of the guest is waiting for ever");
            }
        }
    }

    pub(crate) fn is_deadlocked(&self) -> bool {
        self.sleepers.are_stuck(|| {
            let table = self.table.lock();
            if table.expects_a_signal() {
                usize::MAX
            } else {
                table.threads.len()
            }
        })
    }

    /// Kills every process, and waits until they have let go of all that they had.
    pub(crate) fn end_all(&self) {
        let bell = Arc::clone(&self.table.lock().supervisor);
        loop {
            let mut table = self.table.lock();
            if table.threads.is_empty() {
                return;
            }
            for pid in table.processes.keys().copied().collect::<Vec<_>>() {
                table.end_process(pid, libc::SIGKILL);
            }
            drop(table);
            let _ = bell.listen(&[], Some(DEADLOCK_CHECK));
            bell.silence();
        }
    }
}
