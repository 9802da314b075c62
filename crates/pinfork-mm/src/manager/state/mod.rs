//! The manager's bookkeeping, with a file for each operation.
//!
//! Three rules hold throughout:
//!
//! - A fork, a pin or a fault plans first, gets all its frames from [`supply`], and only then
//!   changes a table. From there on nothing can fail. The [`guard`] checks each plan at that point.
//! - A platform stops showing a frame before its address space lets go of that frame.
//! - Work and records grow with extents, never with pages, except for the copying itself.
//!
//! Locks are taken in this order, and only the first two are held across host calls:
//!
//! 1. A file's `call`.
//! 2. An address space's. A fork also takes its new child's. Any other second one is only tried.
//! 3. The list of address spaces, a family, or a file's `inode`.
//! 4. The frames' ledger.

mod access;
mod advise;
mod backing;
#[cfg(test)]
pub(super) mod bugs;
mod cache;
mod copier;
mod devices;
mod family;
mod fault;
mod files;
mod fill;
mod fork;
mod frames;
mod gaps;
mod gather;
mod guard;
mod layout;
mod max_tree;
mod original;
mod pins;
mod plots;
mod pool;
mod region;
mod regions;
mod remap;
mod reserve;
mod runs;
mod streams;
mod supply;
mod table;

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

pub(super) use access::{read_pieces, write_pieces};
pub(super) use devices::DeviceFile;
pub(super) use files::File;
pub(super) use pins::Hold;

use super::address::Pages;
use super::budget::Budget;
use super::error::Result;
use super::sync::{Condvar, Mutex, lock};
use super::sys::Memory;
use super::{Error, Limit, Options, Platform};
use crate::Identity;
use cache::Cache;
use family::Family;
use frames::Frames;
use plots::Plots;
use region::FileId;
use regions::Regions;
use streams::Streams;
use table::{EVERYTHING, Table};

/// Names an address space. A child's is greater than its parent's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SpaceId(pub(super) u64);

/// Everything that one manager knows.
#[derive(Debug)]
pub(super) struct State {
    pub(super) frames: Frames,
    spaces: Mutex<BTreeMap<SpaceId, Arc<Mutex<Space>>>>,
    /// Indexed by [`Limit`], for those that count things of the whole manager.
    used: [AtomicUsize; Limit::COUNT],
    next_space: AtomicU64,
    next_file: AtomicU64,
}

/// One address space: Linux's `mm_struct`.
#[derive(Debug)]
pub(super) struct Space {
    id: SpaceId,
    regions: Regions,
    /// The private pages that have frames. Files keep the frames of all other pages.
    table: Table,
    /// With how many pages show each. Pages, unlike regions, never split or merge.
    files: BTreeMap<FileId, (Arc<File>, u64)>,
    plots: Plots,
    /// For copies of pages whose own places are taken, most often by their originals.
    plots_for_copies: Plots,
    family: Family,
    cache: Cache,
    streams: Streams,
    /// The windows that faults are filling without the lock, and the end of each such fill.
    filling: Vec<Pages>,
    filled: Arc<Condvar>,
    /// Pages charged to the memlock limit. A pin takes its own back without the lock.
    charged: Arc<AtomicU64>,
    /// In bytes.
    pub(super) memlock_limit: Option<u64>,
    /// In bytes.
    pub(super) fork_copy_limit: Option<u64>,
}

/// An address space whose lock is held, together with what it shares with the others.
pub(super) struct Context<'a> {
    pub(super) space: &'a mut Space,
    state: &'a State,
    frames: &'a Frames,
}

impl State {
    pub(super) fn new(
        memory: Arc<Memory>,
        options: Options,
        budget: Option<Budget>,
        identity: Identity,
    ) -> Self {
        Self {
            frames: Frames::new(memory, options, budget, identity),
            spaces: Mutex::default(),
            used: Default::default(),
            next_space: AtomicU64::new(0),
            next_file: AtomicU64::new(0),
        }
    }

