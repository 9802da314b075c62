//! The brief experiment against faults that are made to order.

use std::collections::BTreeSet;

use pinfork_mm::Experiment;

use crate::briefly;
use crate::toy::Toy;
use crate::toy::faults::Fault;
use crate::toy::slips::{Facts, Slip};

/// The conditions, as `split` makes them, under which `experiment` gives a sound toy a chance to slip.
fn conditions<I: Iterator<Item = Facts>>(
    experiment: &Experiment,
    split: impl Fn(Facts) -> I,
) -> BTreeSet<(Slip, Facts)> {
    let mut toy = Toy::default();
    assert_eq!(experiment.run(&mut toy).verdict().name(), "confirmed");
    let chances = toy.chances.into_iter();
    let each = |(slip, facts)| split(facts).map(move |needed| (slip, needed));
    chances.flat_map(each).collect()
}

fn is_refuted_briefly(&(slip, facts): &(Slip, Facts)) -> bool {
    let report = briefly(&mut Toy::broken(Fault::When(slip, facts)));
    report.verdict().name() == "refuted"
}

#[test]
fn a_fault_that_waits_for_any_one_fact_is_refuted_by_the_brief_experiment() {
    let mut missed = conditions(&Experiment::default(), Facts::singles);
    assert!(missed.len() > 50, "{missed:?}");
    missed.retain(|condition| !is_refuted_briefly(condition));
    assert!(missed.is_empty(), "{missed:?}");
}

/// Prints the figures that `docs/evidence.md` gives.
#[test]
fn the_brief_experiment_meets_nine_in_ten_pairs_of_facts_that_the_whole_one_does() {
    let whole = conditions(&Experiment::default(), Facts::pairs);
    let brief = conditions(&Experiment::default().brief(), Facts::pairs);
    let missed: Vec<_> = whole.difference(&brief).collect();
    println!("{} of {}: {missed:?}", missed.len(), whole.len());
    assert!(missed.len() * 10 < whole.len());
}
