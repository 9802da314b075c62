//! A CPU in software that faults as real ones do.

use std::io;
use std::ops::Range;
use std::sync::{Arc, PoisonError};

use rangemap::RangeMap;

use crate::manager::error::Result;
use crate::manager::sync::{Mutex, MutexGuard};
use crate::manager::{
    Address, AddressSpace, Cpu, DeviceMapping, DevicePlatform, Error, Fault, Manager, PAGE_SIZE,
    Platform, Protection,
};

/// An access that still faults after this many tries never will succeed.
const MAX_FAULTS: usize = 16;

/// For each mapped address, the distance to its byte of the memfd, and its protection.
#[derive(Clone, Debug, Default)]
pub(super) struct PageTables(Arc<Mutex<RangeMap<u64, (u64, Protection)>>>);

impl PageTables {
    fn entries(&self) -> MutexGuard<'_, RangeMap<u64, (u64, Protection)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Platform for PageTables {
    fn map(
        &mut self,
        range: Range<Address>,
        offset: u64,
        protection: Protection,
    ) -> io::Result<()> {
        let distance = offset.wrapping_sub(range.start.get());
        self.entries()
            .insert(range.start.get()..range.end.get(), (distance, protection));
        Ok(())
    }

    fn unmap(&mut self, range: Range<Address>) -> io::Result<()> {
        self.entries().remove(range.start.get()..range.end.get());
        Ok(())
    }

    fn clear(&mut self) {
        self.entries().clear();
    }

    fn protect(&mut self, range: Range<Address>, protection: Protection) -> io::Result<()> {
        let (mut entries, range) = (self.entries(), range.start.get()..range.end.get());
        let old: Vec<_> = entries
            .overlapping(&range)
            .map(|(run, entry)| (run.clone(), entry.0))
            .collect();
        for (run, distance) in old {
            entries.insert(
                run.start.max(range.start)..run.end.min(range.end),
                (distance, protection),
            );
        }
        Ok(())
    }

    fn devices(&mut self) -> Option<&mut dyn DevicePlatform> {
        Some(self)
    }
}

/// Nothing here loads from a device, so its pages are left out.
impl DevicePlatform for PageTables {
    fn map_device(&mut self, _: &DeviceMapping<'_>) -> io::Result<()> {
        Ok(())
    }

    fn move_device(&mut self, _: Range<Address>, _: Address) -> io::Result<()> {
        Ok(())
    }

    fn inherit(&mut self, _: &[DeviceMapping<'_>]) -> io::Result<()> {
        Ok(())
    }

    fn clear_range(&mut self, range: Range<Address>) {
        self.entries().remove(range.start.get()..range.end.get());
    }
}

/// A CPU that goes through [`PageTables`].
#[derive(Debug)]
pub(super) struct SoftwareCpu {
    tables: PageTables,
    manager: Manager,
}

impl SoftwareCpu {
    pub(super) fn new(manager: &Manager) -> Self {
        Self {
            tables: PageTables::default(),
            manager: manager.clone(),
        }
    }

    fn read(&self, space: &AddressSpace, address: Address, bytes: &mut [u8]) -> Result<()> {
        let memory = self.manager.shared().memory()?;
        in_pages(address, bytes.len()).try_for_each(|(at, part)| {
            self.touch(space, at, Fault::Read, |offset| {
                memory.read(offset, &mut bytes[part])
            })
        })
    }

    fn write(&self, space: &AddressSpace, address: Address, bytes: &[u8]) -> Result<()> {
        let memory = self.manager.shared().memory()?;
        in_pages(address, bytes.len()).try_for_each(|(at, part)| {
            self.touch(space, at, Fault::Write, |offset| {
                memory.write(offset, &bytes[part])
            })
        })
    }

    /// Calls `transfer` with the place of `address` in the memfd. The page tables stay locked
    /// meanwhile, as a TLB shootdown waits for an access that is under way.
    fn touch(
        &self,
        space: &AddressSpace,
        address: Address,
        fault: Fault,
        transfer: impl FnOnce(u64) -> io::Result<()>,
    ) -> Result<()> {
        for _ in 0..MAX_FAULTS {
            let entries = self.tables.entries();
            if let Some((distance, protection)) = entries.get(&address.get())
                && protection.contains(fault.needs())
            {
                return transfer((address + *distance).get()).map_err(Error::host("reach a frame"));
            }
            drop(entries);
            space.fault(address, fault)?;
        }
        Err(Error::Protected(address))
    }
}

impl Cpu for SoftwareCpu {
    type Platform = PageTables;

    fn platform(&self) -> PageTables {
        self.tables.clone()
    }

    fn load(&mut self, space: &AddressSpace, address: Address, bytes: &mut [u8]) -> io::Result<()> {
        Ok(self.read(space, address, bytes)?)
    }

    fn store(&mut self, space: &AddressSpace, address: Address, bytes: &[u8]) -> io::Result<()> {
        Ok(self.write(space, address, bytes)?)
    }
}

/// An address space with a software CPU that runs on it.
#[derive(Debug)]
pub(super) struct Process {
    pub(super) space: AddressSpace,
    cpu: SoftwareCpu,
}

impl Process {
    pub(super) fn new(manager: &Manager) -> Result<Self> {
        let cpu = SoftwareCpu::new(manager);
        let space = manager.address_space(cpu.tables.clone())?;
        Ok(Self { space, cpu })
    }

    pub(super) fn fork(&self) -> Result<Self> {
        let cpu = SoftwareCpu::new(&self.cpu.manager);
        let space = self.space.fork(cpu.tables.clone())?;
        Ok(Self { space, cpu })
    }

    pub(super) fn load(&self, address: Address, bytes: &mut [u8]) -> Result<()> {
        self.cpu.read(&self.space, address, bytes)
    }

    pub(super) fn store(&self, address: Address, bytes: &[u8]) -> Result<()> {
        self.cpu.write(&self.space, address, bytes)
    }
}

/// Cuts an access at page boundaries, into addresses and parts of the buffer.
fn in_pages(address: Address, len: usize) -> impl Iterator<Item = (Address, Range<usize>)> {
    let mut done = 0;
    std::iter::from_fn(move || {
        let (start, at) = (done, address + done as u64);
        let room = usize::try_from(PAGE_SIZE - at.get() % PAGE_SIZE).ok()?;
        done = len.min(start + room);
        (start < len).then_some((at, start..done))
    })
}
