//! Clocks and sleeps. A guest reads most clocks through the host's vDSO, and makes no call.

use std::time::Duration;

use nix::time::ClockId;

use super::Task;
use super::abi::{Timespec, Timeval};
use super::errno::{Errno, Result};
use super::process::Id;
use super::wait::{deadline, time_left};

/// The clocks that are the same for every process.
const SHARED_CLOCKS: [i32; 7] = [
    libc::CLOCK_REALTIME,
    libc::CLOCK_MONOTONIC,
    libc::CLOCK_MONOTONIC_RAW,
    libc::CLOCK_REALTIME_COARSE,
    libc::CLOCK_MONOTONIC_COARSE,
    libc::CLOCK_BOOTTIME,
    libc::CLOCK_TAI,
];
/// A negative clock counts the CPU time of the id that is above these bits, inverted.
const CPU_CLOCK_BITS: u32 = 3;
const CPU_CLOCK_OF_THREAD: i32 = 4;

pub(super) fn now(clock: i32) -> Result<Duration> {
    if !SHARED_CLOCKS.contains(&clock) {
        return Err(Errno::EINVAL);
    }
    Ok(ClockId::from_raw(clock).now()?.into())
}

/// How long it is until `clock` reads `time`.
pub(super) fn until(clock: i32, time: Duration) -> Result<Duration> {
    Ok(time.saturating_sub(now(clock)?))
}

impl Task {
    pub(super) fn read_clock(&self, clock: i32) -> Result<Duration> {
        let (id, is_of_thread) = match clock {
            libc::CLOCK_PROCESS_CPUTIME_ID => (0, false),
            libc::CLOCK_THREAD_CPUTIME_ID => (0, true),
            0.. => return now(clock),
            _ => (
                !(clock >> CPU_CLOCK_BITS) as Id,
                clock & CPU_CLOCK_OF_THREAD != 0,
            ),
        };
        let id = if id == 0 { self.tid } else { id };
        if is_of_thread {
            let host = self
                .kernel
                .table
                .lock()
                .threads
                .get(&id)
                .map(|thread| thread.host);
            Ok(host.ok_or(Errno::EINVAL)?.cpu_time()?)
        } else {
            Ok(self
                .kernel
                .resources_of(id)
                .ok_or(Errno::EINVAL)?
                .memory
                .stub
                .cpu_time()?)
        }
    }

    pub(super) fn clock_getres(&self, clock: i32, answer_at: u64) -> Result {
        self.read_clock(clock)?;
        let of_host = if SHARED_CLOCKS.contains(&clock) {
            clock
        } else {
            libc::CLOCK_THREAD_CPUTIME_ID
        };
        let resolution = Duration::from(ClockId::from_raw(of_host).res()?);
        self.write_if_asked(answer_at, &Timespec::from(resolution))
    }

    pub(super) fn gettimeofday(&self, time_at: u64, zone_at: u64) -> Result {
        self.write_if_asked(time_at, &Timeval::from(now(libc::CLOCK_REALTIME)?))?;
        self.write_if_asked(zone_at, &[0i32; 2])
    }

    pub(super) fn time(&self, answer_at: u64) -> Result {
        let seconds = now(libc::CLOCK_REALTIME)?.as_secs();
        self.write_if_asked(answer_at, &seconds)?;
        Ok(seconds)
    }

    pub(super) fn clock_nanosleep(
        &self,
        clock: i32,
        flags: i32,
        time_at: u64,
        left_at: u64,
    ) -> Result {
        let time = self.read::<Timespec>(time_at)?.duration()?;
        let is_absolute = flags & libc::TIMER_ABSTIME != 0;
        let timeout = if is_absolute {
            until(clock, time)?
        } else {
            now(clock).and(Ok(time))?
        };
        let deadline = deadline(Some(timeout));
        match self.wait_for(&[], deadline, || Err(Errno::EAGAIN)) {
            Err(Errno::EAGAIN) => Ok(0),
            Err(Errno::RESTART) if !is_absolute => {
                self.write_if_asked(
                    left_at,
                    &Timespec::from(deadline.map_or(timeout, time_left)),
                )?;
                Err(Errno::EINTR)
            }
            result => result.map_err(Errno::never_restarted),
        }
    }
}
