//! The experiment, on the sentry's own faults, threads and forks.

use crate::{Guest, is_refuted};

#[test]
fn the_whole_experiment_confirms_and_leaves_no_frame_behind() {
    let options = ["--verbose", "--experiment", "whole"];
    let ran = Guest::new("calls", &["-static"]).run(&options, &["0"]);
    assert!(ran.stderr.contains("answering COPY_ON_FORK=1"), "{ran:?}");
    assert!(
        ran.stderr
            .ends_with("; 0 bytes of frames are in use, 0 pinned\n"),
        "{ran:?}"
    );
}

#[test]
fn each_bug_that_is_planted_in_the_platform_is_refuted_at_the_start() {
    let guest = Guest::new("calls", &["-static"]);
    for bug in ["no-write-protection", "no-unmap", "always-writable"] {
        let ran = guest.run(&["--experiment", "brief", "--plant-bug", bug], &["0"]);
        assert!(is_refuted(&ran), "{bug}: {ran:?}");
    }
}

/// That can wreck the probe guest itself before it shows a wrong byte, which leaves no verdict.
#[test]
fn a_platform_whose_child_keeps_its_parents_frames_earns_no_1() {
    let options = ["--experiment", "brief", "--plant-bug", "child-keeps-frames"];
    let ran = Guest::new("calls", &["-static"]).run(&options, &["0"]);
    assert!(ran.stderr.contains("COPY_ON_FORK=0"), "{ran:?}");
}
