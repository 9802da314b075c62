//! The provider's only lock.
//!
//! It is never held while another is taken, nor across a call into the embedder.

use core::ops::DerefMut;

use crate::ProviderError;

#[cfg(feature = "std")]
pub(crate) use sleeping::Lock;
#[cfg(not(feature = "std"))]
pub(crate) use spinning::Lock;

#[cfg(not(feature = "std"))]
mod spinning {
    use super::{DerefMut, ProviderError};

    #[derive(Debug)]
    pub(crate) struct Lock<T>(spin::mutex::SpinMutex<T>);

    impl<T> Lock<T> {
        pub(crate) fn new(value: T) -> Self {
            Self(spin::mutex::SpinMutex::new(value))
        }

        pub(crate) fn lock(&self) -> Result<impl DerefMut<Target = T>, ProviderError> {
            Ok(self.0.lock())
        }
    }
}

#[cfg(feature = "std")]
mod sleeping {
    use core::sync::atomic::{AtomicU32, Ordering::Relaxed};
    use core::time::Duration;
    use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};
    use std::{process, thread};

    use super::{DerefMut, ProviderError};

    /// How many milliseconds a forked child waits for a holder that may be one of its own threads.
    const PATIENCE: u32 = 100;

    /// A mutex that a forked child cannot hang on.
    ///
    /// Fork copies the mutex but not the thread that holds it. A child cannot tell that thread
    /// from one of its own, so it waits a little: once it has seen the lock change hands, every
    /// holder is its own.
    #[derive(Debug)]
    pub(crate) struct Lock<T> {
        mutex: Mutex<T>,
        /// The process in which holders are known to be alive.
        home: AtomicU32,
        /// The process that has waited in vain, and will not wait again.
        gave_up: AtomicU32,
    }

    impl<T> Lock<T> {
        pub(crate) fn new(value: T) -> Self {
            Self {
                mutex: Mutex::new(value),
                home: AtomicU32::new(process::id()),
                gave_up: AtomicU32::new(0),
            }
        }

        pub(crate) fn lock(&self) -> Result<impl DerefMut<Target = T>, ProviderError> {
            self.try_lock().map_or_else(|| self.contend(), Ok)
        }

        fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
            match self.mutex.try_lock() {
                Ok(guard) => Some(guard),
                Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
                Err(TryLockError::WouldBlock) => None,
            }
        }

        #[cold]
        fn contend(&self) -> Result<MutexGuard<'_, T>, ProviderError> {
            let me = process::id();
            for _ in 0..PATIENCE {
                if self.home.load(Relaxed) == me {
                    return Ok(self.mutex.lock().unwrap_or_else(PoisonError::into_inner));
                }
                if let Some(guard) = self.try_lock() {
                    self.home.store(me, Relaxed);
                    return Ok(guard);
                }
                if self.gave_up.load(Relaxed) == me {
                    break;
                }
                thread::sleep(Duration::from_millis(1));
            }
            self.gave_up.store(me, Relaxed);
            Err(ProviderError::HeldAtFork)
        }
    }

    #[cfg(test)]
    mod tests {
        use super::*;

        /// What fork leaves a child: the same memory under another process id.
        fn inherited() -> Lock<()> {
            let lock = Lock::new(());
            lock.home.store(process::id() + 1, Relaxed);
            lock
        }

        #[test]
        fn a_child_that_inherits_it_held_gets_an_error() {
            let lock = inherited();
            core::mem::forget(lock.lock());
            for _ in 0..1000 {
                assert_eq!(lock.lock().err(), Some(ProviderError::HeldAtFork));
            }
        }

        #[test]
        fn a_child_that_inherits_it_free_uses_it_and_makes_it_its_own() {
            let lock = inherited();
            assert!(lock.lock().is_ok());
            assert!(lock.contend().is_ok());
            assert_eq!(lock.home.load(Relaxed), process::id());
        }
    }
}
