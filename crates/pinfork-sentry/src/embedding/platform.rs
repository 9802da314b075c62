//! The page tables that the manager fills: the mappings of a stub.
//!
//! The manager calls from any thread, while the guest's threads run. The host does not return from
//! `munmap` or `mprotect` until no CPU has the old access, which is all that the manager asks.

use std::io;
use std::ops::Range;

use clap::ValueEnum;
use pinfork_sandbox::manager::{Address, DeviceMapping, DevicePlatform, Platform, Protection};

use crate::stub::{GUEST_ADDRESSES, Stub, span};

/// A mistake that a platform can make, for the test that the experiment finds each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum PlantedBug {
    /// `protect` does nothing.
    NoWriteProtection,
    /// `unmap` does nothing.
    NoUnmap,
    /// `map` allows stores to every page.
    AlwaysWritable,
    /// A child keeps the frames that its stub was forked with.
    ChildKeepsFrames,
}

/// The machine that guests run on.
pub(crate) struct Stubs {
    /// It has nothing mapped, and runs no guest.
    pub(super) first: Stub,
    pub(super) planted_bug: Option<PlantedBug>,
}

pub(crate) struct PageTables {
    stub: Stub,
    planted_bug: Option<PlantedBug>,
}

impl PageTables {
    pub(super) fn new(machine: &Stubs, stub: &Stub) -> Self {
        Self {
            stub: stub.clone(),
            planted_bug: machine.planted_bug,
        }
    }

    fn has(&self, bug: PlantedBug) -> bool {
        self.planted_bug == Some(bug)
    }
}

impl Platform for PageTables {
    fn map(
        &mut self,
        range: Range<Address>,
        offset: u64,
        mut protection: Protection,
    ) -> io::Result<()> {
        if self.has(PlantedBug::AlwaysWritable) {
            protection = protection | Protection::WRITE;
        }
        self.stub.map_frames(&range, protection, offset)
    }

    fn unmap(&mut self, range: Range<Address>) -> io::Result<()> {
        if self.has(PlantedBug::NoUnmap) {
            return Ok(());
        }
        self.stub.unmap(&range)
    }

    fn clear(&mut self) {
        self.clear_range(GUEST_ADDRESSES);
    }

    fn protect(&mut self, range: Range<Address>, protection: Protection) -> io::Result<()> {
        if self.has(PlantedBug::NoWriteProtection) && !protection.contains(Protection::WRITE) {
            return Ok(());
        }
        self.stub.protect(&range, protection)
    }

    fn devices(&mut self) -> Option<&mut dyn DevicePlatform> {
        Some(self)
    }
}

impl DevicePlatform for PageTables {
    fn map_device(&mut self, mapping: &DeviceMapping<'_>) -> io::Result<()> {
        self.stub.map_file(
            &mapping.range(),
            mapping.protection(),
            mapping.file(),
            mapping.offset(),
        )
    }

    fn move_device(&mut self, from: Range<Address>, to: Address) -> io::Result<()> {
        let [start, len] = span(&from);
        self.stub.move_mapping(start, len, to.get())
    }

    /// A stub that has any `mappings` is a fork of its parent's, so the parent's frames have to go.
    fn inherit(&mut self, mappings: &[DeviceMapping<'_>]) -> io::Result<()> {
        if self.has(PlantedBug::ChildKeepsFrames) {
            return Ok(());
        }
        let end = GUEST_ADDRESSES.end..GUEST_ADDRESSES.end;
        let mut gap_start = GUEST_ADDRESSES.start;
        for kept in mappings.iter().map(DeviceMapping::range).chain([end]) {
            if gap_start < kept.start {
                self.stub.unmap(&(gap_start..kept.start))?;
            }
            gap_start = kept.end;
        }
        Ok(())
    }

    fn clear_range(&mut self, range: Range<Address>) {
        if self.stub.unmap(&range).is_err() {
            self.stub.kill();
        }
    }

    fn read_device(&mut self, address: Address, bytes: &mut [u8]) -> io::Result<()> {
        self.stub.read(address.get(), bytes)
    }

    fn write_device(&mut self, address: Address, bytes: &[u8]) -> io::Result<()> {
        self.stub.write(address.get(), bytes)
    }
}
