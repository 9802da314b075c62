//! Page faults: back a chunk of pages, and show it through the platform.

use super::Context;
use super::region::Region;
use super::supply::Purpose;
use crate::manager::address::{BLOCK, Pages, count, intersection};
use crate::manager::error::Result;
use crate::manager::{Address, Error, Fault, Protection};

/// A fault here costs several of Linux's, so it deals with 64 KiB.
const CHUNK: u64 = 16;

/// The last chunk that was faulted in.
#[derive(Debug, Default)]
pub(super) struct Stride(Pages);

impl Stride {
    /// A guest that runs straight through its memory works up to whole blocks.
    fn next(&mut self, page: u64) -> Pages {
        let len = match page == self.0.end {
            true => (2 * count(&self.0)).clamp(CHUNK, 1 << (page | BLOCK).trailing_zeros()),
            false => CHUNK,
        };
        self.0 = page - page % len..page - page % len + len;
        self.0.clone()
    }
}

impl Context<'_> {
    pub(in crate::manager) fn fault(&mut self, address: Address, fault: Fault) -> Result<()> {
        let page = address.page();
        let allows = |region: &Region| region.protection.effective().contains(fault.needs());
        self.accessible(address, page..page + 1, allows).1?;
        let (pages, region) = self
            .space
            .regions
            .at(page)
            .ok_or(Error::Unmapped(address))?;
        if region.device.is_some() {
            return self.fault_on_device(address, &region);
        }

        let store = fault == Fault::Write;
        let mut chunk = (self.huge_block(page))
            .unwrap_or_else(|| intersection(&self.space.stride.next(page), &pages));
        chunk.end = self.end_of_file(&chunk, &region);
        // Copying a neighbour would stop it from following the file, which a guest can see.
        if store && region.file.is_some() && !region.shared {
            chunk = page..page + 1;
        }
        let replaced = self
            .back(&self.segments(chunk.clone()), store, Purpose::Access)
            .or_else(|_| {
                chunk = page..page + 1;
                self.back(&self.segments(chunk.clone()), store, Purpose::Access)
            })?;
        for pages in replaced.pages {
            self.space.cache.forget(pages);
        }
        let shown = self.show(chunk, page);
        self.frames.release(replaced.old_frames);
        shown
    }

    /// After an error, the platform shows no frame at all.
    fn show(&mut self, chunk: Pages, faulting: u64) -> Result<()> {
        // In as few calls as can be: one for a part of a huge page would make the host split it.
        let mut runs: Vec<(Pages, u64, Protection)> = Vec::new();
        for segment in self.segments(chunk) {
            let Some(frame) = segment.frame else { continue };
            match runs.last_mut() {
                Some((pages, first, protection))
                    if (pages.end, *first + count(pages), *protection)
                        == (segment.pages.start, frame, segment.protection()) =>
                {
                    pages.end = segment.pages.end;
                }
                _ => runs.push((segment.pages.clone(), frame, segment.protection())),
            }
        }
        let mut show = |(pages, frame, protection): &(Pages, u64, Protection)| {
            (self.space.cache).show(
                pages.clone(),
                *frame,
                *protection,
                pages.contains(&faulting),
            )
        };
        runs.iter().try_for_each(&mut show).or_else(|_| {
            // The failure emptied the platform, which may have made room for what matters.
            let mut needed = runs.iter().filter(|run| run.0.contains(&faulting));
            (needed.try_for_each(show)).map_err(Error::host("map a page for the guest"))
        })
    }
}
