//! The experiment: do pinned pages stay put when this subject forks?

pub(crate) mod evidence;
pub(crate) mod family;
pub(crate) mod identity;
pub(crate) mod report;
pub(crate) mod steps;
pub(crate) mod stop;
pub(crate) mod subject;
mod trial;

use alloc::format;

use crate::{Backing, Obstacle, Outcome, Report, Subject};
use stop::Stop;

/// Runs every [`Step`](crate::Step) on `subject`, each in an address space of its own.
///
/// The evidence is about that subject alone. It says nothing about a guest that something else
/// forks.
pub fn confirm<S: Subject + ?Sized>(subject: &mut S) -> Report {
    let identity = subject
        .identity()
        .filter(|named| *named != crate::Identity::HOST);
    Report::judge(identity.unwrap_or_else(crate::Identity::unique), |step| {
        if step.backing() != Backing::Base && subject.page_size(step.backing()).is_none() {
            return Outcome::Skipped("the subject has no such pages".into());
        }
        let advice = "mend the subject, or give it what it lacks, and confirm again";
        match family::run_alone(subject, step) {
            Ok(()) => Outcome::Passed,
            Err(Stop::Refuted(refutation)) => Outcome::Refuted(refutation),
            Err(stop) => Outcome::Blocked(Obstacle::new(
                format!("in step {}, {stop}", step.name()),
                advice,
            )),
        }
    })
}
