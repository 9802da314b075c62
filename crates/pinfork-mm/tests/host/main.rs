//! The experiment on this kernel, and the chain of pin sources in front of it.

mod chain;
mod embedder;
mod kernels;
mod sys;

use std::process::Command;
use std::{env, thread};

use pinfork_mm::host::{self, HostReport, PinSources};
use pinfork_mm::{Identity, Outcome, Step, Verdict};
use pinfork_testkit::{cannot_run, run};

const ALONE: &str = "PINFORK_TEST_IS_ALONE";

fn is_alone() -> bool {
    env::var_os(ALONE).is_some()
}

/// Runs the current test again, in a process of its own.
fn again_alone() {
    let mut again = Command::new(env::current_exe().unwrap());
    again.args(["--exact", thread::current().name().unwrap()]);
    assert!(run(again.env(ALONE, "1")).success().contains("1 passed"));
}

fn confirm(source: &str) -> HostReport {
    host::confirm(&PinSources::default().only([source]).unwrap())
}

/// Whether io_uring is allowed here. If not, the test is announced as skipped.
fn has_io_uring() -> bool {
    let found = confirm("io_uring_buffers2");
    if found.provenance().source().is_none() {
        cannot_run(&found.verdict().to_string());
    }
    found.provenance().source().is_some()
}

#[test]
fn both_io_uring_calls_confirm_this_kernel() {
    if !has_io_uring() {
        return;
    }
    for source in ["io_uring_buffers2", "io_uring_buffers"] {
        let found = confirm(source);
        assert!(
            found
                .verdict()
                .evidence()
                .is_some_and(|e| *e.subject() == Identity::HOST),
            "{found:#?}"
        );
        assert_eq!(found.provenance().source(), Some(source));
        for (step, outcome) in found.report().steps() {
            let skipped = matches!(outcome, Outcome::Skipped(_));
            match step {
                Step::ReadOnlyPin | Step::ReadOnlyPinAfterFork => assert!(skipped),
                Step::TransparentHugePage | Step::HugetlbPage if skipped => {}
                _ => assert_eq!(*outcome, Outcome::Passed, "{step:?}"),
            }
        }
    }
}

#[test]
fn the_long_steps_are_assumed_at_start_up_and_run_by_the_thorough_experiment() {
    if !has_io_uring() {
        return;
    }
    let is_assumed = |found: &HostReport, step| {
        let evidence = found.verdict().evidence();
        let mut assumed = evidence
            .unwrap_or_else(|| panic!("{}", found.verdict()))
            .assumed()
            .iter();
        assumed.any(|gap| gap.step() == Some(step))
    };
    let (short, sources) = (confirm("io_uring"), PinSources::default());
    let thorough = host::confirm_thoroughly(&sources);
    for step in [Step::Walk, Step::ManyForks] {
        assert!(is_assumed(&short, step) && !is_assumed(&thorough, step));
        let mut steps = thorough.report().steps();
        assert!(
            steps.any(|s| s == (step, &Outcome::Passed)),
            "{thorough:#?}"
        );
    }
    for found in [short, thorough] {
        assert!(is_assumed(&found, Step::PinsInChildren));
    }
}

#[test]
fn vmsplice_is_coherent_until_a_fork_and_is_refuted() {
    let found = confirm("vmsplice");
    if found.provenance().source().is_none() {
        return cannot_run(&found.verdict().to_string());
    }
    // Another test's fork would break the reference during the step that makes none.
    if !is_alone() {
        return again_alone();
    }
    let Verdict::Refuted(refutation) = found.verdict() else {
        panic!("{found:#?}");
    };
    // The first refuting step is named, so the one without a fork saw no wrong byte.
    assert_eq!(refutation.step(), Step::ParentWrites);
    assert_ne!(refutation.found(), refutation.expected());
}
