//! Who uses each frame, counted by extent.

use std::mem;
use std::sync::Arc;

use rangemap::RangeSet;

use super::gaps::Gaps;
use super::pool::Pool;
use super::runs::{Runs, Tally};
use super::table::{EVERYTHING, Table};
use crate::Identity;
use crate::manager::address::{Pages, block_of, count, is_within, moved_to, pages_of};
use crate::manager::budget::Budget;
use crate::manager::error::Result;
use crate::manager::sync::{Mutex, MutexGuard, lock};
use crate::manager::sys::Memory;
use crate::manager::{Counters, Limit, Options};

/// The host's page tables for free blocks are freed once there are this many: 256 KiB.
const IDLE_PAGE_TABLES: u64 = 64;

/// The users of a frame. With none, it is in a pool or on its way to or from one.
///
/// The manager's whole promise is that `maps > 1` and `pins > 0` never hold together: a pin
/// unshares first, and fork does not share what is pinned. Only an address space that has a private
/// frame can add to either, so under its lock a frame that is its alone stays so.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Users {
    /// The address spaces that have it as a private page, or 1 for the file that has it. A fault
    /// that is copying it without the lock counts as one more.
    pub(super) maps: u32,
    pub(super) pins: u32,
}

impl Users {
    /// The greater of each count.
    fn most(self, other: Self) -> Self {
        Self {
            maps: self.maps.max(other.maps),
            pins: self.pins.max(other.pins),
        }
    }
}

/// Every frame, and the memory behind it.
#[derive(Debug)]
pub(in crate::manager) struct Frames {
    pub(super) memory: Arc<Memory>,
    pub(in crate::manager) options: Options,
    /// The host's memory, unless the embedder has set the limit.
    pub(super) budget: Option<Budget>,
    /// What the [guard](super::guard) refutes.
    pub(super) identity: Identity,
    pub(super) tally: Tally,
    ledger: Mutex<Ledger>,
}

/// Where each frame is. Its lock is never held across a host call, a copy or a platform's call.
#[derive(Debug, Default)]
pub(super) struct Ledger {
    pub(super) counters: Counters,
    /// Holes in the memfd.
    pub(super) free: Pool,
    /// Zeros that are faulted in, and wait for a fork.
    pub(super) reserve: Pool,
    /// What address spaces left at their exit, with their bytes still in it.
    pub(super) recycled: Pool,
    users: Runs<Users>,
    /// The numbers of blocks that became free, and may still have a page table on the host.
    emptied: Gaps,
}

impl Frames {
    pub(super) fn new(
        memory: Arc<Memory>,
        options: Options,
        budget: Option<Budget>,
        identity: Identity,
    ) -> Self {
        let mut ledger = Ledger::default();
        ledger.free.give(memory.frames());
        Self {
            memory,
            options,
            budget,
            identity,
            tally: Tally::default(),
            ledger: Mutex::new(ledger),
        }
    }

    pub(super) fn abandon(self) {
        mem::forget(self.ledger);
    }

