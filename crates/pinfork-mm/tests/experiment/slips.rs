//! The brief experiment against faults that are made to order.

use std::collections::BTreeSet;

use pinfork_mm::Experiment;

use crate::briefly;
use crate::toy::Toy;
use crate::toy::faults::Fault;
use crate::toy::slips::{Facts, Slip};

/// The conditions of one or two facts under which the whole experiment gives a sound toy a chance to slip.
fn conditions() -> BTreeSet<(Slip, Facts)> {
    let mut toy = Toy::default();
    assert_eq!(
        Experiment::default().run(&mut toy).verdict().name(),
        "confirmed"
    );
    let chances = toy.chances.into_iter();
    let each = |(slip, facts): (Slip, Facts)| facts.pairs().map(move |needed| (slip, needed));
    chances.flat_map(each).collect()
}

fn is_refuted_briefly(&(slip, facts): &(Slip, Facts)) -> bool {
    let report = briefly(&mut Toy::broken(Fault::When(slip, facts)));
    report.verdict().name() == "refuted"
}

/// Prints the figure that `docs/evidence.md` gives.
#[test]
fn a_fault_that_waits_for_any_one_or_two_facts_is_refuted_by_the_brief_experiment() {
    let mut missed = conditions();
    println!("the whole experiment reaches {} conditions", missed.len());
    assert!(missed.len() > 800, "{missed:?}");
    missed.retain(|condition| !is_refuted_briefly(condition));
    assert!(missed.is_empty(), "{missed:?}");
}
