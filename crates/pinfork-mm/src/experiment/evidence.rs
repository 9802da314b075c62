//! The proof that an experiment passed.

use alloc::string::String;
use alloc::sync::Arc;
use core::fmt;
use core::sync::atomic::{AtomicBool, Ordering};

use crate::{Identity, Step};

/// Proof that pinned pages stayed put across fork, which a provider needs in order to say 1.
///
/// It comes from a passed experiment and from nowhere else:
///
/// ```
/// # use pinfork_mm::{Evidence, Report};
/// fn obtain(report: &Report) -> Option<Evidence> {
///     report.verdict().evidence().cloned()
/// }
/// ```
///
/// There is no constructor,
///
/// ```compile_fail,E0624
/// let forged = pinfork_mm::Evidence::new(pinfork_mm::Identity::HOST, Default::default());
/// ```
///
/// no default,
///
/// ```compile_fail,E0277
/// let forged: pinfork_mm::Evidence = Default::default();
/// ```
///
/// and no way to turn one subject's evidence into another's:
///
/// ```compile_fail,E0451
/// fn forge(other: pinfork_mm::Evidence) -> pinfork_mm::Evidence {
///     pinfork_mm::Evidence { subject: pinfork_mm::Identity::HOST, ..other }
/// }
/// ```
#[derive(Clone, Debug)]
pub struct Evidence {
    stands: Arc<AtomicBool>,
    subject: Identity,
    assumed: Arc<[Gap]>,
}

impl Evidence {
    pub(super) fn new(subject: Identity, assumed: Arc<[Gap]>) -> Self {
        Self {
            stands: Arc::new(AtomicBool::new(true)),
            subject,
            assumed,
        }
    }

    /// Takes back this evidence and all its clones, for good. Providers that hold it then say 0.
    ///
    /// libfabric keeps a 1 that it has already heard, so this protects only those that ask later.
    pub fn withdraw(&self) {
        self.stands.store(false, Ordering::Release);
    }

    /// Whether nobody has withdrawn it, and its subject has not been [refuted](Identity::refute).
    #[inline]
    pub fn stands(&self) -> bool {
        self.stands.load(Ordering::Acquire) && !self.subject.is_refuted()
    }

    /// What the experiment ran on. The evidence says nothing about a guest that another forks.
    #[inline]
    pub fn subject(&self) -> &Identity {
        &self.subject
    }

    /// What was not tried because it was vouched for: the subject declared that no guest can do
    /// it, or the host's version of Linux is known to get it right.
    pub fn assumed(&self) -> &[Gap] {
        &self.assumed
    }

    /// Whether the subject declared that it has no fork. If so, a guest that hears 1 must never fork.
    pub fn assumes_no_fork(&self) -> bool {
        self.assumed.iter().any(|gap| gap.reason == super::NO_FORK)
    }
}

/// Something that the experiment did not try. Displays as a line for a person.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gap {
    step: Option<Step>,
    reason: String,
}

impl Gap {
    pub(crate) fn new(step: Option<Step>, reason: impl Into<String>) -> Self {
        let reason = reason.into();
        Self { step, reason }
    }

    /// The step that did not run in full, unless the gap is in all of them.
    pub fn step(&self) -> Option<Step> {
        self.step
    }
}

impl fmt::Display for Gap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.step {
            Some(step) => write!(f, "{}: {}", step.name(), self.reason),
            None => f.write_str(&self.reason),
        }
    }
}
