//! Fork: share what is not pinned, copy what is. Linux's `dup_mmap` and `copy_present_page`.
//!
//! The parent's lock is held throughout, so nothing of its can be pinned between the plan and the
//! end. A pin that is dropped meanwhile costs a needless copy, and nothing else.

use std::sync::Arc;

use super::Context;
#[cfg(test)]
use super::bugs::Bug;
use super::region::Region;
use super::supply::{Grant, Need, Origin, Purpose};
use super::table::Table;
use crate::manager::address::{Pages, count};
use crate::manager::error::Result;
use crate::manager::sync::lock;
use crate::manager::{PAGE_SIZE, Protection};

/// A run of pinned pages this long is left writable. Shorter ones are write-protected along with
/// their neighbours, because a host call for each gap costs more than the faults that undo it.
const WORTH_SKIPPING: u64 = 512;

#[derive(Debug, Default)]
struct Plan {
    regions: Vec<(Pages, Region)>,
    /// The extents that become copy-on-write, with their first frames.
    shared: Vec<(Pages, u64)>,
    /// Ranges of the parent that cover those.
    write_protect: Vec<Pages>,
    pinned: Vec<Need>,
}

/// What a fork did, in pages.
#[derive(Debug)]
pub(in crate::manager) struct Cost {
    pub(in crate::manager) shared: u64,
    pub(in crate::manager) copied: u64,
    pub(in crate::manager) from_reserve: u64,
    pub(in crate::manager) recycled: u64,
    pub(in crate::manager) extents: usize,
}

impl Context<'_> {
    /// Fills the empty address space `child`. After an error this one is as it was.
    pub(in crate::manager) fn fork(&mut self, child: &mut Context<'_>) -> Result<Cost> {
        let plan = self.plan_fork();
        let copied = plan.pinned.iter().map(|need| count(&need.pages)).sum();
        self.pass_on_devices(&mut child.space.cache)?;
        let extents = plan.regions.len() + plan.shared.len();
        let most = self.space.fork_copy_limit.unwrap_or(u64::MAX) / PAGE_SIZE;
        let copies = (self.frames).supply(plan.pinned, Purpose::Fork { extents, most })?;
        if let Err(refusal) = self.frames.share(&plan.shared) {
            self.frames
                .release(copies.iter().map(Grant::frames).collect());
            return Err(refusal);
        }

        let from = |origin| {
            let grants = copies.iter().filter(|grant| grant.origin == origin);
            grants.map(|grant| count(&grant.need.pages)).sum()
        };
        let cost = Cost {
            shared: plan.shared.iter().map(|(pages, _)| count(pages)).sum(),
            copied,
            from_reserve: from(Origin::Reserve),
            recycled: from(Origin::Recycled),
            extents: extents + copies.len(),
        };
        for pages in plan.write_protect {
            #[cfg(test)]
            if Bug::ForkLeavesTheParentWritable.is_planted() {
                break;
            }
            (self.space.cache).restrict(pages, Protection::READ | Protection::EXECUTE);
        }
        child.space.memlock_limit = self.space.memlock_limit;
        child.space.family = Arc::clone(&self.space.family);
        lock(&self.space.family).insert(child.space.id);
        for (pages, region) in plan.regions {
            if let Some(window) = region.file {
                child.open(&self.space.files[&window.id].0);
            }
            child.occupy(pages, region);
        }
        let mut extents = plan.shared;
        extents.extend((copies.into_iter()).map(|Grant { need, frame, .. }| (need.pages, frame)));
        child.space.table = Table::from_extents(&self.frames.tally, extents);

        let counters = &mut self.frames.ledger().counters;
        counters.forks += 1;
        counters.copied_at_fork += copied;
        Ok(cost)
    }

    fn plan_fork(&self) -> Plan {
        let mut plan = Plan::default();
        let inherited = self
            .space
            .regions
            .iter()
            .filter(|(_, region)| !region.dont_fork);
        for (pages, region) in inherited {
            plan.regions.push((pages.clone(), region));
            if region.wipe_on_fork {
                continue;
            }
            let mut extend_protection = false;
            for (pages, frame) in self.space.table.within(pages) {
                self.frames.users(pages, frame, |pages, frame, users| {
                    let pinned = users.pins > 0;
                    #[cfg(test)]
                    let pinned = pinned && !self.overlooks_pin(&pages, &region, plan.pinned.len());
                    if pinned && self.frames.options.early_copy {
                        extend_protection &= count(&pages) < WORTH_SKIPPING;
                        let source = Some(frame);
                        return plan.pinned.push(Need {
                            pages,
                            source,
                            ..Need::default()
                        });
                    }
                    match plan.write_protect.last_mut() {
                        Some(last) if extend_protection => last.end = pages.end,
                        _ => plan.write_protect.push(pages.clone()),
                    }
                    extend_protection = true;
                    plan.shared.push((pages, frame));
                });
            }
        }
        plan
    }
}
