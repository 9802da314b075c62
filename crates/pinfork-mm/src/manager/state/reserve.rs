//! Frames that the host has allocated ahead of the fork that will copy into them.

use std::cmp::Reverse;

use super::frames::Frames;
use crate::manager::address::{Pages, count};
use crate::manager::error::Result;
use crate::manager::{Error, Limit};

impl Frames {
    /// Fills or trims the reserve to `target` frames.
    pub(in crate::manager) fn set_reserve(&self, target: u64) -> Result<()> {
        let mut ledger = self.ledger();
        let short = target.saturating_sub(ledger.reserve.frames());
        if short > ledger.free.frames() + ledger.recycled.frames() {
            return Err(Error::Limit(Limit::Memory));
        }
        let lacking = short.saturating_sub(ledger.free.frames());
        let (recycled, mut runs) = (ledger.recycled.take(lacking), ledger.free.take(short));
        drop(ledger);

        let zeroed = recycled.iter().try_for_each(|run| self.memory.discard(run));
        runs.extend(recycled);
        let filled = zeroed.and_then(|()| {
            runs.iter().try_for_each(|run| {
                self.memory.fault_in_huge(run);
                self.memory.fault_in_for_writing(run)
            })
        });
        if filled.is_ok() {
            let mut ledger = self.ledger();
            for run in runs {
                ledger.reserve.give(run);
            }
            let excess = ledger.reserve.frames().saturating_sub(target);
            runs = ledger.reserve.take(excess);
        }
        self.discard(runs);
        filled.map_err(Error::host("allocate the reserve"))
    }

    pub(in crate::manager) fn set_recycle_limit(&self, frames: u64) {
        let mut ledger = self.ledger();
        ledger.recycle_limit = frames;
        let excess = ledger.recycled.frames().saturating_sub(frames);
        let runs = ledger.recycled.take(excess);
        drop(ledger);
        self.discard(runs);
    }

    /// Keeps the longest of `runs`, which have no users, up to the limit. Returns the rest.
    pub(super) fn recycle(&self, mut runs: Vec<Pages>) -> Vec<Pages> {
        runs.sort_by_key(|run| Reverse(count(run)));
        for run in &mut runs {
            let mut ledger = self.ledger();
            let room = ledger
                .recycle_limit
                .saturating_sub(ledger.recycled.frames());
            if room == 0 {
                break;
            }
            let kept = run.start..run.start + count(run).min(room);
            run.start = kept.end;
            ledger.recycled.give(kept);
        }
        runs.retain(|run| !run.is_empty());
        runs
    }
}
