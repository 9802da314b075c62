//! What an experiment found.

use alloc::string::String;
use alloc::vec::Vec;
use core::fmt;

use super::stop::Operation;
use crate::{Evidence, Step};

/// How each step went, and what follows from that.
#[derive(Clone, Debug)]
#[must_use]
pub struct Report {
    steps: Vec<(Step, Outcome)>,
    verdict: Verdict,
}

impl Report {
    /// Draws the verdict from `outcome` of every step. This is the only place that makes evidence.
    pub(crate) fn judge(
        subject: crate::Identity,
        mut outcome: impl FnMut(Step) -> Outcome,
    ) -> Self {
        let steps: Vec<_> = Step::ALL.iter().map(|&s| (s, outcome(s))).collect();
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
            (Some(refutation), _) => Verdict::Refuted(refutation.clone()),
            (None, Some(obstacle)) => Verdict::Unconfirmed(obstacle.clone()),
            (None, None) => Verdict::Confirmed(Evidence::new(subject, Default::default())),
        };
        Self { steps, verdict }
    }

    /// The conclusion.
    pub fn verdict(&self) -> &Verdict {
        &self.verdict
    }

    /// Every step in order, with its outcome.
    pub fn steps(&self) -> impl ExactSizeIterator<Item = (Step, &Outcome)> {
        self.steps.iter().map(|(step, outcome)| (*step, outcome))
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
    /// The step was left out, and the text says why the verdict does not need it.
    Skipped(String),
}

/// The bytes that were not where they should be.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refutation {
    pub(super) step: Step,
    pub(super) load: Operation,
    pub(super) after: Operation,
    pub(super) offset: usize,
    pub(super) expected: Vec<u8>,
    pub(super) found: Vec<u8>,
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
}

impl fmt::Display for Refutation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (step, after, load) = (self.step.name(), self.after, self.load);
        write!(f, "in step {step}, after {after}, {load} gave ")?;
        self.found.iter().try_for_each(|b| write!(f, "{b:02x}"))?;
        write!(f, " at offset {} instead of ", self.offset)?;
        self.expected.iter().try_for_each(|b| write!(f, "{b:02x}"))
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
