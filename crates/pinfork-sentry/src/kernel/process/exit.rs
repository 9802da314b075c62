//! How threads and processes end, and how their parents hear of it.

use std::sync::Arc;
use std::time::Duration;

use super::{FIRST, INIT, Id, Process, State, Table};
use crate::kernel::abi::{Usage, int};
use crate::kernel::errno::{Errno, Result, require};
use crate::kernel::signal::Info;
use crate::kernel::{Kernel, Task};

/// The status of a process that `SIGCONT` has continued.
const CONTINUED: i32 = 0xffff;
/// What `wait4` and `waitid` both take.
const COMMON_OPTIONS: i32 = libc::WNOHANG
    | libc::WSTOPPED
    | libc::WCONTINUED
    | libc::__WALL
    | libc::__WCLONE
    | libc::__WNOTHREAD;

/// Which children a wait is for.
#[derive(Clone, Copy)]
enum Children {
    Any,
    One(Id),
    OfGroup(Id),
}

/// What has happened to a child.
struct News {
    pid: Id,
    status: i32,
    cpu_time: Duration,
}

impl Table {
    /// Has all threads of a process end. The first status counts.
    pub(in crate::kernel) fn end_process(&mut self, pid: Id, status: i32) {
        if let Some(process) = self
            .processes
            .get_mut(&pid)
            .filter(|process| process.is_alive())
        {
            process.state = State::Ending(status);
            self.interrupt_all(pid);
        }
    }

    pub(in crate::kernel) fn must_end(&self, tid: Id) -> bool {
        let thread = &self.threads[&tid];
        thread.must_end || !self.processes[&thread.pid].is_alive()
    }

    pub(in crate::kernel) fn stop_process(&mut self, pid: Id, signal: i32) {
        self.change_state(
            pid,
            State::Running,
            State::Stopped,
            libc::W_STOPCODE(signal),
        );
    }

    pub(in crate::kernel) fn continue_process(&mut self, pid: Id) {
        self.change_state(pid, State::Stopped, State::Running, CONTINUED);
    }

    fn change_state(&mut self, pid: Id, from: State, to: State, status: i32) {
        let process = self.process(pid);
        if process.state != from {
            return;
        }
        (process.state, process.unreported) = (to, Some(status));
        let parent = process.parent;
        self.interrupt_all(pid);
        if (self.processes.get(&parent)).is_some_and(|parent| parent.signals.hears_of_stops()) {
            self.signal_process(parent, Info::of_child(libc::SIGCHLD, pid, status));
        }
        self.wake(parent);
    }

    fn interrupt_all(&self, pid: Id) {
        self.threads_of(pid)
            .for_each(|(_, thread)| thread.bell.interrupt());
    }

    pub(super) fn release_vfork_waiter(&mut self, pid: Id) {
        let waiter = self.process(pid).vfork_waiter.take();
        if let Some(thread) = waiter.and_then(|tid| self.threads.get(&tid)) {
            thread.bell.ring();
        }
    }

    /// Keeps the status for the parent, and gives the children to the sentry, which wants none.
    fn bury(&mut self, pid: Id, last_status: i32, cpu_time: Duration) {
        self.release_vfork_waiter(pid);
        let process = self.process(pid);
        let status = match process.state {
            State::Ending(status) => status,
            _ => last_status,
        };
        process.state = State::Zombie(status);
        process.timers = Default::default();
        process.cpu_time = cpu_time + process.children_cpu_time;
        let (parent, exit_signal) = (process.parent, process.exit_signal);
        if pid == FIRST {
            self.first_status = status;
        }

        let mut orphans = Vec::new();
        for (&child_pid, child) in &mut self.processes {
            if child.parent == pid {
                child.parent = INIT;
                orphans.push((child_pid, child.parent_death_signal));
            }
        }
        for (orphan, signal) in orphans.into_iter().filter(|&(_, signal)| signal != 0) {
            self.signal_process(orphan, Info::from_kernel(signal));
        }

        let wants_no_status = |parent: &Process| parent.signals.wants_no_status();
        if exit_signal == libc::SIGCHLD && self.processes.get(&parent).is_some_and(wants_no_status)
        {
            self.processes.remove(&pid);
        }
        self.processes.retain(|_, process| {
            process.parent != INIT || !matches!(process.state, State::Zombie(_))
        });
        if exit_signal != 0 {
            self.signal_process(parent, Info::of_child(exit_signal, pid, status));
        }
        self.wake(parent);
    }

    /// `EAGAIN` if there are such children, and nothing has happened to them.
    fn take_news(&mut self, parent: Id, children: Children, options: i32) -> Result<News> {
        let has = |option| options & option != 0;
        let is_wanted = |&(&pid, child): &(&Id, &Process)| {
            let is_named = match children {
                Children::Any => true,
                Children::One(wanted) => pid == wanted,
                Children::OfGroup(group) => child.group == group,
            };
            let is_clone = child.exit_signal != libc::SIGCHLD;
            child.parent == parent
                && is_named
                && (has(libc::__WALL) || is_clone == has(libc::__WCLONE))
        };
        let mut wanted = self.processes.iter().filter(is_wanted).peekable();
        wanted.peek().ok_or(Errno::ECHILD)?;
        let news = wanted.find_map(|(&pid, child)| {
            let (status, option) = match (child.state, child.unreported) {
                (State::Zombie(status), _) => (status, libc::WEXITED),
                (State::Stopped, Some(status)) => (status, libc::WSTOPPED),
                (State::Running, Some(status)) => (status, libc::WCONTINUED),
                _ => return None,
            };
            let cpu_time = child.cpu_time;
            has(option).then_some(News {
                pid,
                status,
                cpu_time,
            })
        });
        let news = news.ok_or(Errno::EAGAIN)?;
        if !has(libc::WNOWAIT) {
            let child = self.process(news.pid);
            child.unreported = None;
            if !child.is_alive() {
                self.processes.remove(&news.pid);
                self.process(parent).children_cpu_time += news.cpu_time;
            }
        }
        Ok(news)
    }
}

