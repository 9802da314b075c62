//! Keeps a merged profile short enough for Linux to load.
//!
//! A rule with conditions is cut into some 30 pieces, so a strict base can outgrow a filter.

use std::collections::HashSet;

use serde_json::Value;

use super::error::ProfileError;
use super::merge::{Base, Edit};

/// Of BPF_MAXINSNS, which is 4,096, a tenth is left for the estimate's error.
const MAX_INSTRUCTIONS: usize = 3700;

/// libseccomp 2.5 took up to this many for each call and for each condition, over x86-64's three
/// architectures.
const INSTRUCTIONS_EACH: usize = 3;

/// A call whose rules have no conditions has fewer pieces, and is always trapped.
const MANY_PIECES: usize = 64;

/// What libibverbs cannot ask without.
const ESSENTIAL_CALLS: [&str; 3] = ["bind", "getsockname", "socket"];

/// The `syscalls` of a merged profile.
pub(super) struct Fitted {
    pub(super) rules: Vec<Value>,
    /// The calls whose rules stay as they were, for lack of room.
    pub(super) left_out: Vec<&'static str>,
    pub(super) may_be_too_long: bool,
}

impl Base {
    /// Makes `edits`, but leaves out the costliest while the filter would be too long.
    pub(super) fn fit(&self, mut edits: Vec<(&'static str, Edit)>) -> Result<Fitted, ProfileError> {
        let mut left_out = Vec::new();
        loop {
            let rules = self.write(&edits)?;
            let may_be_too_long = estimate_instructions(&rules) > MAX_INSTRUCTIONS;
            let costliest = (edits.iter().enumerate())
                .filter(|(_, (call, _))| !ESSENTIAL_CALLS.contains(call))
                .map(|(index, (_, edit))| (edit.pieces.len(), index))
                .max();
            match costliest {
                Some((MANY_PIECES.., index)) if may_be_too_long => {
                    left_out.push(edits.remove(index).0);
                }
                _ => {
                    return Ok(Fitted {
                        rules,
                        left_out,
                        may_be_too_long,
                    });
                }
            }
        }
    }
}

fn estimate_instructions(rules: &[Value]) -> usize {
    let lists = |key| {
        rules
            .iter()
            .filter_map(move |rule| rule.get(key)?.as_array())
    };
    let calls: HashSet<&Value> = lists("names").flatten().collect();
    (calls.len() + lists("args").flatten().count()) * INSTRUCTIONS_EACH
}
