//! What an experiment found.

use alloc::boxed::Box;
use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::fmt;

use super::action::Action;
use super::op::Op;
use crate::{Evidence, Experiment, Gap, Identity, Step, Subject};

/// How many operations of a sequence a refutation displays.
const OPERATIONS_SHOWN: usize = 16;

/// An [`Outcome`], with what a skip means for the evidence.
pub(crate) enum Finding {
    Passed,
    /// With the operations that were carried out.
    Refuted(Box<Refutation>, Vec<Op>),
    Blocked(Obstacle),
    Assumed(String),
}

/// A report that awaits its verdict.
#[derive(Default)]
pub(crate) struct Findings {
    steps: Vec<(Step, Outcome)>,
    pub(crate) assumed: Vec<Gap>,
}

impl Findings {
    /// Has `find` try each of `steps`, but no long one once the verdict is settled.
    pub(crate) fn of<S: Subject + ?Sized>(
        experiment: &Experiment,
        subject: &mut S,
        steps: &[Step],
        mut find: impl FnMut(&mut S, Step) -> Finding,
    ) -> Self {
        let mut findings = Self::default();
        for &step in steps {
            let mut outcomes = findings.steps.iter().map(|(_, outcome)| outcome);
            let is_settled =
                outcomes.any(|o| matches!(o, Outcome::Refuted(_) | Outcome::Blocked(_)));
            if is_settled && step.is_long() {
                let why = "an earlier step has ruled out a confirmation";
                findings.steps.push((step, Outcome::Skipped(why.into())));
                continue;
            }
            let outcome = match find(subject, step) {
                Finding::Passed => Outcome::Passed,
                Finding::Refuted(refutation, ops) => {
                    let mut earlier = findings.steps.iter();
                    let is_first = !earlier.any(|(_, o)| matches!(o, Outcome::Refuted(_)));
                    Outcome::Refuted(experiment.shrink(subject, *refutation, ops, is_first))
                }
                Finding::Blocked(obstacle) => Outcome::Blocked(obstacle),
                Finding::Assumed(why) => {
                    findings.assumed.push(Gap::new(Some(step), &why));
                    Outcome::Skipped(why)
                }
            };
            findings.steps.push((step, outcome));
        }
        findings
    }

    /// Adds a step that could not be tried, and that nothing vouches for.
    #[cfg(feature = "host")]
    pub(crate) fn add_blocked(&mut self, step: Step, by: Obstacle) {
        self.steps.push((step, Outcome::Blocked(by)));
    }

    #[cfg(feature = "host")]
    pub(crate) fn all_blocked(steps: &[Step], by: &Obstacle) -> Self {
        let steps = steps
            .iter()
            .map(|&step| (step, Outcome::Blocked(by.clone())));
        Self {
            steps: steps.collect(),
            assumed: Vec::new(),
        }
    }

    #[cfg(feature = "host")]
    pub(crate) fn is_refuted(&self) -> bool {
        let mut outcomes = self.steps.iter().map(|(_, outcome)| outcome);
        outcomes.any(|outcome| matches!(outcome, Outcome::Refuted(_)))
    }

    /// Draws the verdict. This is the only place that makes evidence.
    pub(crate) fn judge(self, subject: Identity) -> Report {
        let (steps, assumed) = (self.steps, Arc::<[Gap]>::from(self.assumed));
        let mut obstacle = None;
        let mut refutation = None;
        for (_, outcome) in &steps {
            match outcome {
                Outcome::Passed | Outcome::Skipped(_) => {}
                Outcome::Refuted(found) => refutation = refutation.or(Some(found)),
                Outcome::Blocked(found) => obstacle = obstacle.or(Some(found)),
            }
        }
        let verdict = match (refutation, obstacle) {
            (Some(refutation), _) => {
                subject.refute();
                Verdict::Refuted(refutation.clone())
            }
            (None, Some(obstacle)) => Verdict::Unconfirmed(obstacle.clone()),
            (None, None) if subject.is_refuted() => Verdict::Unconfirmed(Obstacle::new(
                "this subject has lost a pinned page before",
                "mend the fault that the earlier refutation or the log names",
            )),
            (None, None) => Verdict::Confirmed(Evidence::new(subject, assumed.clone())),
        };
        Report {
            steps,
            verdict,
            assumed,
        }
    }
}

/// How each step went, and what follows from that.
#[derive(Clone, Debug)]
#[must_use]
pub struct Report {
    steps: Vec<(Step, Outcome)>,
    verdict: Verdict,
    assumed: Arc<[Gap]>,
}

