//! The few system calls that the guest makes.

use std::io::{self, Write};

use anyhow::Result;
use kvm_bindings::kvm_regs;
use pinfork_mm::manager::{
    Address, AddressSpace, Manager, Mapping, PAGE_SIZE, Placement, Protection,
};
use pinfork_provider::syscall::{Arch, Call, Outcome};
use pinfork_provider::{Errno, Provider, Socket};

use crate::sys;
use crate::tables::PageTables;
use crate::vcpu::Vcpu;

/// The number of a process's one socket.
const SOCKET: i32 = 3;

struct Process {
    pid: u32,
    space: AddressSpace,
    tables: PageTables,
    regs: kvm_regs,
    socket: Option<Socket>,
}

/// Loads the guest and runs it to its end. Returns its exit status.
pub(crate) fn run(
    vcpu: &mut Vcpu,
    manager: &Manager,
    provider: &Provider,
    tables: PageTables,
) -> Result<u8> {
    let space = manager.address_space(tables.clone())?;
    let code = space.map(
        Placement::Anywhere,
        PAGE_SIZE,
        Protection::READ_WRITE,
        Mapping::Private,
    )?;
    space.write(code, sys::guest())?;
    space.protect(code, PAGE_SIZE, Protection::READ | Protection::EXECUTE)?;
    let regs = kvm_regs {
        rip: code.get(),
        ..Default::default()
    };
    Process {
        pid: 1,
        space,
        tables,
        regs,
        socket: None,
    }
    .run(vcpu, provider)
}

impl Process {
    fn run(mut self, vcpu: &mut Vcpu, provider: &Provider) -> Result<u8> {
        loop {
            vcpu.run(&self.space, &self.tables, &mut self.regs)?;
            let kvm_regs {
                rax,
                rdi,
                rsi,
                rdx,
                r10,
                r8,
                r9,
                ..
            } = self.regs;
            let call = Call::decode(Arch::X86_64, rax, [rdi, rsi, rdx, r10, r8, r9]);
            let result = match (call, rax.cast_signed()) {
                (_, libc::SYS_write) if rdi == 1 => self.print(Address::new(rsi), rdx),
                (Some(call), _) => self.netlink(provider, call),
                (_, libc::SYS_mmap) => {
                    let writable = Protection::READ_WRITE;
                    let mapped =
                        self.space
                            .map(Placement::Anywhere, rsi, writable, Mapping::Private);
                    mapped.map(Address::get).map_err(Errno::from)
                }
                (_, libc::SYS_fork) => Ok(self.fork(vcpu, provider)?.into()),
                (_, libc::SYS_exit) => return Ok(rdi.to_le_bytes()[0]),
                _ => Err(Errno::ENOSYS),
            };
            self.regs.rax = result.unwrap_or_else(|errno| i64::from(-errno.raw()).cast_unsigned());
        }
    }

    /// There is no scheduler, so the child runs to its end first.
    fn fork(&self, vcpu: &mut Vcpu, provider: &Provider) -> Result<u32> {
        let (pid, tables) = (self.pid + 1, self.tables.sibling()?);
        let space = self.space.fork(tables.clone())?;
        let regs = kvm_regs {
            rax: 0,
            ..self.regs
        };
        Self {
            pid,
            space,
            tables,
            regs,
            socket: None,
        }
        .run(vcpu, provider)?;
        Ok(pid)
    }

    fn netlink(&mut self, provider: &Provider, mut call: Call) -> Result<u64, Errno> {
        let Some(descriptor) = call.descriptor() else {
            self.socket = Some(provider.open(&call)?);
            return Ok(SOCKET as u64);
        };
        let socket = self.socket.as_mut().filter(|_| descriptor == SOCKET);
        match socket
            .ok_or(Errno::EBADF)?
            .call(&mut call, self.pid, &self.space)
        {
            Outcome::Done { result, .. } => result,
            // Nothing else runs, so nothing could end the wait.
            Outcome::Wait { .. } => Err(Errno::EDEADLK),
        }
    }

    fn print(&self, text: Address, len: u64) -> Result<u64, Errno> {
        let mut bytes = vec![0; len.min(256) as usize];
        self.space.read(text, &mut bytes)?;
        io::stdout().write_all(&bytes)?;
        Ok(bytes.len() as u64)
    }
}