    pub(super) fn ledger(&self) -> MutexGuard<'_, Ledger> {
        lock(&self.ledger)
    }

    pub(in crate::manager) fn counters(&self) -> Counters {
        let ledger = self.ledger();
        Counters {
            reserved: ledger.reserve.frames(),
            recycled: ledger.recycled.frames(),
            extents: self.tally.get() as u64,
            ..ledger.counters
        }
    }

    pub(super) fn allow_extents(&self, more: usize) -> Result<()> {
        self.options.allow(Limit::Extents, self.tally.get(), more)
    }

    /// Splits the extent of `pages` at `frame` wherever its frames' users differ, and visits each
    /// part with its first frame.
    pub(super) fn users(&self, pages: Pages, frame: u64, mut visit: impl FnMut(Pages, u64, Users)) {
        for (run, users) in self.ledger().users.walk(moved_to(frame, &pages)) {
            let pages = moved_to(pages.start + (run.start - frame), &run);
            visit(pages, run.start, users.unwrap_or_default());
        }
    }

    pub(super) fn is_shared(&self, frame: u64) -> bool {
        (self.ledger().users.at(frame)).is_some_and(|(_, users)| users.maps > 1)
    }

    pub(super) fn is_pinned(&self, frames: Pages) -> bool {
        let ledger = self.ledger();
        ledger.counters.pinned > 0
            && (ledger.users.overlapping(frames)).any(|(_, users)| users.pins > 0)
    }

    /// The most maps that any of the frames from `first` has, which are as many as `pages`.
    pub(super) fn maps(&self, first: u64, pages: &Pages) -> usize {
        let ledger = self.ledger();
        let runs = ledger.users.overlapping(moved_to(first, pages));
        runs.map(|(_, users)| users.maps as usize)
            .max()
            .unwrap_or(0)
    }

    /// Adds a map to `frames`, which may be fresh from a pool. Returns the most users that any has.
    pub(super) fn hold(&self, frames: Pages) -> Users {
        let mut ledger = self.ledger();
        // A fork holds whole runs, and they are joined again when it lets go.
        if let Some(users) = ledger.users.exactly(&frames) {
            let old = *users;
            users.maps += 1;
            let new = *users;
            ledger.recount(count(&frames), old, new);
            return new;
        }
        drop(ledger);
        let mut most = Users::default();
        self.update([frames], |users| {
            users.maps += 1;
            most = most.most(*users);
        });
        most
    }

    /// Takes a map from `extents`. The platform of whoever had it must no longer show them.
    pub(super) fn release(&self, extents: Vec<Pages>) {
        self.discard(self.update(extents, |users| users.maps -= 1));
    }

    /// As [`release`](Self::release), but keeps what it may for the next fork.
    pub(super) fn release_at_exit(&self, extents: Vec<Pages>) {
        let unused = self.update(extents, |users| users.maps -= 1);
        self.discard(self.recycle(unused.into_iter().collect()));
    }

    /// Adds a pin to the frames of `table`. Returns the most users that any has.
    pub(super) fn pin(&self, table: &Table) -> Users {
        let mut most = Users::default();
        self.update(table.frames(EVERYTHING), |users| {
            users.pins += 1;
            most = most.most(*users);
        });
        most
    }

    pub(super) fn unpin(&self, extents: Vec<Pages>) {
        #[cfg(test)]
        if self.unpins_with_bugs(&extents) {
            return;
        }
        self.discard(self.update(extents, |users| users.pins -= 1));
    }

    /// Returns the frames that are left with no user. It takes the lock for one run at a time, so
    /// that a large address space holds up nobody.
    pub(super) fn update(
        &self,
        extents: impl IntoIterator<Item = Pages>,
        mut change: impl FnMut(&mut Users),
    ) -> RangeSet<u64> {
        let mut unused = RangeSet::new();
        for mut left in extents {
            while !left.is_empty() {
                let mut ledger = self.ledger();
                let Some((run, old)) = ledger.users.walk(left.clone()).next() else {
                    break;
                };
                let old = old.unwrap_or_default();
                let mut new = old;
                change(&mut new);
                ledger.recount(count(&run), old, new);
                let used = new != Users::default();
                ledger.users.set(run.clone(), used.then_some(new));
                drop(ledger);
                left.start = run.end;
                if !used {
                    unused.insert(run);
                }
            }
        }
        unused
    }

    /// Frees frames that have no users and are in no pool.
    pub(super) fn discard(&self, runs: impl IntoIterator<Item = Pages>) {
        for frames in runs {
            if let Err(error) = self.memory.discard(&frames) {
                // Reusing them would show one guest's bytes to another.
                tracing::warn!(%error, frames = count(&frames), "cannot free frames; they are lost");
                continue;
            }
            let completed = self.ledger().free.give(frames.clone());
            if !completed.is_empty() {
                self.tidy(completed, &frames);
            }
        }
    }

    /// Frees what the host still has for `blocks`, which punching `punched` has left wholly free.
    fn tidy(&self, blocks: Pages, punched: &Pages) {
        // While a device has part of a huge page, the host cannot split it, and a punch of another
        // part only zeroes that.
        for block in [block_of(punched.start), block_of(punched.end - 1)] {
            if is_within(&block, &pages_of(&blocks))
                && !is_within(&block, punched)
                && self.memory.is_allocated(&block)
                && self.ledger().free.take_exactly(&block)
            {
                self.discard([block]);
            }
        }
        let mut ledger = self.ledger();
        ledger.emptied.insert(blocks);
        if ledger.emptied.total() >= IDLE_PAGE_TABLES {
            // One call for blocks that have only free ones between them.
            let mut runs: Vec<Pages> = Vec::new();
            for run in mem::take(&mut ledger.emptied)
                .iter()
                .map(|blocks| pages_of(&blocks))
            {
                match runs.last_mut() {
                    Some(last) if ledger.free.contains(&(last.end..run.start)) => {
                        last.end = run.end
                    }
                    _ => runs.push(run),
                }
            }
            drop(ledger);
            for frames in runs {
                // At `vm.max_map_count` this fails, and the page tables stay.
                let _ = self.memory.map_afresh(&frames);
            }
        }
    }
}

impl Ledger {
    /// All but the note of which blocks were emptied.
    #[cfg(test)]
    pub(super) fn books(&self) -> String {
        let pools = [&self.free, &self.reserve, &self.recycled];
        format!("{:?} {pools:?} {:?}", self.counters, self.users)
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
}
