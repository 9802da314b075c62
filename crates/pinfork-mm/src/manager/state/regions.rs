//! The regions of an address space, with the indexes that keep its calls from scanning them.

use std::iter;
use std::ops::Deref;

use super::gaps::Gaps;
use super::max_tree::MaxTree;
use super::region::{FileId, Region, Window};
use super::runs::{Runs, Tally};
use crate::manager::address::{Pages, intersection};

/// A file, the first of its pages that a region shows, and the region's first page.
type WindowKey = (FileId, u64, u64);

/// Reads as the [`Runs`] of regions.
#[derive(Debug)]
pub(super) struct Regions {
    runs: Runs<Region>,
    usable: Pages,
    /// The usable pages that are in no region.
    gaps: Gaps,
    /// Each region of a file, weighted by the end of the file's pages that it shows.
    windows: MaxTree<WindowKey>,
}

impl Deref for Regions {
    type Target = Runs<Region>;

    fn deref(&self) -> &Runs<Region> {
        &self.runs
    }
}

impl Regions {
    pub(super) fn new(tally: &Tally, usable: Pages) -> Self {
        let mut gaps = Gaps::default();
        gaps.insert(usable.clone());
        Self {
            runs: Runs::new(tally),
            usable,
            gaps,
            windows: MaxTree::default(),
        }
    }

    pub(super) fn set(&mut self, pages: Pages, region: Option<Region>) {
        // With the neighbours, which may be cut or joined.
        let near = pages.start.saturating_sub(1)..pages.end + 1;
        for (key, _) in windows(&self.runs, near.clone()) {
            self.windows.remove(key);
        }
        self.runs.set(pages.clone(), region);
        for (key, end) in windows(&self.runs, near) {
            self.windows.insert(key, end);
        }
        match region {
            Some(_) => self.gaps.remove(&pages),
            None => drop(self.gaps.insert(intersection(&pages, &self.usable))),
        }
    }

    /// The highest `len` usable pages in a row that are in no region.
    pub(super) fn highest_gap(&self, len: u64) -> Option<Pages> {
        self.gaps.highest_fit(len)
    }

    /// The pages that show `pages` of a file.
    pub(super) fn showing(&self, file: FileId, pages: &Pages) -> Vec<Pages> {
        let find = |from| self.windows.first(from, pages.start + 1);
        let found = iter::successors(find((file, 0, 0)), |&((id, first, page), _)| {
            find((id, first, page + 1))
        });
        found
            .take_while(|&((id, first, _), _)| id == file && first < pages.end)
            .map(|((id, first, page), end)| {
                Window::new(id, page, first).in_space(&intersection(&(first..end), pages))
            })
            .collect()
    }
}

fn windows(runs: &Runs<Region>, pages: Pages) -> impl Iterator<Item = (WindowKey, u64)> {
    runs.overlapping(pages).filter_map(|(pages, region)| {
        let window = region.file?;
        let shown = window.in_file(&pages);
        Some(((window.id, shown.start, pages.start), shown.end))
    })
}
