//! Fork, exit, wait, and signals, which can only end a process.

use std::collections::BTreeMap;

use crate::kernel::Kernel;
use crate::task::{CallError, CallResult, INVALID, NOT_READY, NOT_SERVED, Task, int};

/// Counting those that have not been waited for.
const MAX_PROCESSES: usize = 128;
/// The parent of the first process and of orphans, which is the sentry.
const INIT: u32 = 1;
pub(crate) const FIRST: u32 = 2;

const LAST_SIGNAL: i32 = 64;
/// By default these do nothing, or stop a process, which the sentry cannot.
const HARMLESS_SIGNALS: [i32; 9] = [
    0,
    libc::SIGCHLD,
    libc::SIGCONT,
    libc::SIGSTOP,
    libc::SIGTSTP,
    libc::SIGTTIN,
    libc::SIGTTOU,
    libc::SIGURG,
    libc::SIGWINCH,
];

struct Process {
    parent: u32,
    /// Whether it was made without `SIGCHLD`, which hides it from a plain `wait`.
    is_clone: bool,
    /// It ignores `SIGCHLD`, so its children leave no status.
    ignores_children: bool,
    /// Its status for `wait4`, once it has ended.
    status: Option<i32>,
}

/// Every process that runs, or has yet to be waited for.
pub(crate) struct Processes {
    table: BTreeMap<u32, Process>,
    last_pid: u32,
}

impl Processes {
    pub(crate) fn new() -> Self {
        let mut processes = Self {
            table: BTreeMap::new(),
            last_pid: INIT,
        };
        processes.add(FIRST, INIT, false);
        processes
    }

    fn add(&mut self, pid: u32, parent: u32, is_clone: bool) {
        let process = Process {
            parent,
            is_clone,
            ignores_children: self.ignores_children(parent),
            status: None,
        };
        self.table.insert(pid, process);
        self.last_pid = pid;
    }

    fn ignores_children(&self, pid: u32) -> bool {
        (self.table.get(&pid)).is_some_and(|process| process.ignores_children)
    }

    /// `rt_sigaction`.
    pub(crate) fn sigaction(
        &mut self,
        task: &mut Task,
        [signal, new_at, old_at]: [u64; 3],
    ) -> CallResult {
        let result = task.sigaction(signal, new_at, old_at);
        if let Some(process) = self.table.get_mut(&task.pid) {
            process.ignores_children = task.ignores(libc::SIGCHLD);
        }
        result
    }

    fn next_pid(&self) -> Option<u32> {
        let has_room = self.table.len() < MAX_PROCESSES && self.last_pid < i32::MAX as u32;
        has_room.then_some(self.last_pid + 1)
    }

    pub(crate) fn parent_of(&self, pid: u32) -> u32 {
        self.table.get(&pid).map_or(INIT, |process| process.parent)
    }

    /// Keeps the status for the parent, and gives the children to the sentry, which wants none.
    pub(crate) fn record_exit(&mut self, ended: u32, status: i32) {
        let is_unwanted = self.ignores_children(self.parent_of(ended));
        self.table.retain(|&pid, process| {
            if pid == ended {
                if is_unwanted && !process.is_clone {
                    return false;
                }
                process.status = Some(status);
            }
            if process.parent == ended {
                process.parent = INIT;
            }
            process.parent != INIT || process.status.is_none()
        });
    }

    /// `wait4`. All processes are in one group.
    pub(crate) fn wait(
        &mut self,
        task: &Task,
        wanted: i32,
        status_at: u64,
        options: i32,
        usage_at: u64,
    ) -> CallResult {
        let is_wanted = |&(&pid, process): &(&u32, &Process)| {
            process.parent == task.pid
                && (wanted <= 0 || wanted.cast_unsigned() == pid)
                && (options & libc::__WALL != 0
                    || process.is_clone == (options & libc::__WCLONE != 0))
        };
        let mut children = self.table.iter().filter(is_wanted).peekable();
        children.peek().ok_or(CallError::Errno(libc::ECHILD))?;
        match children.find_map(|(&pid, process)| Some((pid, process.status?))) {
            Some((pid, status)) => {
                self.table.remove(&pid);
                if status_at != 0 {
                    task.write(status_at, &status.to_ne_bytes())?;
                }
                task.write_words_if_asked(usage_at, [0; size_of::<libc::rusage>() / 8])?;
                Ok(pid.into())
            }
            None if options & libc::WNOHANG != 0 => Ok(0),
            None => Err(CallError::Blocked),
        }
    }
}

