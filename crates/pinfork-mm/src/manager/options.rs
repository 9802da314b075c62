//! What is settled when a manager is made, and the bounds on what its guests can take.

use std::fmt;
use std::ops::Range;

use super::address::Pages;
use super::error::Result;
use super::{Address, Error, PAGE_SIZE};

/// Something that guests can use up. Past its limit they get `ENOMEM`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Limit {
    /// Bytes of frames, the reserve included: 64 GiB unless set. Only touched ones cost the host.
    Memory,
    /// Address spaces: 4,096 unless set.
    AddressSpaces,
    /// Mappings in one address space: 65,530 unless set, as on Linux.
    #[doc(alias = "max_map_count")]
    Regions,
    /// Mappings and runs of pages in all address spaces, files and pins: 4,194,304 unless set.
    /// This bounds the manager's own heap, but for up to 32,768 runs that each address space keeps
    /// about its [`Platform`](super::Platform).
    Extents,
    /// Pins: 1,048,576 unless set.
    Pins,
    /// Files, counting each shared anonymous mapping as one: 262,144 unless set.
    Files,
    /// Mappings in this process, for mirrors and for the host addresses of scattered pins: 16,384
    /// unless set, a quarter of what Linux allows a process.
    HostMappings,
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Memory => "memory",
            Self::AddressSpaces => "address spaces",
            Self::Regions => "regions in an address space",
            Self::Extents => "extents",
            Self::Pins => "pins",
            Self::Files => "files",
            Self::HostMappings => "host mappings for pins",
        })
    }
}

/// How to make a [`Manager`](super::Manager).
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    /// Indexed by [`Limit`].
    limits: [u64; 7],
    pub(super) usable: Pages,
    pub(super) early_copy: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            limits: [64 << 30, 4096, 65_530, 1 << 22, 1 << 20, 1 << 18, 1 << 14],
            usable: 0x1_0000 / PAGE_SIZE..0x7fff_ffff_f000 / PAGE_SIZE,
            early_copy: true,
        }
    }
}

impl Options {
    /// Sets one limit.
    pub fn limit(mut self, limit: Limit, value: u64) -> Self {
        self.limits[limit as usize] = value;
        self
    }

    /// Confines guests to the whole pages in `range`. The default is x86-64 Linux's, from 64 KiB
    /// to a page below 128 TiB.
    pub fn addresses(mut self, range: Range<Address>) -> Self {
        self.usable = range.start.get().div_ceil(PAGE_SIZE)..range.end.page();
        self
    }

    /// Makes fork share pinned pages, as Linux did before 5.9. **This corrupts DMA.** It exists to
    /// show the bug, and [`Manager::confirm`](super::Manager::confirm) refutes such a manager.
    pub fn plain_copy_on_write(mut self) -> Self {
        self.early_copy = false;
        self
    }

    pub(super) fn get(&self, limit: Limit) -> u64 {
        self.limits[limit as usize]
    }

    /// Fails unless `more` can be added to `used`. What adds nothing is always allowed.
    pub(super) fn allow(&self, limit: Limit, used: usize, more: usize) -> Result<()> {
        if more > 0 && (used + more) as u64 > self.get(limit) {
            return Err(Error::Limit(limit));
        }
        Ok(())
    }
}
