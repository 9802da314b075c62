//! The calls that a guest's process makes on its memory.

use std::fmt;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Instant;

use super::error::Result;
use super::shared::Shared;
use super::state::{Context, DeviceFile, Space, SpaceId};
use super::sync::Mutex;
use super::{
    Address, Advice, Fault, Mapping, PAGE_SIZE, Pin, Placement, Platform, Protection, Region, Remap,
};
use crate::Access;

/// One process's memory. Dropping it is the process's exit.
///
/// Arguments are the guest's, unchecked: lengths are rounded up to whole pages, and what Linux
/// would refuse gets Linux's [`errno`](super::Error::errno). Any thread may call any method.
pub struct AddressSpace {
    /// The manager's list has it too, so it is never dropped in a forked child of the embedder.
    space: Arc<Mutex<Space>>,
    id: SpaceId,
    shared: Arc<Shared>,
}

impl AddressSpace {
    pub(super) fn new(shared: &Arc<Shared>, platform: Box<dyn Platform>) -> Result<Self> {
        let (id, space) = shared.state()?.add_space(platform)?;
        let shared = Arc::clone(shared);
        Ok(Self { space, id, shared })
    }

    /// Makes a call with the lock held.
    fn with<T>(&self, call: impl FnOnce(&mut Context<'_>) -> Result<T>) -> Result<T> {
        self.shared.state()?.enter(&self.space, call)
    }

    /// Maps `len` bytes and returns their address. Frames come when pages are first touched.
    #[doc(alias = "mmap")]
    pub fn map(
        &self,
        placement: Placement,
        len: u64,
        protection: Protection,
        mapping: Mapping<'_>,
    ) -> Result<Address> {
        let file = match mapping {
            Mapping::Private | Mapping::Shared => None,
            Mapping::PrivateFile(file, offset) | Mapping::SharedFile(file, offset) => {
                Some((file.file_of(&self.shared)?, offset))
            }
        };
        let shared = matches!(mapping, Mapping::Shared | Mapping::SharedFile(..));
        self.with(|space| space.map(placement, len, protection, file, shared))
    }

    /// Maps `len` bytes of a driver's `file` from `offset`, shared, and returns their address.
    ///
    /// The [`DevicePlatform`](super::DevicePlatform) maps them at once, and the driver's refusal is
    /// the guest's errno. They can be protected, moved, cut and inherited, but not grown, discarded
    /// or pinned. `file` is kept until no address space shows any of them, and is then dropped with
    /// no lock held, so it may own the [`Pin`]s that the driver keeps as long.
    #[doc(alias = "mmap")]
    pub fn map_device(
        &self,
        placement: Placement,
        len: u64,
        protection: Protection,
        file: Arc<dyn AsFd + Send + Sync>,
        offset: u64,
    ) -> Result<Address> {
        let file = DeviceFile(file);
        self.with(|space| space.map_device(placement, len, protection, &file, offset))
    }

    /// Unmaps whatever is in a range. Pins keep their frames.
    #[doc(alias = "munmap")]
    pub fn unmap(&self, address: Address, len: u64) -> Result<()> {
        self.with(|space| space.unmap(address, len))
    }

    /// Changes what the CPU may do, up to the first hole. Pins keep the access that they have.
    #[doc(alias = "mprotect")]
    pub fn protect(&self, address: Address, len: u64, protection: Protection) -> Result<()> {
        self.with(|space| space.protect(address, len, protection))
    }

    /// Resizes or moves part of one mapping, and returns its address. Pinned pages go with it.
    #[doc(alias = "mremap")]
    pub fn remap(
        &self,
        address: Address,
        old_len: u64,
        new_len: u64,
        how: Remap,
    ) -> Result<Address> {
        self.with(|space| space.remap(address, old_len, new_len, how))
    }

    /// Applies `advice` to all that is mapped in a range, and then fails if it had a hole.
    #[doc(alias = "madvise")]
    pub fn advise(&self, address: Address, len: u64, advice: Advice) -> Result<()> {
        self.shared
            .state()?
            .advise(&self.space, address, len, advice)
    }

    /// Every mapping, in order of address.
    pub fn regions(&self) -> Result<Vec<Region>> {
        self.with(|space| Ok(space.list_regions()))
    }

    /// The mapping that holds `address`.
    pub fn region_at(&self, address: Address) -> Result<Option<Region>> {
        self.with(|space| Ok(space.region_at(address)))
    }

    /// Handles a page fault: has the [`Platform`] map the page, so that the guest can try again.
    ///
    /// An error with a [`signal`](super::Error::signal) is the guest's doing. Any other means that
    /// there is no memory for it, which is where Linux would kill a process.
    ///
    /// Threads that fault at once have the host allocate and copy in parallel.
    pub fn fault(&self, address: Address, fault: Fault) -> Result<()> {
        self.shared.state()?.fault(&self.space, address, fault)
    }

    /// Copies guest memory out. If an address is bad, the bytes before it have been read.
    #[doc(alias = "copy_from_user")]
    pub fn read(&self, address: Address, bytes: &mut [u8]) -> Result<()> {
        self.with(|space| space.read(address, bytes))
    }

    /// Copies into guest memory. If an address is bad, the bytes before it have been written.
    #[doc(alias = "copy_to_user")]
    pub fn write(&self, address: Address, bytes: &[u8]) -> Result<()> {
        self.with(|space| space.write(address, bytes))
    }

    /// Pins the pages that hold a range, which may be unaligned and may overlap other pins.
    ///
    /// Private pages are unshared first, even for [`Access::ReadOnly`]. Every pin is charged in
    /// full to the [memlock limit](Self::set_memlock_limit) until it is dropped. As on Linux, no
    /// bytes are `EINVAL` at the start of a page, and elsewhere pin that page. A pin whose frames
    /// are too scattered for it to have a [host address](Pin::host_address) is `ENOMEM`.
    #[doc(alias = "ib_umem_get", alias = "pin_user_pages")]
    pub fn pin(&self, address: Address, len: u64, access: Access) -> Result<Pin> {
        let hold = self.with(|space| space.pin(address, len, access))?;
        tracing::trace!(space = self.id.0, %address, len, extents = hold.table.len(), "pinned");
        Ok(Pin::new(&self.shared, hold, address, len, access))
    }

    /// Makes a child that runs on `platform`, which is empty.
    ///
    /// Unpinned private pages become copy-on-write, and the child gets a copy of the pinned ones.
    /// If there is no memory for that, the fork fails and the parent is as it was. Other
    /// address spaces go on meanwhile.
    pub fn fork(&self, platform: impl Platform) -> Result<Self> {
        let started = Instant::now();
        let forked = Self::new(&self.shared, Box::new(platform)).and_then(|child| {
            let cost = self.with(|parent| child.with(|child| parent.fork(child)))?;
            Ok((child, cost))
        });
        let (child, cost) = forked
            .inspect_err(|error| tracing::debug!(parent = self.id.0, %error, "fork failed"))?;
        tracing::debug!(
            parent = self.id.0,
            child = child.id.0,
            shared_bytes = cost.shared * PAGE_SIZE,
            copied_bytes = cost.copied * PAGE_SIZE,
            from_reserve_bytes = cost.from_reserve * PAGE_SIZE,
            recycled_bytes = cost.recycled * PAGE_SIZE,
            extents = cost.extents,
            elapsed = ?started.elapsed(),
            "forked"
        );
        Ok(child)
    }

    /// Limits the bytes pinned from here. `None` is no limit, as with `CAP_IPC_LOCK`.
    ///
    /// Existing pins stay. A child inherits the limit, and starts with nothing charged.
    #[doc(alias = "RLIMIT_MEMLOCK")]
    pub fn set_memlock_limit(&self, bytes: Option<u64>) -> Result<()> {
        self.with(|context| {
            context.space.memlock_limit = bytes;
            Ok(())
        })
    }

    /// Limits the bytes of pinned pages that a fork from here may copy. Past it the fork fails as
    /// it does when memory runs out. `None`, which a child starts with, is no limit.
    pub fn set_fork_copy_limit(&self, bytes: Option<u64>) -> Result<()> {
        self.with(|context| {
            context.space.fork_copy_limit = bytes;
            Ok(())
        })
    }

    /// The bytes charged to the memlock limit.
    #[doc(alias = "VmPin")]
    pub fn pinned_bytes(&self) -> Result<u64> {
        self.with(|space| Ok(space.pinned_bytes()))
    }
}

impl Drop for AddressSpace {
    fn drop(&mut self) {
        if let Ok(state) = self.shared.state() {
            state.remove_space(self.id, &self.space);
        }
    }
}

impl fmt::Debug for AddressSpace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("AddressSpace").field(&self.id.0).finish()
    }
}
