//! Moving scattered frames together before they are pinned, after which they cannot move.
//!
//! A pin's host address takes a host mapping for each extent. [Plots](super::plots) keep most
//! memory in few extents, but not a heap that has been written here and there between forks.
//! Nothing here can fail a pin: what cannot move stays.

use std::sync::Arc;

use super::Context;
use super::backing::{Holder, Segment};
use super::supply::{Need, Purpose};
use crate::manager::Limit;
use crate::manager::address::{
    BLOCK, Pages, block_numbers, count, in_blocks, intersection, moved_to, pages_of,
};
use crate::manager::sync::lock;

/// Extents that are this long on average cost far less to map than to copy.
const LONG_ENOUGH: u64 = BLOCK / 2;

/// Private pages with frames that no other address space has.
struct Run {
    pages: Pages,
    frame: u64,
    pinned: bool,
}

impl Run {
    fn of(segment: Segment) -> Option<Self> {
        let Holder::Space(users) = segment.holder else {
            return None;
        };
        Some(Self {
            frame: segment.frame.filter(|_| users.maps == 1)?,
            pages: segment.pages,
            pinned: users.pins > 0,
        })
    }

    fn distance(&self) -> u64 {
        self.frame.wrapping_sub(self.pages.start)
    }
}

impl Context<'_> {
    /// Gathers `pages`, which are about to be pinned and lie in `extents`, if that is worth it.
    /// Returns whether it tried.
    pub(super) fn gather(&mut self, pages: &Pages, extents: usize) -> bool {
        let budget = self.frames.options.get(Limit::HostMappings) / 4;
        let scattered = extents > 1 && count(pages) / (extents as u64) < LONG_ENOUGH;
        let blocked: Vec<_> = if self.space.table.len() as u64 > budget {
            // Many small pins could fix these frames where a large one cannot reach them all.
            let blocks = in_blocks(pages_of(&block_numbers(pages)));
            blocks.flat_map(|block| self.line_up(block)).collect()
        } else if !scattered {
            return false;
        } else if count(pages) <= BLOCK {
            self.line_up(pages.clone())
        } else {
            (in_blocks(pages.clone()).flat_map(|part| self.line_up(part))).collect()
        };
        if blocked.len() as u64 > budget {
            self.clear_relatives_from(&blocked);
            self.move_where_unused(blocked);
        }
        true
    }

    /// Moves the frames of `pages` in line with those that are pinned, or else to new blocks.
    /// Returns the moves whose goals are in use.
    fn line_up(&mut self, pages: Pages) -> Vec<Need> {
        let segments = self.segments(pages.clone()).into_iter();
        let runs: Vec<_> = segments.filter_map(Run::of).collect();
        if runs.iter().all(|run| run.distance() == runs[0].distance()) {
            return Vec::new();
        }
        let pinned = runs.iter().filter(|run| run.pinned);
        let distance = pinned
            .max_by_key(|run| count(&run.pages))
            .map(Run::distance);
        let Some(distance) = distance.or_else(|| self.distance_to_new_blocks(&pages)) else {
            return Vec::new();
        };
        let astray = runs
            .into_iter()
            .filter(|run| !run.pinned && run.distance() != distance);
        let moves = astray.filter_map(|run| {
            Some(Need {
                // A pinned frame can be too near the start of the memfd for its neighbours.
                goal: Some(run.pages.start.checked_add_signed(distance.cast_signed())?),
                source: Some(run.frame),
                pages: run.pages,
                ..Need::default()
            })
        });
        self.move_where_unused(moves.collect())
    }

    fn distance_to_new_blocks(&self, pages: &Pages) -> Option<u64> {
        let blocks = block_numbers(pages);
        let frames = self.frames.ledger().free.set_aside(count(&blocks))?;
        (count(&frames) == count(&blocks) * BLOCK)
            .then(|| frames.start.wrapping_sub(blocks.start * BLOCK))
    }

    /// Makes the moves whose goals are unused, and returns the others.
    fn move_where_unused(&mut self, moves: Vec<Need>) -> Vec<Need> {
        let (possible, blocked) = moves.into_iter().partition(|need| {
            let ledger = self.frames.ledger();
            goal(need)
                .is_some_and(|goal| ledger.free.contains(&goal) || ledger.recycled.contains(&goal))
        });
        self.move_frames(possible);
        blocked
    }

    fn move_frames(&mut self, moves: Vec<Need>) {
        // First, or a store during the copy would be lost.
        for need in &moves {
            self.space.cache.unmap(need.pages.clone());
        }
        if let Ok(grants) = self.frames.supply(moves, Purpose::Access) {
            let replaced = self.enter_grants(grants);
            self.frames.release(replaced.old_frames);
        }
    }

    /// Moves other address spaces off the goals of `blocked`. A child has them if this one has
    /// written around its pins since the fork. One that is busy is left alone.
    fn clear_relatives_from(&self, blocked: &[Need]) {
        let spaces: Vec<_> = lock(&self.state.spaces)
            .iter()
            .filter(|(id, _)| **id != self.space.id)
            .map(|(_, space)| Arc::clone(space))
            .collect();
        for mut space in spaces.iter().filter_map(|space| space.try_lock().ok()) {
            let mut relative = self.state.context(&mut space);
            let mut moves = Vec::new();
            for need in blocked {
                let Some(goal) = goal(need) else { continue };
                for (pages, frame) in relative.space.table.within(need.pages.clone()) {
                    self.frames.users(pages, frame, |pages, frame, users| {
                        if users.pins == 0
                            && !intersection(&moved_to(frame, &pages), &goal).is_empty()
                        {
                            let source = Some(frame);
                            moves.push(Need {
                                pages,
                                source,
                                ..Need::default()
                            });
                        }
                    });
                }
            }
            relative.move_frames(moves);
        }
    }
}

fn goal(need: &Need) -> Option<Pages> {
    Some(moved_to(need.goal?, &need.pages))
}
