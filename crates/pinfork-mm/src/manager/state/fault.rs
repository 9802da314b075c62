//! Page faults: back a chunk of pages, and show it through the platform.

use std::io;

use super::Context;
use super::backing::Segment;
use super::supply::Purpose;
use crate::manager::address::{Pages, count, intersection};
use crate::manager::error::Result;
use crate::manager::{Address, Error, Fault, Protection};

/// A fault here costs several of Linux's, so it deals with 64 KiB.
const CHUNK: u64 = 16;
/// A guest that runs straight through its memory works up to 2 MiB.
const MAX_CHUNK: u64 = 512;

/// The last chunk that was faulted in.
#[derive(Debug, Default)]
pub(super) struct Stride(Pages);

impl Stride {
    fn next(&mut self, page: u64) -> Pages {
        let (start, len) = match page == self.0.end {
            true => (page, (2 * count(&self.0)).clamp(CHUNK, MAX_CHUNK)),
            false => (page - page % CHUNK, CHUNK),
        };
        self.0 = start..start + len;
        self.0.clone()
    }
}

impl Context<'_> {
    pub(in crate::manager) fn fault(&mut self, address: Address, fault: Fault) -> Result<()> {
        let page = address.page();
        let allows = |protection: Protection| protection.effective().contains(fault.needs());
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
        let mut chunk = intersection(&self.space.stride.next(page), &pages);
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
        replaced
            .into_iter()
            .for_each(|pages| self.space.cache.forget(pages));

        let segments = self.segments(chunk);
        if segments
            .iter()
            .try_for_each(|segment| self.show(segment, page))
            .is_err()
        {
            // The failure emptied the platform, which may have made room for what matters.
            let mut needed = segments
                .iter()
                .filter(|segment| segment.pages.contains(&page));
            needed
                .try_for_each(|segment| self.show(segment, page))
                .map_err(Error::host("map a page for the guest"))?;
        }
        Ok(())
    }

    fn show(&mut self, segment: &Segment, faulting: u64) -> io::Result<()> {
        let (cache, pages, wanted) = (
            &mut self.space.cache,
            segment.pages.clone(),
            segment.protection(),
        );
        let Some(frame) = segment.frame else {
            return Ok(());
        };
        let done = match cache.protection(&pages) {
            // If the guest faulted all the same, mapping again is the one thing that can help.
            Some(shown) if shown == wanted => !pages.contains(&faulting),
            // The frames are the same, so the host can keep its page table entries.
            Some(_) => cache.protect(pages.clone(), wanted),
            None => false,
        };
        if done {
            Ok(())
        } else {
            cache.map(pages, frame, wanted)
        }
    }
}
