//! Frames that the host has allocated ahead of the fork that will copy into them.

use std::cmp::Reverse;

use super::frames::Frames;
use crate::manager::Error;
use crate::manager::address::{Pages, count};
use crate::manager::budget::Urgency;
use crate::manager::error::Result;

impl Frames {
    /// Fills or trims the reserve to `target` frames.
    pub(in crate::manager) fn set_reserve(&self, target: u64) -> Result<()> {
        let short = target.saturating_sub(self.ledger().reserve.frames());
        let promise = self.promise(short, Urgency::CanFail);
        let mut ledger = self.ledger();
        let room = self.room(&ledger, promise.as_ref(), short, ledger.recycled.frames())?;
        let lacking = short.saturating_sub(room);
        let (recycled, mut runs) = (
            ledger.recycled.take(lacking),
            ledger.free.take(short - lacking),
        );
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

    /// Frees the reserve and all that was recycled.
    pub(in crate::manager) fn trim(&self) {
        let mut ledger = self.ledger();
        let (reserved, recycled) = (ledger.reserve.frames(), ledger.recycled.frames());
        let mut runs = ledger.reserve.take(reserved);
        runs.extend(ledger.recycled.take(recycled));
        drop(ledger);
        self.discard(runs);
    }

    /// Keeps the longest of `runs`, which have no users, up to the limit. Returns the rest.
    pub(super) fn recycle(&self, mut runs: Vec<Pages>) -> Vec<Pages> {
        runs.sort_by_key(|run| Reverse(count(run)));
        for run in &mut runs {
            let mut ledger = self.ledger();
            let room = (self.options.recycle_limit).saturating_sub(ledger.recycled.frames());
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
