//! `poll` and `select`.

use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::MAX_DESCRIPTORS;
use crate::kernel::Task;
use crate::kernel::abi::{Timespec, Timeval, int, size, uint};
use crate::kernel::errno::{Errno, Result, require};
use crate::kernel::wait::{Watch, deadline, time_left};

/// `struct pollfd`.
#[derive(Clone, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Request {
    fd: i32,
    events: u16,
    found: u16,
}

/// What makes a descriptor ready in each of `select`'s three sets.
const SELECT_EVENTS: [PollFlags; 3] = [
    PollFlags::IN.union(PollFlags::HUP).union(PollFlags::ERR),
    PollFlags::OUT.union(PollFlags::ERR),
    PollFlags::PRI,
];
const WORD_BITS: usize = u64::BITS as usize;

/// A timeout in milliseconds, of which a negative one never ends.
pub(super) fn milliseconds(timeout: i32) -> Option<Duration> {
    timeout.try_into().ok().map(Duration::from_millis)
}

impl Task {
    /// Waits until `count` finds anything, and returns how much: 0 at the deadline.
    pub(super) fn wait_for_events(
        &self,
        watched: &[Watch],
        deadline: Option<Instant>,
        mut count: impl FnMut() -> Result<usize>,
    ) -> Result {
        let attempt = || match count()? {
            0 => Err(Errno::EAGAIN),
            found => Ok(found as u64),
        };
        match self.wait_for(watched, deadline, attempt) {
            Err(Errno::EAGAIN) => Ok(0),
            result => result.map_err(Errno::never_restarted),
        }
    }

    pub(in crate::kernel) fn poll(&self, requests_at: u64, count: u64, timeout: i32) -> Result {
        self.poll_until(requests_at, count, deadline(milliseconds(timeout)))
    }

    pub(in crate::kernel) fn ppoll(
        &self,
        [requests_at, count, timeout_at, mask_at, mask_len, _]: [u64; 6],
    ) -> Result {
        let deadline = deadline(self.read_timeout(timeout_at)?);
        self.wait_with_mask(mask_at, mask_len)?;
        let result = self.poll_until(requests_at, count, deadline);
        self.report_time_left::<Timespec>(timeout_at, deadline);
        result
    }

    fn report_time_left<T: From<Duration> + IntoBytes + Immutable>(
        &self,
        address: u64,
        deadline: Option<Instant>,
    ) {
        if let Some(deadline) = deadline {
            // Linux too leaves a timeout that is in read-only memory as it is.
            let _ = self.write(address, &T::from(time_left(deadline)));
        }
    }

    fn poll_until(&self, requests_at: u64, count: u64, deadline: Option<Instant>) -> Result {
        let count = uint(count).into();
        require(count <= self.limit(libc::RLIMIT_NOFILE), Errno::EINVAL)?;
        let mut requests: Vec<Request> = self.read_array(requests_at, size(count))?;
        let watch = |request: &Request| {
            Some((
                self.file(request.fd).ok()?,
                PollFlags::from_bits_truncate(request.events),
            ))
        };
        let watches: Vec<Option<Watch>> = requests.iter().map(watch).collect();
        let watched: Vec<Watch> = watches.iter().flatten().cloned().collect();
        let ready = self.wait_for_events(&watched, deadline, || {
            for (request, watch) in requests.iter_mut().zip(&watches) {
                request.found = match watch {
                    Some((open, events)) => open.file.poll(*events).bits(),
                    None if request.fd < 0 => 0,
                    None => PollFlags::NVAL.bits(),
                };
            }
            Ok(requests.iter().filter(|request| request.found != 0).count())
        })?;
        self.write(requests_at, &requests[..])?;
        Ok(ready)
    }

    pub(in crate::kernel) fn select(
        &self,
        [count, read_at, write_at, error_at, timeout_at, _]: [u64; 6],
    ) -> Result {
        let timeout = self
            .read_if_given::<Timeval>(timeout_at)?
            .map(Timeval::duration);
        let deadline = deadline(timeout.transpose()?);
        let result = self.select_until(int(count), [read_at, write_at, error_at], deadline);
        self.report_time_left::<Timeval>(timeout_at, deadline);
        result
    }

    pub(in crate::kernel) fn pselect(
        &self,
        [count, read_at, write_at, error_at, timeout_at, mask]: [u64; 6],
    ) -> Result {
        let deadline = deadline(self.read_timeout(timeout_at)?);
        if let Some([mask_at, mask_len]) = self.read_if_given::<[u64; 2]>(mask)? {
            self.wait_with_mask(mask_at, mask_len)?;
        }
        let result = self.select_until(int(count), [read_at, write_at, error_at], deadline);
        self.report_time_left::<Timespec>(timeout_at, deadline);
        result
    }

    fn select_until(&self, count: i32, sets_at: [u64; 3], deadline: Option<Instant>) -> Result {
        let count = usize::try_from(count)
            .map_err(|_| Errno::EINVAL)?
            .min(MAX_DESCRIPTORS);
        let words = count.div_ceil(WORD_BITS);
        // Each descriptor of each set, with its place in the answer.
        let (mut watched, mut places) = (Vec::new(), Vec::new());
        for (set, &address) in sets_at
            .iter()
            .enumerate()
            .filter(|&(_, &address)| address != 0)
        {
            let bits: Vec<u64> = self.read_array(address, words)?;
            for fd in (0..count).filter(|fd| bits[fd / WORD_BITS] >> (fd % WORD_BITS) & 1 != 0) {
                watched.push((self.file(int(fd as u64))?, SELECT_EVENTS[set]));
                places.push((set, fd));
            }
        }
        let mut answers = [(); 3].map(|()| vec![0u64; words]);
        let ready = self.wait_for_events(&watched, deadline, || {
            let mut ready = 0;
            for ((open, events), &(set, fd)) in watched.iter().zip(&places) {
                if open.file.poll(*events).intersects(*events) {
                    answers[set][fd / WORD_BITS] |= 1 << (fd % WORD_BITS);
                    ready += 1;
                }
            }
            Ok(ready)
        })?;
        for (address, answer) in sets_at
            .into_iter()
            .zip(answers)
            .filter(|&(address, _)| address != 0)
        {
            self.write(address, &answer[..])?;
        }
        Ok(ready)
    }
}
