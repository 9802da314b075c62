//! What guests hear about copy-on-fork, and why.

use std::fmt;

/// What a sandbox's guests hear when they ask about copy-on-fork.
///
/// It displays as `COPY_ON_FORK=1`, or as `COPY_ON_FORK=0` with the reason.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Answer {
    pub(crate) why_not: Option<String>,
}

impl Answer {
    /// Whether they hear 1.
    pub fn is_on(&self) -> bool {
        self.why_not.is_none()
    }

    /// Why they hear 0, and what to do about it.
    pub fn why_not(&self) -> Option<&str> {
        self.why_not.as_deref()
    }
}

impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.why_not {
            None => f.write_str("COPY_ON_FORK=1"),
            Some(reason) => write!(f, "COPY_ON_FORK=0, because {reason}"),
        }
    }
}
