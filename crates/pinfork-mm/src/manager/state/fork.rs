//! Fork: share what is not pinned, copy what is. Linux's `dup_mmap` and `copy_present_page`.

use super::devices::Devices;
use super::region::Region;
use super::supply::{Grant, Need, Purpose};
use super::table::Table;
use super::{Context, SpaceId, State};
use crate::manager::address::{Pages, count, moved_to};
use crate::manager::error::Result;
use crate::manager::{Error, Limit, PAGE_SIZE, Platform, Protection};

/// A run of pinned pages this long is left writable. Shorter ones are write-protected along with
/// their neighbours, because a host call for each gap costs more than the faults that undo it.
const WORTH_SKIPPING: u64 = 512;

/// A fork that has all it needs, and can no longer fail.
#[derive(Debug, Default)]
#[must_use]
pub(in crate::manager) struct Fork {
    regions: Vec<(Pages, Region)>,
    /// The extents that become copy-on-write, with their first frames.
    shared: Vec<(Pages, u64)>,
    /// Ranges of the parent that cover those.
    write_protect: Vec<Pages>,
    /// The child's copies of the pinned pages.
    copies: Vec<Grant>,
    devices: Devices,
}

/// What a fork did, in pages.
#[derive(Debug)]
pub(in crate::manager) struct Cost {
    pub(in crate::manager) shared: u64,
    pub(in crate::manager) copied: u64,
    pub(in crate::manager) from_reserve: u64,
    pub(in crate::manager) extents: usize,
}

impl Fork {
    fn cost(&self) -> Cost {
        let pages = |grant: &Grant| count(&grant.need.pages);
        Cost {
            shared: self.shared.iter().map(|(pages, _)| count(pages)).sum(),
            copied: self.copies.iter().map(pages).sum(),
            from_reserve: self
                .copies
                .iter()
                .filter(|grant| grant.from_reserve)
                .map(pages)
                .sum(),
            extents: self.regions.len() + self.shared.len() + self.copies.len(),
        }
    }
}

impl State {
    /// Makes the child's copies. The parent is only read.
    pub(in crate::manager) fn prepare_fork(
        &mut self,
        parent: SpaceId,
        platform: &mut dyn Platform,
    ) -> Result<Fork> {
        self.allow_space()?;
        let (mut fork, needs) = self.space(parent).plan_fork();
        let copied: u64 = needs.iter().map(|need| count(&need.pages)).sum();
        if (self.space(parent).space.fork_copy_limit)
            .is_some_and(|limit| copied > limit / PAGE_SIZE)
        {
            return Err(Error::Limit(Limit::Memory));
        }
        fork.devices = self.space(parent).bequeath_devices(platform)?;
        let other_extents = fork.regions.len() + fork.shared.len();
        fork.copies = self.frames.supply(needs, other_extents, Purpose::Fork)?;
        Ok(fork)
    }

    /// Fills the empty address space `child`. The lock has been held since `fork` was prepared.
    pub(in crate::manager) fn commit_fork(
        &mut self,
        fork: Fork,
        parent: SpaceId,
        child: SpaceId,
    ) -> Cost {
        let cost = fork.cost();
        self.frames.counters.forks += 1;
        self.frames.counters.copied_at_fork += cost.copied;

        let parent = self.space(parent).space;
        let memlock_limit = parent.memlock_limit;
        for pages in fork.write_protect {
            parent
                .cache
                .restrict(pages, Protection::READ | Protection::EXECUTE);
        }

        let mut child = self.space(child);
        child.space.memlock_limit = memlock_limit;
        child.space.cache.devices = fork.devices;
        for (pages, region) in fork.regions {
            child.occupy(pages, region);
        }
        for (pages, frame) in &fork.shared {
            child.frames.hold(moved_to(*frame, pages));
        }
        let mut extents = fork.shared;
        extents.extend(
            fork.copies
                .into_iter()
                .map(|grant| (grant.need.pages, grant.frame)),
        );
        child.space.table = Table::from_extents(&child.frames.tally, extents);
        cost
    }
}

impl Context<'_> {
    pub(in crate::manager) fn set_fork_copy_limit(&mut self, bytes: Option<u64>) {
        self.space.fork_copy_limit = bytes;
    }

    fn plan_fork(&self) -> (Fork, Vec<Need>) {
        let (mut fork, mut needs) = (Fork::default(), Vec::new());
        for (pages, region) in self
            .space
            .regions
            .iter()
            .filter(|(_, region)| !region.dont_fork)
        {
            fork.regions.push((pages.clone(), region));
            if region.wipe_on_fork {
                continue;
            }
            let mut extend_protection = false;
            let extents = self.space.table.within(pages);
            for (pages, frame, users) in
                extents.flat_map(|(pages, frame)| self.frames.users(pages, frame))
            {
                if users.pins > 0 && self.frames.options.early_copy {
                    extend_protection &= count(&pages) < WORTH_SKIPPING;
                    needs.push(Need {
                        file: None,
                        pages,
                        source: Some(frame),
                    });
                    continue;
                }
                match fork.write_protect.last_mut() {
                    Some(last) if extend_protection => last.end = pages.end,
                    _ => fork.write_protect.push(pages.clone()),
                }
                extend_protection = true;
                fork.shared.push((pages, frame));
            }
        }
        (fork, needs)
    }
}
