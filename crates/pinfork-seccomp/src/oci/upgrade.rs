//! Tells the formats of a merged profile apart, and takes the first back to its base.
//!
//! A merge leaves no copy of the rules that it cut. But the cut can be repeated: if all the pieces
//! of some wider rule are there, that rule allows nothing that they do not, and can replace them.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use super::error::ProfileError;
use super::merge::{Base, Edit, Part, Piece};
use super::pattern::{Pattern, Values};

/// Which calls a merged profile sends to the agent. Both can be served.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ProfileFormat {
    /// That of pinfork 0.1.0. It traps calls on some of the container's own sockets, and every
    /// `getsockname`. [`Profile::merge`](super::Profile::merge) upgrades it.
    V1,
    /// It traps only descriptor numbers that are kept for pinfork.
    V2,
}

/// The calls whose traps are different in format 1. Those of `socket` and `socketpair` are the same.
const V1_CALLS: &str = "recvfrom sendto recvmsg bind connect getsockname getpeername setsockopt \
    getsockopt shutdown listen accept accept4";

fn v1_traps(call: &str) -> Vec<Pattern> {
    let masked = |argument, mask, value| Pattern::ALL.with(argument, Values::bits(mask, value));
    let descriptors_992_to_1023 = masked(0, 0xffff_ffe0, 992);
    let twelve_byte_address = masked(2, 0xffff_ffff, 12);
    let sol_netlink = masked(1, 0xffff_ffff, 270);
    match call {
        "getsockname" => vec![Pattern::ALL],
        "bind" | "connect" => vec![descriptors_992_to_1023, twelve_byte_address],
        "getsockopt" | "setsockopt" => vec![descriptors_992_to_1023, sol_netlink],
        _ => vec![descriptors_992_to_1023],
    }
}

/// A rule for one call, without its place in the profile.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Entry<'a> {
    /// Equal for rules that differ at most in calls, conditions, action and comment.
    family: usize,
    /// `None` for a notification.
    action: Option<&'a Value>,
    pattern: Pattern,
}

impl Base {
    /// V1 if it notifies on any call that today's table does not trap.
    pub(super) fn format(&self) -> ProfileFormat {
        let notifying = self.rules.iter().filter(|rule| rule.action.notifies());
        for rule in notifying {
            let patterns = rule.patterns().unwrap_or_default();
            for call in V1_CALLS.split(' ').filter(|call| rule.is_about(call)) {
                let traps = Pattern::traps(call);
                let is_trap = |pattern: &Pattern| traps.iter().any(|&t| pattern.is_within(t));
                if !patterns.iter().all(is_trap) {
                    return ProfileFormat::V1;
                }
            }
        }
        ProfileFormat::V2
    }

    /// The `syscalls` of a base that allows what this profile allows or notifies.
    pub(super) fn undo_v1(&self) -> Result<Vec<Value>, ProfileError> {
        self.check_notifications()?;
        let families = self.families();
        let edit = |call| Ok((call, self.restore(call, &families)?));
        let edits: Result<Vec<_>, _> = V1_CALLS.split(' ').map(edit).collect();
        self.write(&edits?)
    }

    /// For each rule, the index of the first one of its family.
    fn families(&self) -> Vec<usize> {
        let mut first = HashMap::new();
        let rules = self.rules.iter().enumerate();
        rules
            .map(|(index, rule)| {
                let fields = rule.other_fields();
                let fields = fields.filter(|(key, _)| *key != "action" && *key != "comment");
                *first.entry(Vec::from_iter(fields)).or_insert(index)
            })
            .collect()
    }

    fn restore(&self, call: &str, families: &[usize]) -> Result<Edit, ProfileError> {
        let (permitting, denying): (Vec<_>, Vec<_>) =
            (self.parts(call)?.into_iter()).partition(|part| part.rule.action.permits());
        let rules = self.rules.iter().enumerate();
        let notifying = rules.filter(|(_, rule)| rule.action.notifies() && rule.is_about(call));
        let notifying = join_halves(self.parts_of(notifying)?, families);
        // Permitting ones first, since only they know whether their rule allowed or logged.
        let parts = [permitting, notifying].concat();
        let entry = |part: &Part<'_>, notifies: bool, pattern| Entry {
            family: families[part.index],
            action: (self.rules[part.index].json.get("action")).filter(|_| !notifies),
            pattern,
        };
        let own_entry = |part: &Part<'_>| entry(part, part.rule.action.notifies(), part.pattern);
        let present: HashSet<_> = parts.iter().map(own_entry).collect();

        let (traps, mut covered, mut edit) = (v1_traps(call), HashSet::new(), Edit::default());
        for part in &parts {
            edit.replaced.insert(part.index);
            // Under a permitting default, a notification stands for no rule.
            let is_from_default = self.default.permits() && part.rule.action.notifies();
            if is_from_default || covered.contains(&own_entry(part)) {
                continue;
            }
            let pieces_of = |pattern: Pattern| {
                let mut pieces = Vec::new();
                self.cut(&Part { pattern, ..*part }, &traps, &mut pieces)
                    .ok()?;
                pieces.retain(|piece| !(piece.notifies && self.default.permits()));
                let entries = pieces.iter().map(|p| entry(part, p.notifies, p.pattern));
                let entries: Vec<_> = entries.collect();
                let is_whole = entries.contains(&own_entry(part))
                    && entries.iter().all(|entry| present.contains(entry))
                    && !denying.iter().any(|denial| denial.pattern.meets(pattern));
                is_whole.then_some((pattern, entries))
            };
            let (pattern, entries) =
                (widened(part.pattern).find_map(pieces_of)).unwrap_or((part.pattern, Vec::new()));
            covered.extend(entries);
            // A notification that is left over most likely came from the rule beside it.
            let is_sibling = |other: &&Part<'_>| families[other.index] == families[part.index];
            let sibling = parts
                .iter()
                .find(is_sibling)
                .filter(|_| part.rule.action.notifies());
            edit.pieces.push(Piece {
                source: Some(sibling.unwrap_or(part).index),
                notifies: false,
                pattern,
            });
        }
        Ok(edit)
    }
}

/// `pattern` without its conditions on each set of the arguments that format 1 tests, widest first.
fn widened(pattern: Pattern) -> impl Iterator<Item = Pattern> {
    let sets: [&[usize]; 7] = [&[0, 1, 2], &[0, 1], &[0, 2], &[1, 2], &[0], &[1], &[2]];
    let without = |pattern: Pattern, &argument: &usize| pattern.with(argument, Values::ANY);
    (sets.into_iter()).map(move |set| set.iter().fold(pattern, without))
}

/// Undoes the halving of notifications by a bit of the last argument.
fn join_halves<'a>(mut parts: Vec<Part<'a>>, families: &[usize]) -> Vec<Part<'a>> {
    let key = |part: &Part<'_>, pattern| (families[part.index], pattern);
    let present: HashSet<_> = parts.iter().map(|part| key(part, part.pattern)).collect();
    for part in &mut parts {
        let halves = [0, 1].map(|bit| part.pattern.with(5, Values::bits(1, bit)));
        if halves.contains(&part.pattern) && halves.iter().all(|&h| present.contains(&key(part, h)))
        {
            part.pattern = part.pattern.with(5, Values::ANY);
        }
    }
    parts
}
