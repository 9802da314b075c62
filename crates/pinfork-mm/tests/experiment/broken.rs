//! Broken memory managers of every kind, none of which is confirmed.

use pinfork_mm::{Experiment, Refutation, Step, Verdict, confirm};

use crate::faults::{self, Fault};
use crate::toy::Toy;

fn broken(fault: Fault) -> Toy {
    let mut toy = Toy::default();
    toy.fault = Some(fault);
    if !faults::IN_NEWER_OPERATIONS.contains(&fault) {
        toy.lacks = crate::ALL_BUT_FORK;
    }
    toy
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
    // Two areas and a pin on each, a fork, a store and a load.
    assert_eq!(found.sequence().len(), 7, "{found}");
}

fn assert_all_refuted(faults: &[Fault]) {
    let missed: Vec<_> = faults
        .iter()
        .filter(|&&f| refutation(f).is_none())
        .collect();
    assert!(missed.is_empty(), "{missed:?}");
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
fn faults_in_the_newer_operations_are_refuted_by_their_steps() {
    let found = faults::IN_NEWER_OPERATIONS.iter();
    let steps: Vec<_> = found.map(|&f| refutation(f).map(|r| r.step())).collect();
    let expected = [
        Step::Remap,
        Step::Protect,
        Step::Protect,
        Step::Walk,
        Step::SplitMapping,
        Step::SharedFile,
        Step::PrivateFile,
        Step::PrivateFile,
        Step::ForkWithoutMemory,
        Step::ForkWithoutMemory,
        Step::ReplacedPages,
        Step::ReplacedPages,
    ];
    assert_eq!(steps, expected.map(Some));
}

#[test]
fn a_device_that_follows_addresses_is_refuted_whatever_it_lacks() {
    let mut toy = broken(Fault::DeviceFollowsAddresses);
    toy.lacks = crate::ALL_BUT_FORK;
    let report = Experiment::default().brief().run(&mut toy);
    assert_eq!(report.verdict().name(), "refuted");
}

#[test]
fn a_refutation_by_the_walk_is_cut_down_to_what_matters_and_is_reproducible() {
    let found = refutation(Fault::UnpinMatchesTheStart).unwrap();
    assert_eq!(found.step(), Step::Walk);
    // Map, pin twice, unpin, fork, store and load.
    assert_eq!(found.sequence().len(), 7, "{found}");
    assert!(found.to_string().contains(&found.sequence().join("; ")));
    assert_eq!(
        refutation(Fault::UnpinMatchesTheStart).as_ref(),
        Some(&found)
    );

    let other = Experiment::default().seed(1);
    let other = other.run(&mut broken(Fault::UnpinMatchesTheStart));
    assert!(matches!(other.verdict(), Verdict::Refuted(other) if *other != found));
}

#[test]
fn a_thousand_pins_are_cut_down_to_the_one_too_many() {
    let found = refutation(Fault::TableOf16Pins).unwrap();
    let pins = found.sequence().iter().filter(|op| op.contains(" pins "));
    assert_eq!((pins.count(), found.sequence().len()), (17, 21));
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
}
