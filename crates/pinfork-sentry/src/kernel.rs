//! The sandbox's state, and its scheduler.
//!
//! One process runs at a time, on the sentry's one thread, until it blocks or its turn is up. A
//! blocked call is simply tried again at its process's next turn. Once a whole round has changed
//! nothing, the sentry sleeps until the host has news for one of them.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::AsRawFd;
use std::rc::Rc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use pinfork_mm::host::PinSources;
use pinfork_mm::manager::Manager;
use pinfork_sandbox::{Managed, Sandbox};
use rustix::event::{PollFd, Timespec, poll};

use crate::evidence::Stubs;
use crate::file::Descriptors;
use crate::netlink::Space;
use crate::processes::{FIRST, Processes};
use crate::share::Share;
use crate::stub::Stub;
use crate::task::{NOT_SERVED, Task};
use crate::tracee::Event;

/// The system calls and faults of one turn. Counting these, and not time, keeps the order in which
/// processes run the same on a busy host.
const STOPS_PER_TURN: u32 = 64;
/// How often one turn can start over. Without a bound, a process that keeps forking keeps the CPU.
const RENEWALS_PER_TURN: u32 = 4;

pub(crate) struct Kernel {
    pub(crate) manager: Manager,
    pub(crate) sandbox: Sandbox<Managed<Stubs>>,
    pub(crate) pin_sources: Rc<PinSources>,
    /// With `--devices host`.
    pub(crate) memlock_limit: Option<u64>,
    /// With `--share-host`.
    pub(crate) share: Option<Share>,
    pub(crate) verbose: bool,
    pub(crate) processes: Processes,
    /// Every task but the one whose turn it is, in the order of their turns.
    pub(crate) tasks: VecDeque<Task>,
    /// How many turns in a row have changed nothing.
    idle_turns: usize,
    /// Of the current turn.
    stops_left: u32,
    renewals_left: u32,
    /// The first process's status for `wait4`.
    first_status: i32,
}

impl Kernel {
    pub(crate) fn new(sandbox: Sandbox<Managed<Stubs>>) -> Self {
        Self {
            manager: sandbox.kernel().manager().clone(),
            sandbox,
            pin_sources: Rc::default(),
            memlock_limit: None,
            share: None,
            verbose: false,
            processes: Processes::new(),
            tasks: VecDeque::new(),
            idle_turns: 0,
            stops_left: 0,
            renewals_left: 0,
            first_status: 0,
        }
    }

    pub(crate) fn first_task(&self, descriptors: Descriptors) -> Result<Task> {
        let stub = Stub::new(&self.manager).context(
            "cannot start a host process under ptrace and seccomp; both must be allowed here",
        )?;
        let space = Space(self.sandbox.spawn(stub.clone())?);
        Ok(Task::new(FIRST, space, stub, descriptors))
    }

    /// Runs until every process has ended, and returns the first one's status as a shell would.
    pub(crate) fn run(mut self) -> Result<u8> {
        while !self.tasks.is_empty() {
            self.next_turn()?;
        }
        Ok(u8::try_from(match self.first_status {
            status if libc::WIFSIGNALED(status) => 128 + libc::WTERMSIG(status),
            status => libc::WEXITSTATUS(status),
        })?)
    }

    /// Gives the next process its turn.
    pub(crate) fn next_turn(&mut self) -> Result<()> {
        if self.idle_turns >= self.tasks.len() {
            self.sleep()?;
            self.idle_turns = 0;
        }
        let mut task = self.tasks.pop_front().context("the guest has ended")?;
        // The host may kill a stub, or refuse to restore registers that the guest has set.
        let status = self.turn(&mut task).unwrap_or_else(|error| {
            eprintln!("pinfork-sentry: process {} is lost: {error}", task.pid);
            Some(libc::SIGKILL)
        });
        match status {
            Some(status) => self.end(task, status),
            None => self.tasks.push_back(task),
        }
        Ok(())
    }

    /// Makes the next round a whole one, after a change from outside that may unblock a call.
    pub(crate) fn wake(&mut self) {
        self.idle_turns = 0;
    }

