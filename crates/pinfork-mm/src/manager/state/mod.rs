//! The bookkeeping behind the manager's lock, with a file for each operation.
//!
//! Three rules hold throughout:
//!
//! - A fork, a pin or a fault plans first, gets all its frames from [`supply`], and only then
//!   changes a table. From there on nothing can fail.
//! - A platform stops showing a frame before that frame is freed, or given to another user.
//! - Work and records grow with extents, never with pages, except for the copying itself.

mod access;
mod advise;
mod backing;
mod cache;
mod copier;
mod devices;
mod fault;
mod files;
mod fork;
mod frames;
mod layout;
mod pins;
mod pool;
mod region;
mod remap;
mod reserve;
mod runs;
mod supply;
mod table;

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;

pub(super) use access::{read_pieces, write_pieces};
pub(super) use devices::DeviceFile;
pub(super) use layout::Contents;
pub(super) use region::FileId;
pub(super) use table::Table;

use super::error::Result;
use super::sys::Memory;
use super::{Counters, Limit, Options, Platform};
use cache::Cache;
use fault::Stride;
use files::Files;
use frames::Frames;
use region::Region;
use runs::Runs;
use table::EVERYTHING;

/// Names an address space. Never reused, since a pin outlives the one that it is charged to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SpaceId(pub(super) u64);

/// Everything that one manager knows.
#[derive(Debug)]
pub(super) struct State {
    frames: Frames,
    files: Files,
    spaces: BTreeMap<SpaceId, Space>,
    next_space: u64,
    pins: usize,
    host_mappings: usize,
}

/// One address space: Linux's `mm_struct`.
#[derive(Debug)]
struct Space {
    regions: Runs<Region>,
    /// The private pages that have frames. Files keep the frames of all other pages.
    table: Table,
    cache: Cache,
    stride: Stride,
    /// Pages charged to the memlock limit.
    pinned: u64,
    /// In bytes.
    memlock_limit: Option<u64>,
    /// In bytes.
    fork_copy_limit: Option<u64>,
}

/// An address space, together with what it shares with the others.
pub(super) struct Context<'a> {
    id: SpaceId,
    space: &'a mut Space,
    frames: &'a mut Frames,
    files: &'a mut Files,
}

impl Context<'_> {
    /// Files that the last call unmapped, to be dropped once the lock is released.
    pub(super) fn take_released(&mut self) -> Vec<DeviceFile> {
        mem::take(&mut self.space.cache.devices.released)
    }
}

impl State {
    pub(super) fn new(memory: Arc<Memory>, options: Options) -> Self {
        Self {
            frames: Frames::new(memory, options),
            files: Files::default(),
            spaces: BTreeMap::new(),
            next_space: 0,
            pins: 0,
            host_mappings: 0,
        }
    }

    pub(super) fn counters(&self) -> Counters {
        Counters {
            reserved: self.frames.reserve.frames(),
            extents: self.frames.tally.get() as u64,
            ..self.frames.counters
        }
    }

    /// The address space of a live handle.
    pub(super) fn space(&mut self, id: SpaceId) -> Context<'_> {
        let space = self
            .spaces
            .get_mut(&id)
            .expect("only its handle's drop removes a space");
        Context {
            id,
            space,
            frames: &mut self.frames,
            files: &mut self.files,
        }
    }

    pub(super) fn allow_space(&self) -> Result<()> {
        self.frames
            .options
            .allow(Limit::AddressSpaces, self.spaces.len(), 1)
    }

    pub(super) fn add_space(&mut self, platform: Box<dyn Platform>) -> SpaceId {
        let id = SpaceId(self.next_space);
        self.next_space += 1;
        let space = Space {
            regions: Runs::new(&self.frames.tally),
            table: Table::new(&self.frames.tally),
            cache: Cache::new(platform, self.frames.options.usable.clone()),
            stride: Stride::default(),
            pinned: 0,
            memlock_limit: None,
            fork_copy_limit: None,
        };
        self.spaces.insert(id, space);
        id
    }

    /// For a forked child of the embedder, where dropping them would act on the parent's guests.
    pub(super) fn forget_platforms(&mut self) {
        let spaces = mem::take(&mut self.spaces).into_values();
        spaces.for_each(|space| mem::forget(space.cache));
    }

    /// Ends an address space. Its platform comes back, to be dropped once the lock is released.
    pub(super) fn remove_space(&mut self, id: SpaceId) -> Option<Cache> {
        let mut context = self.space(id);
        context.space.cache.close();
        context.vacate(EVERYTHING);
        self.spaces.remove(&id).map(|space| space.cache)
    }
}
