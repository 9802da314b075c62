//! Sets of system call arguments, in the shapes that one seccomp rule can describe.
//!
//! Every constant here fits 32 bits. libseccomp cuts constants down to that for i386 and x32, where
//! a rule then means just what it means for 64-bit arguments whose upper half is zero.

use std::array;

use crate::trap::{Condition, TRAPS};

const LOW: u64 = u32::MAX as u64;
const HIGH: u64 = !LOW;

/// The values of one argument that one comparison accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Values {
    /// `argument & mask == value`.
    Bits {
        mask: u64,
        value: u64,
    },
    Not(u32),
    AtMost(u32),
    Above(u32),
}

impl Values {
    pub(super) const ANY: Self = Self::Bits { mask: 0, value: 0 };
    /// The one condition of a trap that is no mask. It can cut only a rule that leaves its argument free.
    pub(super) const NOT_NULL: Self = Self::Not(0);

    fn is_inequality(self) -> bool {
        !matches!(self, Self::Bits { .. })
    }

    /// The members below 2³² (or, for a mask that ignores the upper half, all), as disjoint masks.
    fn masks(self) -> Vec<Self> {
        match self {
            Self::Bits { .. } => vec![self],
            Self::Not(hole) => [Self::between(0, hole.into()), Self::Above(hole).masks()].concat(),
            Self::AtMost(last) => Self::between(0, u64::from(last) + 1),
            Self::Above(bound) => Self::between(u64::from(bound) + 1, LOW + 1),
        }
    }

    /// As [`masks`](Self::masks), of the values that are not members.
    fn other_masks(self) -> Vec<Self> {
        match self {
            Self::Bits { mask, value } => (0..32)
                .map(|bit| 1_u64 << bit)
                .filter(|bit| mask & bit != 0)
                // Agrees above this bit, and differs in it.
                .map(|bit| (mask & !(bit - 1), value ^ bit))
                .map(|(mask, value)| Self::bits(mask, value))
                .collect(),
            Self::Not(hole) => vec![Self::bits(u64::MAX, hole.into())],
            Self::AtMost(last) => Self::Above(last).masks(),
            Self::Above(bound) => Self::AtMost(bound).masks(),
        }
    }

    /// libseccomp, too, ignores the bits of `value` that the mask leaves out.
    pub(super) fn bits(mask: u64, value: u64) -> Self {
        let value = value & mask;
        Self::Bits { mask, value }
    }

    /// `start..end` as aligned blocks.
    fn between(mut start: u64, end: u64) -> Vec<Self> {
        let mut blocks = Vec::new();
        while start < end {
            let size = 1 << start.trailing_zeros().min((end - start).ilog2());
            blocks.push(Self::bits(!(size - 1), start));
            start += size;
        }
        blocks
    }

    /// What this mask has in common with each of `others`, which are masks too.
    fn and(self, others: Vec<Self>) -> Vec<Self> {
        let both = |other: Self| match (self, other) {
            (Self::Bits { mask, value }, Self::Bits { mask: m, value: v }) => {
                ((value ^ v) & mask & m == 0).then(|| Self::bits(mask | m, value | v))
            }
            _ => None,
        };
        others.into_iter().filter_map(both).collect()
    }

    fn meets_low(self, other: Self) -> bool {
        let mut masks = self.masks().into_iter();
        masks.any(|mask| !mask.and(other.masks()).is_empty())
    }

    fn reaches_high(self) -> bool {
        match self {
            Self::Bits { mask, .. } => mask & HIGH != HIGH,
            Self::Not(_) | Self::Above(_) => true,
            Self::AtMost(_) => false,
        }
    }

    fn meets(self, other: Self) -> bool {
        let unbounded = self.is_inequality() || other.is_inequality();
        self.meets_low(other) || (unbounded && self.reaches_high() && other.reaches_high())
    }

    /// The members inside and outside a trap's condition.
    fn split(self, by: Self, may_be_inequality: bool) -> (Vec<Self>, Vec<Self>) {
        if (self, by) == (Self::ANY, Self::NOT_NULL) {
            return (vec![by], by.other_masks());
        }
        let block = by.as_block().filter(|_| may_be_inequality);
        match (self, block) {
            (Self::ANY, Some((first, last))) if first == last => (vec![by], vec![Self::Not(first)]),
            (Self::ANY, Some((first, last))) => (vec![by], Self::around(0, u64::MAX, first, last)),
            (Self::Bits { .. }, _) | (_, None) => (
                self.masks()
                    .iter()
                    .flat_map(|m| m.and(by.masks()))
                    .collect(),
                (self.masks().iter().flat_map(|m| m.and(by.other_masks())))
                    .chain(self.high_part())
                    .collect(),
            ),
            (_, Some((first, last))) => (
                by.and(self.masks()),
                (self.ranges().into_iter())
                    .flat_map(|(start, end)| Self::around(start, end, first, last))
                    .collect(),
            ),
        }
    }

    /// What [`masks`](Self::masks) leaves out.
    fn high_part(self) -> Option<Self> {
        (self.is_inequality() && self.reaches_high()).then_some(Self::Above(u32::MAX))
    }

    /// The first and last value, if this is an aligned block of 32-bit values.
    fn as_block(self) -> Option<(u32, u32)> {
        let Self::Bits { mask, value } = self else {
            return None;
        };
        let (free, first) = (!u32::try_from(mask).ok()?, u32::try_from(value).ok()?);
        (free & free.wrapping_add(1) == 0).then_some((first, first | free))
    }

