//! What an embedder can see of an address space's mappings.

use std::ops::Range;

use super::{Address, Protection};

/// One mapping, as a line of `/proc/self/maps` tells of it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[doc(alias = "vm_area_struct")]
pub struct Region {
    pub(super) range: Range<Address>,
    pub(super) protection: Protection,
    pub(super) shared: bool,
    pub(super) device: bool,
    pub(super) file: Option<(u64, u64)>,
}

impl Region {
    /// Where it is, in whole pages.
    pub fn range(&self) -> Range<Address> {
        self.range.clone()
    }

    /// What the guest asked to be able to do to it.
    pub fn protection(&self) -> Protection {
        self.protection
    }

    /// Whether its stores reach a file, a device or a child.
    pub fn is_shared(&self) -> bool {
        self.shared
    }

    /// Whether it shows a driver's memory.
    pub fn is_device(&self) -> bool {
        self.device
    }

    /// The [`id`](super::MemoryFile::id) of its file, and the offset there of its first byte.
    /// Shared anonymous memory has a file too, and so does each mapping of a driver's.
    pub fn file(&self) -> Option<(u64, u64)> {
        self.file
    }
}
