//! What replies are made from, and the one decision among them.

use core::fmt;

use pinfork_mm::{Evidence, Identity};

use crate::Inventory;

/// All that replies are made from. Each socket keeps the latest that it has seen.
#[derive(Clone, Debug)]
pub(crate) struct Facts {
    pub(crate) generation: usize,
    pub(crate) inventory: Inventory,
    pub(crate) evidence: Option<Evidence>,
    /// Whatever forks the guests.
    pub(crate) subject: Identity,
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
    /// Its evidence was withdrawn, or its subject has been refuted.
    Withdrawn,
    /// Its evidence is about something other than what forks them.
    OtherSubject,
}

impl Facts {
    pub(crate) fn new(subject: Identity, inventory: Inventory) -> Self {
        Self {
            generation: 0,
            inventory,
            evidence: None,
            subject,
        }
    }

    /// What a guest of `forked_by` hears.
    #[inline]
    pub(crate) fn copy_on_fork(&self, forked_by: &Identity) -> Answer {
        let Some(evidence) = &self.evidence else {
            return Answer::NoEvidence;
        };
        if !evidence.stands() {
            Answer::Withdrawn
        } else if *evidence.subject() != self.subject || *forked_by != self.subject {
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
            Self::Withdrawn => "the evidence was withdrawn, or a pinned page has moved since",
            Self::OtherSubject => {
                "the evidence is about something other than what forks the guests; run the \
                 experiment on that"
            }
        };
        write!(f, "COPY_ON_FORK=0, because {reason}")
    }
}
