//! What is behind a range of addresses, and giving it the frames that an access needs.

use std::collections::BTreeMap;

use rangemap::RangeSet;

use super::region::{Region, Window};
use super::supply::{Need, Purpose};
use super::{Context, FileId};
use crate::manager::address::{Pages, count};
use crate::manager::error::Result;
use crate::manager::{Address, Error, PAGE_SIZE, Protection};

/// Pages of one region that are all backed in the same way.
#[derive(Clone, Debug)]
pub(super) struct Segment {
    pub(super) pages: Pages,
    /// The first of their frames, or `None` if they are untouched zeros.
    pub(super) frame: Option<u64>,
    /// The file that holds the frames or would, or `None` if they are private.
    file: Option<Window>,
    /// Whether a store must go to a private copy.
    copy_on_write: bool,
    protection: Protection,
}

impl Segment {
    /// The most that a platform may allow.
    pub(super) fn protection(&self) -> Protection {
        if self.copy_on_write {
            self.protection.without_write()
        } else {
            self.protection
        }
    }

    /// What it lacks for a load, or for a store or a pin if `exclusive`.
    pub(super) fn need(&self, exclusive: bool) -> Option<Need> {
        if exclusive && self.copy_on_write {
            return Some(Need {
                file: None,
                pages: self.pages.clone(),
                source: self.frame,
            });
        }
        let pages = self
            .file
            .map_or(self.pages.clone(), |window| window.in_file(&self.pages));
        let file = self.file.map(|window| window.id);
        self.frame.is_none().then_some(Need {
            file,
            pages,
            source: None,
        })
    }
}

impl Context<'_> {
    /// How much of `pages` allows an access that starts at `address`, and why the rest does not.
    pub(super) fn accessible(
        &self,
        address: Address,
        pages: Pages,
        allows: impl Fn(Protection) -> bool,
    ) -> (Pages, Result<()>) {
        let stop = |page, error: fn(Address) -> Error| {
            (
                pages.start..page,
                Err(error(address.max(Address::of_page(page)))),
            )
        };
        for (run, region) in self.space.regions.walk(pages.clone()) {
            let Some(region) = region else {
                return stop(run.start, Error::Unmapped);
            };
            if !allows(region.protection) {
                return stop(run.start, Error::Protected);
            }
            let end = self.end_of_file(&run, &region);
            if end < run.end {
                return stop(end, Error::PastEnd);
            }
        }
        (pages, Ok(()))
    }

    /// The end of that part of `pages` which is not past the end of `region`'s file.
    pub(super) fn end_of_file(&self, pages: &Pages, region: &Region) -> u64 {
        region.file.map_or(pages.end, |window| {
            let file_pages = self.files[window.id].len.div_ceil(PAGE_SIZE);
            pages.start
                + file_pages
                    .saturating_sub(window.page(pages.start))
                    .min(count(pages))
        })
    }

    /// The segments of `pages`, which are accessible.
    pub(super) fn segments(&self, pages: Pages) -> Vec<Segment> {
        let mut segments = Vec::new();
        for (pages, region) in self.space.regions.walk(pages) {
            let Some(region) = region else { continue };
            let protection = region.protection.effective();
            let mut push = |pages, frame, file, copy_on_write| {
                segments.push(Segment {
                    pages,
                    frame,
                    file,
                    copy_on_write,
                    protection,
                });
            };
            for (pages, frame) in self.space.table.walk(pages) {
                match (frame, region.file) {
                    (Some(frame), _) => {
                        for (pages, frame, users) in self.frames.users(pages, frame) {
                            push(pages, Some(frame), None, users.maps > 1);
                        }
                    }
                    (None, Some(window)) => {
                        for (pages, frame) in
                            self.files[window.id].table.walk(window.in_file(&pages))
                        {
                            push(window.in_space(&pages), frame, Some(window), !region.shared);
                        }
                    }
                    (None, None) => push(pages, None, None, false),
                }
            }
        }
        segments
    }

    /// Gives `segments` the frames that they lack, or changes nothing.
    ///
    /// Returns the pages that got private frames. The platform may still show their old ones, which
    /// have other users; the caller must map or unmap them before the lock is released.
    pub(super) fn back(
        &mut self,
        segments: &[Segment],
        exclusive: bool,
        purpose: Purpose,
    ) -> Result<Vec<Pages>> {
        // A file's page can be mapped twice within one range, and needs one frame.
        let mut holes: BTreeMap<FileId, RangeSet<u64>> = BTreeMap::new();
        let mut needs = Vec::new();
        for need in segments
            .iter()
            .filter_map(|segment| segment.need(exclusive))
        {
            match need.file {
                Some(id) => holes.entry(id).or_default().insert(need.pages),
                None => needs.push(need),
            }
        }
        for (id, holes) in holes {
            needs.extend(holes.into_iter().map(|pages| Need {
                file: Some(id),
                pages,
                source: None,
            }));
        }
        let recorded_by_pin = if purpose == Purpose::Pin {
            segments.len()
        } else {
            0
        };
        let mut replaced = Vec::new();
        for grant in self.frames.supply(needs, recorded_by_pin, purpose)? {
            let Need {
                file,
                pages,
                source,
            } = grant.need;
            if let Some(id) = file {
                self.files.get_mut(id).table.set(pages, Some(grant.frame));
                continue;
            }
            self.frames.counters.copied_on_write += source.map_or(0, |_| count(&pages));
            self.frames.clear(&mut self.space.table, pages.clone());
            self.space.table.set(pages.clone(), Some(grant.frame));
            replaced.push(pages);
        }
        Ok(replaced)
    }

    /// Makes `segments` safe to write behind the CPU's back, or changes nothing.
    pub(super) fn unshare(&mut self, segments: &[Segment], purpose: Purpose) -> Result<()> {
        for pages in self.back(segments, true, purpose)? {
            self.space.cache.unmap(pages);
        }
        Ok(())
    }
}
