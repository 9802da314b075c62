//! What is behind a range of addresses, and giving it the frames that an access needs.

use std::collections::BTreeMap;

use rangemap::RangeSet;

use super::Context;
use super::files::File;
use super::frames::Users;
use super::region::{FileId, Region, Window};
use super::supply::{Grant, Need, Purpose};
use crate::manager::address::{Pages, block_of, count, is_within};
use crate::manager::error::Result;
use crate::manager::{Address, Error, PAGE_SIZE, Protection};

/// Pages of one region that are all backed in the same way.
#[derive(Clone, Debug)]
pub(super) struct Segment {
    pub(super) pages: Pages,
    /// The first of their frames, or `None` if they are untouched zeros.
    pub(super) frame: Option<u64>,
    pub(super) holder: Holder,
    protection: Protection,
}

/// Who has the frames of a segment, or would.
#[derive(Clone, Copy, Debug)]
pub(super) enum Holder {
    /// The address space, and perhaps others.
    Space(Users),
    /// A file, which gets the stores if the mapping is shared.
    File { window: Window, shared: bool },
}

impl Segment {
    /// Whether a store must go to a private copy.
    fn copy_on_write(&self) -> bool {
        match self.holder {
            Holder::Space(users) => users.maps > 1,
            Holder::File { shared, .. } => !shared,
        }
    }

    /// The most that a platform may allow.
    pub(super) fn protection(&self) -> Protection {
        match self.copy_on_write() {
            true => self.protection.without_write(),
            false => self.protection,
        }
    }

    /// Whether it has the frames for a load, or for a store or a pin if `exclusive`.
    pub(super) fn is_ready(&self, exclusive: bool) -> bool {
        match self.frame {
            Some(_) => !(exclusive && self.copy_on_write()),
            // Other mappers must see what is stored to a file, so its zeros cannot be stood in for.
            None => !exclusive && matches!(self.holder, Holder::Space(_)),
        }
    }
}

/// Pages that got private frames, and the frames that they had. The platform may still show those,
/// so they are held until it has been told.
#[derive(Debug, Default)]
#[must_use]
pub(super) struct Replaced {
    pub(super) pages: Vec<Pages>,
    pub(super) old_frames: Vec<Pages>,
}

