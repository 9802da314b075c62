//! What replies are made from, and the one decision among them.

use alloc::vec::Vec;
use core::fmt;

use pinfork_mm::{Evidence, Identity};

use crate::Inventory;

/// All that replies are made from. Each socket keeps the latest that it has seen.
#[derive(Clone, Debug)]
pub(crate) struct Facts {
    pub(crate) generation: usize,
    pub(crate) inventory: Inventory,
    pub(crate) evidence: Option<Evidence>,
    /// Whatever forks the guests. No evidence is about more than one.
    pub(crate) subjects: Vec<Identity>,
    pub(crate) requires_complete: bool,
}

/// What a provider's guests hear when they ask about `COPY_ON_FORK`: 1, or else why 0.
///
/// It displays as a sentence for the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Answer {
    /// They hear 1.
    On,
    /// The provider was given no evidence.
    NoEvidence,
    /// Its evidence was withdrawn.
    Withdrawn,
    /// It is [tied](crate::Provider::tie_to) to a subject that its evidence is not about.
    OtherSubject,
    /// It [requires](crate::Provider::require_complete_evidence) complete evidence, and the
    /// experiment left something out.
    Incomplete,
}

impl Facts {
    pub(crate) fn new(inventory: Inventory) -> Self {
        Self {
            generation: 0,
            inventory,
            evidence: None,
            subjects: Vec::new(),
            requires_complete: false,
        }
    }

    #[inline]
    pub(crate) fn copy_on_fork(&self) -> Answer {
        let Some(evidence) = &self.evidence else {
            return Answer::NoEvidence;
        };
        if !evidence.stands() {
            Answer::Withdrawn
        } else if self.subjects.iter().any(|tied| tied != evidence.subject()) {
            Answer::OtherSubject
        } else {
            Answer::On
        }
    }
}

impl Answer {
    /// Whether guests hear 1.
    #[inline]
    pub fn is_on(self) -> bool {
        self == Self::On
    }
}

impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let reason = match self {
            Self::On => return f.write_str("COPY_ON_FORK=1"),
            Self::NoEvidence => "there is no evidence; run the experiment on what forks the guests",
            Self::Withdrawn => "the evidence was withdrawn",
            Self::OtherSubject => {
                "the evidence is about something other than what forks the guests; run the \
                 experiment on that"
            }
            Self::Incomplete => {
                "the evidence is incomplete; the experiment's report says what it left out"
            }
        };
        write!(f, "COPY_ON_FORK=0, because {reason}")
    }
}
