//! New frames for a fault, a pin or a fork: all that it needs, filled, or none.
//!
//! Everything that can fail happens here, before any table changes. The frames are taken under the
//! ledger's lock and filled without it, while nobody else can know of them.

use std::collections::VecDeque;
use std::io;

use super::copier::Copier;
use super::frames::{Frames, Ledger};
use super::pool::Pool;
use super::region::FileId;
use crate::manager::address::{Pages, count, moved_to, whole_blocks};
use crate::manager::error::Result;
use crate::manager::{Error, Limit};

/// Pages that need frames of their own.
#[derive(Clone, Debug, Default)]
pub(super) struct Need {
    /// The file whose pages they are, or `None` for the address space's.
    pub(super) file: Option<FileId>,
    pub(super) pages: Pages,
    /// The first of the frames to copy, or `None` for zeros.
    pub(super) source: Option<u64>,
    /// The first of the frames that they should get, if those are unused.
    pub(super) goal: Option<u64>,
    /// Whether whole blocks of zeros should be huge pages on the host.
    pub(super) huge: bool,
}

impl Need {
    /// Gives up its first `len` pages, and returns the need for them.
    pub(super) fn split_off_front(&mut self, len: u64) -> Self {
        let pages = self.pages.start..self.pages.start + len;
        let front = Self { pages, ..*self };
        self.pages.start += len;
        self.source = self.source.map(|source| source + len);
        front
    }
}

/// The pool that frames came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Origin {
    Free,
    Reserve,
    Recycled,
}

/// A need, or part of one, with the first of its frames. They have one map, to be entered in a table.
#[derive(Debug)]
pub(super) struct Grant {
    pub(super) need: Need,
    pub(super) frame: u64,
    pub(super) origin: Origin,
}

impl Grant {
    pub(super) fn frames(&self) -> Pages {
        moved_to(self.frame, &self.need.pages)
    }

    fn source(&self) -> Option<Pages> {
        Some(moved_to(self.need.source?, &self.need.pages))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    /// The host may allocate the frames when they are first touched. The limit on extents does not
    /// apply, because a guest cannot be told that a store failed.
    Access,
    /// The host must allocate them now. The pin records this many extents besides.
    Pin(usize),
    /// The sources are pinned, and the reserve is for this. The child has this many extents besides.
    Fork(usize),
}

impl Frames {
    /// Meets every need.
    pub(super) fn supply(&self, needs: Vec<Need>, purpose: Purpose) -> Result<Vec<Grant>> {
        let grants = self.ledger().take(needs, purpose)?;
        let allowed = self.allow_extents(match purpose {
            Purpose::Access => 0,
            // A grant can cut an extent in two, and the pin records it once more.
            Purpose::Pin(others) => 3 * grants.len() + others,
            Purpose::Fork(others) => grants.len() + others,
        });
        let runs = runs(&grants);
        let filled = allowed.and_then(|()| {
            (self.fill(&grants, &runs, purpose)).map_err(Error::host("allocate and fill frames"))
        });
        for (frames, origin) in runs {
            match (&filled, origin) {
                (Ok(()), _) => self.hold(frames),
                (Err(_), Origin::Free) => self.discard([frames]),
                (Err(_), _) => _ = self.ledger().pool(origin).give(frames),
            }
        }
        filled.map(|()| grants)
    }

