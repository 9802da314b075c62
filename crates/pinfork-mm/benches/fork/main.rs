//! The manager beside Linux: forks of 1 GiB of resident memory, registrations and mapping calls.
//! Needs 5 GiB of memory, and `CAP_IPC_LOCK` or no memlock limit.
//!
//! `cargo bench -p pinfork-mm --bench fork [-- ROW...]` runs the rows with those keys.

mod bookkeeping;
mod contestants;
mod forks;
mod registration;
mod sys;

use std::time::{Duration, Instant};
use std::{env, error};

use forks::{Copies, huge_pages, small_pages, spread};
use pinfork_mm::manager::PAGE_SIZE;

type Result<T, E = Box<dyn error::Error>> = std::result::Result<T, E>;
type Row = (&'static str, fn() -> Result<()>);

const GIB: u64 = 1 << 30;
const ROUNDS: u64 = 9;

#[rustfmt::skip]
const ROWS: [Row; 15] = [
    ("none", || small_pages("Nothing pinned", &[], Copies::NewFrames, 1.25)),
    ("64m", || small_pages("64 MiB pinned", &spread(1, 64 << 20), Copies::NewFrames, 1.25)),
    ("scattered", || small_pages("10,000 scattered pins", &spread(10_000, PAGE_SIZE), Copies::NewFrames, 1.25)),
    ("1g", || small_pages("All pinned", &spread(1, GIB), Copies::NewFrames, 1.0)),
    ("reserve", || small_pages("All pinned, with a reserve", &spread(1, GIB), Copies::Reserve, 0.25)),
    ("repeated", || small_pages("All pinned, repeated forks, no reserve", &spread(1, GIB), Copies::Recycled, 0.25)),
    ("stores", forks::stores_after_fork),
    ("huge", || huge_pages("Huge frames, nothing pinned", &[], 1.0)),
    ("huge-scattered", || huge_pages("Huge frames, 10,000 scattered pins", &spread(10_000, PAGE_SIZE), 0.05)),
    ("checkpoint", forks::checkpoint),
    ("bystander", forks::bystander),
    ("placement", bookkeeping::placement),
    ("removal", bookkeeping::removal),
    ("bookkeeping", bookkeeping::growth),
    ("registration", registration::run),
];

const PREAMBLE: &str = "\
Times are in ms, and each is the median of 9 rounds. A fork is of 1 GiB resident, on 4 KiB pages
unless huge. Parent and child run on live host mappings; the child's fill as it faults, which the
checkpoint cycle counts. Not timed: first touch, pinning, refilling a reserve, and the child's exit
outside that cycle. The repeated forks and the cycle recycle frames, and the cycle has huge ones.
";

/// How long `work` takes. Dropping its result is not timed.
fn timed<T, E>(work: impl FnOnce() -> Result<T, E>) -> Result<(Duration, T), E> {
    let start = Instant::now();
    let result = work()?;
    Ok((start.elapsed(), result))
}

/// Each round times a baseline and the manager.
fn medians(
    mut round: impl FnMut() -> Result<(Duration, Duration)>,
) -> Result<(Duration, Duration)> {
    let median = |mut times: Vec<Duration>| {
        times.sort();
        times[times.len() / 2]
    };
    let (baseline, ours) = (0..ROUNDS).map(|_| round()).collect::<Result<_>>()?;
    Ok((median(baseline), median(ours)))
}

fn print_row(title: &str, beside: &str, baseline: Duration, ours: Duration, target: Option<f64>) {
    let ratio = ours.div_duration_f64(baseline);
    let [baseline, ours] = [baseline, ours].map(|time| time.as_secs_f64() * 1e3);
    let verdict = target.map_or(String::new(), |target| {
        format!(
            "{target:>8.2} {}",
            if ratio <= target { "met" } else { "MISSED" }
        )
    });
    println!("{title:<48}{ours:>9.2}{baseline:>10.2}  {beside:<14}{ratio:>7.3}{verdict}");
}

fn main() -> Result<()> {
    let known = ROWS.map(|(key, _)| key);
    let keys: Vec<_> = env::args()
        .skip(1)
        .filter(|arg| !arg.starts_with('-'))
        .collect();
    if let Some(key) = keys.iter().find(|key| !known.contains(&key.as_str())) {
        return Err(format!("there is no row {key:?}; choose among {}", known.join(", ")).into());
    }
    sys::catch_faults()?;
    println!(
        "{PREAMBLE}\n{:>57}{:>10}{:>23}{:>8}",
        "ours", "baseline", "ratio", "target"
    );
    ROWS.iter()
        .filter(|(name, _)| keys.is_empty() || keys.iter().any(|key| key == name))
        .try_for_each(|(_, run)| run())
}
