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
    /// Bytes of frames, reserved and recycled ones included: 64 GiB unless set. Only touched ones cost the host.
    Memory,
    /// Address spaces: 4,096 unless set.
    AddressSpaces,
    /// Mappings in one address space: 65,530 unless set, as on Linux.
    #[doc(alias = "max_map_count")]
    Regions,
    /// Mappings and runs of pages in all address spaces, files and pins: 4,194,304 unless set.
    /// It refuses forks, pins and mapping calls. Loads and stores go past it, by at most two for
    /// each frame that they take.
    Extents,
    /// Pins: 1,048,576 unless set.
    Pins,
    /// Files, counting each shared anonymous mapping as one: 262,144 unless set.
    Files,
    /// Mappings in this process, for mirrors and for the host addresses of scattered pins: 16,384
    /// unless set, a quarter of what Linux allows a process.
    HostMappings,
}

impl Limit {
    pub(super) const COUNT: usize = Self::HostMappings as usize + 1;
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
    limits: [u64; Limit::COUNT],
    pub(super) usable: Pages,
    pub(super) early_copy: bool,
    pub(super) huge_frames: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            limits: [64 << 30, 4096, 65_530, 1 << 22, 1 << 20, 1 << 18, 1 << 14],
            usable: 0x1_0000 / PAGE_SIZE..0x7fff_ffff_f000 / PAGE_SIZE,
            early_copy: true,
            huge_frames: false,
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

    /// Gives huge frames to every aligned 2 MiB of private anonymous memory, as Linux's
    /// `transparent_hugepage=always` does. Otherwise it takes [`Advice::HugePage`](super::Advice).
    ///
    /// They make forks and faults much cheaper, but the first touch of one costs 2 MiB.
    pub fn huge_frames(mut self) -> Self {
        self.huge_frames = true;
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
