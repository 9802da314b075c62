//! A guest's own descriptors are never replaced, and calls on them are never trapped.

use pinfork_testkit::require;

use crate::stage::{VERBS, shell, stage};

/// Soft and hard limits that put the window within reach, above the soft limit, and above both.
const LIMITS: [&str; 3] = ["4096", "1024:4096", "1024"];

fn assert_prints(arguments: &str, expected: &str) {
    require!(VERBS);
    let folder = stage("own_descriptors");
    for limits in LIMITS {
        let script = format!(
            "prlimit --nofile={limits} ./pinfork run --always-serve -- ./guest {arguments}"
        );
        assert_eq!(shell(&folder, &script).success(), expected, "{limits}");
    }
}

#[test]
fn a_million_calls_under_a_timer_are_not_interrupted() {
    let expected = "0 interrupted\nheard 1 in 1 of 1\n";
    assert_prints("calls 1000000", expected);
}

#[test]
fn queries_that_race_other_threads_lose_no_descriptor() {
    let expected = "0 lost\nheard 1 in 5000 of 5000\n";
    assert_prints("race 5000", expected);
}

#[test]
fn a_number_that_accept_has_reserved_is_no_obstacle() {
    assert_prints("accept", "heard 1 in 100 of 100\n");
}

#[test]
fn no_thread_sees_another_limit() {
    let expected = "0 other limits seen\nheard 1 in 2000 of 2000\n";
    assert_prints("limit", expected);
}

#[test]
fn they_outlive_the_supervisor() {
    require!(VERBS);
    let script = "./pinfork run --always-serve -- ./guest orphan | tail -2";
    assert_eq!(
        shell(&stage("hard_guest"), script).success(),
        "0 of its own sockets failed\nheard 1 in 0 of 1\n"
    );
}
