//! Mappings of a driver's memory. Only the platform has the memory, and cannot get it again.
//!
//! They behave as Linux's `VM_PFNMAP | VM_DONTEXPAND` mappings do, like most cards' queues.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::{fmt, io};

use rangemap::RangeMap;

use super::Context;
use super::cache::Cache;
use super::region::{Region, Window};
use crate::manager::address::{Pages, addresses, intersection, moved_to};
use crate::manager::error::Result;
use crate::manager::{
    Address, DeviceMapping, DevicePlatform, Error, PAGE_SIZE, Placement, Platform, Protection,
};

/// A driver's file, and whatever its proxy keeps alive with it. That can be pins, so the last
/// clone must not be dropped under a lock.
#[derive(Clone)]
pub(in crate::manager) struct DeviceFile(pub(in crate::manager) Arc<dyn AsFd + Send + Sync>);

impl PartialEq for DeviceFile {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for DeviceFile {}

impl fmt::Debug for DeviceFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("DeviceFile")
    }
}

/// The pages of an address space that show a driver's memory.
#[derive(Debug, Default)]
pub(super) struct DevicePages {
    files: RangeMap<u64, DeviceFile>,
    /// Files that lost pages, to be dropped once the lock is released.
    pub(super) released: Vec<DeviceFile>,
}

impl DevicePages {
    pub(super) fn is_empty(&self) -> bool {
        self.files.is_empty()
    }

    pub(super) fn gaps<'a>(&'a self, pages: &'a Pages) -> impl Iterator<Item = Pages> {
        self.files.gaps(pages)
    }

    fn remove(&mut self, pages: Pages) {
        let files = self.files.overlapping(&pages).map(|(_, file)| file.clone());
        self.released.extend(files);
        self.files.remove(pages);
    }
}

fn unsupported() -> Error {
    Error::refused(libc::ENODEV, "the platform cannot show device memory")
}

fn refusal(error: io::Error) -> Error {
    let errno = error.raw_os_error().unwrap_or(libc::ENOMEM);
    Error::refused(errno, "the host refused that change to device memory")
}

fn devices_of(platform: &mut dyn Platform) -> io::Result<&mut dyn DevicePlatform> {
    (platform.devices()).ok_or(io::Error::from_raw_os_error(libc::ENODEV))
}

fn describe<'a>(pages: &Pages, region: &Region, file: &'a DeviceFile) -> DeviceMapping<'a> {
    let first = region.device.map_or(0, |window| window.page(pages.start));
    DeviceMapping {
        range: addresses(pages),
        file: file.0.as_fd(),
        offset: first * PAGE_SIZE,
        protection: region.protection.effective(),
    }
}

impl Cache {
    /// At `vm.max_map_count`, frames make way for device memory.
    fn change_device(
        &mut self,
        change: impl Fn(&mut dyn Platform) -> io::Result<()>,
    ) -> Result<()> {
        let mut changed = change(self.platform());
        if (changed.as_ref()).is_err_and(|error| error.kind() == io::ErrorKind::OutOfMemory) {
            self.clear();
            changed = change(self.platform());
        }
        changed.map_err(refusal)
    }
}

impl Context<'_> {
    pub(in crate::manager) fn map_device(
        &mut self,
        placement: Placement,
        len: u64,
        protection: Protection,
        file: &DeviceFile,
        offset: u64,
    ) -> Result<Address> {
        let pages = self.place_window(placement, len, Some(offset))?;
        if self.space.cache.platform().devices().is_none() {
            return Err(unsupported());
        }
        // A name of its own for each mapping, since Linux never joins two.
        let window = Window::new(self.state.new_file_id(), pages.start, offset / PAGE_SIZE);
        let region = Region {
            device: Some(window),
            ..Region::new(protection, None, true)
        };
        self.allow_replacing(&pages, region)?;
        // Linux too has unmapped what was there by the time that the driver refuses.
        self.unmap_devices(&pages)?;
        self.vacate(pages.clone());
        let (cache, mapping) = (&mut self.space.cache, describe(&pages, &region, file));
        cache.change_device(|platform| devices_of(platform)?.map_device(&mapping))?;
        cache.devices.files.insert(pages.clone(), file.clone());
        self.occupy(pages.clone(), region);
        Ok(Address::of_page(pages.start))
    }

    /// Vacates the device mappings within `pages`, up to the first that the platform cannot.
    pub(super) fn unmap_devices(&mut self, pages: &Pages) -> Result<()> {
        let runs = self.space.cache.devices.files.overlapping(pages);
        let runs: Vec<_> = runs.map(|(run, _)| intersection(run, pages)).collect();
        for run in runs {
            let cache = &mut self.space.cache;
            cache.change_device(|platform| platform.unmap(addresses(&run)))?;
            cache.devices.remove(run.clone());
            self.vacate(run);
        }
        Ok(())
    }

    pub(super) fn protect_device(&mut self, pages: &Pages, protection: Protection) -> Result<()> {
        (self.space.cache)
            .change_device(|platform| platform.protect(addresses(pages), protection.effective()))
    }

    /// Has the platform move `old`, of one mapping, to the vacant pages from `to`.
    pub(super) fn move_device(&mut self, old: &Pages, to: u64) -> Result<()> {
        let cache = &mut self.space.cache;
        cache.change_device(|platform| {
            devices_of(platform)?.move_device(addresses(old), Address::of_page(to))
        })?;
        let files = &mut cache.devices.files;
        if let Some(file) = files.get(&old.start).cloned() {
            files.remove(old.clone());
            files.insert(moved_to(to, old), file);
        }
        Ok(())
    }

    /// Gives a child's platform the device mappings that a fork passes on.
    pub(super) fn pass_on_devices(&self, child: &mut Cache) -> Result<()> {
        let mut mappings = Vec::new();
        for (pages, file) in self.space.cache.devices.files.iter() {
            for (pages, region) in self.space.regions.walk(pages.clone()) {
                if let Some(region) = region.filter(|region| !region.dont_fork) {
                    mappings.push(describe(&pages, &region, file));
                    child.devices.files.insert(pages, file.clone());
                }
            }
        }
        let platform = child.platform();
        if !mappings.is_empty() || platform.devices().is_some() {
            devices_of(platform)
                .and_then(|platform| platform.inherit(&mappings))
                .map_err(Error::host("give a child its parent's device mappings"))?;
        }
        Ok(())
    }

    /// Copies for a system call, which gets `EFAULT` at `address` unless the platform can.
    pub(super) fn reach_device(
        &mut self,
        address: Address,
        copy: impl FnOnce(&mut dyn DevicePlatform) -> io::Result<()>,
    ) -> Result<()> {
        let copied = devices_of(self.space.cache.platform()).and_then(copy);
        copied.map_err(|_| Error::Protected(address))
    }

    /// The access is allowed, so either an `mprotect` has just allowed it or the memory is lost.
    pub(super) fn fault_on_device(&mut self, address: Address, region: &Region) -> Result<()> {
        let page = address.page();
        self.protect_device(&(page..page + 1), region.protection)
            .map_err(|_| Error::PastEnd(address))
    }
}
