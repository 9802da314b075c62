//! Which frame is behind each page of an address space, a file or a pin.

use std::ops::Range;

use super::runs::{Runs, Tally};
use crate::manager::PAGE_SIZE;
use crate::manager::address::{Pages, intersection, moved_to};

/// Every page that a table can have.
pub(super) const EVERYTHING: Pages = 0..1 << 52;

/// Extents: runs of pages whose frames are consecutive too.
///
/// The value is the distance from page to frame, so that extents split and merge by themselves.
/// A table does not count its frames' users; [`Frames`](super::frames::Frames) does.
#[derive(Debug)]
pub(in crate::manager) struct Table(Runs<u64>);

impl Table {
    pub(super) fn new(tally: &Tally) -> Self {
        Self(Runs::new(tally))
    }

    /// Takes extents that do not overlap, each with its first frame.
    pub(super) fn from_extents(tally: &Tally, mut extents: Vec<(Pages, u64)>) -> Self {
        extents.sort_by_key(|(pages, _)| pages.start);
        let distances = extents
            .into_iter()
            .map(|(pages, frame)| (pages.clone(), frame.wrapping_sub(pages.start)));
        Self(Runs::from_sorted(tally, distances))
    }

    pub(in crate::manager) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn frame(&self, page: u64) -> Option<u64> {
        (self.0.at(page)).map(|(_, distance)| page.wrapping_add(distance))
    }

    /// The whole extent or hole that holds `page`.
    pub(super) fn around(&self, page: u64) -> Pages {
        self.0.around(page)
    }

    /// Whether `pages` have the frames from `frame`, or are all a hole if that is `None`.
    pub(super) fn is_exactly(&self, pages: &Pages, frame: Option<u64>) -> bool {
        self.walk(pages.clone()).next() == Some((pages.clone(), frame))
    }

    /// Walks all of `pages`, with the first frame of each extent, and `None` for each hole.
    pub(super) fn walk(&self, pages: Pages) -> impl Iterator<Item = (Pages, Option<u64>)> {
        self.0.walk(pages).map(|(run, distance)| {
            let frame = distance.map(|distance| run.start.wrapping_add(distance));
            (run, frame)
        })
    }

    /// The extents within `pages`, each with its first frame.
    pub(super) fn within(&self, pages: Pages) -> impl Iterator<Item = (Pages, u64)> {
        self.walk(pages)
            .filter_map(|(run, frame)| Some((run, frame?)))
    }

    pub(in crate::manager) fn extents(&self) -> impl Iterator<Item = (Pages, u64)> {
        self.within(EVERYTHING)
    }

    /// The frames behind `pages`.
    pub(super) fn frames(&self, pages: Pages) -> impl Iterator<Item = Pages> {
        self.within(pages).map(|(run, frame)| moved_to(frame, &run))
    }

    /// Whether any run of the frames behind `pages` passes `test`.
    pub(super) fn has_any(&self, pages: &Pages, test: impl Fn(Pages) -> bool) -> bool {
        self.0.overlapping(pages.clone()).any(|(run, distance)| {
            let run = intersection(&run, pages);
            test(moved_to(run.start.wrapping_add(distance), &run))
        })
    }

    pub(super) fn set(&mut self, pages: Pages, frame: Option<u64>) {
        let distance = frame.map(|frame| frame.wrapping_sub(pages.start));
        self.0.set(pages, distance);
    }

    /// Makes a hole of `pages`, and returns the frames that were behind them.
    pub(super) fn take(&mut self, pages: Pages) -> Vec<Pages> {
        let frames = self.frames(pages.clone()).collect();
        self.set(pages, None);
        frames
    }

    /// How many extents making a hole of `pages` would add.
    pub(super) fn growth_by_hole(&self, pages: &Pages) -> usize {
        self.0.growth(pages, None)
    }

    /// Cuts a buffer of `len` bytes that goes at byte `start` into [`Piece`]s.
    pub(in crate::manager) fn pieces(&self, start: u64, len: usize) -> impl Iterator<Item = Piece> {
        let pages = start / PAGE_SIZE..(start + len as u64).div_ceil(PAGE_SIZE);
        self.walk(pages)
            .map(move |(run, frame)| Piece::new(start, len, &run, frame))
    }
}

/// The part of a buffer that lies in one extent.
#[derive(Clone, Debug)]
pub(in crate::manager) struct Piece {
    pub(in crate::manager) buffer: Range<usize>,
    /// Where it is in the memfd, or `None` in a hole.
    pub(in crate::manager) offset: Option<u64>,
}

impl Piece {
    /// The part within `pages`, whose frames begin at `frame`, of `len` bytes from byte `start`.
    pub(super) fn new(start: u64, len: usize, pages: &Pages, frame: Option<u64>) -> Self {
        let index = |page: u64| {
            let index = (page * PAGE_SIZE).saturating_sub(start);
            usize::try_from(index).map_or(len, |index| index.min(len))
        };
        let skipped = start.saturating_sub(pages.start * PAGE_SIZE);
        Self {
            buffer: index(pages.start)..index(pages.end),
            offset: frame.map(|frame| frame * PAGE_SIZE + skipped),
        }
    }
}
