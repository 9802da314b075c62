//! A guest's own descriptors are never replaced, and only a few calls on a few of them are trapped.

use pinfork_testkit::require;

use crate::stage::{VERBS, shell, stage};

fn assert_prints(arguments: &str, expected: &str) {
    require!(VERBS);
    let script = format!("./pinfork run --always-serve -- ./guest {arguments}");
    assert_eq!(
        shell(&stage("own_descriptors"), &script).success(),
        expected
    );
}

#[test]
fn a_million_calls_under_a_timer_are_not_interrupted() {
    assert_prints("calls 1000000", "0 interrupted\nheard 1 in 1 of 1\n");
}

#[test]
fn queries_that_signals_interrupt_leave_nothing_behind() {
    assert_prints("timer 3000", "0 left open\nheard 1 in 1 of 1\n");
}

#[test]
fn queries_that_race_other_threads_lose_no_descriptor() {
    assert_prints("race 5000", "0 lost\nheard 1 in 5000 of 5000\n");
}

#[test]
#[ignore = "takes minutes: tests/run outside"]
fn a_million_queries_that_race_other_threads_lose_no_descriptor() {
    assert_prints("race 1000000", "0 lost\nheard 1 in 1000000 of 1000000\n");
}

#[test]
fn a_number_that_accept_has_reserved_is_no_obstacle() {
    assert_prints("accept", "heard 1 in 100 of 100\n");
}

#[test]
fn a_guests_own_sockets_outlive_the_supervisor() {
    require!(VERBS);
    let script = "./pinfork run --always-serve -- ./guest orphan | tail -2";
    assert_eq!(
        shell(&stage("hard_guest"), script).success(),
        "0 of its own sockets failed\nheard 1 in 0 of 1\n"
    );
}
