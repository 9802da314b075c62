//! Maps from runs of pages to values.
//!
//! `rangemap` does the same, but cannot change a value in place or build a map from sorted runs,
//! and a fork with scattered pins does both for every one of them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{array, iter};

use crate::manager::address::{Pages, intersection};

/// The number of entries in the [`Runs`] that share it.
#[derive(Clone, Debug, Default)]
pub(super) struct Tally(Arc<AtomicUsize>);

impl Tally {
    pub(super) fn get(&self) -> usize {
        self.0.load(Relaxed)
    }
}

/// A map in which [`set`](Self::set) joins neighbours with equal values into one run.
#[derive(Debug)]
pub(super) struct Runs<V> {
    /// From each run's end, so that one search finds the run at or after a page, to its start.
    map: BTreeMap<u64, (u64, V)>,
    tally: Tally,
}

impl<V: Copy + Eq> Runs<V> {
    pub(super) fn new(tally: &Tally) -> Self {
        Self::from_sorted(tally, iter::empty())
    }

    /// Takes runs that are in order and do not overlap.
    pub(super) fn from_sorted(tally: &Tally, runs: impl Iterator<Item = (Pages, V)>) -> Self {
        let mut joined: Vec<(u64, (u64, V))> = Vec::new();
        for (run, value) in runs {
            match joined.last_mut() {
                Some((end, (_, last))) if *end == run.start && *last == value => *end = run.end,
                _ => joined.push((run.end, (run.start, value))),
            }
        }
        tally.0.fetch_add(joined.len(), Relaxed);
        Self {
            map: joined.into_iter().collect(),
            tally: tally.clone(),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.map.len()
    }

    /// The whole run that holds `page`.
    pub(super) fn at(&self, page: u64) -> Option<(Pages, V)> {
        self.overlapping(page..page + 1).next()
    }

    /// The whole run that holds `page`, or else the whole gap.
    pub(super) fn around(&self, page: u64) -> Pages {
        let next = self.map.range(page + 1..).next();
        match next.map_or(u64::MAX..u64::MAX, |(&end, &(start, _))| start..end) {
            run if run.contains(&page) => run,
            run => {
                self.map
                    .range(..=page)
                    .next_back()
                    .map_or(0, |(&end, _)| end)..run.start
            }
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (Pages, V)> {
        self.map
            .iter()
            .map(|(&end, &(start, value))| (start..end, value))
    }

    pub(super) fn overlapping(&self, pages: Pages) -> impl Iterator<Item = (Pages, V)> {
        let from = self
            .map
            .range(pages.start + 1..)
            .map(|(&end, &(start, value))| (start..end, value));
        from.take_while(move |(run, _)| run.start < pages.end)
    }

    /// Walks all of `pages` in order: each run clipped to it, and each gap as `None`.
    pub(super) fn walk(&self, pages: Pages) -> impl Iterator<Item = (Pages, Option<V>)> {
        let mut runs = self.overlapping(pages.clone()).peekable();
        let mut at = pages.start;
        iter::from_fn(move || {
            if at >= pages.end {
                return None;
            }
            let (run, value) = match runs.next_if(|(run, _)| run.start <= at) {
                Some((run, value)) => (intersection(&run, &pages), Some(value)),
                None => (
                    at..runs.peek().map_or(pages.end, |(run, _)| run.start),
                    None,
                ),
            };
            at = run.end;
            Some((run, value))
        })
    }

    pub(super) fn is_vacant(&self, pages: &Pages) -> bool {
        self.overlapping(pages.clone()).next().is_none()
    }

    /// The value of the run that is exactly `pages`. Changing it joins no neighbours.
    pub(super) fn exactly(&mut self, pages: &Pages) -> Option<&mut V> {
        let (start, value) = self.map.get_mut(&pages.end)?;
        (*start == pages.start).then_some(value)
    }

    /// Gives `pages` a value, or none.
    pub(super) fn set(&mut self, mut pages: Pages, value: Option<V>) {
        if pages.is_empty() {
            return;
        }
        let before = self.map.len();
        // A page further on each side, to meet the neighbours that may join it.
        let mut near = pages.start.saturating_sub(1)..pages.end + 1;
        while !near.is_empty() {
            // One search finds all that a small change meets.
            let batch: [_; 4] = {
                let mut runs = self.overlapping(near.clone());
                array::from_fn(|_| runs.next())
            };
            near.start = batch[3].as_ref().map_or(near.end, |(run, _)| run.end);
            for (run, old) in batch.into_iter().flatten() {
                if Some(old) == value {
                    self.map.remove(&run.end);
                    pages = pages.start.min(run.start)..pages.end.max(run.end);
                } else if !intersection(&run, &pages).is_empty() {
                    match run.end > pages.end {
                        true => self.map.insert(run.end, (pages.end, old)),
                        false => self.map.remove(&run.end),
                    };
                    if run.start < pages.start {
                        self.map.insert(pages.start, (run.start, old));
                    }
                }
            }
        }
        self.map
            .extend(value.map(|value| (pages.end, (pages.start, value))));
        self.tally
            .0
            .fetch_add(self.map.len().wrapping_sub(before), Relaxed);
    }

    /// How many entries [`set`](Self::set) would add.
    pub(super) fn growth(&self, pages: &Pages, value: Option<V>) -> usize {
        let (mut added, mut removed) = (usize::from(value.is_some()), 0);
        for (run, _) in self.overlapping(pages.clone()) {
            added += usize::from(run.start < pages.start) + usize::from(run.end > pages.end);
            removed += 1;
        }
        let neighbours = [pages.start.checked_sub(1), Some(pages.end)]
            .into_iter()
            .flatten();
        let joins = |&page: &u64| self.at(page).is_some_and(|(_, other)| Some(other) == value);
        added.saturating_sub(removed + neighbours.filter(joins).count())
    }
}

/// A map that does not count against the limit on extents.
impl<V: Copy + Eq> Default for Runs<V> {
    fn default() -> Self {
        Self::new(&Tally::default())
    }
}

impl<V> Drop for Runs<V> {
    fn drop(&mut self) {
        self.tally.0.fetch_sub(self.map.len(), Relaxed);
    }
}