impl Context<'_> {
    /// The file behind one of the regions.
    pub(super) fn file(&self, id: FileId) -> &File {
        &self.space.files[&id].0
    }

    /// How much of `pages` allows an access that starts at `address`, and why the rest does not.
    pub(super) fn accessible(
        &self,
        address: Address,
        pages: Pages,
        allows: impl Fn(&Region) -> bool,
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
            if !allows(&region) {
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
            let file_pages = self.file(window.id).len().div_ceil(PAGE_SIZE);
            let left = file_pages.saturating_sub(window.page(pages.start));
            pages.start + left.min(count(pages))
        })
    }

    /// The segments of `pages`, which are accessible.
    ///
    /// A file can lose pages at any moment, but their frames stay held until the lock is released.
    pub(super) fn segments(&self, pages: Pages) -> Vec<Segment> {
        let mut segments = Vec::new();
        for (pages, region) in self.space.regions.walk(pages) {
            let Some(region) = region else { continue };
            let (protection, shared) = (region.protection.effective(), region.shared);
            let mut push = |pages, frame, holder| {
                segments.push(Segment {
                    pages,
                    frame,
                    holder,
                    protection,
                });
            };
            for (pages, frame) in self.space.table.walk(pages) {
                match (frame, region.file) {
                    (Some(frame), _) => self.frames.users(pages, frame, |pages, frame, users| {
                        push(pages, Some(frame), Holder::Space(users));
                    }),
                    (None, Some(window)) => {
                        let inode = self.file(window.id).inode();
                        for (pages, frame) in inode.table.walk(window.in_file(&pages)) {
                            push(
                                window.in_space(&pages),
                                frame,
                                Holder::File { window, shared },
                            );
                        }
                    }
                    (None, None) => push(pages, None, Holder::Space(Users::default())),
                }
            }
        }
        segments
    }

    /// Whether `region` gets huge frames where it has whole blocks.
    fn is_huge(&self, region: &Region) -> bool {
        region.huge || (self.frames.options.huge_frames && region.file.is_none())
    }

    /// The block around `page`, if it is meant to be one huge frame.
    pub(super) fn huge_block(&self, page: u64) -> Option<Pages> {
        let (pages, region) = self.space.regions.at(page)?;
        Some(block_of(page)).filter(|block| self.is_huge(&region) && is_within(block, &pages))
    }

    /// Gives huge frames to the untouched blocks that `pages` begin and end in, if it can. Small
    /// frames for a part of one would rule that out.
    pub(super) fn start_huge_blocks(&mut self, pages: &Pages) {
        for page in [pages.start, pages.end - 1] {
            let block = self
                .huge_block(page)
                .filter(|block| !is_within(block, pages));
            if let Some(segments) = block.map(|block| self.segments(block))
                && let [whole] = &segments[..]
                && matches!((whole.frame, whole.holder), (None, Holder::Space(_)))
            {
                let _ = self.unshare(&segments, Purpose::Optional);
            }
        }
    }

    /// Gives `segments` the frames that they lack, or changes nothing.
    pub(super) fn back(
        &mut self,
        segments: &[Segment],
        exclusive: bool,
        purpose: Purpose,
    ) -> Result<Replaced> {
        let needs = self.needs(segments, exclusive);
        if needs.is_empty() {
            return Ok(Replaced::default());
        }
        let grants = self.frames.supply(needs, purpose)?;
        self.enter_grants(grants, purpose)
    }

    pub(super) fn needs(&mut self, segments: &[Segment], exclusive: bool) -> Vec<Need> {
        // A file's page can be mapped twice within one range, and needs one frame.
        let mut holes: BTreeMap<FileId, RangeSet<u64>> = BTreeMap::new();
        let mut needs = Vec::new();
        for segment in segments
            .iter()
            .filter(|segment| !segment.is_ready(exclusive))
        {
            let Some((mapping, _)) = self.space.regions.at(segment.pages.start) else {
                continue;
            };
            match segment.holder {
                Holder::File { window, shared } if shared || !exclusive => {
                    let pages = holes.entry(window.id).or_default();
                    pages.insert(window.in_file(&segment.pages));
                }
                holder => {
                    let original = match (holder, segment.frame) {
                        (Holder::File { window, .. }, None) => self
                            .file(window.id)
                            .original(window.page(segment.pages.start)),
                        _ => None,
                    };
                    let need = Need {
                        original,
                        pages: segment.pages.clone(),
                        source: segment.frame,
                        ..Need::default()
                    };
                    let mut plots = &mut self.space.plots;
                    if need.source.is_some() && plots.is_taken(self.frames, &need.pages) {
                        plots = &mut self.space.plots_for_copies;
                    }
                    plots.place(self.frames, need, &mapping, &mut needs);
                }
            }
        }
        for (id, holes) in holes {
            for pages in holes {
                self.file(id).need(self.frames, pages, &mut needs);
            }
        }
        needs
    }

    /// Enters the frames that an access or a pin lacked, if the guard allows it.
    pub(super) fn enter_grants(
        &mut self,
        grants: Vec<Grant>,
        purpose: Purpose,
    ) -> Result<Replaced> {
        self.allow_moves(&grants)?;
        let (mut replaced, mut unshared, mut copied) = (Replaced::default(), Vec::new(), 0);
        for grant in grants {
            let Need {
                file,
                ref pages,
                source,
                ..
            } = grant.need;
            copied += source.map_or(0, |_| count(pages));
            match file {
                Some(id) => self.file(id).enter(self.frames, &grant),
                None if source.is_some() && self.space.table.is_exactly(pages, source) => {
                    unshared.push(grant);
                }
                None => self.move_pages(pages.clone(), grant.frame, &mut replaced),
            }
        }
        if !unshared.is_empty() {
            self.part_from_sharers(&unshared, purpose, &mut replaced);
        }
        if copied > 0 {
            self.frames.ledger().counters.copied_on_write += copied;
        }
        Ok(replaced)
    }

    /// Gives `pages` the frames from `frame`, once [`allow_moves`](Self::allow_moves) has agreed.
    pub(super) fn move_pages(&mut self, pages: Pages, frame: u64, replaced: &mut Replaced) {
        let table = &mut self.space.table;
        replaced.old_frames.extend(table.frames(pages.clone()));
        table.set(pages.clone(), Some(frame));
        replaced.pages.push(pages);
    }

    pub(super) fn stop_showing(&mut self, replaced: Replaced) {
        for pages in replaced.pages {
            self.space.cache.unmap(pages);
        }
        self.frames.release(replaced.old_frames);
    }

    /// Makes `segments` safe to write behind the CPU's back, or changes nothing.
    pub(super) fn unshare(&mut self, segments: &[Segment], purpose: Purpose) -> Result<()> {
        let replaced = self.back(segments, true, purpose)?;
        self.stop_showing(replaced);
        Ok(())
    }
}
