//! Running scripts: one alone, or several side by side.

use alloc::vec;
use alloc::vec::Vec;

use super::call::Call;
use super::failure::{Failure, StepResult, graver};
use super::family::{Family, page_size};
use super::op::{FIRST, Op};
use super::trial::Trial;
use crate::{Backing, Step, Subject};

/// A step and the operations of one of its scripts.
pub(crate) struct Script {
    pub(super) step: Step,
    pub(super) ops: Vec<Op>,
    /// Loads and stores take whole pages, and not just their edges: more bytes, in fewer calls.
    pub(super) whole: bool,
}

/// Runs `script` in a family of its own, and releases all that it made, however it ends.
pub(super) fn run_alone<S: Subject + ?Sized>(subject: &mut S, script: &Script) -> StepResult<S> {
    let mut trial = Trial::new(
        script.step,
        script.whole,
        page_size(subject, Backing::Base)?,
    );
    let mut family = Family::new(subject)?;
    let mut result = Ok(());
    for op in &script.ops {
        match trial.apply(op, &mut family) {
            Ok(()) => {}
            // The short step for that feature reports it.
            Err(Failure::Lacking(_)) if script.step.is_long() => {}
            // A fault may lie just short of a limit, so the script goes on without what was refused.
            Err(refusal @ Failure::Error(Call::Map | Call::Pin | Call::Fork, _))
                if script.step.is_long() =>
            {
                result = result.and(Err(refusal));
            }
            Err(failure) => {
                result = graver(script.step, result, Err(failure));
                break;
            }
        }
    }
    result = graver(script.step, result, trial.release(&mut family));
    graver(script.step, result, family.exit_from(FIRST))
}

/// Runs `scripts` in one family, each in mappings of its own, and says how each went.
///
/// They share their forks, so any number takes three. Only the first process may fork in them.
pub(super) fn run_together<S: Subject + ?Sized>(
    subject: &mut S,
    scripts: &[Script],
) -> StepResult<S, Vec<StepResult<S>>> {
    let page_size = page_size(subject, Backing::Base)?;
    let mut family = Family::new(subject)?;
    let mut results = vec![Ok(()); scripts.len()];
    let mut running: Vec<_> = (scripts.iter().zip(&mut results))
        .map(|(script, result)| {
            (
                Trial::new(script.step, script.whole, page_size),
                &script.ops[..],
                result,
            )
        })
        .collect();
    let mut shared = Ok(());
    while shared.is_ok() {
        running.retain_mut(|(trial, ops, result)| {
            while let [op, rest @ ..] = ops
                && !matches!(op, Op::Fork { .. } | Op::Exit(_))
                && result.is_ok()
            {
                (**result, *ops) = (trial.apply(op, &mut family), rest);
            }
            let goes_on = result.is_ok() && !ops.is_empty();
            if !goes_on {
                **result = result.clone().and(trial.release(&mut family));
            }
            goes_on
        });
        if running.is_empty() {
            break;
        }
        // Children exit only once no script has a use for them.
        let forks = (running.iter()).any(|(_, ops, _)| matches!(ops[0], Op::Fork { .. }));
        shared = match forks {
            true => family.fork(FIRST).map(drop),
            false => family.exit_from(FIRST + 1),
        };
        for (trial, ops, _) in &mut running {
            if shared.is_ok() && forks == matches!(ops[0], Op::Fork { .. }) {
                trial.witness(&ops[0], family.forks);
                *ops = &ops[1..];
            }
        }
    }
    for (mut trial, _, result) in running {
        *result = shared.clone().and(trial.release(&mut family));
    }
    let ended = family.exit_from(FIRST);
    Ok(results.into_iter().map(|r| r.and(ended.clone())).collect())
}
