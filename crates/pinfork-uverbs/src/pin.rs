//! The memory behind a region or a queue, and what the guest is charged for it.

use pinfork_mm::Access;
use pinfork_provider::Errno;

use crate::abi::PAGE_SIZE;
use crate::limits::{Budget, Charge};
use crate::{Limit, PinMemory, Pinned};

/// Guest memory that is pinned, and counted against the guest's limit.
#[derive(Debug)]
pub(crate) struct Pin {
    _pinned: Pinned,
    _charge: Charge,
    pub(crate) access: Access,
    /// What the driver gets in place of the guest's address.
    pub(crate) host_address: u64,
}

impl Pin {
    /// With the checks of Linux's `ib_umem_get`.
    pub(crate) fn new(
        memory: &impl PinMemory,
        budget: &Budget,
        start: u64,
        len: u64,
        access: Access,
    ) -> Result<Self, Errno> {
        let size = whole_pages(start, len).filter(|&size| size > 0);
        let charge = budget.charge(Limit::PinnedBytes, size.ok_or(Errno::EINVAL)?)?;

        // For no bytes at an unaligned address, Linux pins that page.
        let len = len.max(1);
        let pinned = memory.pin(start, len, access)?;
        // The driver pins whole pages. At another offset, the last of them would not be the guest's.
        let host_address = (pinned.address_for(len, access))
            .filter(|address| address % PAGE_SIZE == start % PAGE_SIZE)
            .ok_or(Errno::EFAULT)?;
        Ok(Self {
            _pinned: pinned,
            _charge: charge,
            access,
            host_address,
        })
    }
}

/// The size of the pages that `len` bytes from `start` lie in, unless they wrap around.
pub(crate) fn whole_pages(start: u64, len: u64) -> Option<u64> {
    let end = start
        .checked_add(len)?
        .checked_next_multiple_of(PAGE_SIZE)?;
    Some(end - (start - start % PAGE_SIZE))
}

/// All that must be held for as long as the driver has an object.
#[derive(Debug, Default)]
pub(crate) struct Backing {
    /// A region's memory, or a queue's entries.
    pub(crate) buffer: Option<Pin>,
    /// The page with a queue's doorbell record.
    pub(crate) doorbell: Option<Pin>,
    /// The number of entries, of a queue that the driver resizes only to another number.
    pub(crate) entries: Option<u64>,
    /// For memory that is not the guest's: a queue in the kernel, or a dma-buf.
    pub(crate) charge: Option<Charge>,
    /// The offsets at which the guest can map the kernel's queue.
    pub(crate) mapping_keys: Vec<u64>,
}
