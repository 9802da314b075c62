//! Long-term pins, as Linux's `ib_umem_get` takes them.

use super::supply::{Purpose, fault_in};
use super::table::Table;
use super::{Context, SpaceId, State};
use crate::Access;
use crate::manager::address::{Pages, count, moved_to};
use crate::manager::error::Result;
use crate::manager::{Address, Error, Limit, PAGE_SIZE, Protection};

impl State {
    /// Pins the pages of a range, and returns their frames with the first page as page 0.
    pub(in crate::manager) fn pin(
        &mut self,
        id: SpaceId,
        address: Address,
        len: u64,
        access: Access,
    ) -> Result<Table> {
        let pages = address
            .pages(len)
            .ok_or(Error::invalid("the range wraps around"))?;
        self.space(id).allow_charge(count(&pages))?;
        self.frames.options.allow(Limit::Pins, self.pins, 1)?;
        let table = self.space(id).pin(address, pages, access)?;
        self.pins += 1;
        Ok(table)
    }

    pub(in crate::manager) fn unpin(&mut self, id: SpaceId, table: &mut Table, pages: u64) {
        self.frames.unpin(table);
        table.set(0..pages, None);
        self.pins -= 1;
        if let Some(space) = self.spaces.get_mut(&id) {
            space.pinned -= pages;
        }
    }

    pub(in crate::manager) fn take_host_mappings(&mut self, mappings: usize) -> Result<()> {
        self.frames
            .options
            .allow(Limit::HostMappings, self.host_mappings, mappings)?;
        self.host_mappings += mappings;
        Ok(())
    }

    pub(in crate::manager) fn return_host_mappings(&mut self, mappings: usize) {
        self.host_mappings -= mappings;
    }
}

impl Context<'_> {
    pub(in crate::manager) fn set_memlock_limit(&mut self, bytes: Option<u64>) {
        self.space.memlock_limit = bytes;
    }

    pub(in crate::manager) fn pinned_bytes(&self) -> u64 {
        self.space.pinned.saturating_mul(PAGE_SIZE)
    }

    fn allow_charge(&self, pages: u64) -> Result<()> {
        match self.space.memlock_limit {
            Some(0) => Err(Error::refused(libc::EPERM, "the memlock limit is zero")),
            // No bytes within a page are still that page to Linux.
            _ if pages == 0 => Err(Error::invalid("the range has no page")),
            Some(limit) if self.space.pinned + pages > limit / PAGE_SIZE => Err(Error::refused(
                libc::ENOMEM,
                "the pin would exceed the memlock limit",
            )),
            _ => Ok(()),
        }
    }

    fn pin(&mut self, address: Address, pages: Pages, access: Access) -> Result<Table> {
        let needed = match access {
            Access::ReadOnly => Protection::READ,
            Access::ReadWrite => Protection::WRITE,
        };
        let (reached, outcome) = self.accessible(address, pages.clone(), |protection| {
            protection.contains(needed)
        });
        if outcome.is_err() {
            self.detach_from_files(reached);
        }
        outcome?;
        let regions = self.space.regions.walk(pages.clone());
        let mut devices = regions.filter(|(_, region)| region.is_some_and(|r| r.device.is_some()));
        if let Some((pages, _)) = devices.next() {
            return Err(Error::Protected(address.max(Address::of_page(pages.start))));
        }
        drop(devices);

        let segments = self.segments(pages.clone());
        for segment in segments
            .iter()
            .filter(|segment| segment.need(true).is_none())
        {
            if let Some(frame) = segment.frame {
                fault_in(&self.frames.memory, &moved_to(frame, &segment.pages))?;
            }
        }
        // Even to read: otherwise the guest's next store would move it off the pinned frame.
        self.unshare(&segments, Purpose::Pin)?;

        let mut table = Table::new(&self.frames.tally);
        for segment in self.segments(pages.clone()) {
            table.set(
                moved_to(segment.pages.start - pages.start, &segment.pages),
                segment.frame,
            );
        }
        self.frames.pin(&table);
        self.space.pinned += count(&pages);
        Ok(table)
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
