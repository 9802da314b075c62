//! The guest's physical memory: the sentry's own pages from 0, and then the manager's frames.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::Result;
use kvm_ioctls::{Kvm, VcpuFd};
use pinfork_sandbox::manager::{Manager, PAGE_SIZE};

use crate::sys::{Mapping, Vm};

/// The virtual address of the sentry's first pages in every address space. Guests stay below it.
pub(crate) const FIXED: u64 = 1 << 39;

/// Those pages, by their physical addresses.
pub(crate) const DESCRIPTORS: u64 = 0;
pub(crate) const HANDLERS: u64 = PAGE_SIZE;
pub(crate) const COPY_ROUTINE: u64 = 2 * PAGE_SIZE;
pub(crate) const BUFFER: Range<u64> = 3 * PAGE_SIZE..256 * PAGE_SIZE;

/// The rest of the sentry's memory is for page tables.
const OWN_SIZE: u64 = 1 << 28;

/// The physical address of the first frame, clear of the devices that a PC has below 4 GiB.
pub(crate) const FRAMES: u64 = 1 << 32;

pub(crate) struct PhysicalMemory {
    vm: Vm,
    next_table: AtomicU64,
}

impl PhysicalMemory {
    pub(crate) fn new(kvm: &Kvm, manager: &Manager) -> Result<Self> {
        let file = File::from(manager.frames()?.try_clone_to_owned()?);
        let frames = Mapping::new(file.metadata()?.len(), Some(&file))?;
        Ok(Self {
            vm: Vm::new(kvm, [(0, Mapping::new(OWN_SIZE, None)?), (FRAMES, frames)])?,
            next_table: AtomicU64::new(BUFFER.end),
        })
    }

    pub(crate) fn create_vcpu(&self) -> io::Result<VcpuFd> {
        self.vm.create_vcpu()
    }

    pub(crate) fn own(&self) -> &Mapping {
        self.vm.slot(0)
    }

    /// A page of zeros. None is used twice: without nested paging, KVM would remember its old entries.
    pub(crate) fn new_table(&self) -> io::Result<u64> {
        let table = self.next_table.fetch_add(PAGE_SIZE, Ordering::Relaxed);
        (table < OWN_SIZE)
            .then_some(table)
            .ok_or(io::ErrorKind::OutOfMemory.into())
    }

    /// Takes these frames out of every vCPU's TLB before it returns.
    ///
    /// KVM has no call for that, and does not see the host write to page tables. But when the host
    /// drops its own mapping of a frame, KVM drops its shadow entries and interrupts the vCPUs.
    pub(crate) fn flush_tlb(&self, frames: Range<u64>) {
        self.vm
            .slot(1)
            .drop_entries(frames.start - FRAMES..frames.end - FRAMES);
    }
}
