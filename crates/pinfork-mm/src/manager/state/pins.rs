//! Long-term pins, as Linux's `ib_umem_get` takes them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::backing::Segment;
#[cfg(test)]
use super::bugs::Bug;
use super::region::Region;
use super::supply::Purpose;
use super::table::{EVERYTHING, Table};
use super::{Context, State};
use crate::Access;
use crate::manager::address::{Pages, count, moved_to};
use crate::manager::error::Result;
use crate::manager::{Address, Error, Limit, PAGE_SIZE, Protection};

/// What a pin holds, until [`State::unpin`].
#[derive(Debug)]
pub(in crate::manager) struct Hold {
    /// With its first page as page 0.
    pub(in crate::manager) table: Table,
    pub(in crate::manager) pages: u64,
    /// The count of the address space that pays for it, which may have exited.
    charged: Arc<AtomicU64>,
}

impl Hold {
    /// The host mappings that a view of it takes, beyond those that it was charged at the start.
    pub(in crate::manager) fn unpaid_host_mappings(&self) -> usize {
        self.table.len() - host_mappings(&self.table)
    }
}

/// What the host address of a pin takes. One extent is already mapped, with all other frames.
fn host_mappings(table: &Table) -> usize {
    match table.len() {
        1 => 0,
        extents => extents,
    }
}

impl State {
    pub(in crate::manager) fn unpin(&self, hold: &mut Hold) {
        self.give_back(Limit::HostMappings, host_mappings(&hold.table));
        self.frames.unpin(hold.table.take(EVERYTHING));
        hold.charged.fetch_sub(hold.pages, Relaxed);
        self.give_back(Limit::Pins, 1);
    }
}

impl Context<'_> {
    pub(in crate::manager) fn pinned_bytes(&self) -> u64 {
        self.space.charged.load(Relaxed).saturating_mul(PAGE_SIZE)
    }

    pub(in crate::manager) fn pin(
        &mut self,
        address: Address,
        len: u64,
        access: Access,
    ) -> Result<Hold> {
        let pages = address
            .pages(len)
            .ok_or(Error::invalid("the range wraps around"))?;
        self.allow_charge(count(&pages))?;
        self.state.take(Limit::Pins, 1)?;
        let table = (self.take_frames(address, &pages, access))
            .inspect_err(|_| self.state.give_back(Limit::Pins, 1))?;
        self.space.charged.fetch_add(count(&pages), Relaxed);
        Ok(Hold {
            table,
            pages: count(&pages),
            charged: Arc::clone(&self.space.charged),
        })
    }

    /// Pins the frames of `pages`, if they can have a host address, and returns them.
    fn take_frames(&mut self, address: Address, pages: &Pages, access: Access) -> Result<Table> {
        let table = self.settle(address, pages, access)?;
        let mappings = host_mappings(&table);
        self.state.take(Limit::HostMappings, mappings)?;
        (self.pin_frames(pages, &table))
            .inspect_err(|_| self.state.give_back(Limit::HostMappings, mappings))?;
        Ok(table)
    }

    fn allow_charge(&self, pages: u64) -> Result<()> {
        match self.space.memlock_limit {
            Some(0) => Err(Error::refused(libc::EPERM, "the memlock limit is zero")),
            // No bytes within a page are still that page to Linux.
            _ if pages == 0 => Err(Error::invalid("the range has no page")),
            Some(limit) if self.space.charged.load(Relaxed) + pages > limit / PAGE_SIZE => Err(
                Error::refused(libc::ENOMEM, "the pin would exceed the memlock limit"),
            ),
            _ => Ok(()),
        }
    }

    /// Gives `pages` frames that can be pinned, and returns those.
    fn settle(&mut self, address: Address, pages: &Pages, access: Access) -> Result<Table> {
        let (mut unshared, mut gathered) = (false, false);
        // Each change is followed by a fresh look, since a file may have lost pages meanwhile.
        loop {
            self.allow_access(address, pages, access)?;
            let segments = self.segments(pages.clone());
            // Even to read: otherwise the guest's next store would move it off the pinned frame.
            let ready = segments.iter().all(|segment| segment.is_ready(true));
            #[cfg(test)]
            let ready = ready || super::bugs::takes_for_ready(&segments, access);
            if !ready {
                self.start_huge_blocks(pages);
                self.unshare(&self.segments(pages.clone()), Purpose::Pin(segments.len()))?;
                unshared = true;
                continue;
            }
            if !unshared && !gathered {
                self.frames.allow_extents(segments.len())?;
            }
            let mut table = Table::new(&self.frames.tally);
            for Segment {
                pages: run, frame, ..
            } in segments
            {
                table.set(moved_to(run.start - pages.start, &run), frame);
            }
            if gathered || !self.gather(pages, table.len()) {
                return Ok(table);
            }
            gathered = true;
        }
    }

    fn allow_access(&mut self, address: Address, pages: &Pages, access: Access) -> Result<()> {
        let needed = match access {
            Access::ReadOnly => Protection::READ,
            Access::ReadWrite => Protection::WRITE,
        };
        // Device memory has no frames, and no address in this process.
        let allows =
            |region: &Region| region.protection.contains(needed) && region.device.is_none();
        let (reached, outcome) = self.accessible(address, pages.clone(), allows);
        #[cfg(test)]
        if outcome.is_err() {
            self.unpin_if(Bug::FailedPinReleasesOtherPins, &reached);
        }
        outcome.inspect_err(|_| self.detach_from_files(reached))
    }

    /// Linux unshares page by page, so a pin that meets a bad address has already copied those
    /// before it. That shows only in private file mappings, whose copies stop following the file.
    fn detach_from_files(&mut self, reached: Pages) {
        for (pages, region) in self.regions(reached) {
            if region.is_some_and(|region| region.file.is_some() && !region.shared) {
                // The guest is about to hear EFAULT, whether or not there was memory for this.
                let _ = self.unshare(&self.segments(pages), Purpose::Access);
            }
        }
    }
}
