//! Moving scattered frames together before they are pinned, after which they cannot move.
//!
//! A pin's host address takes a host mapping for each extent. [Plots](super::plots) keep most
//! memory in few extents, and forks mostly [leave it so](super::family). This deals with the rest.
//! Nothing here can fail a pin: what cannot move stays.

use std::collections::BTreeMap;

use super::Context;
use super::backing::{Holder, Replaced, Segment};
#[cfg(test)]
use super::bugs::Bug;
use super::supply::{Need, Purpose};
use crate::manager::Limit;
use crate::manager::address::{
    BLOCK, Pages, block_numbers, count, in_blocks, intersection, moved_to, pages_of,
};
use crate::manager::sync::lock_those_not_busy;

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
        let crowded = self.space.table.len() as u64 > budget;
        let mut blocked: Vec<_> = if crowded {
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
        #[cfg(test)]
        self.move_if(Bug::GatheringMovesPinnedFrames, pages);
        blocked.retain(|need| !intersection(&need.pages, pages).is_empty());
        if crowded && !blocked.is_empty() {
            self.clear_relatives_from(&blocked);
            self.move_where_unused(blocked);
        }
        true
    }

    /// Moves the frames of `pages` in line with those that are pinned, or else with most of the
    /// others if there is room, or else to new blocks. Returns the moves whose goals are in use.
    fn line_up(&mut self, pages: Pages) -> Vec<Need> {
        let segments = self.segments(pages.clone()).into_iter();
        let runs: Vec<_> = segments.filter_map(Run::of).collect();
        if runs.iter().all(|run| run.distance() == runs[0].distance()) {
            return Vec::new();
        }
        let pinned = commonest_distance(runs.iter().filter(|run| run.pinned));
        let roomy = || {
            let distance = commonest_distance(runs.iter())?;
            let moves = moves_to(distance, &runs);
            moves
                .iter()
                .all(|need| self.is_unused(need))
                .then_some(distance)
        };
        match pinned
            .or_else(roomy)
            .or_else(|| self.distance_to_new_blocks(&pages))
        {
            Some(distance) => self.move_where_unused(moves_to(distance, &runs)),
            None => Vec::new(),
        }
    }

    fn distance_to_new_blocks(&self, pages: &Pages) -> Option<u64> {
        let blocks = block_numbers(pages);
        let frames = self.frames.ledger().free.set_aside(count(&blocks))?;
        (count(&frames) == count(&blocks) * BLOCK)
            .then(|| frames.start.wrapping_sub(blocks.start * BLOCK))
    }

    /// Makes the moves whose goals are unused, and returns the others.
    fn move_where_unused(&mut self, moves: Vec<Need>) -> Vec<Need> {
        let (possible, blocked) = moves.into_iter().partition(|need| self.is_unused(need));
        self.move_frames(possible);
        blocked
    }

    pub(super) fn move_frames(&mut self, moves: Vec<Need>) {
        // First, or a store during the copy would be lost.
        for need in &moves {
            self.space.cache.unmap(need.pages.clone());
        }
        if let Ok(grants) = self.frames.supply(moves, Purpose::Optional)
            && self.allow_moves(&grants).is_ok()
        {
            let mut replaced = Replaced::default();
            for grant in grants {
                self.move_pages(grant.need.pages, grant.frame, &mut replaced);
            }
            self.frames.release(replaced.old_frames);
        }
    }

    /// Whether nobody has the goal of `need`.
    fn is_unused(&self, need: &Need) -> bool {
        let ledger = self.frames.ledger();
        goal(need)
            .is_some_and(|goal| ledger.free.contains(&goal) || ledger.recycled.contains(&goal))
    }

    /// Moves other address spaces off the goals of `blocked`. A child has them if this one has
    /// written around its pins since the fork. One that is busy is left alone.
    fn clear_relatives_from(&self, blocked: &[Need]) {
        let relatives = self.relatives(|_| true);
        for mut space in lock_those_not_busy(&relatives) {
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

/// The distance from page to frame that most pages of `runs` have.
fn commonest_distance<'a>(runs: impl Iterator<Item = &'a Run>) -> Option<u64> {
    let mut pages_at: BTreeMap<u64, u64> = BTreeMap::new();
    for run in runs {
        *pages_at.entry(run.distance()).or_default() += count(&run.pages);
    }
    let (distance, _) = pages_at.into_iter().max_by_key(|&(_, pages)| pages)?;
    Some(distance)
}

/// The moves that would bring the unpinned `runs` to `distance`.
fn moves_to(distance: u64, runs: &[Run]) -> Vec<Need> {
    let astray = (runs.iter()).filter(|run| !run.pinned && run.distance() != distance);
    let moves = astray.filter_map(|run| {
        Some(Need {
            // A frame can be too near the start of the memfd for its neighbours.
            goal: Some(run.pages.start.checked_add_signed(distance.cast_signed())?),
            source: Some(run.frame),
            pages: run.pages.clone(),
            ..Need::default()
        })
    });
    moves.collect()
}

fn goal(need: &Need) -> Option<Pages> {
    Some(moved_to(need.goal?, &need.pages))
}
