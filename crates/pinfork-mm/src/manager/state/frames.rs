//! Who uses each frame, counted by extent.

use std::sync::Arc;

use rangemap::RangeSet;

use super::pool::Pool;
use super::runs::{Runs, Tally};
use super::table::{EVERYTHING, Table};
use crate::manager::address::{Pages, count, moved_to};
use crate::manager::error::Result;
use crate::manager::sys::Memory;
use crate::manager::{Counters, Limit, Options, PAGE_SIZE};

/// The users of a frame. With none, it is free.
///
/// The manager's whole promise is that `maps > 1` and `pins > 0` never hold together: a pin
/// unshares first, and fork does not share what is pinned.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Users {
    /// The address spaces that have it as a private page, or 1 for the file that has it.
    pub(super) maps: u32,
    pub(super) pins: u32,
}

/// Every frame: in use, in the reserve, or free.
#[derive(Debug)]
pub(super) struct Frames {
    pub(super) memory: Arc<Memory>,
    pub(super) options: Options,
    pub(super) tally: Tally,
    pub(super) counters: Counters,
    /// Holes in the memfd.
    pub(super) free: Pool,
    /// Faulted in, and waiting for a fork.
    pub(super) reserve: Pool,
    users: Runs<Users>,
}

impl Frames {
    pub(super) fn new(memory: Arc<Memory>, options: Options) -> Self {
        let mut free = Pool::default();
        free.give(0..options.get(Limit::Memory) / PAGE_SIZE);
        Self {
            memory,
            options,
            tally: Tally::default(),
            counters: Counters::default(),
            free,
            reserve: Pool::default(),
            users: Runs::default(),
        }
    }

    pub(super) fn allow_extents(&self, more: usize) -> Result<()> {
        self.options.allow(Limit::Extents, self.tally.get(), more)
    }

    /// Splits the extent of `pages` at `frame` wherever its frames' users differ.
    pub(super) fn users(
        &self,
        pages: Pages,
        frame: u64,
    ) -> impl Iterator<Item = (Pages, u64, Users)> {
        self.users
            .walk(moved_to(frame, &pages))
            .map(move |(run, users)| {
                let pages = moved_to(pages.start + (run.start - frame), &run);
                (pages, run.start, users.unwrap_or_default())
            })
    }

    /// Adds a map to `frames`, which may be fresh from a pool.
    pub(super) fn hold(&mut self, frames: Pages) {
        // A fork holds whole runs, and they are joined again when it lets go.
        let Some(users) = self.users.exactly(&frames) else {
            return self.update([frames], |users| users.maps += 1);
        };
        let old = *users;
        users.maps += 1;
        let new = *users;
        self.recount(count(&frames), old, new);
    }

    /// Makes a hole of `pages`. No platform may still show frames that this frees.
    pub(super) fn clear(&mut self, table: &mut Table, pages: Pages) {
        self.update(table.frames(pages.clone()), |users| users.maps -= 1);
        table.set(pages, None);
    }

    pub(super) fn pin(&mut self, table: &Table) {
        self.update(table.frames(EVERYTHING), |users| users.pins += 1);
    }

    pub(super) fn unpin(&mut self, table: &Table) {
        self.update(table.frames(EVERYTHING), |users| users.pins -= 1);
    }

    fn update(&mut self, extents: impl IntoIterator<Item = Pages>, change: impl Fn(&mut Users)) {
        let mut unused = RangeSet::new();
        for mut left in extents {
            loop {
                let Some((run, old)) = self.users.walk(left.clone()).next() else {
                    break;
                };
                let old = old.unwrap_or_default();
                let mut new = old;
                change(&mut new);
                self.recount(count(&run), old, new);
                left.start = run.end;
                if new == Users::default() {
                    self.users.set(run.clone(), None);
                    unused.insert(run);
                } else {
                    self.users.set(run, Some(new));
                }
            }
        }
        unused.into_iter().for_each(|frames| self.discard(frames));
    }

    fn recount(&mut self, frames: u64, old: Users, new: Users) {
        let adjust = |counter: &mut u64, counts: fn(Users) -> bool| {
            *counter = *counter + u64::from(counts(new)) * frames - u64::from(counts(old)) * frames;
        };
        adjust(&mut self.counters.allocated, |users| {
            users != Users::default()
        });
        adjust(&mut self.counters.pinned, |users| users.pins > 0);
        adjust(&mut self.counters.shared, |users| users.maps > 1);
    }

    /// Frees frames that have no users and are in no pool.
    pub(super) fn discard(&mut self, frames: Pages) {
        match self.memory.discard(&frames) {
            Ok(()) => self.free.give(frames),
            // Reusing them would show one guest's bytes to another.
            Err(error) => {
                tracing::warn!(%error, frames = count(&frames), "cannot free frames; they are lost")
            }
        }
    }
}
