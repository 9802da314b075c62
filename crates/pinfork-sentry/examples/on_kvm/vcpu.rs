//! One vCPU that runs user code, and comes back at each fault or system call.
//!
//! The guest has no kernel but a page of `hlt`. Where the vCPU halts tells why it left user mode.

use std::cell::RefCell;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::Result;
use kvm_bindings::{KVM_MAX_CPUID_ENTRIES, Msrs, kvm_msr_entry, kvm_regs, kvm_segment, kvm_sregs};
use kvm_ioctls::{Kvm, VcpuExit, VcpuFd};
use pinfork_sandbox::manager::{Address, AddressSpace, Cpu, Fault, PAGE_SIZE};

use crate::memory::{BUFFER, COPY_ROUTINE, DESCRIPTORS, FIXED, HANDLERS, PhysicalMemory};
use crate::tables::PageTables;

/// Places in the page of descriptors, which starts with the GDT and ends with the stack.
const TSS: u64 = DESCRIPTORS + 0x80;
const IDT: u64 = DESCRIPTORS + 0x100;
const STACK: u64 = DESCRIPTORS + PAGE_SIZE;

const PAGE_FAULT: u64 = 14;
/// Where `syscall` jumps. Nothing is mapped there, so it arrives as one more page fault.
const SYSTEM_CALL: u64 = FIXED + BUFFER.end;

const KERNEL_CODE: u64 = 8;
const MSR_STAR: u32 = 0xc000_0081;
const MSR_LSTAR: u32 = 0xc000_0082;

/// An access that still faults after this many tries never will succeed.
const MAX_FAULTS: usize = 16;

pub(crate) struct Vcpu {
    fd: VcpuFd,
    user_mode: kvm_sregs,
    memory: Arc<PhysicalMemory>,
}

impl Vcpu {
    pub(crate) fn new(kvm: &Kvm, memory: &Arc<PhysicalMemory>) -> Result<Self> {
        let set = |at, value| memory.own().word(at).store(value, Ordering::Relaxed);
        set(DESCRIPTORS + KERNEL_CODE, 0x0020_9b00_0000_0000);
        memory.own().write(TSS + 36, &(FIXED + STACK).to_le_bytes());
        for vector in 0..32 {
            // An interrupt gate onto the TSS's first stack, to the `hlt` at the vector's offset.
            // The handlers' addresses have no bits from 16 to 31.
            set(
                IDT + 16 * vector,
                0x8e01 << 32 | KERNEL_CODE << 16 | (HANDLERS + vector),
            );
            set(IDT + 16 * vector + 8, FIXED >> 32);
        }
        memory.own().write(HANDLERS, &[0xf4; 32]);
        // rep movsb; syscall
        memory.own().write(COPY_ROUTINE, &[0xf3, 0xa4, 0x0f, 0x05]);

        let fd = memory.create_vcpu()?;
        // KVM refuses long mode to a vCPU whose CPUID lacks it.
        fd.set_cpuid2(&kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)?)?;
        let msrs = [(MSR_STAR, KERNEL_CODE << 32), (MSR_LSTAR, SYSTEM_CALL)];
        let msrs = msrs.map(|(index, data)| kvm_msr_entry {
            index,
            data,
            ..Default::default()
        });
        fd.set_msrs(&Msrs::from_entries(&msrs)?)?;

