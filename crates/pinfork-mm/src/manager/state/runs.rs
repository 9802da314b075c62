//! Maps from runs of pages to values, whose size counts against the limit on extents.

use std::iter;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rangemap::RangeMap;

use crate::manager::address::{Pages, intersection};

/// Walks all of `pages` in order: each run of `map` clipped to it, and each gap as `None`.
pub(super) fn walk<V: Copy>(
    map: &RangeMap<u64, V>,
    pages: Pages,
) -> impl Iterator<Item = (Pages, Option<V>)> {
    let mut runs = map.overlapping(pages.clone()).peekable();
    let mut at = pages.start;
    iter::from_fn(move || {
        if at >= pages.end {
            return None;
        }
        let (run, value) = match runs.next_if(|(run, _)| run.start <= at) {
            Some((run, value)) => (intersection(run, &pages), Some(*value)),
            None => (
                at..runs.peek().map_or(pages.end, |(run, _)| run.start),
                None,
            ),
        };
        at = run.end;
        Some((run, value))
    })
}

/// The number of entries in all the [`Runs`] of one manager.
#[derive(Clone, Debug, Default)]
pub(super) struct Tally(Arc<AtomicUsize>);

impl Tally {
    pub(super) fn get(&self) -> usize {
        self.0.load(Relaxed)
    }
}

/// A map in which neighbours with equal values are one run.
#[derive(Debug)]
pub(super) struct Runs<V> {
    map: RangeMap<u64, V>,
    tally: Tally,
}

impl<V: Copy + Eq> Runs<V> {
    pub(super) fn new(tally: &Tally) -> Self {
        Self {
            map: RangeMap::new(),
            tally: tally.clone(),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.map.len()
    }

    /// The whole run that holds `page`.
    pub(super) fn at(&self, page: u64) -> Option<(Pages, V)> {
        let (run, value) = self.map.get_key_value(&page)?;
        Some((run.clone(), *value))
    }

    pub(super) fn iter(&self) -> impl DoubleEndedIterator<Item = (Pages, V)> {
        self.map.iter().map(|(run, value)| (run.clone(), *value))
    }

    pub(super) fn walk(&self, pages: Pages) -> impl Iterator<Item = (Pages, Option<V>)> {
        walk(&self.map, pages)
    }

    pub(super) fn is_vacant(&self, pages: &Pages) -> bool {
        !self.map.overlaps(pages)
    }

    /// Gives `pages` a value, or none.
    pub(super) fn set(&mut self, pages: Pages, value: Option<V>) {
        if pages.is_empty() {
            return;
        }
        let before = self.map.len();
        match value {
            Some(value) => self.map.insert(pages, value),
            None => self.map.remove(pages),
        }
        self.tally
            .0
            .fetch_add(self.map.len().wrapping_sub(before), Relaxed);
    }

    /// How many entries [`set`](Self::set) would add.
    pub(super) fn growth(&self, pages: &Pages, value: Option<V>) -> usize {
        let (mut added, mut removed) = (usize::from(value.is_some()), 0);
        for (run, _) in self.map.overlapping(pages) {
            added += usize::from(run.start < pages.start) + usize::from(run.end > pages.end);
            removed += 1;
        }
        let neighbours = [pages.start.checked_sub(1), Some(pages.end)]
            .into_iter()
            .flatten();
        let joins = |page: &u64| value.is_some() && self.map.get(page) == value.as_ref();
        added.saturating_sub(removed + neighbours.filter(joins).count())
    }
}

impl<V> Drop for Runs<V> {
    fn drop(&mut self) {
        self.tally.0.fetch_sub(self.map.len(), Relaxed);
    }
}