impl Kernel {
    /// The last step of a thread, which has let go of its resources.
    pub(in crate::kernel) fn remove_thread(&self, tid: Id, status: i32, cpu_time: Duration) {
        let counters = self
            .settings
            .verbose
            .then(|| self.embedding.manager().counters());
        let mut table = self.table.lock();
        let Some(pid) = table.threads.remove(&tid).map(|thread| thread.pid) else {
            return;
        };
        if table.threads_of(pid).next().is_some() {
            // The last one may be waiting in `execve`.
            if table.threads_of(pid).nth(1).is_none() {
                table.wake(pid);
            }
            table.find_takers(pid);
        } else if table.processes.contains_key(&pid) {
            if let Some(Ok(counters)) = counters {
                let (used, pinned) = (counters.allocated_bytes(), counters.pinned_bytes());
                let line = format!(
                    "pinfork-sentry: process {pid} ended; {used} bytes of frames are in use, {pinned} pinned\n"
                );
                eprint!("{line}");
            }
            table.bury(pid, status, cpu_time);
        }
        if table.threads.is_empty() {
            table.supervisor.ring();
        }
    }
}

impl Task {
    pub(in crate::kernel) fn exit(&mut self, code: u64) -> Result {
        self.ending = Some(libc::W_EXITCODE(int(code) & 0xff, 0));
        Ok(0)
    }

    pub(in crate::kernel) fn exit_group(&mut self, code: u64) -> Result {
        self.exit(code)?;
        let status = self.ending.unwrap_or_default();
        self.kernel.table.lock().end_process(self.pid, status);
        Ok(0)
    }

    /// Tells whoever joins this thread that it no longer uses its memory.
    pub(super) fn clear_tid(&mut self) {
        let address = std::mem::take(&mut self.clear_tid_at);
        if address != 0 && self.write(address, &0u32).is_ok() {
            let _ = self.wake_futex(address);
        }
    }

    pub(in crate::kernel) fn finish(mut self) {
        if Arc::strong_count(&self.resources.memory) > 1 {
            self.clear_tid();
        }
        let is_last = self
            .kernel
            .table
            .lock()
            .threads_of(self.pid)
            .nth(1)
            .is_none();
        if is_last || !self.with_process(|process| process.is_alive()) {
            self.kernel.locks.release_process(self.pid);
        }
        let cpu_time = self.resources.memory.stub.cpu_time().unwrap_or_default();
        let Self {
            kernel,
            tid,
            cpu,
            resources,
            ending,
            ..
        } = self;
        drop(cpu);
        drop(resources);
        kernel.unix.sweep();
        kernel.remove_thread(tid, ending.unwrap_or(libc::SIGKILL), cpu_time);
    }

    /// `None` if `WNOHANG` kept it from waiting.
    fn wait_for_child(&self, children: Children, options: i32) -> Result<Option<News>> {
        let attempt = || {
            self.kernel
                .table
                .lock()
                .take_news(self.pid, children, options)
        };
        let news = match options & libc::WNOHANG {
            0 => self.wait_for(&[], None, attempt),
            _ => attempt(),
        };
        match news {
            Err(Errno::EAGAIN) => Ok(None),
            news => news.map(Some),
        }
    }

    fn own_group(&self) -> Children {
        Children::OfGroup(self.with_process(|process| process.group))
    }

    pub(in crate::kernel) fn wait4(
        &self,
        pid: i32,
        status_at: u64,
        options: i32,
        usage_at: u64,
    ) -> Result {
        require(options & !COMMON_OPTIONS == 0, Errno::EINVAL)?;
        let children = match pid {
            -1 => Children::Any,
            0 => self.own_group(),
            1.. => Children::One(pid.unsigned_abs()),
            _ => Children::OfGroup(pid.unsigned_abs()),
        };
        let Some(news) = self.wait_for_child(children, options | libc::WEXITED)? else {
            return Ok(0);
        };
        self.write_if_asked(status_at, &news.status)?;
        self.write_if_asked(usage_at, &Usage::from(news.cpu_time))?;
        Ok(news.pid.into())
    }

    pub(in crate::kernel) fn waitid(
        &self,
        [kind, id, info_at, options, usage_at, _]: [u64; 6],
    ) -> Result {
        let (id, options) = (int(id), int(options));
        require(
            options & !(COMMON_OPTIONS | libc::WEXITED | libc::WNOWAIT) == 0
                && options & (libc::WEXITED | libc::WSTOPPED | libc::WCONTINUED) != 0,
            Errno::EINVAL,
        )?;
        let children = match (int(kind).cast_unsigned(), id) {
            (libc::P_ALL, _) => Children::Any,
            (libc::P_PID, 1..) => Children::One(id.unsigned_abs()),
            (libc::P_PGID, 0) => self.own_group(),
            (libc::P_PGID, 1..) => Children::OfGroup(id.unsigned_abs()),
            _ => return Err(Errno::EINVAL),
        };
        let Some(news) = self.wait_for_child(children, options)? else {
            return self.write_if_asked(info_at, &Info::default());
        };
        self.write_if_asked(usage_at, &Usage::from(news.cpu_time))?;
        self.write_if_asked(
            info_at,
            &Info::of_child(libc::SIGCHLD, news.pid, news.status),
        )
    }
}
