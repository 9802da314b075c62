//! How a task sleeps, and how others wake it.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};

use super::Task;
use super::abi::Timespec;
use super::errno::{Errno, Result};
use super::file::OpenFile;
use super::process::Id;
use crate::stub::HostThread;

/// A file, and the events of it that end a sleep.
pub(crate) type Watch = (Arc<OpenFile>, PollFlags);

/// What wakes one thread of the sentry.
pub(crate) struct Bell {
    event: OwnedFd,
    /// Whether its task must look for signals before it runs on or sleeps.
    attention: AtomicBool,
    /// Where its task is running guest code, if it is.
    running: Mutex<Option<HostThread>>,
}

impl Bell {
    pub(super) fn new() -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            event: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            attention: AtomicBool::new(true),
            running: Mutex::new(None),
        }))
    }

    /// Ends the current sleep, or else the next.
    pub(super) fn ring(&self) {
        let _ = rustix::io::write(&self.event, &1u64.to_ne_bytes());
    }

    /// Has the task look for signals, wherever it is.
    pub(super) fn interrupt(&self) {
        self.ask_attention();
        self.ring();
        if let Some(thread) = *self.running.lock() {
            thread.interrupt();
        }
    }

    /// The same, for the task itself.
    pub(super) fn ask_attention(&self) {
        self.attention.store(true, SeqCst);
    }

    pub(super) fn take_attention(&self) -> bool {
        self.attention.swap(false, SeqCst)
    }

    /// Runs guest code on `thread`, unless a signal may have come first.
    pub(super) fn while_running<T>(
        &self,
        thread: HostThread,
        run: impl FnOnce() -> T,
    ) -> Option<T> {
        *self.running.lock() = Some(thread);
        let result = (!self.attention.load(SeqCst)).then(run);
        *self.running.lock() = None;
        result
    }

    /// Sleeps until it has been rung, one of `others` is ready, or `timeout` has passed.
    pub(super) fn listen(
        &self,
        others: &[(BorrowedFd<'_>, PollFlags)],
        timeout: Option<Duration>,
    ) -> Result<bool> {
        let all = others
            .iter()
            .copied()
            .chain([(self.event.as_fd(), PollFlags::IN)]);
        let mut descriptors: Vec<_> = all
            .map(|(fd, events)| PollFd::from_borrowed_fd(fd, events))
            .collect();
        let timeout = timeout.map(|timeout| Timespec::from(timeout).into());
        match poll(&mut descriptors, timeout.as_ref()) {
            Ok(ready) => Ok(ready > 0),
            Err(rustix::io::Errno::INTR) => Ok(true),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Forgets that it has been rung.
    pub(super) fn silence(&self) {
        let _ = rustix::io::read(&self.event, &mut [0; 8]);
    }
}

/// The tasks whose sleep only another task can end.
#[derive(Default)]
pub(super) struct Sleepers(Mutex<BTreeMap<Id, Sleeper>>);

struct Sleeper {
    bell: Arc<Bell>,
    watched: Vec<Watch>,
}

impl Sleepers {
    /// Whether all tasks, of which `count` tells the number, sleep and nothing has woken any.
    pub(super) fn are_stuck(&self, count: impl FnOnce() -> usize) -> bool {
        let sleepers = self.0.lock();
        let is_stuck = |sleeper: &Sleeper| {
            let listen = |others: Vec<_>| sleeper.bell.listen(&others, Some(Duration::ZERO));
            host_descriptors(&sleeper.watched).and_then(listen) == Ok(false)
        };
        !sleepers.is_empty() && sleepers.len() == count() && sleepers.values().all(is_stuck)
    }
}

fn host_descriptors(watched: &[Watch]) -> Result<Vec<(BorrowedFd<'_>, PollFlags)>> {
    let descriptors = watched
        .iter()
        .map(|(open, events)| open.file.readiness(*events));
    descriptors.filter_map(Result::transpose).collect()
}

/// When a timeout that starts now ends. One that is too long for a clock never does.
pub(crate) fn deadline(timeout: Option<Duration>) -> Option<Instant> {
    Instant::now().checked_add(timeout?)
}

pub(super) fn time_left(deadline: Instant) -> Duration {
    deadline.saturating_duration_since(Instant::now())
}

impl Task {
    /// Calls `attempt` until it gives anything but `EAGAIN`, and sleeps in between.
    ///
    /// At the `deadline` it gives `EAGAIN`, and after a signal [`Errno::RESTART`].
    pub(crate) fn wait_for<T>(
        &self,
        watched: &[Watch],
        deadline: Option<Instant>,
        mut attempt: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        loop {
            match attempt() {
                Err(Errno::EAGAIN) => {}
                result => return result,
            }
            if deadline.is_some_and(|deadline| time_left(deadline).is_zero()) {
                return Err(Errno::EAGAIN);
            }
            self.sleep(watched, deadline.map(time_left))?;
        }
    }

    /// Sleeps until something may have changed. It fails at once if a signal has come.
    pub(crate) fn sleep(&self, watched: &[Watch], timeout: Option<Duration>) -> Result<()> {
        if self.is_interrupted() {
            return Err(Errno::RESTART);
        }
        let descriptors = host_descriptors(watched)?;
        let is_internal = |(open, _): &Watch| open.file.is_internal();
        let depends_on_tasks = timeout.is_none() && watched.iter().all(is_internal);
        if depends_on_tasks {
            let (bell, watched) = (Arc::clone(&self.bell), watched.to_vec());
            let mut sleepers = self.kernel.sleepers.0.lock();
            sleepers.insert(self.tid, Sleeper { bell, watched });
        }
        let woken = self.bell.listen(&descriptors, timeout);
        if depends_on_tasks {
            self.kernel.sleepers.0.lock().remove(&self.tid);
        }
        self.bell.silence();
        woken.map(drop)
    }
}
