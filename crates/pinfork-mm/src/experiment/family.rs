//! The address spaces that scripts run in.

use alloc::collections::BTreeMap;

use super::action::Action;
use super::failure::{Failure, StepResult, failed, request};
use super::op::FIRST;
use crate::{Backing, Request, Subject};

/// A first process and its descendants, each under a key that is never used again.
pub(super) struct Family<'a, S: Subject + ?Sized> {
    pub(super) subject: &'a mut S,
    spaces: BTreeMap<usize, S::Space>,
    pub(super) forks: usize,
    /// The space whose fork has been started, and not yet waited for.
    forking: Option<usize>,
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
    pub(super) fn new(subject: &'a mut S) -> StepResult<S, Self> {
        let first = subject.new_space().map_err(failed(Action::NewSpace))?;
        Ok(Self {
            subject,
            spaces: BTreeMap::from([(FIRST, first)]),
            forks: 0,
            forking: None,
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

    /// Has another thread begin the next [`fork`](Self::fork) of `parent`.
    pub(super) fn start_fork(&mut self, parent: usize) -> StepResult<S> {
        let (subject, space) = self.enter(parent);
        request(subject, space, Request::StartFork, Action::Fork)?;
        self.forking = Some(parent);
        Ok(())
    }

    /// Returns the child's key.
    pub(super) fn fork(&mut self, parent: usize) -> StepResult<S, usize> {
        self.forking = None;
        let (subject, parent) = self.enter(parent);
        let child = subject.fork(parent).map_err(failed(Action::Fork))?;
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
            request(
                subject,
                parent,
                Request::LimitMemory { pages },
                Action::LimitMemory,
            )
        };
        limit(self, Some(spare))?;
        let child = self.fork(parent).ok();
        limit(self, None)?;
        Ok(child)
    }

    pub(super) fn exit(&mut self, key: usize) -> StepResult<S> {
        let exited = self.spaces.remove(&key).map(|s| self.subject.exit(s));
        exited.unwrap_or(Ok(())).map_err(failed(Action::Exit))
    }

    /// Ends every space from `key` on, the youngest first, even after one has failed.
    pub(super) fn exit_from(&mut self, key: usize) -> StepResult<S> {
        let mut result = match self.forking {
            Some(parent) => self.fork(parent).map(drop),
            None => Ok(()),
        };
        for key in (key..=self.forks).rev() {
            result = result.and(self.exit(key));
        }
        result
    }
}