    /// Counts `more` against `limit`, if there is room.
    pub(super) fn take(&self, limit: Limit, more: usize) -> Result<()> {
        let add = |used| {
            self.frames
                .options
                .allow(limit, used, more)
                .ok()
                .map(|()| used + more)
        };
        match self.used[limit as usize].fetch_update(Relaxed, Relaxed, add) {
            Ok(_) => Ok(()),
            Err(_) => Err(Error::Limit(limit)),
        }
    }

    pub(super) fn give_back(&self, limit: Limit, fewer: usize) {
        self.used[limit as usize].fetch_sub(fewer, Relaxed);
    }

    pub(super) fn add_space(
        &self,
        platform: Box<dyn Platform>,
    ) -> Result<(SpaceId, Arc<Mutex<Space>>)> {
        self.take(Limit::AddressSpaces, 1)?;
        let id = SpaceId(self.next_space.fetch_add(1, Relaxed));
        let (tally, usable) = (&self.frames.tally, &self.frames.options.usable);
        let space = Arc::new(Mutex::new(Space {
            id,
            regions: Regions::new(tally, usable.clone()),
            table: Table::new(tally),
            files: BTreeMap::new(),
            plots: Plots::default(),
            plots_for_copies: Plots::default(),
            family: Arc::new(Mutex::new(BTreeSet::from([id]))),
            cache: Cache::new(platform, usable.clone()),
            streams: Streams::default(),
            filling: Vec::new(),
            filled: Arc::new(Condvar::new()),
            charged: Arc::default(),
            memlock_limit: None,
            fork_copy_limit: None,
        }));
        lock(&self.spaces).insert(id, Arc::clone(&space));
        Ok((id, space))
    }

    fn space(&self, id: SpaceId) -> Option<Arc<Mutex<Space>>> {
        lock(&self.spaces).get(&id).cloned()
    }

    /// Makes a call with the lock of `space` held.
    pub(super) fn enter<T>(
        &self,
        space: &Mutex<Space>,
        call: impl FnOnce(&mut Context<'_>) -> Result<T>,
    ) -> Result<T> {
        let mut space = space.lock().map_err(|_| Error::Poisoned)?;
        let result = call(&mut self.context(&mut space));
        let released = mem::take(&mut space.cache.devices.released);
        drop(space);
        drop(released);
        result
    }

    fn context<'a>(&'a self, space: &'a mut Space) -> Context<'a> {
        Context {
            space,
            state: self,
            frames: &self.frames,
        }
    }

    /// Ends an address space, and drops its platform with no lock held.
    pub(super) fn remove_space(&self, id: SpaceId, space: &Mutex<Space>) {
        let closed = self.enter(space, |context| {
            lock(&context.space.family).remove(&id);
            let cache = context.space.cache.close();
            #[cfg(test)]
            context.unpin_if(bugs::Bug::ExitReleasesPins, &EVERYTHING);
            (self.frames).release_at_exit(context.space.table.take(EVERYTHING));
            context.vacate(EVERYTHING);
            Ok(cache)
        });
        // One whose platform panicked stays listed, so that the frames that it shows are never freed.
        if closed.is_ok() {
            lock(&self.spaces).remove(&id);
            self.give_back(Limit::AddressSpaces, 1);
        }
    }

    /// For a forked child of the embedder, which lets go of the memfd alone. A thread of the parent
    /// may have been changing the books, and dropping the platforms would act on its guests.
    pub(super) fn abandon(self) {
        mem::forget(self.spaces);
        self.frames.abandon();
    }

    /// All of the books, for comparing.
    #[cfg(test)]
    pub(super) fn books(&self) -> String {
        let spaces: Vec<_> = lock(&self.spaces).values().cloned().collect();
        let describe = |space: &Arc<Mutex<Space>>| {
            let Space {
                regions,
                table,
                files,
                cache,
                charged,
                ..
            } = &*lock(space);
            format!("{regions:?} {table:?} {files:?} {cache:?} {charged:?}")
        };
        let spaces: Vec<_> = spaces.iter().map(describe).collect();
        format!(
            "{spaces:?} {:?} {}",
            self.used,
            self.frames.ledger().books()
        )
    }
}
