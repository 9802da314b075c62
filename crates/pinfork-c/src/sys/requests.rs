//! The features that a kernel may lack, and the experiment's requests for them.

use core::ffi::{c_int, c_void};
use core::ptr;

use pinfork_mm::{Access, Feature};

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
/// Whatever the experiment knows of and this header does not name. No request is made for it.
pub const PINFORK_FEATURE_OTHERS: u32 = 1 << 30;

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
        _ => PINFORK_FEATURE_OTHERS,
    }
}

impl Request {
    /// The same request for C, unless the header has no words for it.
    pub(super) fn new(request: pinfork_mm::Request<'_>) -> Option<Self> {
        use pinfork_mm::Request::{LimitMemory, MapFile, Protect, Remap};

        let blank = Self {
            feature: flag_of(request.feature()),
            on: 0,
            address: 0,
            len: 0,
            contents: ptr::null(),
        };
        Some(match request {
            Protect {
                address,
                len,
                access,
            } => Self {
                on: (access == Access::ReadWrite).into(),
                address,
                len,
                ..blank
            },
            Remap { address, len } => Self {
                address,
                len,
                ..blank
            },
            MapFile { contents, .. } => Self {
                len: contents.len(),
                contents: contents.as_ptr().cast(),
                ..blank
            },
            LimitMemory { pages } => Self {
                on: pages.is_some().into(),
                len: pages.unwrap_or(0),
                ..blank
            },
            _ => return None,
        })
    }
}
