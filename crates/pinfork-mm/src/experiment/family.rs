//! The address spaces that scripts run in: one script alone, or several side by side.

use alloc::collections::BTreeMap;
use alloc::vec;
use alloc::vec::Vec;

use super::failure::{Call, Failure, StepResult, failed, graver, implemented};
use super::op::{FIRST, Op};
use super::trial::Trial;
use crate::{Backing, Feature, Step, Subject};

/// A first process and its descendants, each under a key that is never used again.
pub(super) struct Family<'a, S: Subject + ?Sized> {
    pub(super) subject: &'a mut S,
    spaces: BTreeMap<usize, S::Space>,
    forks: usize,
}

/// A step and the operations of one of its scripts.
pub(crate) struct Script {
    pub(super) step: Step,
    pub(super) ops: Vec<Op>,
    /// Loads and stores take whole pages, and not just their edges: more bytes, in fewer calls.
    pub(super) whole: bool,
}

/// Runs `script` in a family of its own, and releases all that it made, however it ends.
pub(super) fn run_alone<S: Subject + ?Sized>(subject: &mut S, script: &Script) -> StepResult<S> {
    let mut trial = Trial::new(script, page_size(subject, Backing::Base)?);
    let mut family = Family::new(subject)?;
    let mut result = Ok(());
    for op in &script.ops {
        match trial.apply(op, &mut family) {
            Ok(()) => {}
            // The short step for that method reports it.
            Err(Failure::Missing(..)) if script.step.is_long() => {}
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
        .map(|(script, result)| (Trial::new(script, page_size), &script.ops[..], result))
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

pub(super) fn page_size<S: Subject + ?Sized>(
    subject: &S,
    backing: Backing,
) -> StepResult<S, usize> {
    // The limit on ordinary pages bounds what the experiment allocates.
    let limit = match backing {
        Backing::Base => 2 << 20,
        _ => 1 << 30,
    };
    let size = subject.page_size(backing);
    size.filter(|size| size.is_power_of_two() && (64..=limit).contains(size))
        .ok_or(Failure::Nonsense("an impossible page size"))
}

impl<'a, S: Subject + ?Sized> Family<'a, S> {
    fn new(subject: &'a mut S) -> StepResult<S, Self> {
        let first = subject.new_space().map_err(failed(Call::NewSpace))?;
        Ok(Self {
            subject,
            spaces: BTreeMap::from([(FIRST, first)]),
            forks: 0,
        })
    }

    /// The subject and one of its living spaces.
    pub(super) fn enter(&mut self, key: usize) -> (&mut S, &mut S::Space) {
        let space = self.spaces.get_mut(&key);
        (
            self.subject,
            space.expect("a trial forgets what has exited"),
        )
    }

    /// Returns the child's key.
    pub(super) fn fork(&mut self, parent: usize) -> StepResult<S, usize> {
        let (subject, parent) = self.enter(parent);
        let child = subject.fork(parent).map_err(failed(Call::Fork))?;
        self.forks += 1;
        self.spaces.insert(self.forks, child);
        Ok(self.forks)
    }

    /// Forks with memory for only `spare` pages. `None` if the fork failed, as it may.
    pub(super) fn fork_short_of_memory(
        &mut self,
        parent: usize,
        spare: usize,
    ) -> StepResult<S, Option<usize>> {
        let limit = |family: &mut Self, pages| {
            let (subject, parent) = family.enter(parent);
            let (limited, feature) = (subject.limit_memory(parent, pages), Feature::MemoryLimit);
            implemented(limited, Call::LimitMemory, "limit_memory", Some(feature))
        };
        limit(self, Some(spare))?;
        let child = self.fork(parent).ok();
        limit(self, None)?;
        Ok(child)
    }

    pub(super) fn exit(&mut self, key: usize) -> StepResult<S> {
        let exited = self.spaces.remove(&key).map(|s| self.subject.exit(s));
        exited.unwrap_or(Ok(())).map_err(failed(Call::Exit))
    }

    /// Ends every space from `key` on, the youngest first, even after one has failed.
    fn exit_from(&mut self, key: usize) -> StepResult<S> {
        let mut result = Ok(());
        for key in (key..=self.forks).rev() {
            result = result.and(self.exit(key));
        }
        result
    }
}
