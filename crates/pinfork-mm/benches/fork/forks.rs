//! Forks of 1 GiB of resident memory, by the manager and by Linux, turn about.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{fs, thread};

use pinfork_mm::manager::{Advice, Fault, Options, PAGE_SIZE};

use crate::contestants::{Contestant, Guest, Linux, Ours, PageSize};
use crate::sys::GUEST_START;
use crate::{GIB, ROUNDS, Result, medians, print_row, timed};

/// `count` ranges of `len` bytes, evenly spread.
pub(crate) fn spread(count: u64, len: u64) -> Vec<Range<u64>> {
    let stride = GIB / PAGE_SIZE / count.max(1) * PAGE_SIZE;
    (0..count)
        .map(|index| index * stride..index * stride + len)
        .collect()
}

/// Where a fork's copies go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Copies {
    NewFrames,
    /// It is refilled before each fork, which is not timed.
    Reserve,
    /// The first fork, which has nothing to recycle, is one of the rounds.
    Recycled,
}

pub(crate) fn small_pages(
    title: &str,
    pins: &[Range<u64>],
    copies: Copies,
    target: f64,
) -> Result<()> {
    let recycled = if copies == Copies::Recycled { GIB } else { 0 };
    let (linux, ours) = (
        Linux::new(pins, PageSize::Small)?,
        Ours::with(Options::default().recycle(recycled), pins, PageSize::Small)?,
    );
    let (theirs, mine) = medians(|| {
        if copies == Copies::Reserve {
            ours.manager.reserve(GIB)?;
        }
        Ok((linux.time_fork()?, ours.time_fork()?))
    })?;
    let pinned: u64 = pins.iter().map(|range| range.end - range.start).sum();
    assert_eq!(
        ours.manager.counters()?.copied_at_fork_bytes(),
        pinned * ROUNDS
    );
    print_row(title, "Linux", theirs, mine, Some(target));
    Ok(())
}

pub(crate) fn stores_after_fork() -> Result<()> {
    let (linux, ours) = (
        Linux::new(&[], PageSize::Small)?,
        Ours::new(&[], PageSize::Small)?,
    );
    let (linux, ours) =
        medians(|| Ok((linux.time_fork_and_stores()?, ours.time_fork_and_stores()?)))?;
    print_row(
        "Fork, then a store to every page",
        "Linux",
        linux,
        ours,
        None,
    );
    Ok(())
}

/// Each round has new memory, one contestant at a time: Linux's fork splits the huge pages that
/// have pins, so a second one would not be of THP.
pub(crate) fn huge_pages(title: &str, pins: &[Range<u64>], target: f64) -> Result<()> {
    let (linux, ours) = medians(|| {
        let linux = Linux::new(pins, PageSize::Huge)?.time_fork()?;
        Ok((linux, Ours::new(pins, PageSize::Huge)?.time_fork()?))
    })?;
    print_row(title, "Linux on THP", linux, ours, Some(target));
    Ok(())
}

fn checkpointing_job() -> Result<Ours> {
    let options = Options::default().recycle(GIB / 2);
    Ours::with(options, &spread(1, GIB / 2), PageSize::Huge)
}

/// All of a cycle is timed, the child's exit too. The first has nothing to recycle.
pub(crate) fn checkpoint() -> Result<()> {
    let ours = checkpointing_job()?;
    let beside = |pages| {
        let linux = Linux::new(&spread(1, GIB / 2), pages)?;
        medians(|| Ok((linux.time_checkpoint()?, ours.time_checkpoint()?)))
    };
    let (small, huge) = (beside(PageSize::Small)?, beside(PageSize::Huge)?);
    let (baseline, (linux, ours)) = match small.0 < huge.0 {
        true => ("Linux, 4 KiB", small),
        false => ("Linux on THP", huge),
    };
    print_row(
        "Checkpoint cycle, half pinned",
        baseline,
        linux,
        ours,
        Some(0.5),
    );
    Ok(())
}

/// Another address space discards a page and faults it in, over and over, during that cycle's fork.
///
/// On a busy host, the first row shows the scheduler's time slice. The second leaves out the time
/// in which the faulting thread was ready to run and had no CPU.
pub(crate) fn bystander() -> Result<()> {
    let ours = checkpointing_job()?;
    let other = Guest::new(&ours.manager, PAGE_SIZE)?;
    let rows = [
        ("Worst fault in another space meanwhile", false),
        ("The same, less its wait for a CPU", true),
    ];
    for (title, less_queueing) in rows {
        let (fork, worst) = medians(|| {
            ours.memory().touch(Fault::Write);
            let (running, done) = (AtomicBool::new(false), AtomicBool::new(false));
            thread::scope(|scope| {
                let faulting = scope.spawn(|| worst_fault(&other, less_queueing, &running, &done));
                while !running.load(Relaxed) {
                    thread::yield_now();
                }
                let forked = timed(|| ours.child());
                done.store(true, Relaxed);
                let worst = faulting.join().expect("no panic");
                Ok((forked?.0, worst))
            })
        })?;
        print_row(title, "that fork", fork, worst, Some(0.05));
    }
    Ok(())
}

fn worst_fault(
    guest: &Guest,
    less_queueing: bool,
    running: &AtomicBool,
    done: &AtomicBool,
) -> Duration {
    let queued = || {
        less_queueing
            .then(time_on_run_queue)
            .flatten()
            .unwrap_or_default()
    };
    let mut worst = Duration::ZERO;
    while !done.load(Relaxed) {
        running.store(true, Relaxed);
        let (before, start) = (queued(), Instant::now());
        (guest.space.advise(GUEST_START, 1, Advice::DontNeed)).expect("a mapped page");
        guest.memory.touch(Fault::Write);
        let elapsed = start.elapsed();
        worst = worst.max(elapsed.saturating_sub(queued() - before));
    }
    worst
}

/// This thread's so far, if Linux keeps count.
fn time_on_run_queue() -> Option<Duration> {
    let text = fs::read_to_string("/proc/thread-self/schedstat").ok()?;
    Some(Duration::from_nanos(text.split(' ').nth(1)?.parse().ok()?))
}
