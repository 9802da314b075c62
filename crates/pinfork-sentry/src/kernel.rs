//! Processes: taking turns, fork, exit and wait.

use std::collections::{BTreeMap, VecDeque};
use std::io;

use anyhow::{Context, Result, ensure};
use pinfork_mm::host::PinSources;
use pinfork_mm::manager::Manager;
use pinfork_provider::Provider;

use crate::stub::Stub;
use crate::task::{Reply, Stop, Task, int};

/// Counting those that have not been waited for.
const MAX_PROCESSES: usize = 128;
/// The parent of the first process and of orphans, which is the sentry.
const INIT: u32 = 1;
const FIRST: u32 = 2;
const SYSTEM_CALL: i32 = libc::SIGTRAP | 0x80;
const AUDIT_ARCH_X86_64: u32 = 0xc000_003e;

pub(crate) struct Kernel {
    pub(crate) manager: Manager,
    pub(crate) provider: Provider,
    pub(crate) pin_sources: PinSources,
    /// Every task but the one whose turn it is.
    queue: VecDeque<Task>,
    /// Each process's parent, and its status once it has ended.
    family: BTreeMap<u32, (u32, Option<i32>)>,
    last_pid: u32,
}

impl Kernel {
    pub(crate) fn new(manager: Manager, provider: Provider) -> Self {
        let family = BTreeMap::from([(FIRST, (INIT, None))]);
        Self {
            manager,
            provider,
            pin_sources: PinSources::default(),
            queue: VecDeque::new(),
            family,
            last_pid: FIRST,
        }
    }

    pub(crate) fn first_task(&self) -> Result<Task> {
        let stub = Stub::new(&self.manager).context(
            "cannot start a host process under ptrace and seccomp; both must be allowed here",
        )?;
        Ok(Task::new(
            FIRST,
            self.manager.address_space(stub.clone())?,
            stub,
        ))
    }

    /// Runs until every process has ended, and returns the first one's status as a shell would.
    pub(crate) fn run(mut self, first: Task) -> Result<u8> {
        let mut outcome = 0;
        self.queue.push_back(first);
        while let Some(mut task) = self.queue.pop_front() {
            // The host may kill a stub, or refuse to restore registers that the guest has set.
            let ended = self.turn(&mut task).unwrap_or_else(|error| {
                eprintln!("pinfork-sentry: process {} is lost: {error}", task.pid);
                Some(libc::SIGKILL)
            });
            let Some(status) = ended else {
                // Trying again is all that a blocked call does, so only others can unblock it.
                let stuck = task.blocked && self.queue.iter().all(|other| other.blocked);
                self.queue.push_back(task);
                ensure!(
                    !stuck || self.unblock_any(),
                    "every process of the guest is waiting for ever"
                );
                continue;
            };
            if task.pid == FIRST {
                let signalled = libc::WIFSIGNALED(status);
                outcome = if signalled {
                    128 + libc::WTERMSIG(status)
                } else {
                    libc::WEXITSTATUS(status)
                };
            }
            self.bury(task.pid, status);
        }
        Ok(u8::try_from(outcome)?)
    }

    /// Runs `task` up to its next stop and deals with that. Returns its status if it has ended.
    fn turn(&mut self, task: &mut Task) -> io::Result<Option<i32>> {
        if task.blocked {
            return Ok(self.answer(task));
        }
        let signal = task.stub.tracee.resume(&mut task.registers, false)?;
        let repeated = task.last_violation.take();
        let fatal = match signal {
            SYSTEM_CALL if task.stub.tracee.call_architecture()? == AUDIT_ARCH_X86_64 => {
                return Ok(self.answer(task));
            }
            SYSTEM_CALL => return Ok(finish(task, Err(Stop::Errno(libc::ENOSYS)))),
            libc::SIGPROF => None,
            libc::SIGSEGV => task.page_fault(repeated)?,
            other => Some(other),
        };
        if let Some(signal) = fatal {
            eprintln!(
                "pinfork-sentry: process {} died of signal {signal} at {:#x}",
                task.pid, task.registers.rip
            );
        }
        Ok(fatal)
    }

