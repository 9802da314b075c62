//! Rewrites a profile's rules so that the trapped calls which it permits notify instead.
//!
//! A notifying rule cannot simply be added: in libseccomp an unconditional rule swallows every other
//! rule for its call, and among overlapping ones the winner follows from the shape of a tree. So each
//! permitting rule that reaches into a trap is cut in two, and the result relies on no precedence.
//! The supervisor lets calls that are not its own continue, so a notification counts as permission.

use std::collections::{HashMap, HashSet};

use serde_json::{Value, json};

use super::error::ProfileError;
use super::json::{MAX_BYTES, written_len};
use super::length::Fitted;
use super::pattern::{Pattern, Values};
use super::rule::{self, Action, NOTIFY, OUR_COMMENT, Rule};
use super::upgrade::was_ever_trapped;
use crate::trap::{TRAPS, Trap};

/// The most rules that one call may have, before or after. A filter holds 4,096 instructions, and
/// a rule takes up to 15 or so over x86-64's three architectures.
pub(super) const MAX_RULES_PER_CALL: usize = 256;

/// The calls that 32-bit programs also reach through `socketcall`.
const SOCKET_CALLS: &str = "accept accept4 bind connect getpeername getsockname getsockopt listen \
    recvfrom recvmmsg recvmsg sendmmsg sendmsg sendto setsockopt shutdown socket socketpair";

pub(super) const ANOTHER_AGENT: &str =
    "it notifies another agent, and a container can have only one";

/// A base profile, parsed.
pub(super) struct Base {
    pub(super) default: Action,
    pub(super) rules: Vec<Rule>,
    /// It covers an architecture, such as i386, that also reaches sockets through `socketcall`.
    pub(super) has_socketcall: bool,
    /// Its notifications already go to the agent that we are merging for.
    pub(super) has_our_listener: bool,
}

/// One pattern of one rule.
#[derive(Clone, Copy)]
pub(super) struct Part<'a> {
    pub(super) index: usize,
    pub(super) rule: &'a Rule,
    pub(super) pattern: Pattern,
}

/// A rule to write for one call. It takes its other fields from the rule at `source`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Piece {
    pub(super) source: Option<usize>,
    pub(super) notifies: bool,
    pub(super) pattern: Pattern,
}

/// What changes for one call.
#[derive(Default)]
pub(super) struct Edit {
    /// The rules that no longer name it.
    pub(super) replaced: HashSet<usize>,
    pub(super) pieces: Vec<Piece>,
}

impl Base {
    /// The new `syscalls`.
    pub(super) fn merge(&self) -> Result<Vec<Value>, ProfileError> {
        self.check_notifications()?;
        let rules = self.cut_all()?.rules;
        let opens = |rule: Rule| rule.action.notifies() && rule.is_about("socket");
        if !rules.iter().flat_map(Rule::new).any(opens) {
            return Err(self.denies_netlink_rdma());
        }
        Ok(rules)
    }

    pub(super) fn cut_all(&self) -> Result<Fitted, ProfileError> {
        let edit = |trap: &Trap| Ok((trap.name, self.edit(trap.name)?));
        self.fit(TRAPS.iter().map(edit).collect::<Result<_, _>>()?)
    }

    /// A container has one listener, so another agent's notifications would come to us.
    pub(super) fn check_notifications(&self) -> Result<(), ProfileError> {
        for (index, rule) in self.rules.iter().enumerate() {
            let marked = rule.json.get("comment").is_some_and(|c| c == OUR_COMMENT);
            let trapped = rule.names.iter().all(|name| was_ever_trapped(name));
            let ours = (marked || self.has_our_listener) && trapped;
            if rule.action.notifies() && !ours {
                return Err(self.refuse(index, ANOTHER_AGENT));
            }
        }
        Ok(())
    }

