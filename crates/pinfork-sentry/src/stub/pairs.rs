//! Keeps a guest thread and its tracer on one host CPU while the guest stops often.
//!
//! The two take turns. Left alone, the host wakes each on a CPU that is idle, and waking a CPU adds
//! to the cost of every stop. So they are tied to the CPU that the tracer is on. Every [`LEASE`] all
//! pairs are parted, which lets the host balance its load again.
//!
//! A guest never sees this, since its own affinity is read and set only here.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use nix::sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use nix::sys::signal::SigSet;
use nix::unistd::{Pid, gettid};
use parking_lot::{Condvar, Mutex};

const LEASE: Duration = Duration::from_millis(20);
/// A guest stops often if it stops this many times in this long.
const OFTEN: (u32, Duration) = (8, Duration::from_millis(4));

/// Counts the stops of one guest thread.
#[derive(Clone, Copy)]
pub(super) struct Pace {
    stops: u32,
    since: Instant,
}

impl Pace {
    pub(super) fn new() -> Self {
        Self {
            stops: 0,
            since: Instant::now(),
        }
    }

    /// Counts a stop, and says whether that completes a quick series.
    pub(super) fn count_stop(&mut self) -> bool {
        let (stops, time) = OFTEN;
        self.stops += 1;
        self.stops == stops && std::mem::replace(self, Self::new()).since.elapsed() < time
    }
}

/// Both threads are free again once it is dropped.
struct Pair {
    cpu: usize,
    guest: Pid,
    tracer: Pid,
    guests_own_affinity: CpuSet,
}

impl Drop for Pair {
    fn drop(&mut self) {
        // These fail only for a thread that has ended.
        let _ = sched_setaffinity(self.guest, &self.guests_own_affinity);
        let _ = free_tracer(self.tracer);
    }
}

/// Gives a thread of the sentry all of the sentry's CPUs.
pub(super) fn free_tracer(tracer: Pid) -> nix::Result<()> {
    sched_setaffinity(tracer, &sched_getaffinity(Pid::this())?)
}

/// At most one for each CPU.
#[derive(Default)]
pub(super) struct Pairs {
    list: Mutex<Vec<Pair>>,
    has_any: Condvar,
}

impl Pairs {
    /// Starts the thread that parts them.
    pub(super) fn start() -> io::Result<Arc<Self>> {
        let pairs = Arc::new(Self::default());
        let shared = Arc::clone(&pairs);
        let work = move || {
            // Signals from outside are for the sentry's first thread.
            let _ = SigSet::all().thread_block();
            loop {
                shared.part_all_after_a_lease();
            }
        };
        thread::Builder::new().name("pairs".into()).spawn(work)?;
        Ok(pairs)
    }

    fn part_all_after_a_lease(&self) {
        (self.has_any).wait_while(&mut self.list.lock(), |list| list.is_empty());
        thread::sleep(LEASE);
        self.list.lock().clear();
    }

    /// Ties `guest` and the calling thread to the present CPU, if that is free and the guest's.
    pub(super) fn join(&self, guest: Pid) -> nix::Result<()> {
        let (mut list, cpu) = (self.list.lock(), sched_getcpu()?);
        if (list.iter()).any(|pair| pair.guest == guest || pair.cpu == cpu) {
            return Ok(());
        }
        let guests_own_affinity = sched_getaffinity(guest)?;
        if !guests_own_affinity.is_set(cpu)? {
            return Ok(());
        }
        let (tracer, mut only_this) = (gettid(), CpuSet::new());
        only_this.set(cpu)?;
        list.push(Pair {
            cpu,
            guest,
            tracer,
            guests_own_affinity,
        });
        self.has_any.notify_one();
        sched_setaffinity(tracer, &only_this)?;
        sched_setaffinity(guest, &only_this)
    }

    /// Runs `work` while `guest` is in no pair, and so has the affinity that it asked for.
    pub(super) fn apart<T>(&self, guest: Pid, work: impl FnOnce() -> T) -> T {
        let mut list = self.list.lock();
        list.retain(|pair| pair.guest != guest);
        work()
    }
}