impl Report {
    /// The conclusion.
    pub fn verdict(&self) -> &Verdict {
        &self.verdict
    }

    /// Every step in order, with its outcome.
    pub fn steps(&self) -> impl ExactSizeIterator<Item = (Step, &Outcome)> {
        self.steps.iter().map(|(step, outcome)| (*step, outcome))
    }

    /// As [`Evidence::assumed`], whatever the verdict.
    pub fn assumed(&self) -> &[Gap] {
        &self.assumed
    }
}

/// Whether pinned pages stay put across a subject's fork. Displays as a line for a person.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Verdict {
    /// They do.
    Confirmed(Evidence),
    /// They do not. One refuted step is enough, whatever became of the others.
    Refuted(Refutation),
    /// The experiment could not tell.
    Unconfirmed(Obstacle),
}

impl Verdict {
    /// The evidence, if confirmed.
    pub fn evidence(&self) -> Option<&Evidence> {
        match self {
            Self::Confirmed(evidence) => Some(evidence),
            Self::Refuted(_) | Self::Unconfirmed(_) => None,
        }
    }

    /// `confirmed`, `refuted` or `unconfirmed`.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Confirmed(_) => "confirmed",
            Self::Refuted(_) => "refuted",
            Self::Unconfirmed(_) => "unconfirmed",
        }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: ", self.name())?;
        match self {
            Self::Confirmed(_) => f.write_str("pinned pages stay put across fork"),
            Self::Refuted(refutation) => refutation.fmt(f),
            Self::Unconfirmed(obstacle) => obstacle.fmt(f),
        }
    }
}

/// How one step went.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// Every byte was where it should be.
    Passed,
    /// Some were not.
    Refuted(Refutation),
    /// The step could not run to its end, which rules out a confirmation.
    Blocked(Obstacle),
    /// The step did not run in full, and the text says why. Either it is
    /// [assumed](Report::assumed), or an earlier step has ruled out a confirmation.
    Skipped(String),
}

/// The bytes that were not where they should be.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refutation {
    pub(super) step: Step,
    pub(super) load: Action,
    pub(super) after: Action,
    pub(super) offset: usize,
    pub(super) expected: Vec<u8>,
    pub(super) found: Vec<u8>,
    pub(super) sequence: Vec<String>,
    pub(super) has_fork: bool,
}

impl Refutation {
    /// The step that saw them.
    pub fn step(&self) -> Step {
        self.step
    }

    /// Where the first wrong byte is, from the start of the memory that the step works on.
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// The first few bytes that should have been there.
    pub fn expected(&self) -> &[u8] {
        &self.expected
    }

    /// The bytes that were there instead.
    pub fn found(&self) -> &[u8] {
        &self.found
    }

    /// Operations that show a wrong byte, as lines for a person. The last is the load that saw it.
    ///
    /// In a [`Verdict`], they are cut down to the shortest sequence that could be found.
    pub fn sequence(&self) -> &[String] {
        &self.sequence
    }

    /// Whether a fork is among those operations. If not, the subject loses pins without one.
    pub fn has_fork(&self) -> bool {
        self.has_fork
    }
}

impl fmt::Display for Refutation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (step, after, load) = (self.step.name(), self.after, self.load);
        write!(f, "in step {step}, after {after}, {load} gave ")?;
        self.found.iter().try_for_each(|b| write!(f, "{b:02x}"))?;
        write!(f, " at offset {} instead of ", self.offset)?;
        self.expected
            .iter()
            .try_for_each(|b| write!(f, "{b:02x}"))?;
        // The name of a short step says what happened, and that of a long one does not.
        match &self.sequence[..] {
            _ if !self.step.is_long() => Ok(()),
            all if all.len() <= OPERATIONS_SHOWN => write!(f, " ({})", all.join("; ")),
            all => write!(f, " (it takes {} operations)", all.len()),
        }
    }
}

/// Why the experiment could not tell, and what to do about it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Obstacle {
    cause: String,
    advice: String,
}

impl Obstacle {
    pub(crate) fn new(cause: impl Into<String>, advice: impl Into<String>) -> Self {
        Self {
            cause: cause.into(),
            advice: advice.into(),
        }
    }

    /// What went wrong.
    pub fn cause(&self) -> &str {
        &self.cause
    }

    /// What to try next.
    pub fn advice(&self) -> &str {
        &self.advice
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {}", self.cause, self.advice)
    }
}
