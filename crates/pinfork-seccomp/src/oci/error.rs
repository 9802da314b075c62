//! Why a profile cannot be used.

use crate::trap::TRAPS;

/// A message quotes the profile, in which one value can take megabytes.
const MAX_MESSAGE_BYTES: usize = 400;

/// Why a profile cannot be read or merged. It names the rule and says what to change.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{place}: {why}")]
pub struct ProfileError {
    index: Option<usize>,
    place: String,
    why: String,
}

impl ProfileError {
    /// The position in `syscalls` of the rule at fault, if it is a rule.
    pub fn rule_index(&self) -> Option<usize> {
        self.index
    }

    pub(super) fn whole(why: impl Into<String>) -> Self {
        Self::field("not a usable seccomp profile", why)
    }

    pub(super) fn field(place: &str, why: impl Into<String>) -> Self {
        Self {
            index: None,
            place: shorten(place),
            why: shorten(&why.into()),
        }
    }

    pub(super) fn rule(index: usize, names: &[String], why: impl Into<String>) -> Self {
        // A rule can have hundreds of names. Those that we trap are the ones that matter.
        let is_trapped = |name: &&String| TRAPS.iter().any(|trap| trap.name == *name);
        let name = names.iter().find(is_trapped).or(names.first());
        let others = if names.len() > 1 { " and others" } else { "" };
        let about = name.map(|name| format!(" ({}{others})", name.escape_debug()));
        let place = format!("syscalls[{index}]{}", about.unwrap_or_default());
        Self {
            index: Some(index),
            ..Self::field(&place, why)
        }
    }
}

/// Leaves out the middle, since the advice comes last.
fn shorten(text: &str) -> String {
    let head = text.floor_char_boundary(MAX_MESSAGE_BYTES / 2);
    let tail = text.floor_char_boundary(text.len().saturating_sub(MAX_MESSAGE_BYTES / 2));
    match head < tail {
        true => format!("{}...{}", &text[..head], &text[tail..]),
        false => text.into(),
    }
}