    /// The rules for `call`, less our own and those that runtimes drop for repeating the default.
    fn live<'a>(&'a self, call: &'a str) -> impl Iterator<Item = (usize, &'a Rule)> {
        self.rules.iter().enumerate().filter(move |(_, rule)| {
            rule.is_about(call) && rule.action != self.default && !rule.action.notifies()
        })
    }

    pub(super) fn parts<'a>(&'a self, call: &'a str) -> Result<Vec<Part<'a>>, ProfileError> {
        self.parts_of(self.live(call))
    }

    pub(super) fn parts_of<'a>(
        &self,
        rules: impl Iterator<Item = (usize, &'a Rule)>,
    ) -> Result<Vec<Part<'a>>, ProfileError> {
        let mut parts = Vec::new();
        for (index, rule) in rules {
            let patterns = rule.patterns().map_err(|why| self.refuse(index, why))?;
            parts.extend(patterns.into_iter().map(|pattern| Part {
                index,
                rule,
                pattern,
            }));
            self.check_size(index, parts.len())?;
        }
        Ok(parts)
    }

    /// Whether the rules for `call` also shape `socketcall`. libseccomp copies each of them there,
    /// with the call's number in place of the first condition, unless a blanket rule decides.
    fn shapes_socketcall(&self, call: &str) -> bool {
        let blanket = |(_, rule): (usize, &Rule)| !rule.has_conditions() && !rule.is_guarded();
        self.has_socketcall
            && SOCKET_CALLS.split(' ').any(|name| name == call)
            && !self.live("socketcall").any(blanket)
    }

    fn edit(&self, call: &str) -> Result<Edit, ProfileError> {
        let (traps, shapes_socketcall) = (Pattern::traps(call), self.shapes_socketcall(call));
        let parts = self.parts(call)?;
        let mut edit = Edit::default();
        for part in parts.iter().filter(|part| part.rule.action.permits()) {
            if traps.iter().any(|&trap| part.pattern.meets_low(trap)) {
                edit.replaced.insert(part.index);
            }
        }
        if !edit.replaced.is_empty()
            && let Some(part) = parts.iter().find(|p| p.pattern.has_early_inequality())
        {
            let why = "it has NE, GT or GE before its last condition, which libseccomp compiles \
                       wrongly beside other rules; use EQ or MASKED_EQ there";
            return Err(self.refuse(part.index, why));
        }
        for part in parts.iter().filter(|p| edit.replaced.contains(&p.index)) {
            self.check_unopposed(part, &parts, shapes_socketcall)?;
            self.check_pointers(part, &traps)?;
            self.cut(part, &traps, &mut edit.pieces)?;
        }
        if self.default.permits() {
            // Notifications then come from the default alone, and are written afresh.
            edit.pieces.retain(|piece| !piece.notifies);
            let ours = |(index, rule): (usize, &Rule)| rule.action.notifies().then_some(index);
            (edit.replaced).extend(self.rules.iter().enumerate().filter_map(ours));
            let patterns = self.undenied(traps, &parts, shapes_socketcall)?.into_iter();
            edit.pieces.extend(patterns.map(|pattern| Piece {
                source: None,
                notifies: true,
                pattern,
            }));
        }
        if shapes_socketcall {
            self.lengthen_notifications(&parts, &mut edit)?;
        }
        Ok(edit)
    }

    /// Cutting a rule changes how it fares against one that overlaps it, so there may be none.
    fn check_unopposed(
        &self,
        part: &Part<'_>,
        parts: &[Part<'_>],
        shapes_socketcall: bool,
    ) -> Result<(), ProfileError> {
        for other in parts {
            if other.rule.action == part.rule.action || !other.rule.may_apply_with(part.rule) {
                continue;
            }
            if part.pattern.meets(other.pattern) {
                let why = format!(
                    "it overlaps syscalls[{}] with another action, which leaves the winner to \
                     libseccomp; give them conditions that exclude each other",
                    part.index
                );
                return Err(self.refuse(other.index, why));
            }
            if shapes_socketcall && on_socketcall(part.pattern).meets(on_socketcall(other.pattern))
            {
                return Err(self.refuse_socketcall(other.index));
            }
        }
        Ok(())
    }

    fn check_pointers(&self, part: &Part<'_>, traps: &[Pattern]) -> Result<(), ProfileError> {
        let mut arguments = traps
            .iter()
            .flat_map(|trap| trap.0.into_iter().zip(part.pattern.0));
        if arguments.any(|(trap, own)| trap == Values::NOT_NULL && own != Values::ANY) {
            let why = "it tests the pointer to the length of the sender's address, as pinfork \
                       must; remove that condition";
            return Err(self.refuse(part.index, why));
        }
        Ok(())
    }

    /// Adds the pieces of a permitting rule: notifying inside the traps, as before outside them.
    pub(super) fn cut(
        &self,
        part: &Part<'_>,
        traps: &[Pattern],
        pieces: &mut Vec<Piece>,
    ) -> Result<(), ProfileError> {
        let piece = |notifies: bool, pattern: Pattern| Piece {
            source: Some(part.index),
            notifies,
            pattern,
        };
        let lasts = traps.iter().map(|trap| trap.last_argument());
        let last = lasts.fold(part.pattern.last_argument(), usize::max);
        let patterns = part.pattern.with_masks_before(last);
        let mut rest: Vec<Pattern> = patterns.take(MAX_RULES_PER_CALL + 1).collect();
        let whole = rest.clone();
        for &trap in traps {
            // From the whole rule, since notifying pieces may overlap and are then fewer.
            for pattern in whole.iter().filter(|pattern| pattern.meets_low(trap)) {
                let (inside, _) = pattern.split(trap, last);
                pieces.extend(inside.into_iter().map(|pattern| piece(true, pattern)));
            }
            self.check_size(part.index, pieces.len() + rest.len())?;
            let outside = |pattern: Pattern| match pattern.meets_low(trap) {
                true => pattern.split(trap, last).1,
                false => vec![pattern],
            };
            rest = rest.into_iter().flat_map(outside).collect();
        }
        pieces.extend(rest.into_iter().map(|pattern| piece(false, pattern)));
        self.check_size(part.index, pieces.len())
    }

    /// What the denying rules leave of `traps`.
    fn undenied(
        &self,
        mut traps: Vec<Pattern>,
        parts: &[Part<'_>],
        shapes_socketcall: bool,
    ) -> Result<Vec<Pattern>, ProfileError> {
        let denials = || parts.iter().filter(|part| !part.rule.action.permits());
        for denial in denials() {
            let mut rest = Vec::new();
            for trap in traps {
                if denial.rule.is_guarded() && trap.meets_low(denial.pattern) {
                    let why = "it denies calls that pinfork answers, but only for some containers; \
                               remove its includes and excludes, or narrow it";
                    return Err(self.refuse(denial.index, why));
                } else if trap.meets(denial.pattern) {
                    rest.extend(trap.without(denial.pattern));
                } else {
                    rest.push(trap);
                }
                self.check_size(denial.index, rest.len())?;
            }
            traps = rest;
        }
        if shapes_socketcall {
            // A denial with no condition left on socketcall comes first there, and so prevails.
            for denial in denials() {
                let copy = on_socketcall(denial.pattern);
                if copy != Pattern::ALL && traps.iter().any(|&t| on_socketcall(t).meets(copy)) {
                    return Err(self.refuse_socketcall(denial.index));
                }
            }
        }
        Ok(traps)
    }

    /// Pieces that differ only in their first condition become one rule on `socketcall`, where
    /// libseccomp fails with EEXIST for two actions. It does accept a longer rule after a shorter
    /// one, which wins. So each notification that does not test the last argument yet is halved by a
    /// bit of it.
    fn lengthen_notifications(
        &self,
        parts: &[Part<'_>],
        edit: &mut Edit,
    ) -> Result<(), ProfileError> {
        let opposed = |(_, rule): &(usize, &Rule)| rule.has_conditions() && !rule.action.permits();
        if let Some((index, _)) = self.live("socketcall").find(opposed) {
            return Err(self.refuse_socketcall(index));
        }
        let alone = self.live("socketcall").next().is_none()
            && parts.iter().all(|part| edit.replaced.contains(&part.index))
            && edit.pieces.iter().all(|piece| piece.notifies);
        let is_short = |piece: &Piece| piece.notifies && piece.pattern.last_argument() < 5;
        if alone || !edit.pieces.iter().any(is_short) {
            return Ok(());
        }
        if let Some(part) = parts.iter().find(|part| part.pattern.last_argument() == 5) {
            return Err(self.refuse_socketcall(part.index));
        }
        let halves = |piece: Piece| {
            let half = |bit: u64| Piece {
                pattern: piece.pattern.with(5, Values::bits(1, bit)),
                ..piece
            };
            match is_short(&piece) {
                true => vec![half(0), half(1)],
                false => vec![piece],
            }
        };
        edit.pieces = edit.pieces.drain(..).flat_map(halves).collect();
        (parts.last()).map_or(Ok(()), |part| {
            self.check_size(part.index, edit.pieces.len())
        })
    }

    /// The base's rules without the replaced names, then the pieces.
    pub(super) fn write(&self, edits: &[(&str, Edit)]) -> Result<Vec<Value>, ProfileError> {
        let mut rules = Vec::new();
        for (index, rule) in self.rules.iter().enumerate() {
            let replaced = |name: &str| {
                (edits.iter()).any(|(call, edit)| *call == name && edit.replaced.contains(&index))
            };
            let names: Vec<&String> = rule.names.iter().filter(|name| !replaced(name)).collect();
            let mut json = rule.json.clone();
            if names.len() < rule.names.len() {
                if names.is_empty() {
                    continue;
                }
                json.insert("names".into(), json!(names));
            }
            rules.push(json.into());
        }

        let mut pieces = Vec::new();
        let mut calls: HashMap<Piece, Vec<&str>> = HashMap::new();
        for (call, edit) in edits {
            for &piece in &edit.pieces {
                let calls = calls.entry(piece).or_default();
                pieces.extend(calls.is_empty().then_some(piece));
                calls.extend((!calls.contains(call)).then_some(call));
            }
        }
        // Where an int's register has stray upper bits, both kinds of piece may match, and the first
        // is tried first. Under a permitting default notifications are last, as a new merge has them.
        let notify_last = self.shapes_socketcall("socket") || self.default.permits();
        pieces.sort_by_key(|piece| piece.notifies == notify_last);
        self.check_length(&pieces)?;
        let mut written: HashSet<Value> = HashSet::new();
        let pieces = pieces.iter().map(|piece| self.json(piece, &calls[piece]));
        rules.extend(pieces.filter(|rule| written.insert(rule.clone())));
        Ok(rules)
    }

    /// Each piece repeats its rule's other fields, so they are measured before they are copied.
    fn check_length(&self, pieces: &[Piece]) -> Result<(), ProfileError> {
        let mut left = MAX_BYTES;
        for index in pieces.iter().filter_map(|piece| piece.source) {
            let fields = Vec::from_iter(self.rules[index].other_fields());
            let why = "the merge would repeat its other fields until the profile is longer than \
                       4 MiB; shorten them";
            left -= written_len(&fields, left).ok_or_else(|| self.refuse(index, why))?;
        }
        Ok(())
    }

    fn json(&self, piece: &Piece, calls: &[&str]) -> Value {
        let source = piece.source.map(|index| &self.rules[index]);
        let mut json = rule::write(source, calls, piece.pattern);
        if piece.notifies {
            json["action"] = NOTIFY.into();
            json["comment"] = OUR_COMMENT.into();
        } else if source.is_some_and(|rule| rule.action.notifies()) {
            // An upgrade makes a notification the permission that it stood for.
            json["action"] = "SCMP_ACT_ALLOW".into();
            json["comment"] = "".into();
        }
        json
    }

    fn check_size(&self, index: usize, rules: usize) -> Result<(), ProfileError> {
        if rules > MAX_RULES_PER_CALL {
            let why = format!(
                "it brings one call to more than {MAX_RULES_PER_CALL} rules, too many for a \
                 filter; simplify the conditions"
            );
            return Err(self.refuse(index, why));
        }
        Ok(())
    }

    fn denies_netlink_rdma(&self) -> ProfileError {
        let why = "it denies socket(AF_NETLINK, _, NETLINK_RDMA), so pinfork would never be asked; \
                   allow that call in the base";
        let traps = Pattern::traps("socket");
        let denies = |part: &Part<'_>| traps.iter().any(|&trap| part.pattern.meets_low(trap));
        let parts = self.parts("socket").unwrap_or_default();
        match parts.into_iter().find(denies) {
            Some(part) => self.refuse(part.index, why),
            None => ProfileError::field("defaultAction", why),
        }
    }

    fn refuse_socketcall(&self, index: usize) -> ProfileError {
        let why = "on a 32-bit architecture it would compete with pinfork's rules for socketcall; \
                   add an unconditional rule for socketcall, or remove that architecture";
        self.refuse(index, why)
    }

    fn refuse(&self, index: usize, why: impl Into<String>) -> ProfileError {
        let names = &self.rules[index].names;
        ProfileError::rule(index, names, why)
    }
}

/// What libseccomp keeps of a rule's conditions when it copies the rule to `socketcall`.
fn on_socketcall(pattern: Pattern) -> Pattern {
    pattern.with(0, Values::ANY)
}
