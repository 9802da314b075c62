//! Frames that are faulted in ahead of the fork that will copy into them.

use super::State;
use crate::manager::address::Pages;
use crate::manager::error::Result;
use crate::manager::{Error, Limit};

impl State {
    /// Takes out the frames that the reserve is short of, to be faulted in without the lock.
    pub(in crate::manager) fn start_refill(&mut self, target: u64) -> Result<Vec<Pages>> {
        let short = target.saturating_sub(self.frames.reserve.frames());
        if short > self.frames.free.frames() {
            return Err(Error::Limit(Limit::Memory));
        }
        Ok(self.frames.free.take(short))
    }

    pub(in crate::manager) fn finish_refill(&mut self, runs: Vec<Pages>, target: u64) {
        runs.into_iter()
            .for_each(|frames| self.frames.reserve.give(frames));
        let excess = self.frames.reserve.frames().saturating_sub(target);
        let runs = self.frames.reserve.take(excess);
        self.cancel_refill(runs);
    }

    pub(in crate::manager) fn cancel_refill(&mut self, runs: Vec<Pages>) {
        runs.into_iter()
            .for_each(|frames| self.frames.discard(frames));
    }
}
