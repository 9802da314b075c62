//! The calls that only wait: sleeps, `poll` and `futex`.

use std::time::{Duration, Instant};

use rustix::event::PollFlags;

use crate::file::MAX_DESCRIPTORS;
use crate::task::{CallError, CallResult, INVALID, NOT_SERVED, Task, int};

/// A longer timeout is cut to a century, which an `Instant` can always take.
const MAX_TIMEOUT: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

impl Task {
    /// Reads a `timespec`.
    pub(crate) fn read_duration(&self, address: u64) -> CallResult<Duration> {
        let [seconds, nanoseconds] = self.read_words(address)?;
        match u32::try_from(nanoseconds) {
            Ok(nanoseconds @ ..1_000_000_000) if seconds.cast_signed() >= 0 => {
                Ok(Duration::new(seconds, nanoseconds))
            }
            _ => Err(INVALID),
        }
    }

    /// Reads a `timespec`, unless the pointer is null.
    pub(crate) fn read_timeout(&self, address: u64) -> CallResult<Option<Duration>> {
        (address != 0)
            .then(|| self.read_duration(address))
            .transpose()
    }

    /// Blocks until `timeout` has passed since the call's first try, or for ever if there is none.
    pub(crate) fn sleep(&mut self, timeout: Option<Duration>) -> CallResult {
        let (timeout, now) = (timeout.ok_or(CallError::Blocked)?, Instant::now());
        let deadline = now + timeout.min(MAX_TIMEOUT);
        if now < *self.wait.deadline.get_or_insert(deadline) {
            return Err(CallError::Blocked);
        }
        Ok(0)
    }

    pub(crate) fn poll(&mut self, list: u64, count: u64, timeout: Option<Duration>) -> CallResult {
        if count > MAX_DESCRIPTORS as u64 {
            return Err(INVALID);
        }
        let mut entries = self.read(list, 8 * count)?;
        let mut ready = 0;
        // Each is a `pollfd`: the descriptor, the events wanted and the events found.
        for [a, b, c, d, e, f, found @ ..] in entries.as_chunks_mut::<8>().0 {
            let fd = i32::from_ne_bytes([*a, *b, *c, *d]);
            let wanted = PollFlags::from_bits_truncate(u16::from_ne_bytes([*e, *f]));
            let events = match self.descriptors.get(fd) {
                Ok(open) => {
                    let mut events = open.file.events();
                    events.set(PollFlags::RDNORM, events.contains(PollFlags::IN));
                    events.set(PollFlags::WRNORM, events.contains(PollFlags::OUT));
                    self.wait.files.push((open, wanted));
                    events & (wanted | PollFlags::ERR | PollFlags::HUP)
                }
                Err(_) if fd < 0 => PollFlags::empty(),
                Err(_) => PollFlags::NVAL,
            };
            *found = events.bits().to_ne_bytes();
            ready += u64::from(!events.is_empty());
        }
        if ready == 0 {
            self.sleep(timeout)?;
        }
        self.write(list, &entries).and(Ok(ready))
    }

    /// Unlike Linux's, a wait ends when its word has changed, and a wake does nothing. That serves
    /// every lock that changes the word before it wakes.
    pub(crate) fn futex(
        &mut self,
        word: u64,
        operation: i32,
        value: u64,
        timeout: u64,
    ) -> CallResult {
        match operation & !libc::FUTEX_PRIVATE_FLAG {
            libc::FUTEX_WAKE => Ok(0),
            libc::FUTEX_WAIT if self.read_int(word)? == int(value) => {
                self.sleep(self.read_timeout(timeout)?)?;
                Err(CallError::Errno(libc::ETIMEDOUT))
            }
            libc::FUTEX_WAIT if self.blocked => Ok(0),
            libc::FUTEX_WAIT => Err(CallError::Errno(libc::EAGAIN)),
            _ => Err(NOT_SERVED),
        }
    }
}
