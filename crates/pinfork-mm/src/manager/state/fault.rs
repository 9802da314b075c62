//! Page faults: give frames to the pages that need them, and show those through the platform.
//!
//! A store gets one page, or its [stream's](super::streams) window, or a huge frame. A load from
//! private memory that was never written gets no frame: it is shown the manager's block of zeros.
//!
//! The host takes far longer to fill a long window than the manager takes to enter it. So that is
//! done with the address space unlocked, while its other threads fault, and entered if still valid.

use std::sync::Arc;

use super::backing::{Holder, Replaced, Segment};
use super::frames::Frames;
use super::region::Region;
use super::streams::{Reach, SHORT_WINDOW, Window};
use super::supply::{Grant, Order, Purpose};
use super::{Context, Space, State};
use crate::manager::address::{
    BLOCK, Pages, aligned_around, block_of, count, hull, in_blocks, intersection, moved_to,
};
use crate::manager::error::Result;
use crate::manager::sync::Mutex;
use crate::manager::{Address, Error, Fault, Protection};

/// A fault also shows the frames that are already there in this many pages, as Linux's does.
const FAULT_AROUND: u64 = 16;

/// What a fault is going to do.
struct Plan {
    page: u64,
    window: Window,
    /// The pages that should have frames afterwards.
    backed: Pages,
    /// Whether those have been tried already, with the lock released.
    filled: bool,
    /// The first page of the far end of `backed`, which is kept from the platform.
    mark: Option<u64>,
}

/// Pages that a platform can map in one call.
struct Run {
    pages: Pages,
    frame: u64,
    protection: Protection,
}

impl State {
    pub(in crate::manager) fn fault(
        &self,
        space: &Mutex<Space>,
        address: Address,
        fault: Fault,
    ) -> Result<()> {
        let page = address.page();
        let mut locked = space.lock().map_err(|_| Error::Poisoned)?;
        while locked.filling.iter().any(|pages| pages.contains(&page)) {
            let filled = Arc::clone(&locked.filled);
            locked = filled.wait(locked).map_err(|_| Error::Poisoned)?;
        }
        let mut context = self.context(&mut locked);
        let (mut mapping, mut region) = context.faulting_region(address, fault)?;
        if region.device.is_some() {
            return context.fault_on_device(address, &region);
        }
        let mut plan = context.plan_fault(page, fault, &mapping, &region);

        if let Some(order) = context.order_ahead(&self.frames, &mut plan) {
            let (sources, filled) = (order.sources(), Arc::clone(&locked.filled));
            // With one more map, nobody can take a source for their own and store to it.
            for frames in &sources {
                self.frames.hold(frames.clone());
            }
            locked.filling.push(plan.backed.clone());
            drop(locked);
            let grants = self.frames.fill(order).unwrap_or_default();
            let relocked = space.lock();
            filled.notify_all();
            locked = relocked.map_err(|_| Error::Poisoned)?;
            locked.filling.retain(|pages| *pages != plan.backed);
            self.frames.release(sources);

            let mut context = self.context(&mut locked);
            context.enter_late(grants)?;
            (mapping, region) = context.faulting_region(address, fault)?;
            if region.device.is_some() {
                return context.fault_on_device(address, &region);
            }
        }
        (self.context(&mut locked)).finish_fault(plan, &mapping)
    }
}

