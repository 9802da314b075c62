//! Guest addresses, and the page arithmetic that every call starts with.

use std::fmt;
use std::ops::{Add, Range};

/// The size of a page and of a frame, in bytes.
pub const PAGE_SIZE: u64 = 4096;

/// The pages of a block: an aligned 2 MiB, which the host can hold in one huge page.
pub(super) const BLOCK: u64 = 512;

/// An address in a guest's address space. It is never a pointer in this process.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Address(u64);

impl Address {
    /// Takes any value that a guest may pass.
    pub const fn new(address: u64) -> Self {
        Self(address)
    }

    /// The value to give back to the guest.
    pub const fn get(self) -> u64 {
        self.0
    }

    pub(super) const fn of_page(page: u64) -> Self {
        Self(page * PAGE_SIZE)
    }

    pub(super) const fn page(self) -> u64 {
        self.0 / PAGE_SIZE
    }

    pub(super) const fn is_aligned(self) -> bool {
        self.0.is_multiple_of(PAGE_SIZE)
    }

    /// The pages that hold `len` bytes from here, unless their end is past 2⁶⁴.
    pub(super) fn pages(self, len: u64) -> Option<Pages> {
        let end = self.0.checked_add(len)?;
        Some(self.page()..end.checked_next_multiple_of(PAGE_SIZE)? / PAGE_SIZE)
    }
}

/// Wraps around, as a guest's own arithmetic does.
impl Add<u64> for Address {
    type Output = Self;

    fn add(self, bytes: u64) -> Self {
        Self(self.0.wrapping_add(bytes))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A run of page numbers, in an address space or a file, or of frame numbers.
pub(super) type Pages = Range<u64>;

pub(super) fn count(pages: &Pages) -> u64 {
    pages.end - pages.start
}

/// The run as long as `pages` that starts at `start`.
pub(super) fn moved_to(start: u64, pages: &Pages) -> Pages {
    start..start + count(pages)
}

pub(super) fn intersection(a: &Pages, b: &Pages) -> Pages {
    a.start.max(b.start)..a.end.min(b.end)
}

/// The shortest run that holds both.
pub(super) fn hull(a: &Pages, b: &Pages) -> Pages {
    a.start.min(b.start)..a.end.max(b.end)
}

/// The `len` pages from a multiple of `len` that hold `page`.
pub(super) fn aligned_around(page: u64, len: u64) -> Pages {
    let start = page - page % len;
    start..start + len
}

pub(super) fn is_within(inner: &Pages, outer: &Pages) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}

/// The numbers of the blocks that `pages` touch.
pub(super) fn block_numbers(pages: &Pages) -> Range<u64> {
    pages.start / BLOCK..pages.end.div_ceil(BLOCK)
}

/// The pages of the blocks with these numbers.
pub(super) fn pages_of(blocks: &Range<u64>) -> Pages {
    blocks.start * BLOCK..blocks.end * BLOCK
}

pub(super) fn block_of(page: u64) -> Pages {
    aligned_around(page, BLOCK)
}

/// `pages` without their ragged ends. The result can be empty, and then end before it starts.
pub(super) fn whole_blocks(pages: &Pages) -> Pages {
    pages_of(&(pages.start.div_ceil(BLOCK)..pages.end / BLOCK))
}

/// Cuts `pages` wherever a block ends.
pub(super) fn in_blocks(pages: Pages) -> impl Iterator<Item = Pages> {
    block_numbers(&pages).map(move |block| intersection(&block_of(block * BLOCK), &pages))
}

pub(super) fn addresses(pages: &Pages) -> Range<Address> {
    Address::of_page(pages.start)..Address::of_page(pages.end)
}
