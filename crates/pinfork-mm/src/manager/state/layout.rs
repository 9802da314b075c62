//! `mmap`, `munmap` and `mprotect`, with Linux's checks in Linux's order.

use super::region::{Region, Window};
use super::{Context, FileId};
use crate::manager::address::{Pages, count};
use crate::manager::error::Result;
use crate::manager::{Address, Error, Limit, PAGE_SIZE, Placement, Protection};

/// Linux's `MAX_LFS_FILESIZE`: no byte of a file is past this.
pub(super) const MAX_FILE_LEN: u64 = i64::MAX as u64;

/// A [`Mapping`](crate::manager::Mapping) whose file is known to be this manager's.
#[derive(Clone, Copy, Debug)]
pub(in crate::manager) struct Contents {
    /// With the byte offset.
    pub(in crate::manager) file: Option<(FileId, u64)>,
    pub(in crate::manager) shared: bool,
}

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
    pub(in crate::manager) fn map(
        &mut self,
        placement: Placement,
        len: u64,
        protection: Protection,
        contents: Contents,
    ) -> Result<Address> {
        let offset = contents.file.map(|(_, offset)| offset);
        let pages = self.place_window(placement, len, offset)?;
        let (len, offset) = (count(&pages) * PAGE_SIZE, offset.unwrap_or(0));
        let anonymous_file = contents.shared && contents.file.is_none();
        let id = contents
            .file
            .map(|(id, _)| id)
            .or(anonymous_file.then(|| self.files.next_id()));
        let window = id.map(|id| Window::new(id, pages.start, offset / PAGE_SIZE));
        let region = Region::new(protection, window, contents.shared);
        self.allow_replacing(&pages, region)?;
        self.unmap_devices(&pages)?;
        if anonymous_file {
            self.files.add(self.frames, len, false)?;
        }
        self.vacate(pages.clone());
        self.occupy(pages.clone(), region);
        Ok(Address::of_page(pages.start))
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
            self.space.regions.set(pages, Some(region));
        }
        Ok(())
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

    /// Makes a region of `pages`, which are vacant.
    pub(super) fn occupy(&mut self, pages: Pages, region: Region) {
        if let Some(window) = region.file {
            self.files.add_mapper(window.id, self.id, count(&pages));
        }
        self.space.regions.set(pages, Some(region));
    }

    /// Unmaps `pages`, where the platform shows no device memory.
    pub(super) fn vacate(&mut self, pages: Pages) {
        self.drop_private_pages(pages.clone());
        for (pages, region) in self.space.regions.walk(pages.clone()) {
            if let Some(window) = region.and_then(|region| region.file) {
                self.files
                    .remove_mapper(self.frames, window.id, self.id, count(&pages));
            }
        }
        self.space.regions.set(pages, None);
    }

    pub(super) fn drop_private_pages(&mut self, pages: Pages) {
        self.space.cache.unmap(pages.clone());
        self.frames.clear(&mut self.space.table, pages);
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
        let usable = &self.frames.options.usable;
        let taken = self.space.regions.iter().rev().map(|(pages, _)| pages);
        let mut top = usable.end;
        for below in taken.chain(Some(0..usable.start)) {
            if top.saturating_sub(below.end) >= len {
                return Ok(top - len..top);
            }
            top = below.start;
        }
        Err(no_room())
    }
}
