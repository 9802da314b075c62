//! How long `host::confirm` takes, beside the cheapest thing that a launcher does anyway.

use std::process::Command;
use std::time::{Duration, Instant};

use pinfork_mm::host::{self, PinSources};
use pinfork_mm::{Outcome, Step};

const RUNS: usize = 101;
const TARGET: Duration = Duration::from_millis(10);

fn median(runs: usize, mut work: impl FnMut()) -> Duration {
    let time = |_| {
        let start = Instant::now();
        work();
        start.elapsed()
    };
    let mut times: Vec<Duration> = (0..runs).map(time).collect();
    times.sort();
    times[runs / 2]
}

fn row(label: &str, source: &str, runs: usize, baseline: Duration, target: Option<Duration>) {
    let confirm = || {
        host::confirm(
            &PinSources::default()
                .only([source])
                .expect("a built-in name"),
        )
    };
    let found = confirm();
    if found.verdict().evidence().is_none() {
        return println!("{label:<34} not measured, {}", found.verdict());
    }
    let huge = (Step::TransparentHugePage, &Outcome::Passed);
    let huge = found.report().steps().any(|step| step == huge);
    let time = median(runs, || drop(confirm()));
    let target = target.map_or("none".to_owned(), |target| {
        format!(
            "{target:?}, {}",
            if time < target { "met" } else { "MISSED" }
        )
    });
    let (huge, ratio) = (
        if huge { "yes" } else { "no" },
        time.div_duration_f64(baseline),
    );
    println!("{label:<34} {huge:>9} {time:>9.2?} {baseline:>9.2?} {ratio:>6.1}  {target}");
}

fn main() {
    let baseline = median(RUNS, || {
        let status = Command::new("env").arg("true").status();
        assert!(status.is_ok_and(|status| status.success()));
    });
    println!(
        "{:<34} {:>9} {:>9} {:>9} {:>6}  target",
        "host::confirm", "huge page", "median", "env true", "ratio"
    );
    for source in ["io_uring_buffers2", "io_uring_buffers", "verbs"] {
        row(source, source, RUNS, baseline, Some(TARGET));
    }
    let thorough = median(11, || {
        drop(host::confirm_thoroughly(&PinSources::default()))
    });
    println!("{:<44} {thorough:>9.2?}", "host::confirm_thoroughly");
    let resident = std::hint::black_box(vec![1_u8; 1 << 30]);
    row(
        "io_uring_buffers2, 1 GiB resident",
        "io_uring",
        5,
        baseline,
        None,
    );
    drop(resident);
}
