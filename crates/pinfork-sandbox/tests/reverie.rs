//! The provider inside a sandbox that is not ours: `tests/embedders/reverie`.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use pinfork_testkit::{Need, TempDir, compile, deny_in, fixture, require, run, scratch};

const UNWIND: Need = Need::Package("libunwind-dev");
const VERBS: Need = Need::Package("libibverbs-dev");
const STATIC_NETLINK: Need = Need::Package("libnl-route-3-dev");

fn in_reverie() -> Command {
    let mut command = Command::new(fixture("embedders/reverie/run"));
    command.arg("--");
    command
}

fn static_guest(folder: &TempDir) -> PathBuf {
    let flags = ["-static", "-libverbs", "-lnl-route-3", "-lnl-3"];
    compile(
        "embedders/reverie/guest.c",
        folder.path().join("guest"),
        &flags,
    )
}

#[test]
fn the_efa_job_survives_with_no_network() {
    require!(
        UNWIND,
        VERBS,
        Need::Package("libfabric-dev"),
        Need::UserNamespaces
    );
    // The job runs in an empty network namespace, where nothing could be fetched.
    run(in_reverie().arg("true")).success();
    let mut job = Command::new(fixture("clients/efa/run"));
    let survived = run(job.arg(fixture("embedders/reverie/run")).arg("--"));
    assert_eq!(survived.success(), "fork survived\n");
}

#[test]
fn rdma_system_says_on_only_with_evidence() {
    require!(UNWIND, Need::Program("rdma"));
    let said = run(in_reverie().args(["rdma", "system"])).success();
    assert!(said.contains("copy-on-fork on"), "{said}");

    let folder = scratch();
    let mut without_pins = Command::new(deny_in(&folder));
    without_pins
        .args(["io_uring", "--"])
        .arg(fixture("embedders/reverie/run"));
    let ran = run(without_pins.args(["--", "rdma", "system"]));
    assert!(ran.stderr.contains("COPY_ON_FORK=0, because"), "{ran:?}");
    assert!(ran.success().contains("copy-on-fork off"));
}

#[test]
fn static_libibverbs_hears_1_from_16_threads_among_signals() {
    require!(UNWIND, VERBS, STATIC_NETLINK);
    let folder = scratch();
    let ran = run(in_reverie()
        .arg(static_guest(&folder))
        .args(["threads", "16", "25", "20000"]));
    assert_eq!(ran.success(), "heard 1 in 400 of 400\n");
}

#[test]
fn a_guest_blocks_polls_and_is_interrupted() {
    require!(UNWIND, VERBS, STATIC_NETLINK);
    let folder = scratch();
    let ran = run(in_reverie().arg(static_guest(&folder)).arg("waits"));
    assert_eq!(ran.success(), "as on Linux\n");
}

#[test]
fn the_glue_is_at_most_80_lines() {
    let glue = fs::read_to_string(fixture("embedders/reverie/src/netlink.rs")).unwrap();
    assert!(glue.lines().count() <= 80);
}