    fn answer(&mut self, task: &mut Task) -> Option<i32> {
        let reply = self.system_call(task);
        finish(task, reply)
    }

    /// Tries every blocked call once more, and says whether any has returned.
    fn unblock_any(&mut self) -> bool {
        (0..self.queue.len()).any(|_| {
            self.queue.pop_front().is_some_and(|mut task| {
                self.answer(&mut task);
                !self.queue.push_back_mut(task).blocked
            })
        })
    }

    /// `clone`, as `fork` calls it.
    pub(crate) fn fork(&mut self, parent: &Task, flags: u64, stack: u64, child_tid: u64) -> Reply {
        let optional = libc::CLONE_CHILD_SETTID | libc::CLONE_CHILD_CLEARTID;
        if int(flags) & !optional != libc::SIGCHLD || stack != 0 {
            return Err(Stop::Errno(libc::ENOSYS));
        }
        let pid = self
            .last_pid
            .checked_add(1)
            .filter(|_| self.family.len() < MAX_PROCESSES);
        let pid = pid.ok_or(Stop::Errno(libc::EAGAIN))?;
        let stub = Stub::new(&self.manager).map_err(|_| Stop::Errno(libc::EAGAIN))?;
        parent.stub.tracee.copy_xstate_to(&stub.tracee)?;
        let mut child = Task::new(pid, parent.space.fork(stub.clone())?, stub);
        (child.registers, child.heap) = (parent.registers, parent.heap.clone());
        child.descriptors.clone_from(&parent.descriptors);
        finish(&mut child, Ok(0));
        if int(flags) & libc::CLONE_CHILD_SETTID != 0 {
            // Linux too ignores a bad address here.
            let _ = child.write(child_tid, &pid.to_ne_bytes());
        }
        self.last_pid = pid;
        self.family.insert(pid, (parent.pid, None));
        self.queue.push_back(child);
        Ok(pid.into())
    }

    /// `wait4`. All processes are in one group.
    pub(crate) fn wait(&mut self, task: &Task, wanted: i32, status_at: u64, options: i32) -> Reply {
        let matches =
            |pid: u32, parent| parent == task.pid && (wanted <= 0 || wanted.cast_unsigned() == pid);
        let mut children = self
            .family
            .iter()
            .filter(|&(&pid, &(parent, _))| matches(pid, parent))
            .peekable();
        children.peek().ok_or(Stop::Errno(libc::ECHILD))?;
        let Some((pid, status)) = children.find_map(|(&pid, &(_, status))| Some((pid, status?)))
        else {
            return if options & libc::WNOHANG == 0 {
                Err(Stop::Blocked)
            } else {
                Ok(0)
            };
        };
        self.family.remove(&pid);
        if status_at != 0 {
            task.write(status_at, &status.to_ne_bytes())?;
        }
        Ok(pid.into())
    }

    pub(crate) fn parent_of(&self, task: &Task) -> u32 {
        self.family
            .get(&task.pid)
            .map_or(INIT, |&(parent, _)| parent)
    }

    fn bury(&mut self, ended: u32, how: i32) {
        self.family.retain(|&pid, (parent, status)| {
            if pid == ended {
                *status = Some(how);
            }
            if *parent == ended {
                *parent = INIT;
            }
            *parent != INIT || status.is_none()
        });
    }
}

/// Gives a system call its result. Returns the process's status if that has ended it.
fn finish(task: &mut Task, reply: Reply) -> Option<i32> {
    task.blocked = matches!(reply, Err(Stop::Blocked));
    task.registers.rax = match reply {
        Ok(value) => value,
        Err(Stop::Errno(errno)) => i64::from(-errno).cast_unsigned(),
        Err(Stop::Blocked) => return None,
        Err(Stop::Exit(status)) => return Some(status),
    };
    // It is in no system call now, so the host has none to make or to restart.
    task.registers.orig_rax = u64::MAX;
    None
}
