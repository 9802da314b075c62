//! The operations that a kernel may lack.

use crate::{Access, Sharing};

/// An operation that only some kernels have. Addresses and lengths are those of whole pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Request<'a> {
    /// Sets what the CPU may do to some pages.
    #[doc(alias = "mprotect")]
    Protect {
        /// Where they start.
        address: u64,
        /// Their length in bytes.
        len: usize,
        /// Whether it may store.
        access: Access,
    },
    /// Moves pages of one mapping to another address, and returns that.
    #[doc(alias = "mremap")]
    Remap {
        /// Where they start.
        address: u64,
        /// Their length in bytes.
        len: usize,
    },
    /// Makes a file, maps all of it writable, and returns the address.
    MapFile {
        /// What the file holds.
        contents: &'a [u8],
        /// Who sees the stores.
        sharing: Sharing,
    },
    /// Leaves a fork of this space the memory for only so many pages.
    ///
    /// Only [`fork`](crate::Processes::fork) is called until the limit is lifted, and it may fail.
    /// So the limit can be on the whole kernel.
    LimitMemory {
        /// `None` lifts the limit.
        pages: Option<usize>,
    },
}

impl Request<'_> {
    /// What a kernel declares that it [lacks](crate::Processes::lacks), to be spared this request.
    pub fn feature(&self) -> Feature {
        match self {
            Self::Protect { .. } => Feature::Protect,
            Self::Remap { .. } => Feature::Remap,
            Self::MapFile { sharing, .. } => match sharing {
                Sharing::Private => Feature::PrivateFiles,
                Sharing::Shared => Feature::SharedFiles,
            },
            Self::LimitMemory { .. } => Feature::MemoryLimit,
        }
    }
}

/// Something that a kernel can declare that it [lacks](crate::Processes::lacks).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Feature {
    /// Any call that copies an address space. [`fork`](crate::Processes::fork) must then fail, and only
    /// [`Step::NoFork`](crate::Step::NoFork) runs.
    Fork,
    /// Changing the protection of pages.
    #[doc(alias = "mprotect")]
    Protect,
    /// Moving pages to another address.
    #[doc(alias = "mremap")]
    Remap,
    /// Shared mappings of files.
    SharedFiles,
    /// Private mappings of files.
    PrivateFiles,
    /// An allocation that can fail. A kernel lacks it if running out of memory ends the sandbox.
    MemoryLimit,
}
