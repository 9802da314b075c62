//! Frames that nobody uses.

use rangemap::RangeSet;

use crate::manager::address::{Pages, count};

/// How many runs [`Pool::take`] tries before the last, so that it stays quick when fragmented.
const SEARCH: usize = 16;

/// A set of zeroed frames.
#[derive(Debug, Default)]
pub(super) struct Pool {
    runs: RangeSet<u64>,
    frames: u64,
}

impl Pool {
    pub(super) fn frames(&self) -> u64 {
        self.frames
    }

    pub(super) fn give(&mut self, frames: Pages) {
        self.frames += count(&frames);
        self.runs.insert(frames);
    }

    /// Takes `wanted` frames, or all there are: in one run if that is easily found, and low in
    /// the file, which keeps the host's page tables for it small.
    pub(super) fn take(&mut self, mut wanted: u64) -> Vec<Pages> {
        let mut taken = Vec::new();
        while wanted > 0 {
            let mut candidates = self.runs.iter().take(SEARCH).chain(self.runs.last());
            let Some(run) = candidates
                .find(|run| count(run) >= wanted)
                .or(self.runs.first())
            else {
                break;
            };
            let run = run.start..run.start + count(run).min(wanted);
            self.runs.remove(run.clone());
            self.frames -= count(&run);
            wanted -= count(&run);
            taken.push(run);
        }
        taken
    }
}
