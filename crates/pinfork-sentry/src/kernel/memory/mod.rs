//! A guest's memory: Linux's calls and the CPU's faults in, the manager's answers out.

mod calls;
mod fault;
mod files;
mod futex;
mod segments;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use pinfork_mm::manager::{Address, AddressSpace, Placement, Protection, Region};

use super::Kernel;
use super::errno::{Errno, Result};
use super::process::Program;
use crate::embedding::Guest;
use crate::stub::Stub;
pub(super) use fault::StoreGuess;
pub(super) use files::Copies;
use files::MappedFile;
pub(super) use futex::Futexes;
pub(super) use segments::Segments;

/// The arguments of `mmap`, checked.
#[derive(Clone, Copy)]
pub(crate) struct MapRequest {
    pub(crate) placement: Placement,
    pub(crate) len: u64,
    pub(crate) protection: Protection,
    pub(crate) is_shared: bool,
    pub(crate) offset: u64,
}

/// An address space, which threads and the child of a `vfork` share.
pub(crate) struct Memory {
    pub(crate) guest: Guest,
    pub(super) stub: Stub,
    /// From the end of the program to the break.
    heap: Mutex<Range<u64>>,
    /// By the manager's id for each.
    files: Mutex<BTreeMap<u64, MappedFile>>,
    program: OnceLock<Arc<Program>>,
}

impl Memory {
    pub(super) fn new(kernel: &Kernel) -> Result<Self> {
        let (guest, stub) = kernel.embedding.spawn()?;
        Ok(Self {
            guest,
            stub,
            heap: Mutex::default(),
            files: Mutex::default(),
            program: OnceLock::new(),
        })
    }

    pub(super) fn fork(&self, kernel: &Kernel) -> Result<Self> {
        // No other thread moves the break, or maps a file, between the stub's fork and the manager's.
        let (heap, files) = (self.heap.lock(), self.files.lock());
        let (guest, stub) = kernel.embedding.fork(&self.guest, &self.stub)?;
        Ok(Self {
            guest,
            stub,
            heap: Mutex::new(heap.clone()),
            files: Mutex::new(files.clone()),
            program: self.program.clone(),
        })
    }

    pub(crate) fn space(&self) -> &AddressSpace {
        self.guest.space()
    }

    pub(super) fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        Ok(self.space().write(Address::new(address), bytes)?)
    }

    pub(super) fn start_heap(&self, address: u64) {
        *self.heap.lock() = address..address;
    }

    pub(super) fn heap(&self) -> Range<u64> {
        self.heap.lock().clone()
    }

    pub(super) fn set_program(&self, program: Program) {
        let _ = self.program.set(Arc::new(program));
    }

    pub(super) fn program(&self) -> Result<&Arc<Program>> {
        self.program.get().ok_or(Errno::ESRCH)
    }

    /// The regions from `address` on that hold any of `len` bytes, up to the first hole.
    fn regions_from(&self, address: u64, len: u64) -> impl Iterator<Item = Region> {
        let end = address.saturating_add(len);
        let at = move |address: Address| {
            let region = (address.get() < end).then(|| self.space().region_at(address));
            region?.ok()?
        };
        std::iter::successors(at(Address::new(address)), move |region| {
            at(region.range().end)
        })
    }

    /// How many of `len` bytes at `address` come before the first that does not allow `access`.
    pub(super) fn accessible_len(&self, address: u64, len: u64, access: Protection) -> u64 {
        let allows = |region: &Region| {
            let protection = region.protection();
            protection.contains(access)
                || access == Protection::READ && protection.contains(Protection::WRITE)
        };
        let last = self.regions_from(address, len).take_while(allows).last();
        last.map_or(0, |region| (region.range().end.get() - address).min(len))
    }
}
