//! The manager's host calls. All of its unsafe code is here.

#![allow(unsafe_code)]

mod copy;
mod memory;
mod pinned;
mod view;

pub(super) use memory::Memory;
pub(super) use pinned::Pinned;
pub(super) use view::View;

use std::ops::Range;

use super::PAGE_SIZE;
use super::address::Pages;

/// A size that does not fit comes out as one that no mapping can have.
fn size(pages: u64) -> usize {
    usize::try_from(pages.saturating_mul(PAGE_SIZE)).unwrap_or(usize::MAX)
}

fn bytes(pages: &Pages) -> Range<usize> {
    size(pages.start)..size(pages.end)
}