    /// Starts the current turn over, unless it has done that too often.
    pub(crate) fn renew_turn(&mut self) {
        if let Some(left) = self.renewals_left.checked_sub(1) {
            (self.stops_left, self.renewals_left) = (STOPS_PER_TURN, left);
        }
    }

    /// Ends a process that is not in `tasks`.
    pub(crate) fn end(&mut self, task: Task, status: i32) {
        let pid = task.pid;
        drop(task);
        self.processes.record_exit(pid, status);
        self.wake();
        if pid == FIRST {
            self.first_status = status;
        }
        if self.verbose
            && let Ok(counters) = self.manager.counters()
        {
            eprintln!(
                "pinfork-sentry: process {pid} ended; {} bytes of frames are in use, {} pinned",
                counters.allocated_bytes(),
                counters.pinned_bytes()
            );
        }
    }

    /// Returns the task's status if it has ended.
    fn turn(&mut self, task: &mut Task) -> io::Result<Option<i32>> {
        let mut status = None;
        if task.blocked {
            let moved = task.wait.moved;
            status = self.answer(task);
            if task.blocked && task.wait.moved == moved {
                self.idle_turns += 1;
                return Ok(None);
            }
        }
        self.wake();
        (self.stops_left, self.renewals_left) = (STOPS_PER_TURN, RENEWALS_PER_TURN);
        while status.is_none() && !task.blocked && self.stops_left > 0 {
            self.stops_left -= 1;
            let last_violation = task.last_violation.take();
            status = match task.stub.tracee.run_guest(&mut task.registers)? {
                Event::Call if task.registers.orig_rax == libc::SYS_sched_yield as u64 => {
                    return Ok(task.finish_call(Ok(0)));
                }
                Event::Call => self.answer(task),
                Event::ForeignCall => task.finish_call(Err(NOT_SERVED)),
                Event::Signal(Signal::SIGPROF) => break,
                Event::Signal(Signal::SIGSEGV) => {
                    let fatal = task.page_fault(last_violation)?;
                    fatal.inspect(|&signal| report_death(task, signal))
                }
                Event::Signal(signal) => {
                    report_death(task, signal as i32);
                    Some(signal as i32)
                }
            };
        }
        Ok(status)
    }

    /// Tries the task's system call. Returns its status if that has ended it.
    fn answer(&mut self, task: &mut Task) -> Option<i32> {
        task.wait.files.clear();
        let result = self.system_call(task);
        if self.verbose && result == Err(NOT_SERVED) {
            let (pid, number) = (task.pid, task.registers.orig_rax);
            eprintln!("pinfork-sentry: process {pid}: system call {number} is not served");
        }
        task.finish_call(result)
    }

    /// Waits for a host descriptor or a deadline. All tasks are blocked.
    fn sleep(&self) -> Result<()> {
        let awaited = self.tasks.iter().flat_map(|task| &task.wait.files);
        let hosts = awaited.filter_map(|(open, events)| Some((open.file.host()?, *events)));
        // Each descriptor once, since `poll` takes no more than a process may open.
        let mut merged = BTreeMap::new();
        for (fd, events) in hosts {
            merged.entry(fd.as_raw_fd()).or_insert((fd, events)).1 |= events;
        }
        let merged = merged.into_values();
        let mut descriptors: Vec<_> = merged
            .map(|(fd, events)| PollFd::from_borrowed_fd(fd, events))
            .collect();
        let deadline = self
            .tasks
            .iter()
            .filter_map(|task| task.wait.deadline)
            .min();
        ensure!(
            deadline.is_some() || !descriptors.is_empty(),
            "every process of the guest is waiting for ever"
        );
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let timeout = left.map(Timespec::try_from).transpose()?;
        match poll(&mut descriptors, timeout.as_ref()) {
            Ok(_) | Err(rustix::io::Errno::INTR) => Ok(()),
            Err(error) => Err(error).context("cannot wait for the host"),
        }
    }
}

fn report_death(task: &Task, signal: i32) {
    let (pid, address) = (task.pid, task.registers.rip);
    eprintln!("pinfork-sentry: process {pid} died of signal {signal} at {address:#x}");
}
