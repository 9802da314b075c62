//! Cutting a refuting script down to the operations that matter.

use alloc::string::ToString;
use alloc::vec::Vec;

use super::failure::Failure;
use super::op::Op;
use super::script::{Script, run_alone};
use crate::{Refutation, Subject};

/// Pairs of operations are left out of scripts of up to this length.
const PAIRS_UP_TO: usize = 24;
/// A load or store of no more pages than this stays as it is.
const NARROW: usize = 8;

struct Shrinker<'a, S: Subject + ?Sized> {
    subject: &'a mut S,
    /// The shortest so far that is refuted.
    script: Script,
    refutation: Refutation,
    /// What more may be carried out, in the units of [`cost`].
    budget: usize,
}

/// Gives `refutation` its sequence: a part of `script` that still shows a wrong byte, and from
/// which, unless `budget` did not suffice, no one or two can be left out.
pub(super) fn shrink<S: Subject + ?Sized>(
    subject: &mut S,
    script: Script,
    refutation: Refutation,
    budget: usize,
) -> Refutation {
    let mut shrinker = Shrinker {
        subject,
        script,
        refutation,
        budget,
    };
    if shrinker.script.step.is_long() {
        shrinker.keep_one_area();
    }
    if shrinker.script.step.seeks_limits() {
        shrinker.narrow_transfers();
    }
    while shrinker.leave_out_runs() | shrinker.merge_processes() || shrinker.leave_out_a_pair() {}
    Refutation {
        sequence: shrinker.script.ops.iter().map(Op::to_string).collect(),
        has_fork: shrinker.script.ops.iter().any(Op::is_fork),
        ..shrinker.refutation
    }
}

impl<S: Subject + ?Sized> Shrinker<'_, S> {
    /// Leaves out all that is done to other areas than the one with the wrong byte. In a script of
    /// many cases, that is nearly everything.
    fn keep_one_area(&mut self) {
        let ops = &self.script.ops;
        let area_of = |op: &Op| {
            let taken = |pin| ops.iter().find(|earlier| earlier.pin() == Some(pin));
            let pages = op.pages().or_else(|| taken(op.pin()?)?.pages());
            pages.map(|pages| pages.area)
        };
        let wrong = ops.last().and_then(area_of);
        let kept = ops
            .iter()
            .filter(|op| area_of(op).is_none_or(|area| Some(area) == wrong));
        self.attempt(kept.cloned().collect());
    }

    /// Halves each long load and store for as long as either half will do. That makes every later
    /// attempt cheaper.
    fn narrow_transfers(&mut self) {
        let mut index = 0;
        while let Some(op) = self.script.ops.get(index).cloned() {
            let halves = match op {
                Op::Store(pages) if pages.range.len() > NARROW => pages.halves().map(Op::Store),
                Op::Load(pages) if pages.range.len() > NARROW => pages.halves().map(Op::Load),
                _ => {
                    index += 1;
                    continue;
                }
            };
            let is_narrower = halves.into_iter().any(|half| {
                let mut ops = self.script.ops.clone();
                ops[index] = half;
                self.attempt(ops)
            });
            index += usize::from(!is_narrower);
        }
    }

    /// This and the methods below say whether they made the script shorter.
    fn leave_out_runs(&mut self) -> bool {
        let before = self.script.ops.len();
        let mut run = before;
        while run > 1 {
            run = run.div_ceil(2);
            let mut start = 0;
            while start < self.script.ops.len() && self.budget > 0 {
                if !self.try_without(|index| (start..start + run).contains(&index)) {
                    start += run;
                }
            }
        }
        self.script.ops.len() < before
    }

    /// Leaves out a fork, and has the parent do what the child did.
    fn merge_processes(&mut self) -> bool {
        (0..self.script.ops.len()).any(|index| {
            let Op::Fork { parent, child, .. } = self.script.ops[index] else {
                return false;
            };
            let mut ops = self.script.ops.clone();
            ops.remove(index);
            ops.iter_mut().for_each(|op| op.rename(child, parent));
            self.attempt(ops)
        })
    }

    fn leave_out_a_pair(&mut self) -> bool {
        let len = self.script.ops.len();
        let mut pairs = (0..len).flat_map(|a| (0..a).map(move |b| [a, b]));
        len <= PAIRS_UP_TO && pairs.any(|pair| self.try_without(|index| pair.contains(&index)))
    }

    fn try_without(&mut self, is_left_out: impl Fn(usize) -> bool) -> bool {
        let ops = self.script.ops.iter().enumerate();
        let kept = ops.filter(|(index, _)| !is_left_out(*index));
        self.attempt(kept.map(|(_, op)| op.clone()).collect())
    }

    fn attempt(&mut self, ops: Vec<Op>) -> bool {
        if self.budget == 0 {
            return false;
        }
        self.budget = self
            .budget
            .saturating_sub(1 + ops.iter().map(cost).sum::<usize>());
        let shorter = Script { ops, ..self.script };
        let Err(Failure::Refuted(refutation, done)) = run_alone(self.subject, &shorter) else {
            return false;
        };
        self.script.ops = done;
        // A short step's own bytes are those that its claim is about.
        if self.script.step.is_long() {
            self.refutation = *refutation;
        }
        true
    }
}

/// About how much work `op` is. Most long loads and stores reach only some of their pages.
fn cost(op: &Op) -> usize {
    match op {
        Op::Store(pages) | Op::Load(pages) => pages.range.len().min(32),
        Op::Fork { .. } => 8,
        _ => 1,
    }
}
