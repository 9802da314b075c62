//! Forks of a resident process, by the manager and by Linux, turn about.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{fs, thread};

use pinfork_mm::manager::{Advice, Fault, Options, PAGE_SIZE};

use crate::Result;
use crate::contestants::{Contestant, Guest, Linux, Ours, PageSize};
use crate::report::{Bench, Row, timed};
use crate::sys::GUEST_START;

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
    bench: &Bench,
    title: &str,
    pins: &[Range<u64>],
    copies: Copies,
    target: f64,
) -> Result<Vec<Row>> {
    let mut options = Options::default();
    if copies == Copies::Recycled {
        options = options.recycle(bench.size);
    }
    let linux = Linux::new(bench, pins, PageSize::Small)?;
    let ours = Ours::new(bench, options, pins, PageSize::Small)?;
    let times = bench.medians(|| {
        if copies == Copies::Reserve {
            ours.manager.reserve(bench.size)?;
        }
        Ok((linux.time_fork()?, ours.time_fork()?))
    })?;
    let pinned: u64 = pins.iter().map(|range| range.end - range.start).sum();
    assert_eq!(
        ours.manager.counters()?.copied_at_fork_bytes(),
        pinned * bench.rounds
    );
    Ok(vec![Row::new(title, "Linux", times, Some(target))])
}

/// Each fork is the first of a new manager, whose process is twice the usual size and all pinned.
pub(crate) fn lent_thread(bench: &Bench) -> Result<Vec<Row>> {
    let twice = Bench {
        size: 2 * bench.size,
        ..*bench
    };
    let lending = Options::default().lend_threads(|copy| {
        thread::scope(|scope| {
            scope.spawn(copy);
            copy();
        });
    });
    let first_fork = |options| {
        Ours::new(
            &twice,
            options,
            &twice.spread(1, twice.size),
            PageSize::Huge,
        )?
        .time_fork()
    };
    let times = bench.medians(|| {
        Ok((
            first_fork(Options::default())?,
            first_fork(lending.clone())?,
        ))
    })?;
    let title = "Twice the size, all pinned, with a lent thread";
    Ok(vec![Row::new(title, "ours without", times, Some(0.65))])
}

pub(crate) fn stores_after_fork(bench: &Bench) -> Result<Vec<Row>> {
    let linux = Linux::new(bench, &[], PageSize::Small)?;
    let ours = Ours::new(bench, Options::default(), &[], PageSize::Small)?;
    let times =
        bench.medians(|| Ok((linux.time_fork_and_stores()?, ours.time_fork_and_stores()?)))?;
    Ok(vec![Row::new(
        "Fork, then a store to every page",
        "Linux",
        times,
        None,
    )])
}

/// Each round has new memory, one contestant at a time: Linux's fork splits the huge pages that
/// have pins, so a second one would not be of THP.
pub(crate) fn huge_pages(
    bench: &Bench,
    title: &str,
    pins: &[Range<u64>],
    target: f64,
) -> Result<Vec<Row>> {
    let times = bench.medians(|| {
        let linux = Linux::new(bench, pins, PageSize::Huge)?.time_fork()?;
        Ok((
            linux,
            Ours::new(bench, Options::default(), pins, PageSize::Huge)?.time_fork()?,
        ))
    })?;
    Ok(vec![Row::new(title, "Linux on THP", times, Some(target))])
}

fn checkpointing_job(bench: &Bench) -> Result<Ours> {
    let options = Options::default().recycle(bench.size / 2);
    Ours::new(
        bench,
        options,
        &bench.spread(1, bench.size / 2),
        PageSize::Huge,
    )
}

/// All of a cycle is timed, the child's exit too. The first has nothing to recycle.
pub(crate) fn checkpoint(bench: &Bench) -> Result<Vec<Row>> {
    let ours = checkpointing_job(bench)?;
    let beside = |pages| {
        let linux = Linux::new(bench, &bench.spread(1, bench.size / 2), pages)?;
        bench.medians(|| Ok((linux.time_checkpoint()?, ours.time_checkpoint()?)))
    };
    let (small, huge) = (beside(PageSize::Small)?, beside(PageSize::Huge)?);
    let (baseline, times) = match small.0 < huge.0 {
        true => ("Linux, 4 KiB", small),
        false => ("Linux on THP", huge),
    };
    Ok(vec![Row::new(
        "Checkpoint cycle, half pinned",
        baseline,
        times,
        Some(0.5),
    )])
}

/// Another address space discards a page and faults it in, over and over, during that cycle's fork.
///
/// On a busy host, the first row shows the scheduler's time slice. The second leaves out the time
/// in which the faulting thread was ready to run and had no CPU.
pub(crate) fn bystander(bench: &Bench) -> Result<Vec<Row>> {
    let ours = checkpointing_job(bench)?;
    let other = Guest::new(&ours.manager, PAGE_SIZE)?;
    let rows = [
        ("Worst fault in another space meanwhile", false),
        ("The same, less its wait for a CPU", true),
    ];
    let row = |(title, less_queueing)| {
        let times = bench.medians(|| {
            ours.memory().touch(Fault::Write);
            let (running, done) = (AtomicBool::new(false), AtomicBool::new(false));
            thread::scope(|scope| {
                let faulting = scope.spawn(|| worst_fault(&other, less_queueing, &running, &done));
                while !running.load(Relaxed) {
                    thread::yield_now();
                }
                let forked = timed(|| ours.fork());
                done.store(true, Relaxed);
                let worst = faulting.join().expect("no panic");
                Ok((forked?.0, worst))
            })
        })?;
        Ok(Row::new(title, "that fork", times, Some(0.05)))
    };
    rows.into_iter().map(row).collect()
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
