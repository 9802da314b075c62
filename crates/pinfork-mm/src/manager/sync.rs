//! The locks, which the unit tests trade for ones whose every schedule can be explored.

use std::sync::{Arc, PoisonError, TryLockError};
#[cfg(not(test))]
pub(super) use std::sync::{Condvar, Mutex, MutexGuard};
use std::thread;
use std::time::{Duration, Instant};

#[cfg(test)]
pub(super) use shuttle::sync::{Condvar, Mutex, MutexGuard};

/// Long enough for a fault to end, and not for a fork. A schedule must not depend on the time.
const PATIENCE: Duration = Duration::from_micros(if cfg!(test) { 0 } else { 200 });

/// Takes a lock whose data no code of the embedder's can have left half changed.
pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Takes those of the locks that are free, or become so within a moment, and are not poisoned.
pub(super) fn lock_those_not_busy<T>(mutexes: &[Arc<Mutex<T>>]) -> Vec<MutexGuard<'_, T>> {
    let (mut guards, mut waiting_since) = (Vec::new(), None);
    for mutex in mutexes {
        loop {
            match mutex.try_lock() {
                Ok(guard) => guards.push(guard),
                Err(TryLockError::WouldBlock)
                    if waiting_since.get_or_insert_with(Instant::now).elapsed() < PATIENCE =>
                {
                    thread::yield_now();
                    continue;
                }
                Err(_) => {}
            }
            break;
        }
    }
    guards
}
