//! Timers that send a signal: `alarm`, `setitimer` and `timer_create`. None counts CPU time.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use zerocopy::{FromBytes, IntoBytes};

use super::{Info, LAST_SIGNAL};
use crate::kernel::Task;
use crate::kernel::abi::{Timespec, Timeval};
use crate::kernel::clocks::until;
use crate::kernel::errno::{Errno, Result, require};
use crate::kernel::process::{Id, Table};
use crate::kernel::wait::{deadline, time_left};

/// Of one process.
const MAX_TIMERS: i32 = 256;
/// A shorter period would leave the sentry no time for anything else.
const MIN_PERIOD: Duration = Duration::from_micros(100);

/// The start of `struct sigevent`.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Notification {
    value: u64,
    signal: i32,
    how: i32,
    thread: Id,
    padding: i32,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum TimerId {
    /// That of `alarm` and `ITIMER_REAL`.
    Alarm,
    Created(i32),
}

/// A timer's period, and how long it has left. It is off if that is zero.
type Setting = [Duration; 2];

struct Timer {
    clock: i32,
    /// What it sends, if anything.
    info: Option<Info>,
    /// To whom, if not to its process.
    thread: Option<Id>,
    due: Option<Instant>,
    period: Duration,
}

impl Timer {
    fn new(clock: i32, info: Option<Info>, thread: Option<Id>) -> Self {
        Self {
            clock,
            info,
            thread,
            due: None,
            period: Duration::ZERO,
        }
    }
}

pub(in crate::kernel) struct Timers(BTreeMap<TimerId, Timer>);

impl Default for Timers {
    fn default() -> Self {
        let alarm = Timer::new(
            libc::CLOCK_MONOTONIC,
            Some(Info::from_kernel(libc::SIGALRM)),
            None,
        );
        Self([(TimerId::Alarm, alarm)].into())
    }
}

impl Timers {
    pub(in crate::kernel) fn keep_only_the_alarm(&mut self) {
        self.0.retain(|&id, _| id == TimerId::Alarm);
    }
}

impl Table {
    /// How long it is until a timer is due.
    pub(in crate::kernel) fn next_timer(&self) -> Option<Duration> {
        let timers = self
            .processes
            .values()
            .flat_map(|process| process.timers.0.values());
        timers.filter_map(|timer| timer.due).min().map(time_left)
    }

    pub(in crate::kernel) fn fire_timers(&mut self) {
        let (now, mut fired) = (Instant::now(), Vec::new());
        for (&pid, process) in &mut self.processes {
            for timer in process.timers.0.values_mut() {
                let Some(due) = timer.due.filter(|&due| due <= now) else {
                    continue;
                };
                let next = due
                    .checked_add(timer.period)
                    .filter(|_| !timer.period.is_zero());
                timer.due = next.map(|next| next.max(now + MIN_PERIOD));
                fired.extend(timer.info.map(|info| (pid, timer.thread, info)));
            }
        }
        for (pid, thread, info) in fired {
            match thread {
                Some(tid) => self.signal_thread(tid, info),
                None => self.signal_process(pid, info),
            };
        }
    }
}

impl Task {
    /// Returns the old setting.
    fn set_timer(&self, id: TimerId, new: Option<Setting>) -> Result<Setting> {
        let mut table = self.kernel.table.lock();
        let timer = table
            .process(self.pid)
            .timers
            .0
            .get_mut(&id)
            .ok_or(Errno::EINVAL)?;
        let left = timer
            .due
            .map(|due| time_left(due).max(Duration::from_micros(1)));
        let old = [timer.period, left.unwrap_or_default()];
        if let Some([period, left]) = new {
            timer.period = period;
            timer.due = deadline(Some(left).filter(|left| !left.is_zero()));
            table.supervisor.ring();
        }
        Ok(old)
    }

