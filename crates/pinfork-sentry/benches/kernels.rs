//! The sentry beside Linux and gVisor: `cargo bench -p pinfork-sentry [ROUNDS]`, as root.
//!
//! Each guest times itself, and prints milliseconds. The kernels take turns, and the best round of
//! each counts. gVisor is Debian 13's, and PyTorch is conda-forge's.

use std::ffi::OsString;
use std::process::Command;

use pinfork_testkit::{compile, fixture, run, scratch, unpack};

const IMPORT_TORCH: &str =
    "import time; start = time.monotonic(); import torch; print((time.monotonic() - start) * 1000)";

fn milliseconds(kernel: &[OsString], guest: &[OsString]) -> f64 {
    let mut command = Command::new("env");
    command.arg("OMP_NUM_THREADS=1").args(kernel).args(guest);
    run(&mut command).success().trim().parse().expect("a time")
}

fn words(line: &str) -> Vec<OsString> {
    line.split_whitespace().map(OsString::from).collect()
}

fn main() {
    let rounds = std::env::args()
        .find_map(|argument| argument.parse().ok())
        .unwrap_or(5);
    let folder = scratch();
    let timed = compile(
        "clients/sentry/timed.c",
        folder.path().join("timed"),
        &["-static"],
    );
    let torch = run(Command::new(fixture("jobs/install")).arg("torch")).success();
    let python = format!("{}/bin/python", torch.trim_end());

    let runsc = unpack("trixie", &["runsc"]).join("usr/bin/runsc");
    let state = folder.path().join("state");
    let kernels = [
        Vec::new(),
        vec![
            env!("CARGO_BIN_EXE_pinfork-sentry").into(),
            "--share-host".into(),
        ],
        [
            vec![runsc.into(), "--root".into(), state.into()],
            words("--network=none --ignore-cgroups do"),
        ]
        .concat(),
    ];
    let guests: [(&str, Vec<OsString>); 3] = [
        (
            "10,000 system calls",
            vec![timed.clone().into(), "calls".into()],
        ),
        (
            "A fork of 512 MiB, read and rewritten",
            vec![timed.into(), "fork".into()],
        ),
        (
            "import torch",
            vec![python.into(), "-c".into(), IMPORT_TORCH.into()],
        ),
    ];

    println!(
        "| ms, best of {rounds} | Linux | Sentry | gVisor | Sentry / Linux | Sentry / gVisor |"
    );
    println!("|---|---|---|---|---|---|");
    for (name, guest) in guests {
        let mut best = [f64::INFINITY; 3];
        for _ in 0..rounds {
            for (best, kernel) in best.iter_mut().zip(&kernels) {
                *best = best.min(milliseconds(kernel, &guest));
            }
        }
        let [linux, sentry, gvisor] = best;
        let (to_linux, to_gvisor) = (sentry / linux, sentry / gvisor);
        println!(
            "| {name} | {linux:.0} | {sentry:.0} | {gvisor:.0} | {to_linux:.2} | {to_gvisor:.2} |"
        );
    }
}
