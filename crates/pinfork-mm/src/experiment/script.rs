//! Running one script.

use alloc::vec::Vec;

use super::action::Action;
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
            // The report lists what the subject lacks.
            Err(Failure::Lacking(_)) if script.step.is_long() => {}
            // A fault may lie just short of a limit, so the script goes on without what was refused.
            Err(refusal @ Failure::Error(Action::Map | Action::Pin | Action::Fork, _))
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
