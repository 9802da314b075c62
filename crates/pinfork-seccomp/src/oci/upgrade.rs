//! Takes a profile of an earlier format back to its base.
//!
//! A merge leaves no copy of the rules that it cut. But the cut can be repeated: if all the pieces
//! of some wider rule are there, that rule allows nothing that they do not, and can replace them.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use super::error::ProfileError;
use super::merge::{Base, Edit, Part, Piece};
use super::pattern::{Pattern, Values};

/// The calls that format 1 trapped on descriptors 992 to 1023, and format 2 on its window.
const SOCKET_CALLS: &str = "recvfrom sendto recvmsg bind connect getsockname getpeername setsockopt \
    getsockopt shutdown listen accept accept4";

/// The others that format 2 trapped.
const FILE_CALLS: &str =
    "read sendmsg ioctl close readv writev recvmmsg sendmmsg epoll_ctl fcntl dup";

/// The calls whose traps have changed. Those of `socket` and `socketpair` never have.
fn changed_calls() -> impl Iterator<Item = &'static str> {
    SOCKET_CALLS.split(' ').chain(FILE_CALLS.split(' '))
}

/// Whether a merge into any format can have written a notification for `call`.
pub(super) fn was_ever_trapped(call: &str) -> bool {
    changed_calls().any(|name| name == call) || !Pattern::traps(call).is_empty()
}

fn masked(argument: usize, mask: u64, value: u64) -> Pattern {
    Pattern::ALL.with(argument, Values::bits(mask, value))
}

fn format_1_traps(call: &str) -> Vec<Pattern> {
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

fn format_2_traps(call: &str) -> Vec<Pattern> {
    let window = masked(0, 0xffff_ffe0, (1 << 20) - 32);
    let above_any_table = |argument| masked(argument, 0xc000_0000, 1 << 30);
    match call {
        "epoll_ctl" => vec![above_any_table(2)],
        "fcntl" | "dup" => vec![window, above_any_table(0)],
        _ if FILE_CALLS.split(' ').any(|name| name == call) => vec![above_any_table(0)],
        _ => vec![window, above_any_table(0)],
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
    /// Whether it notifies on any call that today's table does not trap. The rules decide, since
    /// the mark of the format is lost when someone rewrites `listenerMetadata`.
    pub(super) fn has_earlier_traps(&self) -> bool {
        let notifying = self.rules.iter().filter(|rule| rule.action.notifies());
        for rule in notifying {
            let patterns = rule.patterns().unwrap_or_default();
            for call in changed_calls().filter(|call| rule.is_about(call)) {
                let traps = Pattern::traps(call);
                let is_trap = |pattern: &Pattern| traps.iter().any(|&t| pattern.is_within(t));
                if !patterns.iter().all(is_trap) {
                    return true;
                }
            }
        }
        false
    }

    /// The `syscalls` of a base that allows what this profile allows or notifies.
    pub(super) fn undo_merge(&self) -> Result<Vec<Value>, ProfileError> {
        self.check_notifications()?;
        let families = self.families();
        let notifying = || self.rules.iter().filter(|rule| rule.action.notifies());
        let is_notified = |call: &&str| notifying().any(|rule| rule.is_about(call));
        let edit = |call| Ok((call, self.restore(call, &families)?));
        let edits: Result<Vec<_>, _> = changed_calls().filter(is_notified).map(edit).collect();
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
        let pieces_of = |part: &Part<'a>, pattern: Pattern, traps: &[Pattern]| {
            let mut pieces = Vec::new();
            self.cut(&Part { pattern, ..*part }, traps, &mut pieces)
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
        let formats = [format_2_traps(call), format_1_traps(call)];
        let whole_rule = |part: &Part<'a>, pattern| {
            (formats.iter()).find_map(|traps| pieces_of(part, pattern, traps))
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
                    widened(part.pattern).find_map(|wider| whole_rule(part, wider))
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

/// `pattern` without its conditions on each set of the arguments that earlier formats test, widest first.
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
