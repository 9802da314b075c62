//! What `pinfork run` costs a guest, each figure beside its baseline.

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use pinfork_testkit::{compile, run, scratch};

const PINFORK: &str = env!("CARGO_BIN_EXE_pinfork");
const SERVED: &[&str] = &[PINFORK, "run", "--always-serve", "--"];

/// The label, the guest's work and setting, its rounds in one turn, and the target for the ratio.
#[rustfmt::skip]
const ROWS: &[(&str, &str, &str, u32, &str)] = &[
    ("ibv_is_fork_initialized",        "fork-query",  "plain",     1_000,   "9"),
    ("The same, with threads",         "fork-query",  "threaded",  1_000,   "20"),
    ("TCP send and receive, 64 B",     "tcp",         "plain",     10_000,  "1.1"),
    ("The same on trapped numbers",    "tcp",         "fd-1000",   10_000,  "1.1"),
    ("The same with write and read",   "stream",      "plain",     10_000,  "1.1"),
    ("getsockname",                    "getsockname", "plain",     100_000, "1.3"),
    ("The same on a trapped number",   "getsockname", "fd-1000",   2_000,   "-"),
    ("File write and read, 4 KiB",     "files",       "plain",     20_000,  "1.1"),
    ("getppid",                        "getppid",     "plain",     200_000, "-"),
];

fn main() {
    let folder = scratch();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/guest.c");
    let guest = compile(source, folder.path().join("guest"), &["-libverbs"]);

    println!("| Work | Under run | Baseline | Ratio | Target |\n|---|---|---|---|---|");
    for &(label, work, setting, rounds, target) in ROWS {
        // This kernel may have no RDMA, so the baseline of a query makes its calls on rtnetlink.
        let baseline = work.replace("fork-query", "link-query");
        let served = || round(SERVED, &guest, [work, &rounds.to_string(), setting]);
        compare(label, target, 31, served, || {
            round(&["env"], &guest, [&baseline, &rounds.to_string(), setting])
        });
    }
    let served = || lifetime(&[PINFORK, "run", "--", "true"]);
    compare("run -- true", "8", 301, served, || {
        lifetime(&["env", "true"])
    });
}

/// Takes turns, so that both sides meet the same noise, and prints the medians. The ratio is taken
/// within each turn, since a machine's speed can change more from turn to turn than the sides differ.
fn compare(
    label: &str,
    target: &str,
    turns: usize,
    ours: impl Fn() -> f64,
    base: impl Fn() -> f64,
) {
    let samples: Vec<(f64, f64)> = (0..turns).map(|_| (ours(), base())).collect();
    let median = |figure: fn(&(f64, f64)) -> f64| {
        let mut figures: Vec<f64> = samples.iter().map(figure).collect();
        figures.sort_by(f64::total_cmp);
        figures[turns / 2]
    };
    let (ours, base) = (median(|t| t.0 / 1000.0), median(|t| t.1 / 1000.0));
    let ratio = median(|(ours, base)| ours / base);
    println!("| {label} | {ours:.3} µs | {base:.3} µs | {ratio:.2} | {target} |");
}

fn round(wrapper: &[&str], guest: &Path, arguments: [&str; 3]) -> f64 {
    let mut command = Command::new(wrapper[0]);
    let nanoseconds = run(command.args(&wrapper[1..]).arg(guest).args(arguments)).success();
    nanoseconds
        .trim()
        .parse()
        .expect("the guest prints a number")
}

fn lifetime(words: &[&str]) -> f64 {
    // Cargo's library path would slow the loader on both sides, and so flatter the ratio.
    let mut command = Command::new(words[0]);
    command
        .args(&words[1..])
        .env_remove("LD_LIBRARY_PATH")
        .env("PATH", "/usr/bin:/bin");
    let start = Instant::now();
    assert!(command.status().is_ok_and(|status| status.success()));
    start.elapsed().as_secs_f64() * 1e9
}
