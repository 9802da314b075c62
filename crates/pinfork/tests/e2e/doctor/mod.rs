//! `pinfork doctor`, on this machine and on imitations of others.

mod gpu;
mod job;
mod libraries;
mod sick;

use std::process::Command;

use pinfork_testkit::{Deny, Need, Ran, conda, require, run, unpack, vm};
use serde_json::{Value, json};

use crate::{PINFORK, pinfork};

/// Runs `command`, which ends in `pinfork`, as `doctor --json`, and checks its exit status.
#[track_caller]
pub(crate) fn diagnose(command: &mut Command, options: &[&str]) -> Value {
    let ran = run(command.args(["doctor", "--json"]).args(options));
    let found: Value = serde_json::from_str(&ran.stdout).unwrap_or_else(|_| panic!("{ran:#?}"));
    assert_eq!(
        ran.status,
        i32::from(found["copy_on_fork"] != "confirmed"),
        "{ran:#?}"
    );
    found
}

/// Whether io_uring is allowed here. If not, the test is announced as skipped.
pub(crate) fn has_io_uring() -> bool {
    let found = diagnose(&mut pinfork(&[]), &["--pin-sources", "io_uring_buffers2"]);
    if found["pin_source"].is_null() {
        pinfork_testkit::cannot_run(&found["reason"].to_string());
    }
    !found["pin_source"].is_null()
}

/// The text with its line wrapping undone.
fn flowed(ran: &Ran) -> String {
    ran.stdout.split_whitespace().collect::<Vec<_>>().join(" ")
}

#[test]
fn a_silent_kernel_gets_run_as_its_cure() {
    if !has_io_uring() {
        return;
    }
    let deny = Deny::build();
    let ran = run(deny
        .command(&["netlink-rdma"], PINFORK)
        .args(["doctor", "-v"]));
    let text = flowed(&ran);
    for part in [
        "Registered memory is safe across fork here, but programs are not told so",
        "Copy-on-fork: confirmed",
        "1. Start the job as `pinfork run -- COMMAND`.",
        "its own answer none, which libraries take as 0",
        "pinfork run can work here",
        "io_uring_buffers2 used; it lacks read-only pins",
        "passed after a fork, the parent's stores reach the device",
        "memory pinned by a GPU driver or runtime",
    ] {
        assert!(text.contains(part), "{part:?} is not in\n{}", ran.stdout);
    }
    assert_eq!((ran.status, &*ran.stderr), (0, ""));

    let found = diagnose(&mut deny.command(&["netlink-rdma"], PINFORK), &[]);
    assert_eq!(found["pin_source"], "io_uring_buffers2");
    assert_eq!(found["kernel"]["answer"], Value::Null);
    assert_eq!(
        found["steps"][1],
        json!({"name": "parent-writes", "outcome": "passed", "reason": null, "pin_source": "io_uring_buffers2"})
    );
}

#[test]
fn the_negative_control_is_refuted_with_its_bytes() {
    let found = diagnose(&mut pinfork(&[]), &["--pin-sources", "vmsplice"]);
    if found["pin_source"].is_null() {
        return pinfork_testkit::cannot_run(&found["reason"].to_string());
    }
    assert_eq!(found["copy_on_fork"], "refuted");
    assert_eq!(
        found["reason"],
        "in step parent-writes, after the parent's store, the device's load gave \
         1112131415161718 at offset 0 instead of 2122232425262728"
    );
}

#[test]
fn no_verdict_comes_with_its_cause_once_and_a_way_out() {
    let deny = Deny::build();
    let mut doctor = deny.command(&["io_uring", "netlink-rdma"], PINFORK);
    let ran = run(doctor.args(["doctor", "-v", "--pin-sources", "io_uring"]));
    let text = flowed(&ran);
    assert_eq!(ran.status, 1);
    assert_eq!(
        text.matches("no pin source works here").count(),
        1,
        "{text}"
    );
    for part in [
        "Copy-on-fork: unconfirmed",
        "io_uring_buffers2 passed over: io_uring_setup: Operation not permitted",
        "To get a verdict, allow io_uring",
        "if the job aborts at a fork, set RDMAV_FORK_SAFE=1",
    ] {
        assert!(text.contains(part), "{part:?} is not in\n{}", ran.stdout);
    }
}

#[test]
fn run_is_not_recommended_where_it_cannot_work() {
    if !has_io_uring() {
        return;
    }
    let deny = Deny::build();
    let found = diagnose(
        &mut deny.command(&["listener", "netlink-rdma"], PINFORK),
        &[],
    );
    assert_eq!(found["run"]["works"], false);
    assert!(
        found["run"]["reason"].to_string().contains("gVisor"),
        "{found:#}"
    );
    assert!(
        !found["next_steps"].to_string().contains("Start the job"),
        "{found:#}"
    );

    let found = diagnose(&mut pinfork(&["run", "--always-serve", "--", PINFORK]), &[]);
    assert_eq!(
        (&found["kernel"]["answer"], &found["run"]["works"]),
        (&json!(1), &json!(false))
    );
    assert!(
        found["next_steps"]
            .to_string()
            .contains("an outer `pinfork run`")
    );

    let refuted_outside = ["run", "--pin-sources=vmsplice", "--", PINFORK];
    let advice = diagnose(&mut pinfork(&refuted_outside), &[])["next_steps"][0].to_string();
    assert!(advice.contains("found no evidence"), "{advice}");
}

