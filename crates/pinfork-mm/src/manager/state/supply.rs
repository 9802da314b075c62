//! New frames for a fault, a pin or a fork: all that it needs, filled, or none.
//!
//! Everything that can fail happens here, before any table changes. The frames are taken under the
//! ledger's lock and filled without it, while nobody else can know of them.

use std::collections::VecDeque;

use super::frames::{Frames, Ledger};
use super::original::Original;
use super::pool::Pool;
use super::region::FileId;
use crate::manager::address::{Pages, count, moved_to, whole_blocks};
use crate::manager::budget::{Promise, Urgency};
use crate::manager::error::Result;
use crate::manager::{Error, Limit, PAGE_SIZE};

/// Pages that need frames of their own.
#[derive(Clone, Debug, Default)]
pub(super) struct Need {
    /// The file whose pages they are, or `None` for the address space's.
    pub(super) file: Option<FileId>,
    pub(super) pages: Pages,
    /// The first of the frames to copy, or `None` for zeros.
    pub(super) source: Option<u64>,
    /// What they hold in place of those zeros.
    pub(super) original: Option<Original>,
    /// The first of the frames that they should get, if those are unused.
    pub(super) goal: Option<u64>,
}

impl Need {
    /// Gives up its first `len` pages, and returns the need for them.
    pub(super) fn split_off_front(&mut self, len: u64) -> Self {
        let pages = self.pages.start..self.pages.start + len;
        let front = Self {
            pages,
            ..self.clone()
        };
        self.original = self.original.as_ref().map(|original| original.ahead(len));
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
#[derive(Clone, Debug)]
pub(super) struct Grant {
    pub(super) need: Need,
    pub(super) frame: u64,
    pub(super) origin: Origin,
}

impl Grant {
    pub(super) fn frames(&self) -> Pages {
        moved_to(self.frame, &self.need.pages)
    }

    pub(super) fn source(&self) -> Option<Pages> {
        Some(moved_to(self.need.source?, &self.need.pages))
    }

    /// Gives up its first `len` pages, and returns the grant of them.
    pub(super) fn split_off_front(&mut self, len: u64) -> Self {
        let need = self.need.split_off_front(len);
        let front = Self { need, ..*self };
        self.frame += len;
        front
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    /// A load or a store. The limit on extents does not apply, since a guest cannot be told of it.
    Access,
    /// As `Access`, but the guest can do without: these are ahead of it, or only better placed.
    Optional,
    /// The pin records this many extents besides.
    Pin(usize),
    /// The sources are pinned, and the reserve is for this.
    Fork {
        /// The child's, besides those of the copies.
        extents: usize,
        /// The most frames that it may take.
        most: u64,
    },
}

/// Frames that have left their pools, and must be given to [`Frames::fill`].
#[must_use]
pub(super) struct Order<'a> {
    grants: Vec<Grant>,
    purpose: Purpose,
    _promise: Option<Promise<'a>>,
}

impl Order<'_> {
    /// The frames that it copies.
    pub(super) fn sources(&self) -> Vec<Pages> {
        self.grants.iter().filter_map(Grant::source).collect()
    }
}

impl Frames {
    /// Meets every need.
    pub(super) fn supply(&self, needs: Vec<Need>, purpose: Purpose) -> Result<Vec<Grant>> {
        self.fill(self.order(needs, purpose)?)
    }

    /// Takes frames for every need. This is quick.
    pub(super) fn order(&self, needs: Vec<Need>, purpose: Purpose) -> Result<Order<'_>> {
        let urgency = match purpose {
            Purpose::Access => Urgency::MustNotFail,
            _ => Urgency::CanFail,
        };
        let wanted = total(&needs);
        let promise = self.promise(wanted, urgency);
        let mut ledger = self.ledger();
        let idle = ledger.reserve.frames() + ledger.recycled.frames();
        let tight = self.room(&ledger, promise.as_ref(), wanted, idle)? < wanted;
        let origins = match purpose {
            Purpose::Fork { .. } => [Origin::Reserve, Origin::Recycled, Origin::Free],
            _ if tight => [Origin::Recycled, Origin::Reserve, Origin::Free],
            _ => [Origin::Free, Origin::Recycled, Origin::Reserve],
        };
        Ok(Order {
            grants: ledger.take(needs, origins, tight),
            purpose,
            _promise: promise,
        })
    }

    pub(super) fn promise(&self, wanted: u64, urgency: Urgency) -> Option<Promise<'_>> {
        let budget = self.budget.as_ref().filter(|_| wanted > 0)?;
        Some(budget.promise(wanted, urgency))
    }

    /// How many free frames may be taken. It fails unless those and `idle` others make `wanted`.
    pub(super) fn room(
        &self,
        ledger: &Ledger,
        promise: Option<&Promise<'_>>,
        wanted: u64,
        idle: u64,
    ) -> Result<u64> {
        let taken = count(&self.memory.frames()) - ledger.free.frames();
        let within_limit = (self.options.get(Limit::Memory) / PAGE_SIZE).saturating_sub(taken);
        let room = within_limit.min(promise.map_or(u64::MAX, |promise| promise.frames));
        match promise {
            _ if room + idle >= wanted => Ok(room),
            Some(_) => Err(Error::HostMemory),
            None => Err(Error::Limit(Limit::Memory)),
        }
    }

    /// Fills the frames of `order`, or else puts them back. This is slow, and needs no lock.
    pub(super) fn fill(&self, order: Order<'_>) -> Result<Vec<Grant>> {
        let (grants, purpose) = (order.grants, order.purpose);
        let allowed = match purpose {
            Purpose::Access | Purpose::Optional => Ok(()),
            // A grant can cut an extent in two, and the pin records it once more.
            Purpose::Pin(others) => self.allow_extents(3 * grants.len() + others),
            // Only now, so that the experiment's fork fails as one does that the host refuses.
            Purpose::Fork { most, .. } if total(grants.iter().map(|grant| &grant.need)) > most => {
                Err(Error::Limit(Limit::Memory))
            }
            Purpose::Fork { extents, .. } => self.allow_extents(grants.len() + extents),
        };
        let filled = allowed.and_then(|()| {
            (self.fill_grants(&grants, purpose)).map_err(Error::host("allocate and fill frames"))
        });
        // A host's file can fail when part of it is in the reserve's frames, which must be zeros.
        let dirty = grants.iter().any(|grant| grant.need.original.is_some());
        for (frames, origin) in runs(&grants) {
            match (&filled, origin) {
                (Ok(()), _) => _ = self.hold(frames),
                (Err(_), _) if dirty || origin == Origin::Free => self.discard([frames]),
                (Err(_), _) => _ = self.ledger().pool(origin).give(frames),
            }
        }
        filled.map(|()| grants)
    }
}

/// The frames of `grants`, with neighbours joined.
pub(super) fn runs(grants: &[Grant]) -> Vec<(Pages, Origin)> {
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

    /// Meets `needs`, for which there are enough frames, from `origins` in turn. If memory is
    /// `tight`, no goal is worth a free frame while there are idle ones.
    fn take(&mut self, needs: Vec<Need>, origins: [Origin; 3], tight: bool) -> Vec<Grant> {
        let (mut grants, mut left) = (Vec::with_capacity(needs.len()), VecDeque::new());
        for need in needs {
            let met = need.goal.filter(|_| !tight).and_then(|frame| {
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
        grants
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
