//! The few system calls that the guest makes.

use std::io::{self, Write};

use anyhow::Result;
use kvm_bindings::kvm_regs;
use pinfork_sandbox::manager::{Address, Mapping, PAGE_SIZE, Placement, Protection};
use pinfork_sandbox::{Arch, Call, Errno, Guest, Managed, Outcome, Sandbox, SimpleTask, Task};

use crate::tables::PageTables;
use crate::vcpu::Vcpu;
use crate::{OnKvm, sys};

struct Process {
    guest: Guest<Managed<OnKvm>>,
    task: SimpleTask,
    tables: PageTables,
    regs: kvm_regs,
}

/// Loads the guest and runs it to its end. Returns its exit status.
pub(crate) fn run(sandbox: &Sandbox<Managed<OnKvm>>) -> Result<u8> {
    let machine = sandbox.kernel().machine();
    let tables = machine.new_tables()?;
    let guest = sandbox.spawn(tables.clone())?;
    let (space, writable) = (guest.space(), Protection::READ_WRITE);
    let code = space.map(Placement::Anywhere, PAGE_SIZE, writable, Mapping::Private)?;
    space.write(code, sys::guest())?;
    space.protect(code, PAGE_SIZE, Protection::READ | Protection::EXECUTE)?;
    let first = Process {
        guest,
        task: SimpleTask::new(1),
        tables,
        regs: kvm_regs {
            rip: code.get(),
            ..Default::default()
        },
    };
    first.run(&mut machine.vcpu.borrow_mut())
}

impl Process {
    fn run(mut self, vcpu: &mut Vcpu) -> Result<u8> {
        loop {
            vcpu.run(self.guest.space(), &self.tables, &mut self.regs)?;
            let regs = self.regs;
            let arguments = [regs.rdi, regs.rsi, regs.rdx, regs.r10, regs.r8, regs.r9];
            let mut call = Call::new(Arch::X86_64, regs.rax, arguments);
            let result = match self.guest.syscall(&mut call, &mut self.task) {
                Outcome::Done(result) => result,
                // Nothing else runs, so nothing could end the wait.
                Outcome::Wait { .. } => Err(Errno::EDEADLK),
                Outcome::NotOurs => match regs.rax.cast_signed() {
                    libc::SYS_write if regs.rdi == 1 => self.print(regs.rsi, regs.rdx),
                    libc::SYS_mmap => self.map(regs.rsi),
                    libc::SYS_fork => Ok(self.fork(vcpu)?.into()),
                    libc::SYS_exit => return Ok(regs.rdi.to_le_bytes()[0]),
                    _ => Err(Errno::ENOSYS),
                },
            };
            self.regs.rax = result.unwrap_or_else(|errno| i64::from(-errno.raw()).cast_unsigned());
        }
    }

    /// There is no scheduler, so the child runs to its end first.
    fn fork(&self, vcpu: &mut Vcpu) -> Result<u32> {
        let (pid, tables) = (self.task.pid() + 1, self.tables.sibling()?);
        let child = Self {
            guest: self.guest.fork(tables.clone())?,
            task: self.task.fork(pid),
            tables,
            regs: kvm_regs {
                rax: 0,
                ..self.regs
            },
        };
        child.run(vcpu)?;
        Ok(pid)
    }

    fn map(&self, len: u64) -> Result<u64, Errno> {
        let (space, writable) = (self.guest.space(), Protection::READ_WRITE);
        let start = space.map(Placement::Anywhere, len, writable, Mapping::Private)?;
        Ok(start.get())
    }

    fn print(&self, text: u64, len: u64) -> Result<u64, Errno> {
        let mut bytes = vec![0; len.min(256) as usize];
        self.guest.space().read(Address::new(text), &mut bytes)?;
        io::stdout().write_all(&bytes)?;
        Ok(bytes.len() as u64)
    }
}
