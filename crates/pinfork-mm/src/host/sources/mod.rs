//! The built-in pin sources.

mod io_uring;
mod locked;
mod verbs;
mod vmsplice;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

pub(super) use self::io_uring::IoUring;
pub(super) use locked::LockedMemory;
pub(super) use verbs::Verbs;
pub(super) use vmsplice::Vmsplice;

pub(super) const BUFFERS2: &str = "io_uring_buffers2";
pub(super) const BUFFERS: &str = "io_uring_buffers";
pub(super) const VMSPLICE: &str = "vmsplice";

/// Whether the source of this name takes the pins that RDMA drivers take.
pub(super) fn is_known_to_pin(name: &str) -> bool {
    matches!(name, BUFFERS2 | BUFFERS | "verbs")
}

/// What a source's pins have in common. It is opened for the first and closed after the last.
struct WhilePinned<T>(Mutex<Weak<T>>);

impl<T> WhilePinned<T> {
    fn get_or_open<E>(&self, open: impl FnOnce() -> Result<T, E>) -> Result<Arc<T>, E> {
        let mut weak = lock(&self.0);
        if let Some(shared) = weak.upgrade() {
            return Ok(shared);
        }
        let shared = Arc::new(open()?);
        *weak = Arc::downgrade(&shared);
        Ok(shared)
    }
}

impl<T> Default for WhilePinned<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

/// Nothing here panics halfway through a change, so a poisoned lock still guards a whole value.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
