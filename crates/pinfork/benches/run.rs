//! What `pinfork run` costs a guest, each figure beside its baseline.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use pinfork_testkit::{compile, run, scratch};

const PINFORK: &str = env!("CARGO_BIN_EXE_pinfork");

fn main() {
    let folder = scratch();
    let source: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/guest.c");
    let guest: PathBuf = compile(source, folder.path().join("guest"), &["-libverbs"]);

    println!("| Work | Under run | Baseline | Ratio | Target |\n|---|---|---|---|---|");
    for (label, work, baseline, rounds, target) in [
        (
            "ibv_is_fork_initialized",
            "fork-query",
            "link-query",
            1_000,
            "9",
        ),
        ("TCP send and receive, 64 B", "tcp", "tcp", 10_000, "1.05"),
        (
            "File write and read, 4 KiB",
            "files",
            "files",
            20_000,
            "1.05",
        ),
        ("getppid", "getppid", "getppid", 200_000, "-"),
        (
            "TCP on descriptors 992 to 1023",
            "tcp-in-window",
            "tcp",
            2_000,
            "-",
        ),
        ("getsockname", "getsockname", "getsockname", 5_000, "-"),
    ] {
        let served = || round(&[PINFORK, "run", "--"], &guest, work, rounds);
        compare(label, target, 31, served, || {
            round(&["env"], &guest, baseline, rounds)
        });
    }
    let served = || lifetime(&[PINFORK, "run", "--", "true"]);
    compare("run -- true", "8", 301, served, || {
        lifetime(&["env", "true"])
    });
}

/// Takes turns, so that both sides meet the same noise, and prints the medians.
fn compare(
    label: &str,
    target: &str,
    turns: usize,
    ours: impl Fn() -> f64,
    base: impl Fn() -> f64,
) {
    let samples: (Vec<f64>, Vec<f64>) = (0..turns).map(|_| (ours(), base())).unzip();
    let [ours, base]: [f64; 2] = [samples.0, samples.1].map(|mut times| {
        times.sort_by(f64::total_cmp);
        times[turns / 2] / 1000.0
    });
    let ratio: f64 = ours / base;
    println!("| {label} | {ours:.3} µs | {base:.3} µs | {ratio:.2} | {target} |");
}

fn round(wrapper: &[&str], guest: &Path, work: &str, rounds: u32) -> f64 {
    let mut command = Command::new(wrapper[0]);
    command
        .args(&wrapper[1..])
        .arg(guest)
        .arg(work)
        .arg(rounds.to_string());
    let nanoseconds: String = run(&mut command).success();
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
