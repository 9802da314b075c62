//! What is settled when a manager is made, and the bounds on what its guests can take.

use std::fmt;
use std::ops::Range;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;

use super::address::Pages;
use super::error::Result;
use super::{Address, Error, PAGE_SIZE};

/// Linux's usual `vm.mmap_min_addr`.
const LOWEST_ADDRESS: Address = Address::new(0x1_0000);
/// Linux's `TASK_SIZE_MAX` on x86-64.
const END_OF_ADDRESSES: Address = Address::new(0x7fff_ffff_f000);

/// Something that guests can use up. Past its limit they get `ENOMEM`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Limit {
    /// Bytes of frames, reserved and recycled ones included. Unless it is set, it follows what the
    /// host and this process's cgroups can spare. If it is, the manager does not look at them.
    Memory,
    /// Address spaces: 4,096 unless set.
    AddressSpaces,
    /// Mappings in one address space: 65,530 unless set, as on Linux.
    #[doc(alias = "max_map_count")]
    Regions,
    /// Mappings and runs of pages in all address spaces, files and pins: 4,194,304 unless set.
    /// It refuses forks, pins and mapping calls. Loads and stores go past it, by at most two for
    /// each frame that they take, in each of the up to eight address spaces that get it.
    Extents,
    /// Pins: 1,048,576 unless set.
    Pins,
    /// Files, counting each shared anonymous mapping as one: 262,144 unless set.
    Files,
    /// Mappings in this process, for mirrors and for the host addresses of scattered pins: 16,384
    /// unless set, a quarter of what Linux allows a process. A pin that would need more fails.
    HostMappings,
}

impl Limit {
    pub(super) const COUNT: usize = Self::HostMappings as usize + 1;

    const fn unless_set(self) -> u64 {
        match self {
            // Until `Manager::new` has asked the host.
            Self::Memory => u64::MAX,
            Self::AddressSpaces => 4096,
            Self::Regions => 65_530,
            Self::Extents => 1 << 22,
            Self::Pins => 1 << 20,
            Self::Files => 1 << 18,
            Self::HostMappings => 1 << 14,
        }
    }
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

/// Calls its argument on the threads that it can spare.
type Lend = dyn Fn(&(dyn Fn() + Sync)) + Send + Sync;

/// What [`Options::lend_threads`] was given.
#[derive(Clone)]
pub(super) struct Lender(Arc<Lend>);

impl Lender {
    pub(super) fn run(&self, work: &(dyn Fn() + Sync)) {
        self.0(work);
    }
}

// A panic in it poisons the address space that forks, as one in a platform does.
impl UnwindSafe for Lender {}
impl RefUnwindSafe for Lender {}

impl fmt::Debug for Lender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Lender")
    }
}

/// How to make a [`Manager`](super::Manager).
///
/// All that chooses how a fork copies is here, so that it cannot change after the experiment.
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    /// Indexed by [`Limit`].
    limits: [Option<u64>; Limit::COUNT],
    pub(super) usable: Pages,
    pub(super) early_copy: bool,
    pub(super) huge_frames: bool,
    /// In frames.
    pub(super) recycle_limit: u64,
    pub(super) lender: Option<Lender>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            limits: [None; Limit::COUNT],
            usable: LOWEST_ADDRESS.page()..END_OF_ADDRESSES.page(),
            early_copy: true,
            huge_frames: false,
            recycle_limit: 0,
            lender: None,
        }
    }
}

impl Options {
    /// Sets one limit.
    pub fn limit(mut self, limit: Limit, value: u64) -> Self {
        self.limits[limit as usize] = Some(value);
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

    /// Keeps up to `bytes` of the frames that address spaces leave at their exit. By default none are.
    ///
    /// Forks copy pinned pages into them as fast as into the [reserve](super::Manager::reserve), so
    /// a job that forks again and again needs no refills. They are overwritten whole or zeroed
    /// before anybody gets them, and guests get them as ordinary memory when there is no other.
    pub fn recycle(mut self, bytes: u64) -> Self {
        self.recycle_limit = bytes / PAGE_SIZE;
        self
    }

    /// Lends threads to each fork that has more than 32 MiB to copy. The manager starts none.
    ///
    /// `lend` is called on the thread that forks. It should call its argument on each thread that
    /// it can spare, this one included, and return when they all have. The calls share the copy
    /// between them. The address space is locked meanwhile, so wait for no thread that may use it.
    ///
    /// ```
    /// # use pinfork_mm::manager::Options;
    /// let options = Options::default().lend_threads(|copy| {
    ///     std::thread::scope(|scope| {
    ///         // If no thread can be had, this one does it all.
    ///         let _ = std::thread::Builder::new().spawn_scoped(scope, copy);
    ///         copy();
    ///     });
    /// });
    /// ```
    pub fn lend_threads(
        mut self,
        lend: impl Fn(&(dyn Fn() + Sync)) + Send + Sync + 'static,
    ) -> Self {
        self.lender = Some(Lender(Arc::new(lend)));
        self
    }

    /// Makes fork share pinned pages, as Linux did before 5.9. **This corrupts DMA.** It exists to
    /// show the bug, and the experiment refutes such a manager.
    pub fn plain_copy_on_write(mut self) -> Self {
        self.early_copy = false;
        self
    }

    pub(super) fn get(&self, limit: Limit) -> u64 {
        self.limits[limit as usize].unwrap_or(limit.unless_set())
    }

    pub(super) fn is_set(&self, limit: Limit) -> bool {
        self.limits[limit as usize].is_some()
    }

    /// Fails unless `more` can be added to `used`. What adds nothing is always allowed.
    pub(super) fn allow(&self, limit: Limit, used: usize, more: usize) -> Result<()> {
        if more > 0 && (used + more) as u64 > self.get(limit) {
            return Err(Error::Limit(limit));
        }
        Ok(())
    }
}
