//! What an operator can see of a manager.

use super::PAGE_SIZE;

/// A snapshot of a manager's use of memory, and of what its forks have cost so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    pub(super) allocated: u64,
    pub(super) reserved: u64,
    pub(super) recycled: u64,
    pub(super) pinned: u64,
    pub(super) shared: u64,
    pub(super) copied_at_fork: u64,
    pub(super) copied_on_write: u64,
    pub(super) forks: u64,
    pub(super) extents: u64,
}

impl Counters {
    /// Bytes of frames that an address space, a file or a pin holds.
    pub fn allocated_bytes(&self) -> u64 {
        self.allocated * PAGE_SIZE
    }

    /// Bytes of frames waiting in the [reserve](super::Manager::reserve).
    pub fn reserved_bytes(&self) -> u64 {
        self.reserved * PAGE_SIZE
    }

    /// Bytes of frames that are [kept](super::Options::recycle) for the next fork.
    pub fn recycled_bytes(&self) -> u64 {
        self.recycled * PAGE_SIZE
    }

    /// Bytes of frames under at least one pin.
    pub fn pinned_bytes(&self) -> u64 {
        self.pinned * PAGE_SIZE
    }

    /// Bytes of frames that several address spaces share copy-on-write.
    pub fn shared_bytes(&self) -> u64 {
        self.shared * PAGE_SIZE
    }

    /// Bytes of pinned pages that forks have copied, in all.
    pub fn copied_at_fork_bytes(&self) -> u64 {
        self.copied_at_fork.saturating_mul(PAGE_SIZE)
    }

    /// Bytes that stores and pins have copied to unshare them, in all.
    pub fn copied_on_write_bytes(&self) -> u64 {
        self.copied_on_write.saturating_mul(PAGE_SIZE)
    }

    /// Forks that succeeded.
    pub fn forks(&self) -> u64 {
        self.forks
    }

    /// The records that count against [`Limit::Extents`](super::Limit::Extents).
    pub fn extents(&self) -> u64 {
        self.extents
    }
}
