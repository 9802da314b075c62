//! Running several scripts side by side in one family, each in mappings of its own.
//!
//! Forks are most of the cost, and the scripts share theirs, so any number of short steps takes
//! three. Only the first process may fork in them.

use alloc::vec::Vec;

use super::failure::StepResult;
use super::family::{Family, page_size};
use super::op::{FIRST, Op};
use super::script::Script;
use super::trial::Trial;
use crate::{Backing, Subject};

/// One script on its way.
struct Run<'a, S: Subject + ?Sized> {
    trial: Trial<S>,
    /// The operations that are still to come.
    ops: &'a [Op],
    result: StepResult<S>,
}

impl<S: Subject + ?Sized> Run<'_, S> {
    /// Goes on until the script waits for a fork or an exit, or has ended.
    fn advance(&mut self, family: &mut Family<'_, S>) {
        while let [op, rest @ ..] = self.ops {
            if matches!(op, Op::Fork { .. } | Op::Exit(_)) {
                return;
            }
            self.ops = rest;
            let result = self.trial.apply(op, family);
            if result.is_err() || rest.is_empty() {
                self.end(result, family);
            }
        }
    }

    fn end(&mut self, result: StepResult<S>, family: &mut Family<'_, S>) {
        self.ops = &[];
        self.result = result.and(self.trial.release(family));
    }

    fn waits_for_a_fork(&self) -> bool {
        matches!(self.ops, [Op::Fork { .. }, ..])
    }

    fn waits_for_an_exit(&self) -> bool {
        matches!(self.ops, [Op::Exit(_), ..])
    }

    /// Takes note of the fork or exit that it waited for, which went as `result` says.
    fn resume(&mut self, result: StepResult<S>, family: &mut Family<'_, S>) {
        let [op, rest @ ..] = self.ops else {
            return;
        };
        self.ops = rest;
        if result.is_ok() {
            self.trial.witness(op, family.forks);
        }
        if result.is_err() || rest.is_empty() {
            self.end(result, family);
        }
    }
}

/// Says how each of `scripts` went.
pub(super) fn run_together<S: Subject + ?Sized>(
    subject: &mut S,
    scripts: &[Script],
) -> StepResult<S, Vec<StepResult<S>>> {
    let page_size = page_size(subject, Backing::Base)?;
    let mut family = Family::new(subject)?;
    let mut runs = Vec::new();
    for script in scripts {
        runs.push(Run {
            trial: Trial::new(script.step, script.whole, page_size),
            ops: &script.ops,
            result: Ok(()),
        });
    }
    loop {
        for run in &mut runs {
            run.advance(&mut family);
        }
        // Forks come first, so that children exit only once no script has a use for them.
        if runs.iter().any(Run::waits_for_a_fork) {
            let forked = family.fork(FIRST).map(drop);
            for run in runs.iter_mut().filter(|run| run.waits_for_a_fork()) {
                run.resume(forked.clone(), &mut family);
            }
        } else if runs.iter().any(Run::waits_for_an_exit) {
            let exited = family.exit_from(FIRST + 1);
            for run in &mut runs {
                run.resume(exited.clone(), &mut family);
            }
        } else {
            break;
        }
    }
    let ended = family.exit_from(FIRST);
    let results = runs.into_iter().map(|run| run.result.and(ended.clone()));
    Ok(results.collect())
}
