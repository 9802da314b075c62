//! Broken memory managers of every kind, none of which is confirmed. Unless a test says otherwise,
//! it runs the brief experiment, as sandboxes do.

use pinfork_mm::{Experiment, Refutation, Step, Verdict, confirm};

use crate::briefly;
use crate::toy::Toy;
use crate::toy::faults::{self, Fault};

/// It has no more features than its fault needs.
fn broken(fault: Fault) -> Toy {
    if faults::IN_OTHER_CALLS.contains(&fault) || faults::IN_RACES.contains(&fault) {
        Toy::broken(fault)
    } else {
        Toy::broken(fault).minimal()
    }
}

fn refutation(fault: Fault) -> Option<Refutation> {
    match confirm(&mut broken(fault)).verdict() {
        Verdict::Refuted(refutation) => Some(refutation.clone()),
        _ => None,
    }
}

#[test]
fn a_long_round_over_a_large_area_is_cut_down_too() {
    let found = refutation(Fault::CopiesAtMost2MiB).unwrap();
    // A mapping, a pin, a fork, a store and a load.
    assert_eq!(found.sequence().len(), 5, "{found}");
}

fn assert_all_refuted(faults: &[Fault]) {
    let mut missed = faults.to_vec();
    missed.retain(|&fault| briefly(&mut broken(fault)).verdict().name() != "refuted");
    assert!(missed.is_empty(), "{missed:?}");
}

#[test]
fn the_classic_faults_are_refuted() {
    assert_all_refuted(faults::CLASSIC);
}

#[test]
fn faults_in_children_and_grandchildren_are_refuted() {
    assert_all_refuted(faults::IN_DESCENDANTS);
}

#[test]
fn state_kept_from_earlier_forks_and_exits_is_refuted() {
    assert_all_refuted(faults::IN_OLD_STATE);
}

#[test]
fn an_unpin_that_takes_the_wrong_record_is_refuted() {
    assert_all_refuted(faults::IN_UNPIN);
}

#[test]
fn faults_with_the_zero_page_are_refuted() {
    assert_all_refuted(faults::IN_THE_ZERO_PAGE);
}

#[test]
fn faults_with_the_shape_and_position_of_pins_are_refuted() {
    assert_all_refuted(faults::IN_POSITION);
}

#[test]
fn faults_with_counts_and_sizes_are_refuted() {
    assert_all_refuted(faults::IN_COUNTS_AND_SIZES);
}

#[test]
fn faults_in_the_other_calls_that_guests_make_are_refuted() {
    assert_all_refuted(faults::IN_OTHER_CALLS);
}

#[test]
fn the_whole_experiment_refutes_faults_that_wait_for_a_large_count_or_size() {
    let mut missed = faults::IN_LARGE_COUNTS_AND_SIZES.to_vec();
    missed.retain(|&fault| refutation(fault).is_none());
    assert!(missed.is_empty(), "{missed:?}");
}

#[test]
fn only_the_races_refute_a_fork_that_lets_a_pin_in_or_loses_a_store() {
    for &fault in faults::IN_RACES {
        let step = refutation(fault).map(|found| found.step());
        assert_eq!(step, Some(Step::Races), "{fault:?}");
    }
}

#[test]
fn a_refutation_among_the_crossed_cases_is_cut_down_at_start_up_too() {
    let report = briefly(&mut broken(Fault::FailedPinClearsWhatItTook));
    let Verdict::Refuted(found) = report.verdict() else {
        panic!("{report:#?}");
    };
    assert_eq!(found.step(), Step::CrossedCases);
    assert!(found.sequence().len() <= 10, "{found}");
}

#[test]
fn a_refutation_is_cut_down_to_what_matters_and_is_reproducible() {
    let found = refutation(Fault::UnpinMatchesTheStart).unwrap();
    // Map, pin twice, unpin, fork, store and load.
    assert_eq!(found.sequence().len(), 7, "{found}");
    assert!(found.to_string().contains(&found.sequence().join("; ")));
    assert_eq!(refutation(Fault::UnpinMatchesTheStart), Some(found));
}

#[test]
fn another_seed_takes_another_walk() {
    let calls = |seed| {
        let mut toy = Toy::default();
        assert!(
            Experiment::default()
                .seed(seed)
                .run(&mut toy)
                .verdict()
                .evidence()
                .is_some()
        );
        toy.calls
    };
    assert_ne!(calls(0), calls(1));
}

#[test]
fn hundreds_of_pins_are_cut_down_to_the_one_too_many() {
    let found = refutation(Fault::TableOf16Pins).unwrap();
    let pins = found.sequence().iter().filter(|op| op.contains(" pins "));
    assert_eq!((pins.count(), found.sequence().len()), (17, 23));
}

#[test]
fn a_refutation_by_a_short_step_has_its_sequence_too() {
    let report = confirm(&mut broken(Fault::ProtectMakesCopyOnWrite));
    let Verdict::Refuted(found) = report.verdict() else {
        panic!("{report:#?}");
    };
    assert_eq!(
        found.sequence(),
        [
            "process 0 maps pages 0..3 of area 0",
            "process 0 pins pages 0..3 of area 0 as writable pin 0",
            "process 0 makes pages 0..3 of area 0 writable",
            "process 0 stores to pages 0..3 of area 0",
            "the device loads through pin 0",
        ]
    );
    assert!(!found.has_fork());
}
