//! Frames that nobody uses.

use std::fmt;

use super::gaps::Gaps;
use crate::manager::address::{BLOCK, Pages, block_numbers, count, intersection, pages_of};

/// Partly used blocks may always hold this many of a pool's frames. Each such block can cost the
/// host a page table, so this comes to 1 MiB.
const ALWAYS_STRANDED: u64 = 256 * BLOCK;
/// A plot of this many blocks is worth its page tables, however little else is in use.
const LARGE_PLOT: u64 = 8;

/// A set of frames.
///
/// It hands them out in rotation, so that what follows a [plot](super::plots) stays clear of it.
/// Once that has left too many blocks partly used, it fills the lowest holes instead.
#[derive(Default)]
pub(super) struct Pool {
    frames: Gaps,
    /// The numbers of the blocks that are here whole.
    blocks: Gaps,
    /// The frame at which the rotation goes on.
    cursor: u64,
    /// The most frames that it has had.
    capacity: u64,
}

impl Pool {
    pub(super) fn frames(&self) -> u64 {
        self.frames.total()
    }

    pub(super) fn contains(&self, frames: &Pages) -> bool {
        self.frames.contains(frames)
    }

    /// Adds `frames`, and returns the numbers of the blocks that they complete.
    pub(super) fn give(&mut self, frames: Pages) -> Pages {
        let touched = block_numbers(&frames);
        let run = self.frames.insert(frames);
        self.capacity = self.capacity.max(self.frames());
        let completed = intersection(&touched, &(run.start.div_ceil(BLOCK)..run.end / BLOCK));
        self.blocks.insert(completed.clone());
        completed
    }

    /// Takes exactly `frames`, if they are all here.
    pub(super) fn take_exactly(&mut self, frames: &Pages) -> bool {
        let here = self.contains(frames);
        if here {
            self.frames.remove(frames);
            self.blocks.remove(&block_numbers(frames));
        }
        here
    }

    /// Takes `wanted` frames, or all there are, in as few runs as it can. A long run starts a block.
    pub(super) fn take(&mut self, wanted: u64) -> Vec<Pages> {
        self.take_runs(wanted, |pool, left| {
            let blocks = (left >= BLOCK).then(|| pool.next_blocks(left.div_ceil(BLOCK)));
            match blocks.flatten() {
                Some(run) => Some(run.start..run.start + left),
                None => (pool.frames).next_fit(pool.start(), left.min(pool.frames.longest())),
            }
        })
    }

    /// As [`take`](Self::take), but only whole blocks.
    pub(super) fn take_blocks(&mut self, wanted: u64) -> Vec<Pages> {
        self.take_runs(wanted, |pool, left| {
            pool.next_blocks((left / BLOCK).min(pool.blocks.longest()))
        })
    }

    fn take_runs(
        &mut self,
        mut wanted: u64,
        choose: impl Fn(&Self, u64) -> Option<Pages>,
    ) -> Vec<Pages> {
        let mut taken = Vec::new();
        while wanted > 0
            && let Some(run) = choose(self, wanted).filter(|run| !run.is_empty())
        {
            self.take_exactly(&run);
            (self.cursor, wanted) = (run.end, wanted - count(&run));
            taken.push(run);
        }
        taken
    }

    /// Chooses up to `wanted` whole blocks in a row, and moves the rotation past them. Their frames
    /// stay here, and anybody may still get them.
    pub(super) fn set_aside(&mut self, wanted: u64) -> Option<Pages> {
        let wanted = wanted.min(self.blocks.longest());
        let blocks = self.blocks.next_fit(self.cursor.div_ceil(BLOCK), wanted)?;
        let frames = Some(pages_of(&blocks)).filter(|frames| !frames.is_empty())?;
        self.cursor = frames.end;
        Some(frames)
    }

    /// Whether a plot of `blocks` can be afforded. Half of the frames stay in whole blocks, for
    /// huge frames and for gathering.
    pub(super) fn has_room_for_plot(&self, blocks: u64) -> bool {
        let stranded = self.frames() - self.blocks.total() * BLOCK;
        let in_use = self.capacity - self.frames();
        stranded <= self.frames() / 2
            && (blocks >= LARGE_PLOT || stranded <= ALWAYS_STRANDED + 4 * in_use)
    }

    fn start(&self) -> u64 {
        match self.has_room_for_plot(1) {
            true => self.cursor,
            false => 0,
        }
    }

    fn next_blocks(&self, blocks: u64) -> Option<Pages> {
        let found = self.blocks.next_fit(self.start().div_ceil(BLOCK), blocks);
        found.as_ref().map(pages_of)
    }
}

/// Only its frames, which a call that fails leaves as they were.
impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.frames.fmt(f)
    }
}
