//! Mappings of files.
//!
//! A file of the sandbox's own is made of the manager's frames, so it is mapped as it is. A private
//! mapping of a host's file shows a copy, which the manager makes page by page. A shared one is the host's own, as a driver's queue is:
//! it is live, and cannot be pinned.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use pinfork_mm::manager::{Address, Manager, Mapping, MemoryFile, Protection, Region, Remap};

use super::segments::Segment;
use super::{MapRequest, Memory};
use crate::kernel::Kernel;
use crate::kernel::abi::Status;
use crate::kernel::errno::{Errno, Result, require};
use crate::kernel::file::{Mappable, OpenFile};

/// A file's device and inode, its size, and when it last changed.
type Version = ((u64, u64), u64, i64, i64);

/// The copies that are mapped anywhere, so that processes share a library.
#[derive(Default)]
pub(in crate::kernel) struct Copies(Mutex<BTreeMap<Version, Weak<MemoryFile>>>);

impl Copies {
    /// A file that guests can write may change twice in one tick of its clock, so it is not shared.
    fn get(
        &self,
        manager: &Manager,
        source: &OwnedFd,
        status: &Status,
        can_change: bool,
    ) -> Result<Arc<MemoryFile>> {
        let version = (
            status.identity(),
            status.size,
            status.changed.seconds,
            status.changed.nanoseconds,
        );
        let mut copies = self.0.lock();
        if let Some(copy) = copies
            .get(&version)
            .and_then(Weak::upgrade)
            .filter(|_| !can_change)
        {
            return Ok(copy);
        }
        let copy = Arc::new(manager.file_from_host(source.try_clone()?.into())?);
        copies.retain(|_, copy| copy.strong_count() > 0);
        copies.insert(version, Arc::downgrade(&copy));
        Ok(copy)
    }
}

/// What the sentry knows of a file that an address space maps.
#[derive(Clone, Default)]
pub(super) struct MappedFile {
    pub(super) name: PathBuf,
    pub(super) identity: (u64, u64),
    /// Whether any shared mapping of it has come from a descriptor that can write.
    pub(super) is_writable: bool,
    pub(super) keeps: Keeps,
}

/// What lasts as long as a file is mapped.
#[derive(Clone, Default)]
pub(super) enum Keeps {
    #[default]
    Nothing,
    Copy(#[expect(dead_code, reason = "it is only kept, for `Copies`")] Arc<MemoryFile>),
    Segment(Arc<Segment>),
    HostFile(Arc<OwnedFd>),
}

fn file_id(region: &Region) -> Option<u64> {
    region.file().map(|(id, _)| id)
}

impl Memory {
    pub(in crate::kernel) fn map_file(
        &self,
        kernel: &Kernel,
        open: &OpenFile,
        request: MapRequest,
    ) -> Result<Address> {
        let mappable = open.file.mappable(&request)?;
        let wants_stores = request.is_shared && request.protection.contains(Protection::WRITE);
        require(
            open.can_read() && (open.can_write() || !wants_stores),
            Errno::EACCES,
        )?;
        let status = open.file.status()?;
        let mut file = MappedFile {
            name: open.name(),
            identity: status.identity(),
            is_writable: open.can_write(),
            keeps: Keeps::Nothing,
        };
        let MapRequest {
            placement,
            len,
            protection,
            is_shared,
            offset,
        } = request;
        let map_device = |host| {
            Ok(self
                .space()
                .map_device(placement, len, protection, host, offset)?)
        };
        match mappable {
            Mappable::Zeros => self.map_zeros(request),
            Mappable::Frames(frames) => self.map_frames(&frames, request, file),
            Mappable::HugeFrames(frames) => {
                self.map_huge(request, |request| self.map_frames(&frames, request, file))
            }
            Mappable::Device(host) => self.map_noted(file, || map_device(host)),
            Mappable::Host { fd, .. } if is_shared => {
                file.keeps = Keeps::HostFile(Arc::clone(&fd));
                self.map_noted(file, || map_device(fd))
            }
            Mappable::Host { fd, can_change } => {
                let copy =
                    kernel
                        .copies
                        .get(kernel.embedding.manager(), &fd, &status, can_change)?;
                file.keeps = Keeps::Copy(Arc::clone(&copy));
                self.map_frames(&copy, request, file)
            }
        }
    }

    pub(super) fn map_frames(
        &self,
        frames: &MemoryFile,
        request: MapRequest,
        file: MappedFile,
    ) -> Result<Address> {
        let mapping = if request.is_shared {
            Mapping::SharedFile(frames, request.offset)
        } else {
            Mapping::PrivateFile(frames, request.offset)
        };
        self.map_noted(file, || self.map(request, mapping))
    }

    fn map_noted(
        &self,
        mut file: MappedFile,
        map: impl FnOnce() -> Result<Address>,
    ) -> Result<Address> {
        let mut files = self.files.lock();
        let address = map()?;
        if let Some(id) = self.space().region_at(address)?.as_ref().and_then(file_id) {
            file.is_writable |= files.get(&id).is_some_and(|known| known.is_writable);
            let is_new = files.insert(id, file).is_none();
            // A mapping can also go by being mapped over.
            if is_new && files.len().is_power_of_two() {
                self.forget_unmapped(&mut files)?;
            }
        }
        Ok(address)
    }

    fn forget_unmapped(&self, files: &mut BTreeMap<u64, MappedFile>) -> Result<()> {
        let mapped: BTreeSet<u64> = self.space().regions()?.iter().filter_map(file_id).collect();
        files.retain(|id, _| mapped.contains(id));
        Ok(())
    }

    pub(super) fn unmap(&self, address: Address, len: u64) -> Result<()> {
        if !self
            .regions_from(address.get(), len)
            .any(|region| region.file().is_some())
        {
            return Ok(self.space().unmap(address, len)?);
        }
        let mut files = self.files.lock();
        self.space().unmap(address, len)?;
        self.forget_unmapped(&mut files)
    }

    pub(super) fn remap(&self, address: Address, old_len: u64, new_len: u64, how: Remap) -> Result {
        // A fork must not come between the stub and the manager, if this is a device.
        let _files = self.files.lock();
        Ok(self.space().remap(address, old_len, new_len, how)?.get())
    }

    pub(super) fn mapped_file(&self, region: &Region) -> Option<MappedFile> {
        self.files.lock().get(&file_id(region)?).cloned()
    }

    /// The name, the device and the inode of what `region` shows.
    pub(in crate::kernel) fn describe(&self, region: &Region) -> Option<(PathBuf, (u64, u64))> {
        self.mapped_file(region)
            .map(|file| (file.name, file.identity))
    }

    /// `EACCES` if a range has a shared mapping of a file that was only opened for reading.
    pub(super) fn check_writable(&self, address: u64, len: u64) -> Result<()> {
        let mut shared = self.regions_from(address, len).filter(Region::is_shared);
        let is_writable = |region| {
            self.mapped_file(&region)
                .is_none_or(|file| file.is_writable)
        };
        require(shared.all(is_writable), Errno::EACCES)
    }

    /// Writes the host's files that a range maps to their disk. A driver's file has none.
    pub(super) fn sync(&self, address: u64, len: u64) -> Result<()> {
        for region in self.regions_from(address, len).filter(Region::is_device) {
            match self.mapped_file(&region).map(|file| file.keeps) {
                Some(Keeps::HostFile(fd)) => rustix::fs::fdatasync(fd)?,
                _ => return Err(Errno::EINVAL),
            }
        }
        Ok(())
    }
}
