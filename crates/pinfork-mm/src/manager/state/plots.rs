//! Where the frames of a mapping should go, so that they end up side by side.
//!
//! Frames handed out in the order of first touch are as scattered as that order. So the first
//! touch sets aside a plot: free blocks, as many as the mapping has. Each page then asks for its own
//! place in the plot. A plot is only a wish. It takes no frames, and when a place turns out to be
//! in use, a new plot replaces the old.

use std::fmt;

use super::frames::Frames;
use super::runs::Runs;
use super::supply::Need;
use crate::manager::address::{
    BLOCK, Pages, block_numbers, count, intersection, moved_to, pages_of, whole_blocks,
};
use crate::manager::{Limit, PAGE_SIZE};

/// The most plots that an address space or a file remembers. Past it they start over.
const MAX_PLOTS: usize = 1024;
/// A plot takes at most this part of all frames.
const SHARE: u64 = 16;

/// From pages, in whole blocks, to the distance to their frames.
#[derive(Default)]
pub(super) struct Plots(Runs<u64>);

impl Plots {
    /// Adds `need` to `needs`, in parts that each have a goal if there is room for one.
    /// `mapping` is the pages around it that belong together.
    pub(super) fn place(
        &mut self,
        frames: &Frames,
        mut need: Need,
        mapping: &Pages,
        needs: &mut Vec<Need>,
    ) {
        // It will be refused, and its parts could be millions.
        if count(&need.pages) > frames.options.get(Limit::Memory) / PAGE_SIZE {
            return needs.push(need);
        }
        while !need.pages.is_empty() {
            let goal = (self.free_place(frames, &need.pages))
                .or_else(|| self.replace(frames, &need.pages, mapping));
            let Some(goal) = goal else {
                return needs.push(need);
            };
            needs.push(Need {
                goal: Some(goal.start),
                ..need.split_off_front(count(&goal))
            });
        }
    }

    /// The place of as many of `pages` as their first one's plot has.
    fn place_of(&self, pages: &Pages) -> Option<Pages> {
        let (plot, distance) = self.0.at(pages.start)?;
        let first = pages.start.wrapping_add(distance);
        Some(moved_to(first, &intersection(pages, &plot)))
    }

    /// Whether `pages` have a place, and it is in use.
    pub(super) fn is_taken(&self, frames: &Frames, pages: &Pages) -> bool {
        (self.place_of(pages)).is_some_and(|place| !frames.ledger().free.contains(&place))
    }

    fn free_place(&self, frames: &Frames, pages: &Pages) -> Option<Pages> {
        (self.place_of(pages)).filter(|place| frames.ledger().free.contains(place))
    }

    /// Makes a new plot for the first of `pages`, and returns their place in it.
    fn replace(&mut self, frames: &Frames, pages: &Pages, mapping: &Pages) -> Option<Pages> {
        if self.0.len() >= MAX_PLOTS {
            self.0 = Runs::default();
        }
        let block = pages.start / BLOCK;
        let window = |len: u64| block - block % len..block - block % len + len;
        let most = count(&frames.memory.frames()) / BLOCK / SHARE;
        // The neighbours that have other plots keep them.
        let alike = block_numbers(&self.0.around(pages.start));
        let mut wanted = intersection(&alike, &block_numbers(mapping));
        // But a new buffer takes over the blocks that it shares with them, or it would be in pieces.
        if count(&wanted) > 1 {
            let wider = wanted.start.saturating_sub(1)..wanted.end + 1;
            wanted = intersection(&wider, &block_numbers(mapping));
        }
        wanted = intersection(&wanted, &window(most.max(1)));

        let mut ledger = frames.ledger();
        if !ledger.free.has_room_for_plot(count(&wanted)) {
            return None;
        }
        let plot = ledger.free.set_aside(count(&wanted))?;
        drop(ledger);
        if count(&plot) / BLOCK < count(&wanted) {
            wanted = intersection(&wanted, &window(count(&plot) / BLOCK));
        }
        let covered = pages_of(&wanted);
        let distance = plot.start.wrapping_sub(covered.start);
        self.0.set(covered, Some(distance));
        self.place_of(pages)
    }

    /// Forgets the plots of `pages`, which are no longer mapped.
    pub(super) fn forget(&mut self, pages: &Pages) {
        self.0.set(whole_blocks(pages), None);
    }
}

/// Nothing, since wishes are no part of the books.
impl fmt::Debug for Plots {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plots").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::Identity;
    use crate::manager::Options;
    use crate::manager::sys::Memory;

    #[test]
    fn a_need_for_more_than_all_memory_is_not_cut_into_parts() {
        let options = Options::default().limit(Limit::Memory, 2 * BLOCK * PAGE_SIZE);
        let memory = Arc::new(Memory::new(2 * BLOCK).unwrap());
        let frames = Frames::new(memory, options, None, Identity::unique());
        let (pages, mut needs) = (0..1000 * BLOCK, Vec::new());
        let need = Need {
            pages: pages.clone(),
            ..Need::default()
        };
        Plots::default().place(&frames, need, &pages, &mut needs);
        assert_eq!(needs.len(), 1);
    }
}
