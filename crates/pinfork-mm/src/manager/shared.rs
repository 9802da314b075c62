//! What all handles of one manager share, and the one lock.

use std::sync::Arc;
use std::{fmt, mem};

use super::error::Result;
use super::state::State;
use super::sync::{Mutex, MutexGuard};
use super::sys::Memory;
use super::{Error, Limit, Options, PAGE_SIZE};

/// The frames and their bookkeeping.
///
/// One lock covers every address space. A pin and a fork must exclude each other, and truncating a
/// file reaches into all who map it; with one lock, neither has an order to get wrong.
pub(super) struct Shared {
    memory: Arc<Memory>,
    /// `None` only while being dropped.
    state: Option<Mutex<State>>,
}

impl Shared {
    pub(super) fn new(options: Options) -> Result<Self> {
        let frames = options.get(Limit::Memory) / PAGE_SIZE;
        if frames == 0 || options.usable.is_empty() {
            return Err(Error::invalid(
                "the memory limit and the addresses must each hold a page",
            ));
        }
        let memory = Memory::new(frames)
            .map_err(Error::host("map a sparse file as large as Limit::Memory"))?;
        let memory = Arc::new(memory);
        let state = Some(Mutex::new(State::new(Arc::clone(&memory), options)));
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

    /// Takes the lock, unless it was inherited: the thread that held it then does not exist here.
    pub(super) fn lock(&self) -> Result<MutexGuard<'_, State>> {
        self.memory()?;
        self.state
            .as_ref()
            .and_then(|state| state.lock().ok())
            .ok_or(Error::Poisoned)
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if !self.memory.is_inherited() {
            return;
        }
        let state = self.state.take();
        let at_rest = state.as_ref().and_then(|state| state.try_lock().ok());
        if at_rest.map(|mut state| state.forget_platforms()).is_none() {
            // A thread of the parent was changing it at the fork, so it is not fit to be dropped.
            mem::forget(state);
        }
    }
}

impl fmt::Debug for Shared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Shared").finish_non_exhaustive()
    }
}
