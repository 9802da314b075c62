//! The operations that a kernel may lack.

use crate::{Access, Sharing};

/// An operation that only some kernels have. Each means what Linux's call does.
///
/// Addresses and lengths are those of whole pages that are mapped, except in a store.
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
    /// Lets the CPU do nothing to some pages, until a [`Protect`](Self::Protect).
    #[doc(alias = "PROT_NONE")]
    ProtectNone {
        /// Where they start.
        address: u64,
        /// Their length in bytes.
        len: usize,
    },
    /// Moves pages of one mapping to another address, and returns that.
    #[doc(alias = "mremap")]
    Remap {
        /// Where they start.
        address: u64,
        /// Their length in bytes.
        len: usize,
    },
    /// Makes room behind pages of one mapping, moving them if need be, and returns their address.
    #[doc(alias = "MREMAP_MAYMOVE")]
    Grow {
        /// Where they start.
        address: u64,
        /// Their length in bytes.
        len: usize,
        /// Their length with the room.
        new_len: usize,
    },
    /// Leaves a hole in place of some pages. Pins keep them.
    #[doc(alias = "munmap")]
    Unmap {
        /// Where they start.
        address: u64,
        /// Their length in bytes.
        len: usize,
    },
    /// Drops private pages, so that they read as zeros or as their file again. Pins keep the old.
    #[doc(alias = "MADV_DONTNEED")]
    Discard {
        /// Where they start.
        address: u64,
        /// Their length in bytes.
        len: usize,
    },
    /// Lets the kernel drop private, anonymous pages at any time before they are next stored to.
    #[doc(alias = "MADV_FREE")]
    FreeLazily {
        /// Where they start.
        address: u64,
        /// Their length in bytes.
        len: usize,
    },
    /// Keeps some pages from the children that are forked from now on.
    #[doc(alias = "MADV_DONTFORK")]
    DontFork {
        /// Where they start.
        address: u64,
        /// Their length in bytes.
        len: usize,
    },
    /// Undoes [`DontFork`](Self::DontFork).
    #[doc(alias = "MADV_DOFORK")]
    DoFork {
        /// Where they start.
        address: u64,
        /// Their length in bytes.
        len: usize,
    },
    /// Adds pages of zeros to the heap, and returns their address.
    #[doc(alias = "brk")]
    GrowHeap {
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
    /// Maps memory in the way that a card's queues are mapped, and returns the address.
    ///
    /// Nothing is loaded from it or stored to it. It is only there when the space forks.
    MapDevice {
        /// Its length in bytes.
        len: usize,
    },
    /// Has somebody other than the process's own CPU store to writable memory.
    Store {
        /// Where the bytes go. They may be unaligned and may span pages.
        address: u64,
        /// The bytes.
        bytes: &'a [u8],
        /// Who stores them.
        by: Storer,
    },
    /// Leaves a fork of this space the memory for only so many pages.
    ///
    /// Only [`fork`](crate::Processes::fork) is called until the limit is lifted, and it may fail.
    /// So the limit can be on the whole kernel.
    LimitMemory {
        /// `None` lifts the limit.
        pages: Option<usize>,
    },
    /// Has another thread of the process begin a fork, and returns without waiting for its end.
    ///
    /// The space is then stored to and pinned, to race with that fork. After that,
    /// [`fork`](crate::Processes::fork) is called on it, and must wait for this fork and return its
    /// child.
    StartFork,
}

/// Who makes a [`Request::Store`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Storer {
    /// The kernel, as in a `read` into that memory.
    #[doc(alias = "copy_to_user")]
    Kernel,
    /// A new thread of the process, which then ends.
    Thread,
    /// A child that borrows the address space, and then exits.
    VforkChild,
}

impl Request<'_> {
    /// What a kernel declares that it [lacks](crate::Processes::lacks), to be spared this request.
    pub fn feature(&self) -> Feature {
        match self {
            Self::Protect { .. } => Feature::Protect,
            Self::ProtectNone { .. } => Feature::ProtectNone,
            Self::Remap { .. } => Feature::Remap,
            Self::Grow { .. } => Feature::Grow,
            Self::Unmap { .. } => Feature::Unmap,
            Self::Discard { .. } => Feature::Discard,
            Self::FreeLazily { .. } => Feature::FreeLazily,
            Self::DontFork { .. } | Self::DoFork { .. } => Feature::DontFork,
            Self::GrowHeap { .. } => Feature::Heap,
            Self::MapFile { sharing, .. } => match sharing {
                Sharing::Private => Feature::PrivateFiles,
                Sharing::Shared => Feature::SharedFiles,
            },
            Self::MapDevice { .. } => Feature::DeviceMappings,
            Self::Store { by, .. } => by.feature(),
            Self::LimitMemory { .. } => Feature::MemoryLimit,
            Self::StartFork => Feature::Threads,
        }
    }
}

impl Storer {
    pub(crate) fn feature(self) -> Feature {
        match self {
            Self::Kernel => Feature::KernelStores,
            Self::Thread => Feature::Threads,
            Self::VforkChild => Feature::Vfork,
        }
    }
}

/// Something that a kernel can declare that it [lacks](crate::Processes::lacks).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Feature {
    /// Any call that copies an address space. [`fork`](crate::Processes::fork) must then fail, and
    /// only [`Step::NoFork`](crate::Step::NoFork) runs.
    Fork,
    /// Making pages read-only, and writable again.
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
    /// `munmap`.
    Unmap,
    /// `PROT_NONE`.
    ProtectNone,
    /// `MADV_DONTFORK` and `MADV_DOFORK`.
    DontFork,
    /// `MADV_DONTNEED`.
    Discard,
    /// `MADV_FREE`.
    FreeLazily,
    /// An `mremap` that makes a mapping longer.
    Grow,
    /// `brk`.
    Heap,
    /// Mappings of a driver's memory.
    DeviceMappings,
    /// System calls that store to a guest's memory.
    KernelStores,
    /// More than one thread in a process.
    Threads,
    /// A child that borrows its parent's address space.
    Vfork,
}

impl Feature {
    /// Every feature that this release knows.
    pub const ALL: &[Self] = &[
        Self::Fork,
        Self::Protect,
        Self::Remap,
        Self::SharedFiles,
        Self::PrivateFiles,
        Self::MemoryLimit,
        Self::Unmap,
        Self::ProtectNone,
        Self::DontFork,
        Self::Discard,
        Self::FreeLazily,
        Self::Grow,
        Self::Heap,
        Self::DeviceMappings,
        Self::KernelStores,
        Self::Threads,
        Self::Vfork,
    ];

    /// A name that never changes, such as `shared-files`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Fork => "fork",
            Self::Protect => "protect",
            Self::Remap => "remap",
            Self::SharedFiles => "shared-files",
            Self::PrivateFiles => "private-files",
            Self::MemoryLimit => "memory-limit",
            Self::Unmap => "unmap",
            Self::ProtectNone => "protect-none",
            Self::DontFork => "dont-fork",
            Self::Discard => "discard",
            Self::FreeLazily => "free-lazily",
            Self::Grow => "grow",
            Self::Heap => "heap",
            Self::DeviceMappings => "device-mappings",
            Self::KernelStores => "kernel-stores",
            Self::Threads => "threads",
            Self::Vfork => "vfork",
        }
    }
}
