//! What all handles of one manager share, and the check that keeps a forked child out of it.

use std::fmt;
use std::sync::Arc;

use super::budget::Budget;
use super::error::Result;
use super::state::State;
use super::sys::Memory;
use super::{Error, Limit, Options, PAGE_SIZE};
use crate::Identity;

const MIN_DEFAULT_FRAMES: u64 = (64 << 30) / PAGE_SIZE;

/// The frames and their bookkeeping.
pub(super) struct Shared {
    memory: Arc<Memory>,
    /// `None` only while being dropped.
    state: Option<State>,
}

impl Shared {
    pub(super) fn new(mut options: Options, identity: Identity) -> Result<Self> {
        let mut frames = options.get(Limit::Memory) / PAGE_SIZE;
        let budget = (!options.is_set(Limit::Memory)).then(Budget::of_host);
        if let Some(budget) = &budget {
            // Spare frames cost nothing, and let each mapping keep its own side by side.
            let roomy = MIN_DEFAULT_FRAMES.max(2 * budget.capacity());
            frames = roomy.min(Memory::frames_within_rlimits());
            options = options.limit(Limit::Memory, budget.capacity().min(frames) * PAGE_SIZE);
        }
        if frames == 0 || options.usable.is_empty() {
            return Err(Error::invalid(
                "the memory limit and the addresses must each hold a page",
            ));
        }
        let memory = Memory::new(frames)
            .map_err(Error::host("map a sparse file as large as Limit::Memory"))?;
        let memory = Arc::new(memory);
        let state = Some(State::new(Arc::clone(&memory), options, budget, identity));
        Ok(Self { memory, state })
    }

    /// The frames, unless they are our parent's.
    pub(super) fn memory(&self) -> Result<&Arc<Memory>> {
        if self.memory.is_inherited() {
            Err(Error::Inherited)
        } else {
            Ok(&self.memory)
        }
    }

    /// The books, unless they were inherited: a thread that held a lock then does not exist here.
    pub(super) fn state(&self) -> Result<&State> {
        self.memory()?;
        self.state.as_ref().ok_or(Error::Inherited)
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if self.memory.is_inherited() {
            self.state.take().into_iter().for_each(State::abandon);
        }
    }
}

impl fmt::Debug for Shared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Shared").finish_non_exhaustive()
    }
}
