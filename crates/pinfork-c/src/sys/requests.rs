//! The features that a kernel may lack, and the experiment's requests for them.

use core::ffi::{c_int, c_void};
use core::ptr;

use pinfork_mm::{Access, Feature, Request as Asked};

/// Any call that copies an address space.
pub const PINFORK_FEATURE_FORK: u32 = 1 << 0;
/// `mprotect`. A request makes the pages writable if `on`, and else read-only.
pub const PINFORK_FEATURE_PROTECT: u32 = 1 << 1;
/// `mremap`. A request moves the pages, which are of one mapping, and sets `address`.
pub const PINFORK_FEATURE_REMAP: u32 = 1 << 2;
/// MAP_SHARED on a file. A request makes one of `contents`, maps it writable, and sets `address`.
pub const PINFORK_FEATURE_SHARED_FILES: u32 = 1 << 3;
/// The same with MAP_PRIVATE.
pub const PINFORK_FEATURE_PRIVATE_FILES: u32 = 1 << 4;
/// A fork that fails when memory runs out. A request leaves a fork of the space the memory for only
/// `len` pages if `on`, and else lifts that limit.
pub const PINFORK_FEATURE_MEMORY_LIMIT: u32 = 1 << 5;
/// `munmap`. Pins keep the pages.
pub const PINFORK_FEATURE_UNMAP: u32 = 1 << 6;
/// `mprotect` with PROT_NONE.
pub const PINFORK_FEATURE_PROTECT_NONE: u32 = 1 << 7;
/// MADV_DONTFORK if `on`, and else MADV_DOFORK.
pub const PINFORK_FEATURE_DONT_FORK: u32 = 1 << 8;
/// MADV_DONTNEED. Pins keep the old pages.
pub const PINFORK_FEATURE_DISCARD: u32 = 1 << 9;
/// MADV_FREE.
pub const PINFORK_FEATURE_FREE_LAZILY: u32 = 1 << 10;
/// `mremap` to `new_len`, with MREMAP_MAYMOVE. A request sets `address`.
pub const PINFORK_FEATURE_GROW: u32 = 1 << 11;
/// `brk`. A request adds `len` bytes to the heap, and sets `address`.
pub const PINFORK_FEATURE_HEAP: u32 = 1 << 12;
/// Mappings of a card's queues. A request maps `len` bytes of anything in the same way, and sets
/// `address`.
pub const PINFORK_FEATURE_DEVICE_MAPPINGS: u32 = 1 << 13;
/// System calls that store to a guest's memory. A request stores `contents` as a `read` would, at
/// an `address` that may be unaligned.
pub const PINFORK_FEATURE_KERNEL_STORES: u32 = 1 << 14;
/// More than one thread. A request has a new thread store `contents`. If `on`, it has that begin a
/// fork instead, and does not wait: the next `fork` of the space waits, and gives that child.
pub const PINFORK_FEATURE_THREADS: u32 = 1 << 15;
/// `vfork`. A request has such a child store `contents`, and exit.
pub const PINFORK_FEATURE_VFORK: u32 = 1 << 16;

/// What the experiment asks of an address space. Each feature says which fields it uses.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Request {
    /// One of `PINFORK_FEATURE_*`.
    pub feature: u32,
    /// 1 or 0.
    pub on: c_int,
    /// Where some whole pages start.
    pub address: u64,
    /// Their length in bytes.
    pub len: usize,
    /// The length that they are to grow to.
    pub new_len: usize,
    /// `len` bytes.
    pub contents: *const c_void,
}

pub(super) fn flag_of(feature: Feature) -> u32 {
    match feature {
        Feature::Fork => PINFORK_FEATURE_FORK,
        Feature::Protect => PINFORK_FEATURE_PROTECT,
        Feature::Remap => PINFORK_FEATURE_REMAP,
        Feature::SharedFiles => PINFORK_FEATURE_SHARED_FILES,
        Feature::PrivateFiles => PINFORK_FEATURE_PRIVATE_FILES,
        Feature::MemoryLimit => PINFORK_FEATURE_MEMORY_LIMIT,
        Feature::Unmap => PINFORK_FEATURE_UNMAP,
        Feature::ProtectNone => PINFORK_FEATURE_PROTECT_NONE,
        Feature::DontFork => PINFORK_FEATURE_DONT_FORK,
        Feature::Discard => PINFORK_FEATURE_DISCARD,
        Feature::FreeLazily => PINFORK_FEATURE_FREE_LAZILY,
        Feature::Grow => PINFORK_FEATURE_GROW,
        Feature::Heap => PINFORK_FEATURE_HEAP,
        Feature::DeviceMappings => PINFORK_FEATURE_DEVICE_MAPPINGS,
        Feature::KernelStores => PINFORK_FEATURE_KERNEL_STORES,
        Feature::Threads => PINFORK_FEATURE_THREADS,
        Feature::Vfork => PINFORK_FEATURE_VFORK,
        // No kernel can declare that it lacks what has no flag, so it would hear 0.
        _ => 0,
    }
}

impl Request {
    /// The same request for C, unless the header has no words for it.
    pub(super) fn new(request: Asked<'_>) -> Option<Self> {
        let (address, len) = match request {
            Asked::Protect { address, len, .. }
            | Asked::ProtectNone { address, len }
            | Asked::Remap { address, len }
            | Asked::Grow { address, len, .. }
            | Asked::Unmap { address, len }
            | Asked::Discard { address, len }
            | Asked::FreeLazily { address, len }
            | Asked::DontFork { address, len }
            | Asked::DoFork { address, len } => (address, len),
            Asked::GrowHeap { len } | Asked::MapDevice { len } => (0, len),
            Asked::MapFile { contents, .. } => (0, contents.len()),
            Asked::Store { address, bytes, .. } => (address, bytes.len()),
            Asked::LimitMemory { pages } => (0, pages.unwrap_or(0)),
            Asked::StartFork => (0, 0),
            _ => return None,
        };
        let is_on = match request {
            Asked::Protect { access, .. } => access == Access::ReadWrite,
            Asked::LimitMemory { pages } => pages.is_some(),
            Asked::DontFork { .. } | Asked::StartFork => true,
            _ => false,
        };
        let new_len = match request {
            Asked::Grow { new_len, .. } => new_len,
            _ => 0,
        };
        let contents = match request {
            Asked::MapFile { contents, .. } => contents.as_ptr(),
            Asked::Store { bytes, .. } => bytes.as_ptr(),
            _ => ptr::null(),
        };
        Some(Self {
            feature: flag_of(request.feature()),
            on: is_on.into(),
            address,
            len,
            new_len,
            contents: contents.cast(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_feature_of_the_experiment_has_a_flag_of_its_own() {
        let mut taken = 0;
        for &feature in Feature::ALL {
            let flag = flag_of(feature);
            assert!(flag.is_power_of_two() && taken & flag == 0, "{feature:?}");
            taken |= flag;
        }
    }
}
