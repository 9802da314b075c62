//! The arguments of the mapping calls.

use std::ops::BitOr;

use super::{Address, MemoryFile};

/// What the CPU may do to a page. Memory that can be written can also be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Protection(u32);

impl Protection {
    /// No access.
    #[doc(alias = "PROT_NONE")]
    pub const NONE: Self = Self(0);
    /// Loads.
    #[doc(alias = "PROT_READ")]
    pub const READ: Self = Self(1);
    /// Stores.
    #[doc(alias = "PROT_WRITE")]
    pub const WRITE: Self = Self(2);
    /// Instruction fetches.
    #[doc(alias = "PROT_EXEC")]
    pub const EXECUTE: Self = Self(4);
    /// Loads and stores.
    pub const READ_WRITE: Self = Self(3);

    /// Takes Linux's `PROT_*` bits, unless there is one that the manager does not know.
    pub const fn from_bits(bits: u32) -> Option<Self> {
        if bits < 8 { Some(Self(bits)) } else { None }
    }

    /// Linux's `PROT_*` bits.
    pub const fn bits(self) -> u32 {
        self.0
    }

    /// Whether this allows all that `other` does.
    pub const fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    pub(super) const fn within(self, ceiling: Self) -> Self {
        Self(self.0 & ceiling.0)
    }

    pub(super) const fn without_write(self) -> Self {
        Self(self.0 & !Self::WRITE.0)
    }

    /// What page tables make of it, since they cannot allow stores alone.
    pub(super) fn effective(self) -> Self {
        if self.contains(Self::WRITE) {
            self | Self::READ
        } else {
            self
        }
    }
}

impl BitOr for Protection {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// Where a new mapping goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Placement {
    /// In the highest gap that is large enough.
    Anywhere,
    /// Here if that is free, otherwise anywhere.
    Hint(Address),
    /// Here, in place of whatever is mapped.
    #[doc(alias = "MAP_FIXED")]
    Fixed(Address),
    /// Here, or `EEXIST`.
    #[doc(alias = "MAP_FIXED_NOREPLACE")]
    FixedIfFree(Address),
}

/// What a new mapping shows, and who sees its stores.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Mapping<'a> {
    /// Zeros. A child gets a copy.
    Private,
    /// Zeros. A child shares them.
    Shared,
    /// A file from a byte offset. A page follows the file until it is written or pinned.
    PrivateFile(&'a MemoryFile, u64),
    /// A file from a byte offset. Stores reach the file.
    SharedFile(&'a MemoryFile, u64),
}

/// Where a remapped range may end up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Remap {
    /// Where it is.
    InPlace,
    /// Where it is if there is room, otherwise anywhere.
    #[doc(alias = "MREMAP_MAYMOVE")]
    MayMove,
    /// Here, in place of whatever is mapped.
    #[doc(alias = "MREMAP_FIXED")]
    To(Address),
    /// Here, or anywhere if `None`. The old range stays mapped, as if never touched.
    #[doc(alias = "MREMAP_DONTUNMAP")]
    KeepOld(Option<Address>),
}

/// The advice that changes what a guest can observe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Advice {
    /// Drops private pages, so that they read as zeros or as the file again.
    #[doc(alias = "MADV_DONTNEED")]
    DontNeed,
    /// Punches a hole in shared memory, for everyone who maps it.
    #[doc(alias = "MADV_REMOVE")]
    Remove,
    /// A child does not get this range.
    #[doc(alias = "MADV_DONTFORK")]
    DontFork,
    /// Undoes [`DontFork`](Self::DontFork).
    #[doc(alias = "MADV_DOFORK")]
    DoFork,
    /// A child gets zeros. For private anonymous memory only.
    #[doc(alias = "MADV_WIPEONFORK")]
    WipeOnFork,
    /// Undoes [`WipeOnFork`](Self::WipeOnFork).
    #[doc(alias = "MADV_KEEPONFORK")]
    KeepOnFork,
    /// Each aligned 2 MiB of the range that is still untouched gets one huge frame, if the host has
    /// one. A fork still copies only the 4 KiB pages that are pinned.
    #[doc(alias = "MADV_HUGEPAGE")]
    HugePage,
}

impl Advice {
    /// Takes Linux's `MADV_*` number, if it is one of these.
    pub const fn from_number(number: i32) -> Option<Self> {
        Some(match number {
            libc::MADV_DONTNEED => Self::DontNeed,
            libc::MADV_REMOVE => Self::Remove,
            libc::MADV_DONTFORK => Self::DontFork,
            libc::MADV_DOFORK => Self::DoFork,
            libc::MADV_WIPEONFORK => Self::WipeOnFork,
            libc::MADV_KEEPONFORK => Self::KeepOnFork,
            libc::MADV_HUGEPAGE => Self::HugePage,
            _ => return None,
        })
    }
}

/// What the CPU was doing when it faulted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// A load.
    Read,
    /// A store.
    Write,
    /// An instruction fetch.
    Execute,
}

impl Fault {
    pub(super) fn needs(self) -> Protection {
        match self {
            Self::Read => Protection::READ,
            Self::Write => Protection::WRITE,
            Self::Execute => Protection::EXECUTE,
        }
    }
}
