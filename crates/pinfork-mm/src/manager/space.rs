//! The calls that a guest's process makes on its memory.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Instant;

use super::error::Result;
use super::shared::Shared;
use super::state::{Contents, Context, DeviceFile, SpaceId};
use super::{
    Address, Advice, Fault, Mapping, PAGE_SIZE, Pin, Placement, Platform, Protection, Remap,
};
use crate::Access;

/// One process's memory. Dropping it is the process's exit.
///
/// Arguments are the guest's, unchecked: lengths are rounded up to whole pages, and what Linux
/// would refuse gets Linux's [`errno`](super::Error::errno). Any thread may call any method.
#[derive(Debug)]
pub struct AddressSpace {
    shared: Arc<Shared>,
    id: SpaceId,
}

impl AddressSpace {
    pub(super) fn new(shared: &Arc<Shared>, id: SpaceId) -> Self {
        Self {
            shared: Arc::clone(shared),
            id,
        }
    }

    /// Makes a call with the lock held.
    fn with<T>(&self, call: impl FnOnce(&mut Context<'_>) -> Result<T>) -> Result<T> {
        let mut state = self.shared.lock()?;
        let mut context = state.space(self.id);
        let (result, released) = (call(&mut context), context.take_released());
        drop(state);
        drop(released);
        result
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
                Some((file.id_in(&self.shared)?, offset))
            }
        };
        let shared = matches!(mapping, Mapping::Shared | Mapping::SharedFile(..));
        self.with(|space| space.map(placement, len, protection, Contents { file, shared }))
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
        self.shared
            .lock()?
            .space(self.id)
            .protect(address, len, protection)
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
        self.shared.lock()?.advise(self.id, address, len, advice)
    }

    /// Handles a page fault: has the [`Platform`] map the page, so that the guest can try again.
    ///
    /// An error with a [`signal`](super::Error::signal) is the guest's doing. Any other means that
    /// there is no memory for it, which is where Linux would kill a process.
    pub fn fault(&self, address: Address, fault: Fault) -> Result<()> {
        self.shared.lock()?.space(self.id).fault(address, fault)
    }

    /// Copies guest memory out. If an address is bad, the bytes before it have been read.
    #[doc(alias = "copy_from_user")]
    pub fn read(&self, address: Address, bytes: &mut [u8]) -> Result<()> {
        self.shared.lock()?.space(self.id).read(address, bytes)
    }

    /// Copies into guest memory. If an address is bad, the bytes before it have been written.
    #[doc(alias = "copy_to_user")]
    pub fn write(&self, address: Address, bytes: &[u8]) -> Result<()> {
        self.shared.lock()?.space(self.id).write(address, bytes)
    }

    /// Pins the pages that hold a range, which may be unaligned and may overlap other pins.
    ///
    /// Private pages are unshared first, even for [`Access::ReadOnly`]. Every pin is charged in
    /// full to the [memlock limit](Self::set_memlock_limit) until it is dropped. As on Linux, no
    /// bytes are `EINVAL` at the start of a page, and elsewhere pin that page.
    #[doc(alias = "ib_umem_get", alias = "pin_user_pages")]
    pub fn pin(&self, address: Address, len: u64, access: Access) -> Result<Pin> {
        let table = self.shared.lock()?.pin(self.id, address, len, access)?;
        tracing::trace!(space = self.id.0, %address, len, extents = table.len(), "pinned");
        Ok(Pin::new(&self.shared, self.id, table, address, len, access))
    }

    /// Makes a child that runs on `platform`, which is empty.
    ///
    /// Unpinned private pages become copy-on-write, and the child gets a copy of the pinned ones.
    /// If there is no memory for that, the fork fails and the parent is as it was.
    pub fn fork(&self, platform: impl Platform) -> Result<Self> {
        let (started, mut platform) = (Instant::now(), Box::new(platform));
        let forked = self.shared.lock().and_then(|mut state| {
            let fork = state.prepare_fork(self.id, &mut *platform)?;
            Ok((state, fork))
        });
        let (mut state, fork) = forked
            .inspect_err(|error| tracing::debug!(parent = self.id.0, %error, "fork failed"))?;
        let child = state.add_space(platform);
        let cost = state.commit_fork(fork, self.id, child);
        drop(state);
        tracing::debug!(
            parent = self.id.0,
            child = child.0,
            shared_bytes = cost.shared * PAGE_SIZE,
            copied_bytes = cost.copied * PAGE_SIZE,
            from_reserve_bytes = cost.from_reserve * PAGE_SIZE,
            extents = cost.extents,
            elapsed = ?started.elapsed(),
            "forked"
        );
        Ok(Self::new(&self.shared, child))
    }

    /// Limits the bytes pinned from here. `None` is no limit, as with `CAP_IPC_LOCK`.
    ///
    /// Existing pins stay. A child inherits the limit, and starts with nothing charged.
    #[doc(alias = "RLIMIT_MEMLOCK")]
    pub fn set_memlock_limit(&self, bytes: Option<u64>) -> Result<()> {
        self.shared.lock()?.space(self.id).set_memlock_limit(bytes);
        Ok(())
    }

    /// Limits the bytes of pinned pages that a fork from here may copy. Past it the fork fails as
    /// it does when memory runs out. `None`, which a child starts with, is no limit.
    pub fn set_fork_copy_limit(&self, bytes: Option<u64>) -> Result<()> {
        self.shared
            .lock()?
            .space(self.id)
            .set_fork_copy_limit(bytes);
        Ok(())
    }

    /// The bytes charged to the memlock limit.
    #[doc(alias = "VmPin")]
    pub fn pinned_bytes(&self) -> Result<u64> {
        Ok(self.shared.lock()?.space(self.id).pinned_bytes())
    }
}

impl Drop for AddressSpace {
    fn drop(&mut self) {
        let platform = self
            .shared
            .lock()
            .map(|mut state| state.remove_space(self.id));
        drop(platform);
    }
}