impl Context<'_> {
    /// The region of a fault, with its pages up to the end of its file, if it allows the access.
    fn faulting_region(&self, address: Address, fault: Fault) -> Result<(Pages, Region)> {
        let page = address.page();
        let (pages, region) = (self.space.regions.at(page)).ok_or(Error::Unmapped(address))?;
        if !region.protection.effective().contains(fault.needs()) {
            return Err(Error::Protected(address));
        }
        let end = self.end_of_file(&pages, &region);
        if page >= end {
            return Err(Error::PastEnd(address));
        }
        Ok((pages.start..end, region))
    }

    fn plan_fault(&mut self, page: u64, fault: Fault, mapping: &Pages, region: &Region) -> Plan {
        let mut window = self.space.streams.window(page, fault == Fault::Write);
        // Copying a page of a file stops it from following the file, which a guest can see.
        let follows_file = region.file.is_some() && !region.shared;
        if follows_file || !region.protection.contains(Protection::WRITE) {
            window.store = fault == Fault::Write;
        }
        let mut backed = window.pages.clone();
        if window.is_head_start() {
            let has_frames = self.space.table.walk(backed.clone());
            let has_frames = has_frames.take_while(|(_, frame)| frame.is_some());
            backed.end = has_frames.last().map_or(page + 1, |(pages, _)| pages.end);
        }
        // Most of a library's neighbouring pages will be wanted too.
        if region
            .file
            .is_some_and(|window| self.file(window.id).original(0).is_some())
        {
            backed = hull(&backed, &aligned_around(page, FAULT_AROUND));
        }
        for end in [page, window.last] {
            if let Some(block) = self
                .huge_block(end)
                .filter(|block| self.is_of_a_piece(block))
            {
                backed = hull(&backed, &block);
            }
        }
        backed = intersection(&backed, mapping);
        for other in &self.space.filling {
            if other.start > page {
                backed.end = backed.end.min(other.start);
            } else {
                backed.start = backed.start.max(other.end);
            }
        }
        if follows_file && window.store {
            backed = page..page + 1;
        }
        Plan {
            page,
            window,
            backed,
            filled: false,
            mark: None,
        }
    }

    /// Whether `pages` are all untouched, or all have frames. The holes among others stay holes.
    fn is_of_a_piece(&self, pages: &Pages) -> bool {
        let segments = self.segments(pages.clone());
        let holes = segments.iter().filter(|segment| segment.frame.is_none());
        [0, segments.len()].contains(&holes.count())
    }

    /// Takes the frames for a long window, if it needs any and they can be spared.
    fn order_ahead<'a>(&mut self, frames: &'a Frames, plan: &mut Plan) -> Option<Order<'a>> {
        if count(&plan.backed) <= SHORT_WINDOW + 1 {
            return None;
        }
        plan.filled = true;
        let needs = self.needs(&self.segments(plan.backed.clone()), plan.window.store);
        if needs.is_empty() {
            return None;
        }
        let order = frames.order(needs, Purpose::Optional).ok()?;
        plan.mark = self.mark(plan);
        Some(order)
    }

    /// The last page of a window, or the first of its last huge frame. A window that is cut short
    /// needs none, and nor does a single huge frame, which is the guest's own wish.
    fn mark(&self, plan: &Plan) -> Option<u64> {
        let (last, backed) = (plan.window.last, &plan.backed);
        let end = self.huge_block(last).unwrap_or(last..last + 1);
        if end.start > plan.page && end.end == backed.end {
            Some(end.start)
        } else if end.end <= plan.page && end.start == backed.start {
            Some(end.end - 1)
        } else {
            None
        }
    }

    /// Enters the grants that were filled without the lock, except where the pages have changed.
    fn enter_late(&mut self, grants: Vec<Grant>) -> Result<()> {
        let (valid, stale): (Vec<_>, Vec<_>) = grants
            .into_iter()
            .partition(|grant| self.still_needs(grant));
        self.frames
            .release(stale.iter().map(Grant::frames).collect());
        let replaced = self.enter_grants(valid, Purpose::Access)?;
        self.stop_showing(replaced);
        Ok(())
    }

    fn still_needs(&self, Grant { need, .. }: &Grant) -> bool {
        if let Some(id) = need.file {
            return self.space.files.contains_key(&id);
        }
        let is_anonymous = |region: Region| region.file.is_none() && region.device.is_none();
        let mut regions = self.space.regions.walk(need.pages.clone());
        regions.all(|(_, region)| region.is_some_and(is_anonymous))
            && self.space.table.is_exactly(&need.pages, need.source)
    }

    fn finish_fault(&mut self, plan: Plan, mapping: &Pages) -> Result<()> {
        let (page, store) = (plan.page, plan.window.store);
        let mut backed = intersection(&plan.backed, mapping);
        let mut replaced = None;
        if !plan.filled && count(&backed) > 1 {
            match self.back(&self.segments(backed.clone()), store, Purpose::Optional) {
                Ok(done) => replaced = Some(done),
                Err(error @ Error::Guard(_)) => return Err(error),
                Err(_) => backed = page..page + 1,
            }
        }
        let Replaced { pages, old_frames } = match replaced {
            Some(replaced) => replaced,
            None => self.back(&self.segments(page..page + 1), store, Purpose::Access)?,
        };
        for pages in pages {
            self.space.cache.forget(pages);
        }

        let runs = self.runs_to_show(&plan, &backed, mapping);
        let shown = self.show(&runs, page);
        self.frames.release(old_frames);

        let (mut usable, mark) = (without(&backed, plan.mark, page), plan.mark);
        for run in runs.iter().filter(|run| run.pages.contains(&page)) {
            usable = hull(&usable, &run.pages);
        }
        (self.space.streams).record(
            &plan.window,
            Reach {
                usable,
                backed,
                mark,
            },
        );
        shown
    }

    /// All of `backed` that has frames but the mark, and what else is near and costs no memory.
    fn runs_to_show(&self, plan: &Plan, backed: &Pages, mapping: &Pages) -> Vec<Run> {
        let (page, store) = (plan.page, plan.window.store);
        // A block that lacked its mark is shown again whole, so that the host can map it as one.
        let around = if count(backed) >= BLOCK {
            BLOCK
        } else {
            FAULT_AROUND
        };
        let near = intersection(&hull(backed, &aligned_around(page, around)), mapping);

        // In as few calls as can be: one for a part of a huge page would make the host split it.
        let mut runs: Vec<Run> = Vec::new();
        for segment in self.segments(without(&near, plan.mark, page)) {
            let protection = segment.protection();
            let Segment {
                pages,
                frame,
                holder,
                ..
            } = segment;
            let Some(frame) = frame else {
                if pages.contains(&page) && matches!(holder, Holder::Space(_)) {
                    let blocks = intersection(&hull(backed, &block_of(page)), mapping);
                    return self.zeros_around(page, &blocks, protection);
                }
                continue;
            };
            match runs.last_mut() {
                Some(last)
                    if last.pages.end == pages.start
                        && moved_to(last.frame, &last.pages).end == frame
                        && last.protection == protection =>
                {
                    last.pages.end = pages.end;
                }
                _ => runs.push(Run {
                    pages,
                    frame,
                    protection,
                }),
            }
        }
        if store {
            runs.retain(|run| !intersection(&run.pages, backed).is_empty());
        }
        runs
    }

    /// The block of zeros, for as much of `pages` as lies in one hole with `page`.
    fn zeros_around(&self, page: u64, pages: &Pages, protection: Protection) -> Vec<Run> {
        let hole = intersection(&self.space.table.around(page), pages);
        let zeros = |pages: Pages| Run {
            frame: self.frames.memory.zeros().start + pages.start % BLOCK,
            pages,
            protection: protection.without_write(),
        };
        in_blocks(hole).map(zeros).collect()
    }

    /// After an error, the platform shows no frame at all.
    fn show(&mut self, runs: &[Run], faulting: u64) -> Result<()> {
        let mut show = |run: &Run| {
            let faulted = run.pages.contains(&faulting);
            (self.space.cache).show(run.pages.clone(), run.frame, run.protection, faulted)
        };
        runs.iter().try_for_each(&mut show).or_else(|_| {
            // The failure emptied the platform, which may have made room for what matters.
            let mut needed = runs.iter().filter(|run| run.pages.contains(&faulting));
            (needed.try_for_each(show)).map_err(Error::host("map a page for the guest"))
        })
    }
}

/// The part of `pages` that is on the same side of `mark` as `page`.
fn without(pages: &Pages, mark: Option<u64>, page: u64) -> Pages {
    match mark {
        Some(mark) if mark > page => pages.start..pages.end.min(mark),
        Some(mark) => pages.start.max(mark + 1)..pages.end,
        None => pages.clone(),
    }
}