        let mut sregs = fd.get_sregs()?;
        let user = kvm_segment {
            limit: u32::MAX,
            present: 1,
            dpl: 3,
            s: 1,
            g: 1,
            ..Default::default()
        };
        sregs.cs = kvm_segment {
            selector: 0x33,
            type_: 11,
            l: 1,
            ..user
        };
        sregs.ss = kvm_segment {
            selector: 0x2b,
            type_: 3,
            db: 1,
            ..user
        };
        (sregs.ds, sregs.es) = (sregs.ss, sregs.ss);
        (sregs.tr.base, sregs.tr.limit, sregs.tr.type_) = (FIXED + TSS, 103, 11);
        (sregs.gdt.base, sregs.gdt.limit) = (FIXED + DESCRIPTORS, 15);
        (sregs.idt.base, sregs.idt.limit) = (FIXED + IDT, 511);
        // PG, WP, NE, ET and PE; PAE; NXE, LMA, LME and SCE.
        (sregs.cr0, sregs.cr4, sregs.efer) = (0x8001_0031, 0x20, 0xd01);
        Ok(Self {
            fd,
            user_mode: sregs,
            memory: memory.clone(),
        })
    }

    /// Runs user code up to its next system call, and has the manager handle its faults.
    pub(crate) fn run(
        &mut self,
        space: &AddressSpace,
        tables: &PageTables,
        regs: &mut kvm_regs,
    ) -> io::Result<()> {
        let (mut last_fault, mut tries) = (0, 0);
        while tries < MAX_FAULTS {
            let vector = self.enter(tables, regs)?;
            if vector != PAGE_FAULT {
                return Err(io::Error::other(format!(
                    "the guest took exception {vector}"
                )));
            }
            let pushed = |index: u64| {
                self.memory
                    .own()
                    .word(STACK - 8 * index)
                    .load(Ordering::Relaxed)
            };
            (regs.rsp, regs.rflags, regs.rip) = (pushed(2), pushed(3), pushed(5));
            if regs.rip == SYSTEM_CALL {
                (regs.rip, regs.rflags) = (regs.rcx, regs.r11);
                return Ok(());
            }
            let fault = match pushed(6) {
                code if code & 1 << 4 != 0 => Fault::Execute,
                code if code & 1 << 1 != 0 => Fault::Write,
                _ => Fault::Read,
            };
            let address = self.fd.get_sregs()?.cr2;
            space.fault(Address::new(address), fault)?;
            tries = if address == last_fault { tries + 1 } else { 0 };
            last_fault = address;
        }
        Err(io::Error::other(format!(
            "the guest keeps faulting at {last_fault:#x}"
        )))
    }

    /// Returns the vector of the exception at which the vCPU halted.
    fn enter(&mut self, tables: &PageTables, regs: &mut kvm_regs) -> io::Result<u64> {
        self.fd.set_sregs(&kvm_sregs {
            cr3: tables.root(),
            ..self.user_mode
        })?;
        self.fd.set_regs(&kvm_regs {
            rflags: regs.rflags | 2,
            ..*regs
        })?;
        loop {
            match self.fd.run() {
                Ok(VcpuExit::Hlt) => break,
                Err(error) if error.errno() == libc::EINTR => {}
                Ok(exit) => {
                    return Err(io::Error::other(format!("the vCPU stopped with {exit:?}")));
                }
                Err(error) => return Err(error.into()),
            }
        }
        *regs = self.fd.get_regs()?;
        Ok(regs.rip.wrapping_sub(FIXED + HANDLERS + 1))
    }
}

/// Runs the experiment's loads and stores as user code, through a buffer in the fixed pages.
pub(crate) struct Copier<'a> {
    vcpu: &'a RefCell<Vcpu>,
    tables: PageTables,
}

impl<'a> Copier<'a> {
    const MOST: usize = 1 << 19;

    pub(crate) fn new(vcpu: &'a RefCell<Vcpu>, tables: PageTables) -> Self {
        Self { vcpu, tables }
    }

    fn copy(&self, space: &AddressSpace, to: u64, from: u64, len: usize) -> io::Result<()> {
        let (rip, rcx) = (FIXED + COPY_ROUTINE, len as u64);
        let mut regs = kvm_regs {
            rip,
            rdi: to,
            rsi: from,
            rcx,
            ..Default::default()
        };
        self.vcpu.borrow_mut().run(space, &self.tables, &mut regs)
    }
}

impl Cpu for Copier<'_> {
    type Platform = PageTables;

    fn platform(&self) -> PageTables {
        self.tables.clone()
    }

    fn load(&mut self, space: &AddressSpace, address: Address, bytes: &mut [u8]) -> io::Result<()> {
        for (part, at) in bytes
            .chunks_mut(Self::MOST)
            .zip((address.get()..).step_by(Self::MOST))
        {
            self.copy(space, FIXED + BUFFER.start, at, part.len())?;
            self.vcpu.borrow().memory.own().read(BUFFER.start, part);
        }
        Ok(())
    }

    fn store(&mut self, space: &AddressSpace, address: Address, bytes: &[u8]) -> io::Result<()> {
        for (part, at) in bytes
            .chunks(Self::MOST)
            .zip((address.get()..).step_by(Self::MOST))
        {
            self.vcpu.borrow().memory.own().write(BUFFER.start, part);
            self.copy(space, at, FIXED + BUFFER.start, part.len())?;
        }
        Ok(())
    }
}
