//! Measuring in rounds, and printing the rows.

use std::ops::Range;
use std::time::{Duration, Instant};

use pinfork_mm::manager::PAGE_SIZE;

use crate::{GIB, MIB, Result};

/// Ten times the work may cost this many times as much.
const IN_PROPORTION: f64 = 12.0;

/// How large, and how often.
#[derive(Clone, Copy)]
pub(crate) struct Bench {
    /// The bytes of memory that a process has.
    pub(crate) size: u64,
    pub(crate) rounds: u64,
}

/// A time, or a number of bytes.
pub(crate) trait Figure: Copy + Ord {
    /// In ms, or in MiB.
    fn shown(self) -> f64;
}

impl Figure for Duration {
    fn shown(self) -> f64 {
        self.as_secs_f64() * 1e3
    }
}

impl Figure for u64 {
    fn shown(self) -> f64 {
        self as f64 / MIB as f64
    }
}

/// What the manager took, beside a baseline.
pub(crate) struct Row {
    title: String,
    beside: &'static str,
    baseline: f64,
    ours: f64,
    target: Option<f64>,
}

impl Bench {
    /// `count` ranges of `len` bytes, evenly spread over a process's memory.
    pub(crate) fn spread(&self, count: u64, len: u64) -> Vec<Range<u64>> {
        let stride = self.size / PAGE_SIZE / count * PAGE_SIZE;
        (0..count)
            .map(|index| index * stride..index * stride + len)
            .collect()
    }

    /// Single pages, 10,000 to the GiB.
    pub(crate) fn scattered(&self) -> Vec<Range<u64>> {
        self.spread(10_000 * self.size / GIB, PAGE_SIZE)
    }

    /// Each round measures a baseline and the manager.
    pub(crate) fn medians<F: Figure>(
        &self,
        mut round: impl FnMut() -> Result<(F, F)>,
    ) -> Result<(F, F)> {
        let median = |mut figures: Vec<F>| {
            figures.sort();
            figures[figures.len() / 2]
        };
        let (baseline, ours) = (0..self.rounds).map(|_| round()).collect::<Result<_>>()?;
        Ok((median(baseline), median(ours)))
    }

    pub(crate) fn print_heading(&self) {
        let (mib, rounds) = (self.size / MIB, self.rounds);
        println!(
            "A process has {mib} MiB. Each figure is the median of {rounds} rounds, in ms unless in MiB.\n"
        );
        println!(
            "{:>65}{:>10}{:>23}{:>8}",
            "ours", "baseline", "ratio", "target"
        );
    }
}

impl Row {
    pub(crate) fn new<F: Figure>(
        title: &str,
        beside: &'static str,
        (baseline, ours): (F, F),
        target: Option<f64>,
    ) -> Self {
        Self {
            title: title.to_owned(),
            beside,
            baseline: baseline.shown(),
            ours: ours.shown(),
            target,
        }
    }

    pub(crate) fn print(&self) {
        let Self {
            title,
            beside,
            baseline,
            ours,
            target,
        } = self;
        let ratio = ours / baseline;
        let verdict = match *target {
            Some(target) if ratio <= target => format!("{target:>8.2} met"),
            Some(target) => format!("{target:>8.2} MISSED"),
            None => String::new(),
        };
        println!("{title:<56}{ours:>9.2}{baseline:>10.2}  {beside:<14}{ratio:>7.3}{verdict}");
    }
}

/// Compares `rows` with themselves at ten times the size, and so the peaks of resident memory.
pub(crate) fn print_growth(rows: &[Row], grown: &[Row], [peak, grown_peak]: [u64; 2]) {
    let (beside, target) = ("a tenth of it", Some(IN_PROPORTION));
    for (row, grown) in rows.iter().zip(grown) {
        let title = format!("  ten times: {:.42}", row.title);
        Row {
            title,
            beside,
            baseline: row.ours,
            ours: grown.ours,
            target,
        }
        .print();
    }
    Row::new(
        "  ten times: the benchmark's peak, in MiB",
        beside,
        (peak, grown_peak),
        target,
    )
    .print();
}

/// How long `work` takes. Dropping its result is not timed.
pub(crate) fn timed<T, E>(work: impl FnOnce() -> Result<T, E>) -> Result<(Duration, T), E> {
    let start = Instant::now();
    let result = work()?;
    Ok((start.elapsed(), result))
}
