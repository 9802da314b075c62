//! Unused runs of addresses, frames or blocks, found by their length.

use std::iter;

use super::max_tree::MaxTree;
use crate::manager::address::{Pages, count};

/// A set of numbers, as runs that never touch.
#[derive(Debug, Default)]
pub(super) struct Gaps {
    /// From each run's start to its length.
    runs: MaxTree<u64>,
    total: u64,
}

fn run((start, len): (u64, u64)) -> Pages {
    start..start + len
}

impl Gaps {
    pub(super) fn total(&self) -> u64 {
        self.total
    }

    pub(super) fn longest(&self) -> u64 {
        self.runs.max()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = Pages> {
        let find = |from| self.runs.first(from, 1).map(run);
        iter::successors(find(0), move |last| find(last.end))
    }

    /// The whole run that holds `number`.
    fn at(&self, number: u64) -> Option<Pages> {
        let found = self.runs.last(number, 1).map(run);
        found.filter(|run| run.contains(&number))
    }

    pub(super) fn contains(&self, numbers: &Pages) -> bool {
        (self.at(numbers.start)).is_some_and(|run| run.end >= numbers.end)
    }

    /// The first `len` numbers in a row from `from` up, or else from 0.
    pub(super) fn next_fit(&self, from: u64, len: u64) -> Option<Pages> {
        if self.contains(&(from..from + len)) {
            return Some(from..from + len);
        }
        let (start, _) = (self.runs.first(from, len)).or_else(|| self.runs.first(0, len))?;
        Some(start..start + len)
    }

    /// The highest `len` numbers in a row.
    pub(super) fn highest_fit(&self, len: u64) -> Option<Pages> {
        let end = run(self.runs.last(u64::MAX, len)?).end;
        Some(end - len..end)
    }

    /// Adds `numbers`, and returns the whole run that they are then part of.
    pub(super) fn insert(&mut self, numbers: Pages) -> Pages {
        if numbers.is_empty() {
            return numbers;
        }
        let before = numbers.start.checked_sub(1).and_then(|last| self.at(last));
        let joined = before.map_or(numbers.start, |run| run.start)
            ..self.at(numbers.end).map_or(numbers.end, |run| run.end);
        self.remove(&joined);
        self.add_run(joined.clone());
        joined
    }

    pub(super) fn remove(&mut self, numbers: &Pages) {
        let mut end = numbers.end;
        while end > numbers.start
            && let Some(old) = self.runs.last(end - 1, 1).map(run)
            && old.end > numbers.start
        {
            self.runs.remove(old.start);
            self.total -= count(&old);
            self.add_run(numbers.end..old.end);
            self.add_run(old.start..numbers.start);
            end = old.start;
        }
    }

    fn add_run(&mut self, run: Pages) {
        if !run.is_empty() {
            self.runs.insert(run.start, count(&run));
            self.total += count(&run);
        }
    }
}
