//! One mapping of an address space: Linux's `vm_area_struct`.

use crate::manager::address::{Pages, addresses, moved_to};
use crate::manager::{Address, PAGE_SIZE, Protection, listing};

/// Names a file, or one mapping of a driver's. Never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct FileId(pub(super) u64);

/// What a run of addresses is. Equal neighbours are one region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Region {
    pub(super) protection: Protection,
    /// Shared anonymous memory has one too, as on Linux.
    pub(super) file: Option<Window>,
    /// A driver's file, which has no frames.
    pub(super) device: Option<Window>,
    pub(super) shared: bool,
    pub(super) dont_fork: bool,
    pub(super) wipe_on_fork: bool,
    pub(super) huge: bool,
}

impl Region {
    pub(super) fn new(protection: Protection, file: Option<Window>, shared: bool) -> Self {
        Self {
            protection,
            file,
            device: None,
            shared,
            dont_fork: false,
            wipe_on_fork: false,
            huge: false,
        }
    }

    /// As the embedder sees it, if it lies at `pages`.
    pub(super) fn listed(self, pages: &Pages) -> listing::Region {
        let in_file = |window: Window| (window.id.0, window.page(pages.start) * PAGE_SIZE);
        listing::Region {
            range: addresses(pages),
            protection: self.protection,
            shared: self.shared,
            device: self.device.is_some(),
            file: self.file.or(self.device).map(in_file),
        }
    }

    /// The region that shows at page `to` what this one shows at page `from`.
    pub(super) fn moved(self, from: u64, to: u64) -> Self {
        let moved = |window: Window| Window::new(window.id, to, window.page(from));
        Self {
            file: self.file.map(moved),
            device: self.device.map(moved),
            ..self
        }
    }
}

/// Which pages of a file a region shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Window {
    pub(super) id: FileId,
    /// From a page of the address space to its page of the file, so that splitting changes nothing.
    distance: u64,
}

impl Window {
    pub(super) fn new(id: FileId, page: u64, file_page: u64) -> Self {
        Self {
            id,
            distance: file_page.wrapping_sub(page),
        }
    }

    pub(super) fn page(self, page: u64) -> u64 {
        page.wrapping_add(self.distance)
    }

    /// Where `address` would be in the file if the region reached it. This wraps around.
    pub(super) fn offset(self, address: Address) -> u64 {
        (address + self.distance.wrapping_mul(PAGE_SIZE)).get()
    }

    /// The file's pages behind `pages` of the region.
    pub(super) fn in_file(self, pages: &Pages) -> Pages {
        moved_to(self.page(pages.start), pages)
    }

    /// The region's pages in front of `pages` of the file, which it must show.
    pub(super) fn in_space(self, pages: &Pages) -> Pages {
        moved_to(pages.start.wrapping_sub(self.distance), pages)
    }
}