    /// On an error the reserve's frames are still zeros.
    fn fill(&self, grants: &[Grant], runs: &[(Pages, Origin)], purpose: Purpose) -> io::Result<()> {
        let memory = &*self.memory;
        let (pin, fork) = (
            matches!(purpose, Purpose::Pin(_)),
            matches!(purpose, Purpose::Fork(_)),
        );
        for (frames, _) in runs.iter().filter(|run| run.1 == Origin::Recycled) {
            match fork {
                // Their last user may never have touched them.
                true => memory.fault_in_for_writing(frames)?,
                // Only a fork is sure to overwrite every byte.
                false => memory.discard(frames)?,
            }
        }
        let is_allocated = |grant: &&Grant| match grant.origin {
            Origin::Free => false,
            Origin::Reserve => true,
            Origin::Recycled => fork,
        };
        let mut copier = Copier::new(memory);
        for grant in grants.iter().filter(|grant| !is_allocated(grant)) {
            match grant.source() {
                // Much registered memory has never been written, and a hole is a copy of that.
                Some(source) if fork => (source.zip(grant.frames()))
                    .filter(|&(from, _)| !memory.is_zero(from))
                    .try_for_each(|(from, to)| copier.add(from..from + 1, to))?,
                Some(source) => copier.add(source, grant.frame)?,
                None if pin => {
                    memory.fault_in_huge(&grant.frames());
                    memory.fault_in(&grant.frames())?;
                }
                None if grant.need.huge => _ = memory.fault_in_huge(&grant.frames()),
                None => {}
            }
        }
        copier.flush()?;
        for grant in grants.iter().filter(is_allocated) {
            if let Some(source) = grant.source() {
                memory.copy(&source, grant.frame);
            }
        }
        Ok(())
    }
}

/// The frames of `grants`, with neighbours joined.
fn runs(grants: &[Grant]) -> Vec<(Pages, Origin)> {
    let mut runs: Vec<(Pages, Origin)> = Vec::new();
    for grant in grants {
        match runs.last_mut() {
            Some((last, origin)) if last.end == grant.frame && *origin == grant.origin => {
                last.end = grant.frames().end;
            }
            _ => runs.push((grant.frames(), grant.origin)),
        }
    }
    runs
}

fn total<'a>(needs: impl IntoIterator<Item = &'a Need>) -> u64 {
    needs.into_iter().map(|need| count(&need.pages)).sum()
}

impl Ledger {
    fn pool(&mut self, origin: Origin) -> &mut Pool {
        match origin {
            Origin::Free => &mut self.free,
            Origin::Reserve => &mut self.reserve,
            Origin::Recycled => &mut self.recycled,
        }
    }

    fn take(&mut self, needs: Vec<Need>, purpose: Purpose) -> Result<Vec<Grant>> {
        if total(&needs) > self.free.frames() + self.reserve.frames() + self.recycled.frames() {
            return Err(Error::Limit(Limit::Memory));
        }
        let (mut grants, mut left) = (Vec::with_capacity(needs.len()), VecDeque::new());
        for need in needs {
            let met = need.goal.and_then(|frame| {
                let goal = moved_to(frame, &need.pages);
                let mut pools = [Origin::Free, Origin::Recycled].into_iter();
                Some(frame).zip(pools.find(|&origin| self.pool(origin).take_exactly(&goal)))
            });
            match met {
                Some((frame, origin)) => grants.push(Grant {
                    need,
                    frame,
                    origin,
                }),
                None => left.push_back(need),
            }
        }
        let origins = match purpose {
            Purpose::Fork(_) => [Origin::Reserve, Origin::Recycled, Origin::Free],
            _ => [Origin::Free, Origin::Recycled, Origin::Reserve],
        };
        for origin in origins {
            let pool = self.pool(origin);
            if left.is_empty() || pool.frames() == 0 {
                continue;
            }
            // A block of pages in a block of frames is what the host can map as one huge page.
            let mut blocks = take_whole_blocks(&mut left);
            deal(
                pool.take_blocks(total(&blocks)),
                origin,
                &mut blocks,
                &mut grants,
            );
            left.append(&mut blocks);
            deal(pool.take(total(&left)), origin, &mut left, &mut grants);
        }
        Ok(grants)
    }
}

/// Leaves in `needs` only their ragged ends.
fn take_whole_blocks(needs: &mut VecDeque<Need>) -> VecDeque<Need> {
    let (mut blocks, mut heads) = (VecDeque::new(), VecDeque::new());
    for need in needs.iter_mut() {
        let whole = whole_blocks(&need.pages);
        if !whole.is_empty() {
            heads.push_back(need.split_off_front(whole.start - need.pages.start));
            blocks.push_back(need.split_off_front(count(&whole)));
        }
    }
    needs.append(&mut heads);
    needs.retain(|need| !need.pages.is_empty());
    blocks
}

/// Deals `runs` out to the first of `needs`, which can use them all.
fn deal(runs: Vec<Pages>, origin: Origin, needs: &mut VecDeque<Need>, grants: &mut Vec<Grant>) {
    for mut run in runs {
        while !run.is_empty()
            && let Some(first) = needs.front_mut()
        {
            let need = first.split_off_front(count(&run).min(count(&first.pages)));
            if first.pages.is_empty() {
                needs.pop_front();
            }
            let frame = run.start;
            run.start += count(&need.pages);
            grants.push(Grant {
                need,
                frame,
                origin,
            });
        }
    }
}
