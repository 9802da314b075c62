//! The manager's host calls. All of its unsafe code is here.

#![allow(unsafe_code)]

mod mapping;
mod memory;
mod pinned;
mod view;

pub(super) use memory::Memory;
pub(super) use pinned::Pinned;
pub(super) use view::View;

use std::io;

fn bytes<T: TryFrom<u64>>(pages: u64) -> io::Result<T> {
    let bytes = pages
        .checked_mul(super::PAGE_SIZE)
        .and_then(|n| n.try_into().ok());
    bytes.ok_or_else(|| io::Error::from_raw_os_error(libc::EOVERFLOW))
}
