//! Copying in and out, as Linux's `copy_to_user` and `copy_from_user` do.

use std::ops::Range;

use super::Context;
#[cfg(test)]
use super::bugs::Bug;
use super::region::Region;
use super::supply::Purpose;
use super::table::{EVERYTHING, Piece};
use crate::manager::address::Pages;
use crate::manager::error::Result;
use crate::manager::sys::Memory;
use crate::manager::{Address, Error, PAGE_SIZE, Protection};

/// Up to this many bytes, atomics cost less than a `pread` or a `pwrite`.
const SHORT: usize = 512;

impl Context<'_> {
    pub(in crate::manager) fn read(&mut self, address: Address, bytes: &mut [u8]) -> Result<()> {
        if let Some((frame, start)) = self.short_access(address, bytes.len(), Protection::READ) {
            self.frames.memory.load(frame, start, bytes);
            return Ok(());
        }
        let readable = |region: &Region| region.protection.effective().contains(Protection::READ);
        let (pages, outcome) = self.accessible(address, touched(address, bytes.len()), readable);
        for (pages, region) in self.regions(pages) {
            if region.is_some_and(|region| region.device.is_some()) {
                let (at, part) = part_within(address, bytes.len(), &pages);
                self.reach_device(at, |platform| platform.read_device(at, &mut bytes[part]))?;
                continue;
            }
            let pieces = self.pieces(address, bytes.len(), pages);
            read_pieces(&self.frames.memory, pieces.clone(), bytes)?;
            if let Some(window) = region.and_then(|region| region.file) {
                let offset = window.offset(address);
                self.file(window.id).read_holes(pieces, offset, bytes)?;
            }
        }
        outcome
    }

    pub(in crate::manager) fn write(&mut self, address: Address, bytes: &[u8]) -> Result<()> {
        if let Some((frame, start)) = self.short_access(address, bytes.len(), Protection::WRITE) {
            self.frames.memory.store(frame, start, bytes);
            return Ok(());
        }
        let writable = |region: &Region| region.protection.contains(Protection::WRITE);
        let (pages, outcome) = self.accessible(address, touched(address, bytes.len()), writable);
        // In order, since one region can write the page of a file that the next must then copy.
        for (pages, region) in self.regions(pages) {
            if region.is_some_and(|region| region.device.is_some()) {
                let (at, part) = part_within(address, bytes.len(), &pages);
                self.reach_device(at, |platform| platform.write_device(at, &bytes[part]))?;
                continue;
            }
            #[cfg(test)]
            self.move_if(Bug::SystemCallCopiesWhatItStoresTo, &pages);
            self.start_huge_blocks(&pages);
            self.unshare(&self.segments(pages.clone()), Purpose::Access)?;
            let pieces = self.pieces(address, bytes.len(), pages);
            write_pieces(&self.frames.memory, pieces, bytes)?;
        }
        outcome
    }

    /// The frame and the first byte in it, for a short access to one private page that is ready.
    /// Most of a system call's are such, and are spared the planning.
    fn short_access(
        &self,
        address: Address,
        len: usize,
        needs: Protection,
    ) -> Option<(u64, usize)> {
        let (page, start) = (address.page(), address.get() % PAGE_SIZE);
        let (_, region) = self.space.regions.at(page)?;
        let frame = self.space.table.frame(page)?;
        let ready = len <= SHORT
            && start + len as u64 <= PAGE_SIZE
            && region.protection.contains(needs)
            && region.file.is_none()
            && (needs == Protection::READ || !self.frames.is_shared(frame));
        ready.then_some((frame, usize::try_from(start).ok()?))
    }

    fn pieces(
        &self,
        address: Address,
        len: usize,
        pages: Pages,
    ) -> impl Iterator<Item = Piece> + Clone {
        let segments = self.segments(pages).into_iter();
        segments.map(move |segment| Piece::new(address.get(), len, &segment.pages, segment.frame))
    }
}

/// Where an access enters `pages`, and the part of its buffer that lies in them.
fn part_within(address: Address, len: usize, pages: &Pages) -> (Address, Range<usize>) {
    let part = Piece::new(address.get(), len, pages, None).buffer;
    (address + part.start as u64, part)
}

/// The pages of an access. One that wraps around ends in the last page, which is never mapped.
fn touched(address: Address, len: usize) -> Pages {
    match len {
        0 => 0..0,
        _ => address
            .pages(len as u64)
            .unwrap_or(address.page()..EVERYTHING.end),
    }
}

/// Fills the `pieces` of `bytes`, with zeros for a hole.
pub(in crate::manager) fn read_pieces(
    memory: &Memory,
    pieces: impl Iterator<Item = Piece>,
    bytes: &mut [u8],
) -> Result<()> {
    for Piece { buffer, offset } in pieces {
        match offset {
            Some(offset) => memory
                .read(offset, &mut bytes[buffer])
                .map_err(Error::host("read frames"))?,
            None => bytes[buffer].fill(0),
        }
    }
    Ok(())
}

/// Stores those `pieces` of `bytes` that have frames.
pub(in crate::manager) fn write_pieces(
    memory: &Memory,
    pieces: impl Iterator<Item = Piece>,
    bytes: &[u8],
) -> Result<()> {
    for Piece { buffer, offset } in pieces {
        if let Some(offset) = offset {
            memory
                .write(offset, &bytes[buffer])
                .map_err(Error::host("write frames"))?;
        }
    }
    Ok(())
}