    pub(in crate::kernel) fn alarm(&self, seconds: u32) -> Result {
        let new = [Duration::ZERO, Duration::from_secs(seconds.into())];
        let [_, left] = self.set_timer(TimerId::Alarm, Some(new))?;
        let rounded = (left + Duration::from_millis(500)).as_secs();
        Ok(rounded.max(u64::from(!left.is_zero())))
    }

    /// `setitimer`, and with no `new_at` `getitimer`.
    pub(in crate::kernel) fn setitimer(&self, which: i32, new_at: u64, old_at: u64) -> Result {
        match which {
            libc::ITIMER_REAL => {}
            libc::ITIMER_VIRTUAL | libc::ITIMER_PROF => return Err(Errno::ENOSYS),
            _ => return Err(Errno::EINVAL),
        }
        let new = match self.read_if_given::<[Timeval; 2]>(new_at)? {
            Some([period, left]) => Some([period.duration()?, left.duration()?]),
            None => None,
        };
        self.write_if_asked(
            old_at,
            &self.set_timer(TimerId::Alarm, new)?.map(Timeval::from),
        )
    }

    pub(in crate::kernel) fn timer_create(
        &self,
        clock: i32,
        notification_at: u64,
        id_at: u64,
    ) -> Result {
        until(clock, Duration::ZERO)?;
        let notification = self.read_if_given::<Notification>(notification_at)?;
        let mut table = self.kernel.table.lock();
        let timers = &table.process(self.pid).timers.0;
        let id = (0..MAX_TIMERS)
            .find(|&id| !timers.contains_key(&TimerId::Created(id)))
            .ok_or(Errno::EAGAIN)?;
        let source = id.unsigned_abs().into();
        let Notification {
            value,
            signal,
            how,
            thread,
            ..
        } = notification.unwrap_or(Notification {
            value: source,
            signal: libc::SIGALRM,
            how: libc::SIGEV_SIGNAL,
            thread: 0,
            padding: 0,
        });
        let info = Info {
            signal,
            code: libc::SI_TIMER,
            source,
            value,
            ..Info::default()
        };
        let is_own = table
            .threads
            .get(&thread)
            .is_some_and(|thread| thread.pid == self.pid);
        let timer = match (how, signal) {
            (libc::SIGEV_NONE, _) => Timer::new(clock, None, None),
            (libc::SIGEV_SIGNAL, 1..=LAST_SIGNAL) => Timer::new(clock, Some(info), None),
            (libc::SIGEV_THREAD_ID, 1..=LAST_SIGNAL) if is_own => {
                Timer::new(clock, Some(info), Some(thread))
            }
            _ => return Err(Errno::EINVAL),
        };
        table
            .process(self.pid)
            .timers
            .0
            .insert(TimerId::Created(id), timer);
        drop(table);
        self.write(id_at, &id)
    }

    /// `timer_settime`, and with no `new_at` `timer_gettime`.
    pub(in crate::kernel) fn timer_settime(
        &self,
        id: i32,
        flags: i32,
        new_at: u64,
        old_at: u64,
    ) -> Result {
        let id = TimerId::Created(id);
        let mut new = None;
        if let Some([period, value]) = self.read_if_given::<[Timespec; 2]>(new_at)? {
            let mut left = value.duration()?;
            if flags & libc::TIMER_ABSTIME != 0 && !left.is_zero() {
                let clock = self.with_process(|process| Some(process.timers.0.get(&id)?.clock));
                left = until(clock.ok_or(Errno::EINVAL)?, left)?.max(Duration::from_nanos(1));
            }
            new = Some([period.duration()?, left]);
        }
        self.write_if_asked(old_at, &self.set_timer(id, new)?.map(Timespec::from))
    }

    pub(in crate::kernel) fn timer_delete(&self, id: i32) -> Result {
        let removed = self.with_process(|process| process.timers.0.remove(&TimerId::Created(id)));
        require(removed.is_some(), Errno::EINVAL).map(|()| 0)
    }
}