    /// An inequality as half-open ranges, where `u64::MAX` stands for no end.
    fn ranges(self) -> Vec<(u64, u64)> {
        match self {
            Self::Bits { .. } => Vec::new(),
            Self::Not(hole) => vec![(0, hole.into()), (u64::from(hole) + 1, u64::MAX)],
            Self::AtMost(last) => vec![(0, u64::from(last) + 1)],
            Self::Above(bound) => vec![(u64::from(bound) + 1, u64::MAX)],
        }
    }

    /// `start..end` without `first..=last`.
    fn around(start: u64, end: u64, first: u32, last: u32) -> Vec<Self> {
        let before = |bound: u64| u32::try_from(bound - 1).unwrap_or(u32::MAX);
        let parts = [
            (start, end.min(first.into())),
            (start.max(u64::from(last) + 1), end),
        ];
        let describe = |(start, end): (u64, u64)| match (start, end) {
            _ if start >= end => Vec::new(),
            (0, _) => vec![Self::AtMost(before(end))],
            (_, u64::MAX) => vec![Self::Above(before(start))],
            _ => Self::between(start, end),
        };
        parts.into_iter().flat_map(describe).collect()
    }
}

/// The calls that one rule matches: those whose six arguments are each among their [`Values`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Pattern(pub(super) [Values; 6]);

impl Pattern {
    pub(super) const ALL: Self = Self([Values::ANY; 6]);

    /// One for each row that `call` has in the table of traps.
    pub(super) fn traps(call: &str) -> Vec<Self> {
        let add = |pattern: Self, condition| match condition {
            Condition::Bits {
                argument,
                mask,
                value,
            } => pattern.with(argument.into(), Values::bits(mask.into(), value.into())),
            Condition::NotNull { argument } => pattern.with(argument.into(), Values::NOT_NULL),
        };
        let traps = TRAPS.iter().filter(|trap| trap.name == call);
        let rows = traps.flat_map(|trap| trap.rows());
        rows.map(|row| row.into_iter().fold(Self::ALL, add))
            .collect()
    }

    pub(super) fn with(self, argument: usize, values: Values) -> Self {
        Self(array::from_fn(|i| {
            if i == argument { values } else { self.0[i] }
        }))
    }

    /// The highest argument that has a condition, or 0.
    pub(super) fn last_argument(self) -> usize {
        self.0.iter().rposition(|v| *v != Values::ANY).unwrap_or(0)
    }

    /// Whether some call is in both.
    pub(super) fn meets(self, other: Self) -> bool {
        self.0.into_iter().zip(other.0).all(|(a, b)| a.meets(b))
    }

    /// Whether some call with 32-bit arguments is in both.
    pub(super) fn meets_low(self, other: Self) -> bool {
        self.0.into_iter().zip(other.0).all(|(a, b)| a.meets_low(b))
    }

    /// Whether every call with 32-bit arguments that is in this is in `other` too.
    pub(super) fn is_within(self, other: Self) -> bool {
        self.0.into_iter().zip(other.0).all(|(mine, theirs)| {
            let mut masks = mine.masks().into_iter();
            masks.all(|mask| mask.and(theirs.other_masks()).is_empty())
        })
    }

    /// Whether an inequality without an upper bound comes before another condition.
    pub(super) fn has_early_inequality(self) -> bool {
        let mut early = self.0.iter().take(self.last_argument());
        early.any(|values| values.high_part().is_some())
    }

    /// The same calls, with no inequality before argument `last`.
    ///
    /// libseccomp lets both branches of an inequality share the conditions that follow it, and then
    /// adds other rules' conditions to what they share. Rules that we write never give it the chance.
    pub(super) fn with_masks_before(self, last: usize) -> impl Iterator<Item = Self> {
        let mut patterns: Box<dyn Iterator<Item = Self>> = Box::new([self].into_iter());
        for (argument, values) in self.0.into_iter().enumerate().take(last) {
            patterns = Box::new(patterns.flat_map(move |pattern| {
                let parts = values.masks().into_iter().chain(values.high_part());
                parts.map(move |part| pattern.with(argument, part))
            }));
        }
        patterns
    }

    /// The parts inside and outside `trap`. Only argument `last` may get an inequality.
    ///
    /// Together they are `self`. They overlap only where an argument's upper half is not zero.
    pub(super) fn split(self, trap: Self, last: usize) -> (Vec<Self>, Vec<Self>) {
        let (mut inside, mut outside): (Vec<Self>, Vec<Self>) = (vec![self], Vec::new());
        for (argument, (mine, theirs)) in self.0.into_iter().zip(trap.0).enumerate() {
            if theirs != Values::ANY {
                let (within, without) = mine.split(theirs, argument == last);
                outside.extend(narrow(&inside, argument, &without));
                inside = narrow(&inside, argument, &within);
            }
        }
        (inside, outside)
    }

    /// What is left of these masks without `other`, and without the calls that set an upper half
    /// which `other` looks at: a mask for those would mean something else on a 32-bit architecture.
    pub(super) fn without(self, other: Self) -> impl Iterator<Item = Self> {
        let arguments = self.0.into_iter().zip(other.0).enumerate();
        arguments.flat_map(move |(argument, (mine, theirs))| {
            narrow(&[self], argument, &mine.and(theirs.other_masks()))
        })
    }
}

/// Each pattern with each of `parts` for `argument`.
fn narrow(patterns: &[Pattern], argument: usize, parts: &[Values]) -> Vec<Pattern> {
    let each = |&pattern: &Pattern| parts.iter().map(move |&part| pattern.with(argument, part));
    patterns.iter().flat_map(each).collect()
}
