//! Processes and threads: the table of them, and what they own.

mod clone;
mod exec;
mod exit;
mod groups;
mod limits;
mod loader;

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use super::errno::{Errno, Result};
use super::file::Descriptors;
use super::memory::Memory;
use super::signal::{Mask, ProcessSignals, Queue, Timers};
use super::wait::Bell;
use super::{Kernel, Task, clocks};
use crate::stub::HostThread;
pub(super) use clone::{CloneRequest, Seed};
pub(crate) use exec::Launch;
use limits::Limits;
pub(crate) use loader::LoadError;
pub(super) use loader::Program;

/// Of a thread, a process, a group or a session.
pub(crate) type Id = u32;

/// The parent of the first process and of orphans, which is the sentry.
const INIT: Id = 1;
pub(super) const FIRST: Id = 2;
/// Threads, and processes that have not been waited for.
const MAX_TASKS: usize = 4096;
/// Linux's `PID_MAX_LIMIT`.
const LAST_ID: Id = 4 << 20;
/// Of a thread's name, with its terminator.
pub(super) const NAME_LEN: usize = 16;

/// What `clone` either shares or copies.
#[derive(Clone)]
pub(crate) struct Resources {
    pub(crate) memory: Arc<Memory>,
    pub(crate) descriptors: Arc<Descriptors>,
    pub(super) place: Arc<Mutex<Place>>,
}

/// A thread's [`Resources`], for others to look at while it has them.
pub(super) struct WeakResources(Weak<Memory>, Weak<Descriptors>, Weak<Mutex<Place>>);

impl Resources {
    fn downgrade(&self) -> WeakResources {
        WeakResources(
            Arc::downgrade(&self.memory),
            Arc::downgrade(&self.descriptors),
            Arc::downgrade(&self.place),
        )
    }
}

#[derive(Clone)]
pub(super) struct Place {
    /// Without links or dots.
    pub(super) working_folder: PathBuf,
    pub(super) umask: u32,
}

pub(super) struct Thread {
    pub(super) pid: Id,
    pub(super) bell: Arc<Bell>,
    pub(super) host: HostThread,
    pub(super) name: [u8; NAME_LEN],
    pub(super) mask: Mask,
    /// The signals that it is waiting for in `sigtimedwait`.
    pub(super) awaited: Mask,
    pub(super) pending: Queue,
    /// Another thread of its process has called `execve`.
    pub(super) must_end: bool,
    resources: Arc<WeakResources>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    Running,
    Stopped,
    /// Its threads are ending. This is its status for `wait4`.
    Ending(i32),
    Zombie(i32),
}

pub(super) struct Process {
    pub(super) parent: Id,
    pub(super) group: Id,
    pub(super) session: Id,
    pub(super) state: State,
    pub(super) signals: ProcessSignals,
    pub(super) timers: Timers,
    pub(super) limits: Limits,
    /// Since the host was booted. With it, UCX tells a process from a later one with the same id.
    pub(super) started: Duration,
    /// What it gets when its parent ends, or 0.
    pub(super) parent_death_signal: i32,
    /// What its parent gets when it ends, or 0.
    exit_signal: i32,
    /// The status of a stop or a continuation that its parent has not waited for.
    unreported: Option<i32>,
    /// The thread that waits in `vfork` for it to end or to call `execve`.
    vfork_waiter: Option<Id>,
    /// Once it has ended.
    cpu_time: Duration,
    pub(super) children_cpu_time: Duration,
}

impl Process {
    fn new(parent: Id, limits: Limits) -> Self {
        Self {
            parent,
            group: INIT,
            session: INIT,
            state: State::Running,
            signals: ProcessSignals::default(),
            timers: Timers::default(),
            limits,
            started: clocks::now(libc::CLOCK_BOOTTIME).unwrap_or_default(),
            parent_death_signal: 0,
            exit_signal: libc::SIGCHLD,
            unreported: None,
            vfork_waiter: None,
            cpu_time: Duration::ZERO,
            children_cpu_time: Duration::ZERO,
        }
    }

    pub(super) fn is_alive(&self) -> bool {
        matches!(self.state, State::Running | State::Stopped)
    }
}

/// Every thread, and every process that runs or has yet to be waited for.
pub(super) struct Table {
    pub(super) processes: BTreeMap<Id, Process>,
    pub(super) threads: BTreeMap<Id, Thread>,
    last_id: Id,
    /// The first process's status for `wait4`.
    pub(super) first_status: i32,
    /// Rung when a timer is set, and when the last thread has ended.
    pub(super) supervisor: Arc<Bell>,
}

impl Table {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self {
            processes: BTreeMap::new(),
            threads: BTreeMap::new(),
            last_id: INIT,
            first_status: 0,
            supervisor: Bell::new()?,
        })
    }

    /// A running task's own process.
    pub(super) fn process(&mut self, pid: Id) -> &mut Process {
        (self.processes.get_mut(&pid)).expect("a process outlives its threads")
    }

    /// A running task's own thread.
    pub(super) fn thread(&mut self, tid: Id) -> &mut Thread {
        (self.threads.get_mut(&tid)).expect("only a thread removes itself")
    }

    pub(super) fn threads_of(&self, pid: Id) -> impl Iterator<Item = (Id, &Thread)> {
        let threads = self.threads.iter().map(|(&tid, thread)| (tid, thread));
        threads.filter(move |(_, thread)| thread.pid == pid)
    }

    /// Ends the sleep of each thread of a process.
    fn wake(&self, pid: Id) {
        self.threads_of(pid)
            .for_each(|(_, thread)| thread.bell.ring());
    }

    /// Whether the process `pid` may make another task. Its limit is at most [`MAX_TASKS`].
    fn check_room(&self, pid: Id) -> Result<()> {
        let has_no_thread = |pid: &&Id| !self.threads.contains_key(pid);
        let count = self.threads.len() + self.processes.keys().filter(has_no_thread).count();
        if (count as u64) < self.processes[&pid].limits.soft(libc::RLIMIT_NPROC) {
            Ok(())
        } else {
            Err(Errno::EAGAIN)
        }
    }

    fn new_id(&mut self) -> Id {
        loop {
            let id = if self.last_id < LAST_ID {
                self.last_id + 1
            } else {
                FIRST + 1
            };
            self.last_id = id;
            let names = |(&pid, process): (&Id, &Process)| {
                [pid, process.group, process.session].contains(&id)
            };
            if !self.threads.contains_key(&id) && !self.processes.iter().any(names) {
                return id;
            }
        }
    }
}

impl Kernel {
    /// What a thread has, or else any thread of the process with that id.
    pub(crate) fn resources_of(&self, id: Id) -> Option<Resources> {
        let table = self.table.lock();
        let any_thread = || table.threads_of(id).map(|(_, thread)| thread).next();
        let weak = Arc::clone(&table.threads.get(&id).or_else(any_thread)?.resources);
        // Whoever drops the last of these frees them, which must not happen under the lock.
        drop(table);
        Some(Resources {
            memory: weak.0.upgrade()?,
            descriptors: weak.1.upgrade()?,
            place: weak.2.upgrade()?,
        })
    }
}

impl Task {
    /// Looks at, or changes, its own process's entry in the table.
    pub(super) fn with_process<T>(&self, call: impl FnOnce(&mut Process) -> T) -> T {
        call(self.kernel.table.lock().process(self.pid))
    }

    pub(super) fn with_thread<T>(&self, call: impl FnOnce(&mut Thread) -> T) -> T {
        call(self.kernel.table.lock().thread(self.tid))
    }
}