#[test]
fn a_container_that_hears_1_and_cannot_pin_needs_nothing() {
    require!(Need::Conda);
    let deny = Deny::build();
    let mut inner = deny.command(&["io_uring"], PINFORK);
    inner.args(["doctor", "--pin-sources", "io_uring"]);
    let mut outer = pinfork(&["run", "--always-serve", "--"]);
    outer.env("LD_LIBRARY_PATH", conda().join("lib"));
    let ran = run(outer.arg(inner.get_program()).args(inner.get_args()));
    assert!(
        ran.stdout
            .starts_with("Programs hear 1, and nothing needs doing.\n"),
        "{ran:#?}"
    );
    assert!(!ran.stdout.contains("io_uring"), "{ran:#?}");
    assert_eq!(ran.status, 1);
}

#[test]
fn a_container_on_a_silent_kernel_is_sent_to_the_agent() {
    let deny = Deny::build();
    for denied in [&["netlink-rdma"][..], &["netlink-rdma", "io_uring"]] {
        let found = diagnose(&mut deny.command(denied, PINFORK), &[]);
        let step = found["next_steps"][0].as_str().unwrap();
        let (first, _) = step.split_once("`pinfork agent`").expect(step);
        assert!(!first.contains("io_uring"), "{step}");
    }
}

#[test]
#[ignore = "needs another Debian suite: tests/run outside"]
fn gvisor_is_told_to_answer_by_itself() {
    require!(Need::Root);
    let mut runsc = Command::new(unpack("trixie", &["runsc"]).join("usr/bin/runsc"));
    let found = diagnose(
        runsc.args(["--network=none", "--ignore-cgroups", "do", PINFORK]),
        &[],
    );
    let steps = found["next_steps"].to_string();
    assert!(
        steps.contains("`--rdmaproxy`") && !steps.contains("io_uring"),
        "{steps}"
    );
    assert_eq!(found["kernel"]["release"], "4.4.0");
}

#[test]
fn qemu_user_is_named_in_the_short_report() {
    require!(Need::Package("qemu-user"));
    let mut qemu = Command::new(format!("qemu-{}", std::env::consts::ARCH));
    let text = flowed(&run(qemu.args([PINFORK, "doctor"])));
    let (_, first_step) = text.split_once(" 1. ").expect(&text);
    assert!(
        first_step.starts_with("Run the job on its own architecture"),
        "{text}"
    );
    assert!(
        text.contains("qemu-user") && !text.contains("ib_core"),
        "{text}"
    );
}

#[test]
#[ignore = "needs another Debian suite: tests/run outside"]
fn fork_is_not_blamed_for_a_pin_that_linux_5_10_loses_without_one() {
    require!(Need::Vm);
    let found = diagnose(
        vm().args(["-k", "bullseye-security", "-n", "1", PINFORK]),
        &[],
    );
    assert_eq!(found["copy_on_fork"], "refuted");
    assert!(!found["sequence"].to_string().contains("fork"), "{found:#}");
    assert!(
        found["conclusion"]
            .to_string()
            .contains("with no fork at all"),
        "{found:#}"
    );
    assert!(found["next_steps"][0].to_string().contains("Linux 5.19"));
}

#[test]
fn the_short_report_is_about_ten_lines() {
    let deny = Deny::build();
    for denied in [
        &[][..],
        &["netlink-rdma"],
        &["netlink-rdma", "io_uring"],
        &["listener"],
    ] {
        let text = run(deny.command(denied, PINFORK).arg("doctor")).stdout;
        assert!((4..=12).contains(&text.lines().count()), "{text}");
    }
}

#[test]
fn variables_are_shown_and_cannot_act_on_the_terminal() {
    let value = "1\n\x1b[2JCopy-on-fork: confirmed";
    let ran = run(pinfork(&["doctor", "-v"]).env("FI_EFA_FORK_SAFE", value));
    assert!(
        ran.stdout.contains("FI_EFA_FORK_SAFE=1\\n\\u{1b}[2J"),
        "{}",
        ran.stdout
    );
    let found = diagnose(pinfork(&[]).env("FI_EFA_FORK_SAFE", value), &[]);
    assert_eq!(found["environment"]["FI_EFA_FORK_SAFE"], value);
}

#[test]
fn an_unknown_source_is_an_error_that_lists_the_known() {
    let ran = run(&mut pinfork(&["doctor", "--pin-sources", "io_uring,mlock"]));
    assert_eq!((ran.status, &*ran.stdout), (1, ""));
    assert!(
        ran.stderr
            .contains("\"mlock\" is not a pin source here; choose among"),
        "{ran:?}"
    );
}
