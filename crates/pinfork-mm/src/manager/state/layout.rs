//! `mmap`, `munmap` and `mprotect`, with Linux's checks in Linux's order.

use std::collections::btree_map::Entry;
use std::sync::Arc;

use super::Context;
#[cfg(test)]
use super::bugs::Bug;
use super::files::{File, MAX_FILE_LEN};
use super::region::{Region, Window};
use crate::manager::address::{BLOCK, Pages, count, whole_blocks};
use crate::manager::error::Result;
use crate::manager::{Address, Error, Limit, PAGE_SIZE, Placement, Protection, listing};

pub(super) fn require_aligned(address: Address) -> Result<()> {
    if address.is_aligned() {
        Ok(())
    } else {
        Err(Error::invalid("the address is not at the start of a page"))
    }
}

pub(super) fn no_room() -> Error {
    Error::refused(libc::ENOMEM, "the address space has no room for that range")
}

pub(super) fn has_hole() -> Error {
    Error::refused(libc::ENOMEM, "part of the range is not mapped")
}

impl Context<'_> {
    /// `file` is with its byte offset. Shared memory without one gets its own.
    pub(in crate::manager) fn map(
        &mut self,
        placement: Placement,
        len: u64,
        protection: Protection,
        file: Option<(&Arc<File>, u64)>,
        shared: bool,
    ) -> Result<Address> {
        let mut pages = self.place_window(placement, len, file.map(|(_, offset)| offset))?;
        let (file, offset) = match file {
            Some((file, offset)) => (Some(Arc::clone(file)), offset),
            None if shared => (Some(self.state.create_file(count(&pages) * PAGE_SIZE)?), 0),
            None => (None, 0),
        };
        if file.is_none() && placement == Placement::Anywhere {
            pages = self.align_for_huge_frames(count(&pages)).unwrap_or(pages);
        }
        let window =
            (file.as_ref()).map(|file| Window::new(file.id, pages.start, offset / PAGE_SIZE));
        let region = Region::new(protection, window, shared);
        let room = (self.allow_replacing(&pages, region)).and_then(|()| self.unmap_devices(&pages));
        if room.is_ok() {
            self.vacate(pages.clone());
            file.iter().for_each(|file| self.open(file));
            self.occupy(pages.clone(), region);
        }
        file.into_iter()
            .for_each(|file| self.state.close_file(file));
        room.map(|()| Address::of_page(pages.start))
    }

    /// As Linux does, a mapping of whole blocks starts at one, if they may be huge frames.
    fn align_for_huge_frames(&self, len: u64) -> Option<Pages> {
        if !self.frames.options.huge_frames || !len.is_multiple_of(BLOCK) {
            return None;
        }
        Some(whole_blocks(
            &self.space.regions.highest_gap(len + BLOCK - 1)?,
        ))
    }

    /// Checks the arguments of `mmap`, and chooses its pages. A file has an `offset`.
    pub(super) fn place_window(
        &self,
        placement: Placement,
        len: u64,
        offset: Option<u64>,
    ) -> Result<Pages> {
        if len == 0 || offset.is_some_and(|offset| !offset.is_multiple_of(PAGE_SIZE)) {
            return Err(Error::invalid(
                "the length is zero, or the offset is not a whole number of pages",
            ));
        }
        let pages = self.place(placement, len.div_ceil(PAGE_SIZE))?;
        let len = count(&pages) * PAGE_SIZE;
        if offset.is_some_and(|offset| offset.saturating_add(len) > MAX_FILE_LEN) {
            return Err(Error::refused(libc::EOVERFLOW, "no file can be that long"));
        }
        Ok(pages)
    }

    pub(in crate::manager) fn unmap(&mut self, address: Address, len: u64) -> Result<()> {
        require_aligned(address)?;
        let valid =
            |pages: &Pages| !pages.is_empty() && pages.end <= self.frames.options.usable.end;
        let pages = address.pages(len).filter(valid);
        let pages = pages.ok_or(Error::invalid(
            "the range is empty, or ends past the address space",
        ))?;
        self.allow_change(&pages, None, 0)?;
        self.unmap_devices(&pages)?;
        self.vacate(pages);
        Ok(())
    }

    /// Stops at the first hole, and keeps what it changed before it.
    pub(in crate::manager) fn protect(
        &mut self,
        address: Address,
        len: u64,
        protection: Protection,
    ) -> Result<()> {
        require_aligned(address)?;
        let pages = address.pages(len).ok_or_else(has_hole)?;
        for (pages, region) in self.regions(pages) {
            let region = region.ok_or_else(has_hole)?;
            let region = Region {
                protection,
                ..region
            };
            self.allow_change(&pages, Some(region), 0)?;
            match region.device {
                Some(_) => self.protect_device(&pages, protection)?,
                None => (self.space.cache).restrict(pages.clone(), protection.effective()),
            }
            #[cfg(test)]
            if protection == Protection::NONE {
                self.move_if(Bug::ProtNoneMovesPages, &pages);
            }
            self.space.regions.set(pages, Some(region));
        }
        Ok(())
    }

    pub(in crate::manager) fn list_regions(&self) -> Vec<listing::Region> {
        let regions = self.space.regions.iter();
        regions
            .map(|(pages, region)| region.listed(&pages))
            .collect()
    }

    pub(in crate::manager) fn region_at(&self, address: Address) -> Option<listing::Region> {
        let (pages, region) = self.space.regions.at(address.page())?;
        Some(region.listed(&pages))
    }

    /// The regions and holes of `pages`, for a caller that changes them as it goes.
    pub(super) fn regions(&self, pages: Pages) -> Vec<(Pages, Option<Region>)> {
        self.space.regions.walk(pages).collect()
    }

    /// Changes the flags of `pages`, which lie in one region.
    pub(super) fn amend(&mut self, pages: Pages, region: Region) -> Result<()> {
        self.allow_change(&pages, Some(region), 0)?;
        self.space.regions.set(pages, Some(region));
        Ok(())
    }

    pub(super) fn allow_replacing(&self, pages: &Pages, region: Region) -> Result<()> {
        self.allow_change(pages, Some(region), self.space.table.growth_by_hole(pages))
    }

    fn allow_change(
        &self,
        pages: &Pages,
        region: Option<Region>,
        other_extents: usize,
    ) -> Result<()> {
        self.allow_regions(self.space.regions.growth(pages, region), other_extents)
    }

    pub(super) fn allow_regions(&self, more: usize, other_extents: usize) -> Result<()> {
        self.frames
            .options
            .allow(Limit::Regions, self.space.regions.len(), more)?;
        self.frames.allow_extents(more + other_extents)
    }

    /// Becomes a mapper of `file`, for a region that is about to [occupy](Self::occupy) pages.
    pub(super) fn open(&mut self, file: &Arc<File>) {
        self.space.files.entry(file.id).or_insert_with(|| {
            file.inode().mappers.insert(self.space.id);
            (Arc::clone(file), 0)
        });
    }

    /// Makes a region of `pages`, which are vacant.
    pub(super) fn occupy(&mut self, pages: Pages, region: Region) {
        if let Some(window) = region.file {
            (self.space.files.entry(window.id)).and_modify(|(_, shown)| *shown += count(&pages));
        }
        self.space.regions.set(pages, Some(region));
    }

    /// Unmaps `pages`, where the platform shows no device memory.
    pub(super) fn vacate(&mut self, pages: Pages) {
        if self.space.regions.is_vacant(&pages) {
            return;
        }
        self.drop_private_pages(pages.clone());
        for (pages, region) in self.space.regions.walk(pages.clone()) {
            if let Some(window) = region.and_then(|region| region.file)
                && let Entry::Occupied(mut entry) = self.space.files.entry(window.id)
            {
                entry.get_mut().1 -= count(&pages);
                if entry.get().1 == 0 {
                    let (file, _) = entry.remove();
                    file.inode().mappers.remove(&self.space.id);
                    self.state.close_file(file);
                }
            }
        }
        self.space.regions.set(pages.clone(), None);
        // With the blocks at its ends, whose plots would cut a later, larger mapping in two.
        let gap = self.space.regions.around(pages.start);
        self.space.plots.forget(&gap);
        self.space.plots_for_copies.forget(&gap);
    }

    pub(super) fn drop_private_pages(&mut self, pages: Pages) {
        self.space.cache.unmap(pages.clone());
        self.frames.release(self.space.table.take(pages));
    }

    /// Chooses `len` pages for a new mapping.
    pub(super) fn place(&self, placement: Placement, len: u64) -> Result<Pages> {
        let usable = &self.frames.options.usable;
        let (Placement::Hint(address)
        | Placement::Fixed(address)
        | Placement::FixedIfFree(address)) = placement
        else {
            return self.highest_gap(len);
        };
        let pages = address.page()..address.page() + len;
        let vacant = self.space.regions.is_vacant(&pages);
        if let Placement::Hint(_) = placement {
            let fits = vacant && usable.start <= pages.start && pages.end <= usable.end;
            return if fits {
                Ok(pages)
            } else {
                self.highest_gap(len)
            };
        }
        if pages.end > usable.end {
            return Err(no_room());
        }
        require_aligned(address)?;
        if pages.start < usable.start {
            return Err(Error::refused(
                libc::EPERM,
                "the address is below the lowest that may be mapped",
            ));
        }
        if !vacant && matches!(placement, Placement::FixedIfFree(_)) {
            return Err(Error::refused(
                libc::EEXIST,
                "something is already mapped there",
            ));
        }
        Ok(pages)
    }

    fn highest_gap(&self, len: u64) -> Result<Pages> {
        self.space.regions.highest_gap(len).ok_or_else(no_room)
    }
}
