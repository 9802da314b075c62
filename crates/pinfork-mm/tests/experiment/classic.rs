//! The classic faults, and the short steps that are made for them.

use pinfork_mm::{Outcome, Report, Step, Verdict, confirm};

use crate::briefly;
use crate::toy::Toy;
use crate::toy::faults::Fault;

/// For each of the first steps, a fault that no other of them catches.
const ONLY_CAUGHT_BY: [(Step, Fault); 14] = [
    (Step::NoFork, Fault::PinIsACopyUntilAFork),
    (Step::ParentWrites, Fault::CopyWaitsForTheDevice),
    (Step::DeviceWrites, Fault::ChildsStoreMakesNoCopy),
    (Step::PinAfterFork, Fault::WritablePinDoesNotUnshare),
    (Step::ReadOnlyPin, Fault::ForkIgnoresReadOnlyPins),
    (Step::ReadOnlyPin, Fault::ReadOnlyPinHoldsTheZeroPage),
    (Step::ReadOnlyPinAfterFork, Fault::ReadOnlyPinDoesNotUnshare),
    (Step::TwoForks, Fault::CopiesForOneChildAtATime),
    (Step::PartialPin, Fault::PinCountsPagesFromItsLength),
    (Step::OverlappingPins, Fault::PinIsAFlag),
    (Step::ScatteredPins, Fault::ForkStopsAfterOnePinnedRange),
    (Step::ChildExits, Fault::ExitUnpinsTheParent),
    (
        Step::TransparentHugePage,
        Fault::LooksOnlyAtTheHeadOfAHugePage,
    ),
    (Step::HugetlbPage, Fault::HugetlbIsAlwaysCopyOnWrite),
];

/// Faults that many steps catch, and the first of those.
const CAUGHT_FIRST_BY: [(Step, Fault); 7] = [
    (Step::NoFork, Fault::PinIsACopy),
    (Step::ParentWrites, Fault::PlainCopyOnWrite),
    (Step::ParentWrites, Fault::ForkSharesEverything),
    (Step::ParentWrites, Fault::ForkGivesTheChildZeros),
    (Step::DeviceWrites, Fault::ChildSharesUntilTheParentStores),
    (Step::PinAfterFork, Fault::ForkSharesUnpinnedPages),
    (Step::ReplacedPages, Fault::DeviceFollowsAddresses),
];

fn refuting_steps(report: &Report) -> Vec<Step> {
    let refuting = report
        .steps()
        .filter(|(_, outcome)| matches!(outcome, Outcome::Refuted(_)));
    refuting.map(|(step, _)| step).collect()
}

#[test]
fn each_basic_step_is_alone_among_them_in_catching_some_fault() {
    for (step, fault) in ONLY_CAUGHT_BY {
        let report = confirm(&mut Toy::broken(fault).minimal());
        let mut refuting = refuting_steps(&report);
        refuting.retain(|&step| !matches!(step, Step::PinsInChildren | Step::ReplacedPages));
        assert_eq!(refuting, [step], "{fault:?}");
        assert!(matches!(report.verdict(), Verdict::Refuted(found) if found.step() == step));
    }
}

#[test]
fn steps_that_share_their_forks_still_catch_their_faults() {
    for (step, fault) in ONLY_CAUGHT_BY {
        let report = briefly(&mut Toy::broken(fault).minimal());
        assert!(refuting_steps(&report).contains(&step), "{fault:?}");
    }
}

#[test]
fn the_classic_faults_are_refuted_by_the_step_made_for_them() {
    for (step, fault) in CAUGHT_FIRST_BY {
        let report = confirm(&mut Toy::broken(fault).minimal());
        assert_eq!(refuting_steps(&report).first(), Some(&step), "{fault:?}");
        assert!(report.verdict().evidence().is_none());
    }
}

#[test]
fn a_refutation_shows_the_bytes_that_differed() {
    let report = confirm(&mut Toy::broken(Fault::ForkGivesTheChildZeros));
    let Verdict::Refuted(refutation) = report.verdict() else {
        panic!("{report:#?}");
    };
    assert_eq!((refutation.offset(), refutation.found()), (0, &[0; 8][..]));
    assert_eq!(refutation.expected(), [17, 18, 19, 20, 21, 22, 23, 24]);
    assert!(refutation.has_fork());
    assert_eq!(
        report.verdict().to_string(),
        "refuted: in step parent-writes, after the parent's store, a child's load gave \
         0000000000000000 at offset 0 instead of 1112131415161718"
    );
}
