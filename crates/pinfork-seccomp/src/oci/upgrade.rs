//! Tells the formats of a merged profile apart, and takes the first back to its base.
//!
//! A merge leaves no copy of the rules that it cut. But the cut can be repeated: if all the pieces
//! of some wider rule are there, that rule allows nothing that they do not, and can replace them.

use std::collections::{HashMap, HashSet};
use std::io;
use std::os::fd::AsFd;

use serde_json::Value;

use super::error::ProfileError;
use super::merge::{Base, Edit, Part, Piece};
use super::pattern::{Pattern, Values};
use crate::window::Window;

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

impl ProfileFormat {
    /// Notes on a container's `listener` that its profile has this format, which tells a supervisor
    /// what numbers to give sockets. A [`Handshake`](super::Handshake) does that by itself, so this is
    /// for a listener that you received in another way.
    pub fn mark(self, listener: impl AsFd) -> io::Result<()> {
        Ok(match self {
            Self::V1 => Window::unmark(listener.as_fd()),
            Self::V2 => Window::PROFILE.mark(listener.as_fd()),
        }?)
    }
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

impl<'a> Entry<'a> {
    fn new(source: &Part<'a>, families: &[usize], notifies: bool, pattern: Pattern) -> Self {
        Self {
            family: families[source.index],
            action: source.rule.json.get("action").filter(|_| !notifies),
            pattern,
        }
    }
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

    fn restore<'a>(&'a self, call: &'a str, families: &[usize]) -> Result<Edit, ProfileError> {
        let (permitting, denying): (Vec<_>, Vec<_>) =
            (self.parts(call)?.into_iter()).partition(|part| part.rule.action.permits());
        let rules = self.rules.iter().enumerate();
        let notifying = rules.filter(|(_, rule)| rule.action.notifies() && rule.is_about(call));
        let notifying = join_halves(self.parts_of(notifying)?, families);
        let parts = [permitting.as_slice(), &notifying].concat();
        let own_entry =
            |part: &Part<'a>| Entry::new(part, families, part.rule.action.notifies(), part.pattern);
        let present: HashSet<_> = parts.iter().map(own_entry).collect();

        // The pieces of the rule that `part` would be with `pattern`, if they are all there.
        let traps = v1_traps(call);
        let pieces_of = |part: &Part<'a>, pattern: Pattern| {
            let mut pieces = Vec::new();
            self.cut(&Part { pattern, ..*part }, &traps, &mut pieces)
                .ok()?;
            // Under a permitting default, notifications were written for no rule.
            pieces.retain(|piece| !(piece.notifies && self.default.permits()));
            let entries = pieces
                .iter()
                .map(|p| Entry::new(part, families, p.notifies, p.pattern));
            let entries: HashSet<_> = entries.collect();
            let is_whole = entries.contains(&own_entry(part))
                && entries.is_subset(&present)
                && !denying.iter().any(|denial| denial.pattern.meets(pattern));
            is_whole.then_some((pattern, entries))
        };
        let permit = |source: &Part<'_>, pattern| Piece {
            source: Some(source.index),
            notifies: false,
            pattern,
        };
        let (mut edit, mut joined) = (Edit::default(), HashSet::new());
        for part in &permitting {
            if !joined.contains(&own_entry(part))
                && let Some((pattern, entries)) =
                    widened(part.pattern).find_map(|wider| pieces_of(part, wider))
            {
                joined.extend(entries);
                edit.pieces.push(permit(part, pattern));
            }
        }
        let is_replaced =
            |part: &&Part<'a>| part.rule.action.notifies() || joined.contains(&own_entry(part));
        edit.replaced = parts
            .iter()
            .filter(is_replaced)
            .map(|part| part.index)
            .collect();
        for part in parts
            .iter()
            .filter(|part| edit.replaced.contains(&part.index))
        {
            let notifies = part.rule.action.notifies();
            if joined.contains(&own_entry(part)) || (notifies && self.default.permits()) {
                continue;
            }
            // A notification does not say whether its rule allowed or logged, but a sibling does.
            let is_sibling =
                |other: &&Part<'_>| notifies && families[other.index] == families[part.index];
            let source = permitting.iter().find(is_sibling).unwrap_or(part);
            edit.pieces.push(permit(source, part.pattern));
        }
        Ok(edit)
    }
}

/// `pattern` without its conditions on each set of the arguments that format 1 tests, widest first.
fn widened(pattern: Pattern) -> impl Iterator<Item = Pattern> {
    let sets: [&[usize]; 7] = [&[0, 1, 2], &[0, 1], &[0, 2], &[1, 2], &[0], &[1], &[2]];
    let without = |pattern: Pattern, &argument: &usize| pattern.with(argument, Values::ANY);
    let wider = (sets.into_iter()).map(move |set| set.iter().fold(pattern, without));
    wider.filter(move |wider| *wider != pattern)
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
