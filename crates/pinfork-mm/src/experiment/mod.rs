//! The experiment: do pinned pages stay put when this subject forks?
//!
//! Every [`Step`] is one or more scripts of operations (`short`, `shapes`, `crossing`, `walk`,
//! `thresholds`, `races`). A `trial` carries a script out on the subject and on a `model`, and
//! compares the bytes.

pub(crate) mod action;
mod area;
mod cases;
mod changes;
mod crossing;
pub(crate) mod evidence;
pub(crate) mod failure;
mod family;
pub(crate) mod identity;
mod model;
mod op;
mod pairing;
mod races;
pub(crate) mod report;
pub(crate) mod request;
mod script;
mod shapes;
mod short;
mod shrink;
pub(crate) mod steps;
pub(crate) mod subject;
mod thresholds;
mod together;
mod trial;
mod walk;
mod writer;

use alloc::format;
use alloc::vec;
use alloc::vec::Vec;

use crate::{Backing, Feature, Gap, Identity, Obstacle, Refutation, Report, Step, Subject};
use action::Action;
use failure::{Failure, StepResult};
use family::page_size;
use op::Op;
use report::{Finding, Findings};
use script::{Script, run_alone};
use together::run_together;

/// The largest huge page that the long steps ask for.
const MAX_HUGE_PAGE: usize = 2 << 20;

/// Runs every [`Step`] on `subject`, as [`Experiment::default`] does.
///
/// The evidence is about that subject alone. It says nothing about a guest that something else
/// forks.
pub fn confirm<S: Subject + ?Sized>(subject: &mut S) -> Report {
    Experiment::default().run(subject)
}

/// How to run the experiment. By default it makes about 1,900 forks, always the same.
#[derive(Clone, Debug)]
#[must_use]
pub struct Experiment {
    seed: u64,
    brief: bool,
    /// Of the walk.
    rounds: usize,
    reach: Reach,
    /// Whether the walk also makes pages read-only.
    walk_protects: bool,
}

/// Which processes can map, pin and fork. All can load, store and exit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Reach {
    AnyProcess,
    FirstProcess,
}

impl Default for Experiment {
    fn default() -> Self {
        Self {
            seed: 0,
            brief: false,
            rounds: 96,
            reach: Reach::AnyProcess,
            walk_protects: true,
        }
    }
}

impl Experiment {
    #[cfg(feature = "host")]
    pub(crate) const ON_THE_HOST: Self = Self {
        seed: 0,
        brief: true,
        rounds: 6,
        reach: Reach::FirstProcess,
        walk_protects: true,
    };

    /// For a host that is known to lose a pin on pages that are made read-only.
    #[cfg(feature = "host")]
    pub(crate) const ON_THE_HOST_UNPROTECTED: Self = Self {
        walk_protects: false,
        ..Self::ON_THE_HOST
    };

    /// Takes another [walk](Step::Walk) in the whole experiment. The default is 0.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Runs it in about 50 forks: with lower counts, and without the walk and the races.
    ///
    /// This is for each start of a sandbox whose own tests run the whole experiment. The evidence
    /// lists that as [assumed](crate::Evidence::assumed).
    pub fn brief(self) -> Self {
        Self {
            brief: true,
            ..self
        }
    }

    /// Runs it on `subject`.
    pub fn run<S: Subject + ?Sized>(&self, subject: &mut S) -> Report {
        let mut identity = subject.identity();
        if identity == Identity::HOST {
            identity = Identity::unique();
        }
        self.findings(subject).judge(identity)
    }

    fn findings<S: Subject + ?Sized>(&self, subject: &mut S) -> Findings {
        if subject.lacks(Feature::Fork) {
            return self.findings_without_fork(subject);
        }
        let mut steps = Step::ALL.to_vec();
        steps.retain(|step| {
            step.backing() == Backing::Base || subject.page_size(step.backing()).is_some()
        });
        let mut shared = match self.brief {
            true => self.try_together(subject, &steps),
            false => Vec::new(),
        };
        let mut findings = Findings::of(self, subject, Step::ALL, |subject, step| {
            if !steps.contains(&step) {
                return Finding::Assumed("the subject has no such pages".into());
            }
            if step == Step::Races && subject.lacks(Feature::Threads) {
                return Finding::Assumed(LACKING.into());
            }
            if self.brief && matches!(step, Step::Walk | Step::Races) {
                return Finding::Assumed("only the whole experiment runs it".into());
            }
            let result = match shared.iter().position(|(other, _)| *other == step) {
                Some(index) => shared.swap_remove(index).1,
                None => self.try_step(subject, step),
            };
            self.find(subject, step, result)
        });
        let lacking = Feature::ALL
            .iter()
            .filter(|&&feature| subject.lacks(feature));
        let lacking: Vec<_> = lacking.map(|feature| feature.name()).collect();
        if !lacking.is_empty() {
            let why = format!("the subject lacks {}", lacking.join(", "));
            findings.assumed.push(Gap::new(None, why));
        }
        if self.brief {
            let why = "this was the brief experiment, which stands for the whole one";
            findings.assumed.push(Gap::new(None, why));
        }
        findings
    }

    fn findings_without_fork<S: Subject + ?Sized>(&self, subject: &mut S) -> Findings {
        Findings::of(self, subject, Step::ALL, |subject, step| match step {
            Step::NoFork => {
                let result = self.try_step(subject, step);
                self.find(subject, step, result)
            }
            Step::ParentWrites => match self.try_step(subject, step) {
                Err(Failure::Error(Action::Fork, _)) => Finding::Assumed(NO_FORK.into()),
                Ok(()) => blocked(
                    step,
                    &Failure::<&str>::Nonsense("a child, though it lacks fork"),
                ),
                result => self.find(subject, step, result),
            },
            _ => Finding::Assumed(NO_FORK.into()),
        })
    }

