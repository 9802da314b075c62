//! `mremap`, step for step as in Linux 6.12's `mm/mremap.c`. Frames move, so pins follow.

use super::Context;
#[cfg(test)]
use super::bugs::Bug;
use super::files::MAX_FILE_LEN;
use super::layout::{no_room, require_aligned};
use super::region::Region;
use crate::manager::address::{Pages, count, moved_to};
use crate::manager::error::Result;
use crate::manager::{Address, Error, PAGE_SIZE, Placement, Remap};

/// A move can split the region that it leaves and the one that it lands in, and adds its own.
const MOVE_SPLITS: usize = 3;

fn not_one_mapping() -> Error {
    Error::refused(libc::EFAULT, "the old range is not within one mapping")
}

impl Context<'_> {
    pub(in crate::manager) fn remap(
        &mut self,
        address: Address,
        old_len: u64,
        new_len: u64,
        how: Remap,
    ) -> Result<Address> {
        if matches!(how, Remap::KeepOld(_)) && old_len != new_len {
            return Err(Error::invalid(
                "a range that stays mapped cannot be resized",
            ));
        }
        require_aligned(address)?;
        // Linux's rounding wraps the largest lengths to zero.
        let whole = |len: u64| len.wrapping_add(PAGE_SIZE - 1) / PAGE_SIZE;
        let (old, new_len) = (
            address.page()..address.page() + whole(old_len),
            whole(new_len),
        );
        if new_len == 0 {
            return Err(Error::invalid("the new length is zero"));
        }
        self.space
            .regions
            .at(old.start)
            .ok_or_else(not_one_mapping)?;
        let start = match how {
            Remap::InPlace => self.resize(old, new_len, false),
            Remap::MayMove => self.resize(old, new_len, true),
            Remap::To(to) => self.move_to(old, Some(to), new_len, false),
            Remap::KeepOld(to) => self.move_to(old, to, new_len, true),
        };
        start.map(Address::of_page)
    }

    fn resize(&mut self, old: Pages, new_len: u64, may_move: bool) -> Result<u64> {
        if new_len <= count(&old) {
            return self.shrink(old, new_len).map(|old| old.start);
        }
        let region = self.resizable(&old, new_len, false)?;
        let added = old.end..old.start + new_len;
        if added.end <= self.frames.options.usable.end && self.space.regions.is_vacant(&added) {
            self.occupy(added, region);
            return Ok(old.start);
        }
        if !may_move {
            return Err(no_room());
        }
        self.allow_regions(MOVE_SPLITS, MOVE_SPLITS)?;
        let new = self.place(Placement::Anywhere, new_len)?;
        #[cfg(test)]
        self.move_if(Bug::GrowingRemapCopies, &old);
        self.relocate(old, new, region, false)
    }

    /// Linux's `mremap_to`. It clears the destination before it looks closely at the source.
    fn move_to(
        &mut self,
        old: Pages,
        to: Option<Address>,
        new_len: u64,
        keep_old: bool,
    ) -> Result<u64> {
        if let Some(to) = to {
            require_aligned(to)?;
            let new = to.page()..to.page() + new_len;
            if new.end > self.frames.options.usable.end
                || (old.end > new.start && new.end > old.start)
            {
                return Err(Error::invalid(
                    "the new range overlaps the old, or ends past the address space",
                ));
            }
        }
        self.allow_regions(MOVE_SPLITS, MOVE_SPLITS)?;
        let new = self.place(to.map_or(Placement::Anywhere, Placement::Fixed), new_len)?;
        self.unmap_devices(&new)?;
        self.vacate(new.clone());
        let old = self.shrink(old, new_len)?;
        let region = self.resizable(&old, new_len, keep_old)?;
        self.relocate(old, new, region, keep_old)
    }

    /// Unmaps whatever lies past the first `len` pages of `old`, and returns the rest.
    fn shrink(&mut self, old: Pages, len: u64) -> Result<Pages> {
        if len >= count(&old) {
            return Ok(old);
        }
        let tail = old.start + len..old.end;
        let address = Address::new(tail.start.saturating_mul(PAGE_SIZE));
        self.unmap(address, count(&tail) * PAGE_SIZE)?;
        Ok(old.start..tail.start)
    }

    /// Linux's `vma_to_resize`.
    fn resizable(&self, old: &Pages, new_len: u64, keep_old: bool) -> Result<Region> {
        let (pages, region) = self
            .space
            .regions
            .at(old.start)
            .ok_or_else(not_one_mapping)?;
        if old.is_empty() && !region.shared {
            return Err(Error::invalid("only a shared mapping can be duplicated"));
        }
        if keep_old && region.device.is_some() {
            return Err(Error::invalid("device memory cannot be mapped twice"));
        }
        if old.end > pages.end {
            return Err(not_one_mapping());
        }
        if new_len > count(old) && region.device.is_some() {
            return Err(Error::refused(libc::EFAULT, "a device mapping cannot grow"));
        }
        let too_long = |first| first + new_len > MAX_FILE_LEN / PAGE_SIZE;
        if region
            .file
            .is_some_and(|window| too_long(window.page(old.start)))
        {
            return Err(Error::invalid("no file can be that long"));
        }
        Ok(region)
    }

    /// Linux's `move_vma`. `new` is vacant and no shorter than `old`.
    fn relocate(&mut self, old: Pages, new: Pages, region: Region, keep_old: bool) -> Result<u64> {
        if region.device.is_some() {
            self.move_device(&old, new.start)?;
        }
        self.occupy(new.clone(), region.moved(old.start, new.start));
        self.space.cache.unmap(old.clone());
        let extents: Vec<_> = self.space.table.within(old.clone()).collect();
        self.space.table.set(old.clone(), None);
        for (pages, frame) in extents {
            let pages = moved_to(new.start + (pages.start - old.start), &pages);
            self.space.table.set(pages, Some(frame));
        }
        if !keep_old {
            self.vacate(old);
        }
        Ok(new.start)
    }
}
