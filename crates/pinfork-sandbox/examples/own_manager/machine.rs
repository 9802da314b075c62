//! Runs a program and all its children, one stop at a time.

use std::collections::BTreeMap;
use std::io;
use std::process::Command;

use nix::unistd::Pid;
use pinfork_sandbox::{Guest, Sandbox};

use crate::kernel::OwnKernel;
use crate::process::Process;
use crate::tracee::{self, Stop, Tracee};

/// Dropping it kills the processes that are left.
pub(crate) struct Machine {
    processes: BTreeMap<Pid, Process>,
    first: Pid,
    /// That of the first process.
    status: Option<i32>,
}

impl Machine {
    pub(crate) fn start(sandbox: &Sandbox<OwnKernel>, command: Command) -> io::Result<Self> {
        let tracee = Tracee::start(command)?;
        let first = tracee.pid;
        let mut process = Process::new(tracee, sandbox.spawn(first)?);
        process.resume()?;
        Ok(Self {
            processes: BTreeMap::from([(first, process)]),
            first,
            status: None,
        })
    }

    pub(crate) fn guest(&self, pid: Pid) -> Option<Guest<OwnKernel>> {
        Some(self.processes.get(&pid)?.guest.clone())
    }

    /// Returns the exit status of the first process.
    pub(crate) fn run(mut self) -> io::Result<i32> {
        loop {
            self.step()?;
            if let Some(status) = self.status {
                return Ok(status);
            }
        }
    }

    /// Waits until some process stops, and serves it.
    pub(crate) fn step(&mut self) -> io::Result<()> {
        let (pid, status) = tracee::wait_for_any()?;
        let mut process = self.processes.remove(&pid).ok_or(io::ErrorKind::NotFound)?;
        match process.tracee.stopped(status)? {
            Stop::Fork => {
                let mut child = process.fork()?;
                child.resume()?;
                self.processes.insert(child.tracee.pid, child);
            }
            Stop::Call { number, arguments } => {
                if let Some(result) = process.syscall(number, arguments) {
                    process.tracee.answer(result)?;
                }
            }
            Stop::Return => {}
            Stop::Fault { address } => process.page_fault(address)?,
            Stop::Exit { status } => {
                if pid == self.first {
                    self.status = Some(status);
                }
                return Ok(());
            }
        }
        process.resume()?;
        self.processes.insert(pid, process);
        Ok(())
    }
}