    fn find<S: Subject + ?Sized>(
        &self,
        subject: &mut S,
        step: Step,
        tried: StepResult<S>,
    ) -> Finding {
        match tried {
            Ok(()) => Finding::Passed,
            Err(Failure::Refuted(refutation, ops)) => Finding::Refuted(refutation, ops),
            Err(Failure::Lacking(_)) => Finding::Assumed(LACKING.into()),
            // A limit is met again, and a passing error is not.
            Err(failure) if failure.may_be_a_limit(step) && step.seeks_limits() => match self
                .try_step(subject, step)
            {
                Err(Failure::Refuted(refutation, ops)) => Finding::Refuted(refutation, ops),
                // One that has broken down, or has leaked all that it had, refuses everything.
                Err(again) if again.may_be_a_limit(step) => {
                    match self.try_step(subject, Step::ParentWrites) {
                        Ok(()) => Finding::Assumed(format!("the subject has a limit: {failure}")),
                        Err(Failure::Refuted(refutation, ops)) => Finding::Refuted(refutation, ops),
                        Err(_) => blocked(step, &format_args!("the subject gave out: {failure}")),
                    }
                }
                _ => blocked(step, &failure),
            },
            Err(failure) => blocked(step, &failure),
        }
    }

    /// Runs each script of `step` in a family of its own. One that meets a limit spoils no other.
    pub(crate) fn try_step<S: Subject + ?Sized>(
        &self,
        subject: &mut S,
        step: Step,
    ) -> StepResult<S> {
        let mut result = Ok(());
        for script in self.scripts(subject, step)? {
            match run_alone(subject, &script) {
                Ok(()) => {}
                Err(failure) if failure.may_be_a_limit(step) => result = result.and(Err(failure)),
                Err(failure) => return Err(failure),
            }
        }
        if step == Step::LargePins && result.is_err() {
            for ops in thresholds::ever_smaller_pins() {
                match run_alone(subject, &self.script(step, ops)) {
                    Ok(()) => break,
                    Err(failure) if failure.may_be_a_limit(step) => {}
                    Err(failure) => return Err(failure),
                }
            }
        }
        result
    }

    /// Runs those of `steps` that can share their forks, which are most of the cost. One that then
    /// cannot finish, as when there is no room for all their pins, is not among the results.
    pub(crate) fn try_together<S: Subject + ?Sized>(
        &self,
        subject: &mut S,
        steps: &[Step],
    ) -> Vec<(Step, StepResult<S>)> {
        let steps = steps.iter().filter(|step| step.can_share_forks());
        let scripts: Vec<_> = (steps.flat_map(|&step| self.scripts(subject, step)))
            .flatten()
            .collect();
        let results = run_together(subject, &scripts).unwrap_or_default();
        let steps = scripts.iter().map(|script| script.step);
        let is_finished =
            |(_, result): &(_, StepResult<S>)| !matches!(result, Err(Failure::Error(..)));
        steps.zip(results).filter(is_finished).collect()
    }

    fn scripts<S: Subject + ?Sized>(&self, subject: &S, step: Step) -> StepResult<S, Vec<Script>> {
        let huge = || {
            let mut kinds = vec![Backing::TransparentHuge, Backing::Hugetlb];
            kinds.retain(|&kind| page_size(subject, kind).is_ok_and(|size| size <= MAX_HUGE_PAGE));
            kinds
        };
        let scripts = match step {
            Step::PinShapes => vec![shapes::script()],
            Step::CrossedCases => vec![crossing::script()],
            Step::Races => races::scripts(),
            Step::Walk => walk::rounds(self, &huge()),
            Step::ManyPins => thresholds::many_pins(self),
            Step::LargePins => {
                thresholds::large_pins(self, page_size(subject, Backing::Base)?, &huge())
            }
            Step::ManyForks => thresholds::many_forks(self),
            _ => vec![short::script(step)],
        };
        Ok((scripts.into_iter().map(|ops| self.script(step, ops))).collect())
    }

    fn script(&self, step: Step, ops: Vec<Op>) -> Script {
        let whole = self.brief || !(step == Step::Walk || step.seeks_limits());
        Script { step, ops, whole }
    }

    /// Gives `refutation` its sequence. Only the verdict's is worth the work of cutting it down.
    fn shrink<S: Subject + ?Sized>(
        &self,
        subject: &mut S,
        refutation: Refutation,
        ops: Vec<Op>,
        is_the_verdict: bool,
    ) -> Refutation {
        let budget = match (is_the_verdict, self.brief, refutation.step.is_long()) {
            (false, ..) => 0,
            // A race does not come out the same when it is run again.
            _ if refutation.step == Step::Races => 0,
            (true, true, false) => 100,
            (true, true, true) => 20_000,
            (true, false, _) => 250_000,
        };
        shrink::shrink(
            subject,
            self.script(refutation.step, ops),
            refutation,
            budget,
        )
    }
}

const LACKING: &str = "the subject declares that no guest can do this";
const NO_FORK: &str = "the subject has no fork";

fn blocked(step: Step, failure: &impl core::fmt::Display) -> Finding {
    Finding::Blocked(Obstacle::new(
        format!("in step {}, {failure}", step.name()),
        "mend the subject, or give it what it lacks, and confirm again",
    ))
}
