//! A parent and its children, in which one or more steps run side by side.

use alloc::vec;
use alloc::vec::Vec;
use core::iter::Peekable;

use super::steps::Move;
use super::stop::{Operation, Stop, Went, failed};
use super::trial::Trial;
use crate::{Backing, Step, Subject};

pub(super) struct Family<'a, S: Subject + ?Sized> {
    pub(super) subject: &'a mut S,
    pub(super) parent: S::Space,
    pub(super) children: Vec<S::Space>,
}

/// A step that is under way.
struct Running<S: Subject + ?Sized> {
    /// Its place among the results.
    index: usize,
    trial: Trial<S>,
    script: Peekable<vec::IntoIter<Move>>,
}

/// Runs `step` in an address space of its own.
pub(crate) fn run_alone<S: Subject + ?Sized>(subject: &mut S, step: Step) -> Went<S> {
    run_together(subject, &[step]).remove(0)
}

/// Runs `steps` in one address space, each in a mapping of its own, and says how each went.
///
/// They share their forks, so any number of steps takes three. All that was made is released,
/// however they end.
pub(crate) fn run_together<S: Subject + ?Sized>(subject: &mut S, steps: &[Step]) -> Vec<Went<S>> {
    let mut family = match subject.new_space() {
        Ok(parent) => Family {
            subject,
            parent,
            children: Vec::new(),
        },
        Err(error) => return vec![Err(failed(Operation::NewSpace)(error)); steps.len()],
    };
    let mut results = vec![Err(Stop::Nonsense("no end to the step")); steps.len()];
    let mut running = Vec::new();
    for (index, &step) in steps.iter().enumerate() {
        match family.start(index, step) {
            Ok(started) => running.extend(family.advance(started, None, &mut results)),
            Err(stop) => results[index] = Err(stop),
        }
    }
    while !running.is_empty() {
        // Children exit only once no step has a use for them.
        let event = match running
            .iter_mut()
            .any(|r| r.script.peek() == Some(&Move::Fork))
        {
            true => (Move::Fork, family.fork()),
            false => (Move::ChildrenExit, family.end_children()),
        };
        let advance = |step| family.advance(step, Some(&event), &mut results);
        running = running.into_iter().filter_map(advance).collect();
    }
    let ended = family.end_children();
    let ended = ended.and(
        family
            .subject
            .exit(family.parent)
            .map_err(failed(Operation::Exit)),
    );
    results
        .into_iter()
        .map(|went| went.and(ended.clone()))
        .collect()
}

impl<S: Subject + ?Sized> Family<'_, S> {
    pub(super) fn page_size(&self, backing: Backing) -> Went<S, usize> {
        // The limit on ordinary pages bounds what the experiment allocates.
        let limit = if backing == Backing::Base {
            2 << 20
        } else {
            1 << 30
        };
        let size = self.subject.page_size(backing);
        size.filter(|size| size.is_power_of_two() && (64..=limit).contains(size))
            .ok_or(Stop::Nonsense("an impossible page size"))
    }

    fn start(&mut self, index: usize, step: Step) -> Went<S, Running<S>> {
        let page = self.page_size(Backing::Base)?;
        Ok(Running {
            index,
            trial: Trial::new(self, step, page)?,
            script: step.script(page).into_iter().peekable(),
        })
    }

    /// Takes a step past `event`, if it was waiting for that, and on to the next fork or exit.
    /// Returns it unless it has ended, in which case it has its place in `results`.
    fn advance(
        &mut self,
        mut step: Running<S>,
        event: Option<&(Move, Went<S>)>,
        results: &mut [Went<S>],
    ) -> Option<Running<S>> {
        let mut went = Ok(());
        if let Some((event, result)) = event
            && let Some(next) = step.script.next_if_eq(event)
        {
            went = result.clone().and_then(|()| step.trial.make(next, self));
        }
        let is_own = |next: &Move| !matches!(next, Move::Fork | Move::ChildrenExit);
        while went.is_ok()
            && let Some(next) = step.script.next_if(is_own)
        {
            went = step.trial.make(next, self);
        }
        if went.is_ok() && step.script.peek().is_some() {
            return Some(step);
        }
        results[step.index] = went.and(step.trial.release(self));
        None
    }

    fn fork(&mut self) -> Went<S> {
        let child = self.subject.fork(&mut self.parent);
        self.children.push(child.map_err(failed(Operation::Fork))?);
        Ok(())
    }

    fn end_children(&mut self) -> Went<S> {
        let mut went = Ok(());
        for child in self.children.drain(..) {
            went = went.and(self.subject.exit(child).map_err(failed(Operation::Exit)));
        }
        went
    }
}

#[cfg(test)]
#[path = "../../tests/experiment/model.rs"]
mod model;

#[cfg(test)]
mod tests {
    use super::model::{Model, ONLY_CAUGHT_BY};
    use super::*;

    #[test]
    fn steps_that_share_three_forks_still_catch_their_bugs() {
        let mut sound = Model::new(None);
        assert!(
            run_together(&mut sound, Step::ALL)
                .iter()
                .all(Result::is_ok)
        );
        assert_eq!(
            (sound.forks, sound.live_pins, sound.live_spaces()),
            (3, 0, 0)
        );
        for (step, bug) in ONLY_CAUGHT_BY {
            let results = run_together(&mut Model::new(Some(bug)), Step::ALL);
            let (_, went) = Step::ALL
                .iter()
                .zip(results)
                .find(|(s, _)| **s == step)
                .unwrap();
            assert!(matches!(went, Err(Stop::Refuted(_))), "{bug:?}");
        }
        for bug in super::model::CAUGHT_FIRST_BY.map(|(_, bug)| bug) {
            let results = run_together(&mut Model::new(Some(bug)), Step::ALL);
            assert!(results.iter().any(Result::is_err), "{bug:?}");
        }
    }
}