impl Kernel {
    /// `clone`, for a new process.
    pub(crate) fn fork(
        &mut self,
        parent: &Task,
        flags: i32,
        stack: u64,
        child_tid: u64,
    ) -> CallResult {
        let optional = libc::CLONE_CHILD_SETTID | libc::CLONE_CHILD_CLEARTID | libc::CLONE_FILES;
        let exit_signal = flags & !optional;
        if ![0, libc::SIGCHLD].contains(&exit_signal) || stack != 0 {
            return Err(NOT_SERVED);
        }
        let pid = self.processes.next_pid().ok_or(NOT_READY)?;
        let stub = parent.stub.fork().map_err(|_| NOT_READY)?;
        let descriptors = match flags & libc::CLONE_FILES {
            0 => parent.descriptors.copy(),
            _ => parent.descriptors.clone(),
        };
        let mut child = Task {
            registers: parent.registers,
            heap: parent.heap.clone(),
            ignored_signals: parent.ignored_signals,
            ..Task::new(
                pid,
                crate::netlink::Space(parent.space.0.fork(stub.clone())?),
                stub,
                descriptors,
            )
        };
        child.finish_call(Ok(0));
        if flags & libc::CLONE_CHILD_SETTID != 0 {
            // Linux too ignores a bad address here.
            let _ = child.write(child_tid, &pid.to_ne_bytes());
        }
        self.processes.add(pid, parent.pid, exit_signal == 0);
        self.tasks.push_back(child);
        // The parent goes first, as on Linux. Under `--plain-cow` a child that stored first would
        // take the copy, leave the parent on the pinned page, and hide the bug.
        self.renew_turn();
        Ok(pid.into())
    }

    /// `kill`, for one process.
    pub(crate) fn kill(&mut self, task: &Task, pid: i32, signal: i32) -> CallResult {
        if !(0..=LAST_SIGNAL).contains(&signal) {
            return Err(INVALID);
        }
        let pid = pid.cast_unsigned();
        if pid == task.pid {
            return task.raise(signal);
        }
        if !self.processes.table.contains_key(&pid) {
            return Err(CallError::Errno(libc::ESRCH));
        }
        let dies = |other: &Task| other.pid == pid && other.raise(signal).is_err();
        let index = self.tasks.iter().position(dies);
        if let Some(other) = index.and_then(|index| self.tasks.remove(index)) {
            self.end(other, signal);
        }
        Ok(0)
    }
}

impl Task {
    /// Ends the process, unless it ignores `signal` or that is harmless. No handler is ever run.
    pub(crate) fn raise(&self, signal: i32) -> CallResult {
        if HARMLESS_SIGNALS.contains(&signal) || self.ignores(signal) {
            return Ok(0);
        }
        Err(CallError::Exit(signal))
    }

    fn ignores(&self, signal: i32) -> bool {
        self.ignored_signals & 1 << (signal - 1) != 0
    }

    /// It keeps only whether the signal is ignored.
    fn sigaction(&mut self, signal: u64, new_at: u64, old_at: u64) -> CallResult {
        let (signal, ignore) = (int(signal), libc::SIG_IGN as u64);
        let is_fixed = [libc::SIGKILL, libc::SIGSTOP].contains(&signal);
        if !(1..=LAST_SIGNAL).contains(&signal) || is_fixed && new_at != 0 {
            return Err(INVALID);
        }
        let bit = 1 << (signal - 1);
        let old = if self.ignored_signals & bit == 0 {
            0
        } else {
            ignore
        };
        if new_at != 0 {
            let [handler] = self.read_words(new_at)?;
            self.ignored_signals &= !bit;
            self.ignored_signals |= if handler == ignore { bit } else { 0 };
        }
        self.write_words_if_asked(old_at, [old, 0, 0, 0])
    }
}
