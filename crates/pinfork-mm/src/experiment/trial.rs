//! Carrying out one script's operations on the subject and on the model, and comparing the two.
//!
//! Only bytes are compared, never frame numbers.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::vec;
use alloc::vec::Vec;
use core::mem;
use core::ops::RangeBounds;

use super::action::Action;
use super::failure::{Failure, StepResult, failed, request};
use super::family::Family;
use super::model::{Model, View};
use super::op::{Change, FIRST, Layout, Op, Pages};
use super::{area, changes};
use crate::{Access, Refutation, Request, Step, Storer, Subject};

/// How many bytes a refutation shows.
const SHOWN: usize = 8;
/// What a partial pin takes of its first and last page: on three pages, fewer bytes than two hold.
const PARTIAL: (usize, usize) = (7, 9);

pub(super) struct Trial<S: Subject + ?Sized> {
    step: Step,
    whole: bool,
    model: Model,
    /// The key in the family of each living process.
    keys: BTreeMap<usize, usize>,
    pins: BTreeMap<usize, Held<S::Pin>>,
    /// The operations that had an effect.
    done: Vec<Op>,
    last_store: Action,
}

struct Held<P> {
    pin: P,
    process: usize,
    access: Access,
    view: View,
    /// The process may rightly have left its frames, so nothing is known of their bytes.
    is_adrift: bool,
}

impl<S: Subject + ?Sized> Trial<S> {
    pub(super) fn new(step: Step, whole: bool, page_size: usize) -> Self {
        Self {
            step,
            whole,
            model: Model::new(page_size),
            keys: BTreeMap::from([(FIRST, FIRST)]),
            pins: BTreeMap::new(),
            done: Vec::new(),
            last_store: Action::Map,
        }
    }

    /// Carries out `op`, or as much of it as makes sense now.
    pub(super) fn apply(&mut self, op: &Op, family: &mut Family<'_, S>) -> StepResult<S> {
        let result = match op {
            Op::Map(area, layout) => self.map(area, *layout, family),
            Op::Store(pages) => self.store(pages, None, family),
            Op::StoreBy(pages, storer) => self.store(pages, Some(*storer), family),
            Op::FailingPin(pages) => self.failing_pin(pages, family),
            Op::Load(pages) => self.load(pages, family),
            Op::Pin {
                pin,
                pages,
                access,
                partial,
            } => self.pin(*pin, pages, *access, *partial, family),
            Op::Unpin(pin) => self.unpin(*pin..=*pin, None, family.subject),
            Op::DeviceStore(pin) => self.device_store(*pin, family.subject),
            Op::DeviceLoad(pin) => self.device_load(*pin, family.subject),
            Op::Fork { parent, spare, .. } => return self.fork(op, *parent, *spare, family),
            Op::Exit(process) => self.exit(*process, family),
            Op::ExitLeavingPins(process) => self.end(*process, family),
            Op::StartFork(process) => self.start_fork(*process, family),
            Op::Change(pages, change) => self.change(pages, *change, family),
            Op::MapDevice(process) => self.map_device(*process, family),
        };
        if matches!(result, Ok(()) | Err(Failure::Refuted(..))) {
            self.done.push(op.clone());
        }
        result.map_err(|failure| match failure {
            Failure::Refuted(found, _) => Failure::Refuted(found, mem::take(&mut self.done)),
            other => other,
        })
    }

    /// Takes note of a fork or an exit that the family has carried out. A child has `key` there.
    pub(super) fn witness(&mut self, op: &Op, key: usize) {
        match *op {
            Op::Fork { parent, child, .. } => {
                self.keys.insert(child, key);
                self.model.fork(parent, child);
            }
            Op::Exit(process) => self.forget(process),
            _ => {}
        }
        self.done.push(op.clone());
    }

    /// Releases every pin.
    pub(super) fn release(&mut self, family: &mut Family<'_, S>) -> StepResult<S> {
        self.unpin(.., None, family.subject)
    }

    fn map(&mut self, area: &Pages, layout: Layout, family: &mut Family<'_, S>) -> StepResult<S> {
        let Some(&key) = self.keys.get(&area.process) else {
            return Ok(());
        };
        let (subject, space) = family.enter(key);
        area::map(subject, space, &mut self.model, area, layout)
    }

    fn fork(
        &mut self,
        op: &Op,
        parent: usize,
        spare: Option<usize>,
        family: &mut Family<'_, S>,
    ) -> StepResult<S> {
        let child = match (self.keys.get(&parent), spare) {
            (None, _) => return Ok(()),
            (Some(&key), None) => Some(family.fork(key)?),
            (Some(&key), Some(spare)) => family.fork_short_of_memory(key, spare)?,
        };
        match child {
            Some(key) => self.witness(op, key),
            None => self.done.push(op.clone()),
        }
        Ok(())
    }

    fn start_fork(&mut self, process: usize, family: &mut Family<'_, S>) -> StepResult<S> {
        if let Some(&key) = self.keys.get(&process) {
            family.start_fork(key)?;
            self.model.start_fork();
        }
        Ok(())
    }

    fn exit(&mut self, process: usize, family: &mut Family<'_, S>) -> StepResult<S> {
        self.unpin(.., Some(process), family.subject)?;
        self.end(process, family)
    }

    /// Ends a process, whatever pins it holds.
    fn end(&mut self, process: usize, family: &mut Family<'_, S>) -> StepResult<S> {
        let Some(&key) = self.keys.get(&process) else {
            return Ok(());
        };
        self.forget(process);
        family.exit(key)
    }

    fn forget(&mut self, process: usize) {
        self.keys.remove(&process);
        self.model.exit(process);
    }

    fn pin(
        &mut self,
        number: usize,
        pages: &Pages,
        access: Access,
        partial: bool,
        family: &mut Family<'_, S>,
    ) -> StepResult<S> {
        let view = self.model.contiguous(pages);
        let Some(mut view) = view.filter(|view| view.allows(access)) else {
            return Ok(());
        };
        if partial {
            let (page, bytes) = (self.model.page_size, &view.bytes);
            let start = bytes.start + page - PARTIAL.0;
            view.bytes = start..(bytes.end - page + PARTIAL.1).max(start + 1);
        }
        let (subject, space) = family.enter(self.keys[&pages.process]);
        let address = view.address(view.bytes.start);
        let pin = subject.pin(space, address, view.bytes.len(), access);
        let held = Held {
            pin: pin.map_err(failed(Action::Pin))?,
            process: pages.process,
            access,
            view,
            is_adrift: false,
        };
        self.pins.insert(number, held);
        Ok(())
    }

    fn failing_pin(&mut self, pages: &Pages, family: &mut Family<'_, S>) -> StepResult<S> {
        let view = self.model.side_by_side(pages);
        let Some(view) = view.filter(|view| !view.allows(Access::ReadWrite)) else {
            return Ok(());
        };
        let (subject, space) = family.enter(self.keys[&pages.process]);
        let address = view.address(view.bytes.start);
        // A later mapping may have filled the hole. Either way, what counts is the state it leaves.
        match subject.pin(space, address, view.bytes.len(), Access::ReadWrite) {
            Ok(pin) => subject.unpin(pin).map_err(failed(Action::Unpin)),
            Err(_) => Ok(()),
        }
    }

    /// Releases the pins among `numbers`, of one process or of all, even after one has failed.
    fn unpin(
        &mut self,
        numbers: impl RangeBounds<usize>,
        of: Option<usize>,
        subject: &mut S,
    ) -> StepResult<S> {
        let is_chosen = |_: &_, held: &mut Held<_>| of.is_none_or(|p| p == held.process);
        let mut result = Ok(());
        for (_, held) in self.pins.extract_if(numbers, is_chosen) {
            result = result.and(subject.unpin(held.pin).map_err(failed(Action::Unpin)));
        }
        result
    }

    /// With no `storer`, the process's own CPU stores.
    fn store(
        &mut self,
        pages: &Pages,
        storer: Option<Storer>,
        family: &mut Family<'_, S>,
    ) -> StepResult<S> {
        let Some(view) = self.model.view(pages) else {
            return Ok(());
        };
        let view = view.only_allowing(Access::ReadWrite);
        let stamp = self.model.next_stamp();
        let (subject, space) = family.enter(self.keys[&pages.process]);
        let call = match pages.process {
            FIRST => Action::ParentStore,
            _ => Action::ChildStore,
        };
        for part in view.parts(self.whole) {
            let (address, bytes) = (view.address(part.start), &stamp(&part));
            if let Some(by) = storer {
                request(subject, space, Request::Store { address, bytes, by }, call)?;
            } else {
                subject.write(space, address, bytes).map_err(failed(call))?;
            }
            self.model.store(&view, &part, bytes);
            self.last_store = call;
        }
        Ok(())
    }

    fn device_store(&mut self, number: usize, subject: &mut S) -> StepResult<S> {
        let held = self.pins.get_mut(&number);
        let Some(Held { pin, view, .. }) =
            held.filter(|held| held.access == Access::ReadWrite && !held.is_adrift)
        else {
            return Ok(());
        };
        let stamp = self.model.next_stamp();
        self.last_store = Action::DeviceStore;
        view.parts(self.whole).iter().try_for_each(|part| {
            let bytes = stamp(part);
            self.model.store(view, part, &bytes);
            let stored = subject.device_write(pin, part.start - view.bytes.start, &bytes);
            stored.map_err(failed(Action::DeviceStore))
        })
    }

    fn load(&self, pages: &Pages, family: &mut Family<'_, S>) -> StepResult<S> {
        let Some(view) = self.model.view(pages) else {
            return Ok(());
        };
        let view = view.only_allowing(Access::ReadOnly);
        let (subject, space) = family.enter(self.keys[&pages.process]);
        let call = match pages.process {
            FIRST => Action::ParentLoad,
            _ => Action::ChildLoad,
        };
        self.compare(&view, call, |offset, found| {
            subject.read(space, view.address(offset), found)
        })
    }

    fn device_load(&mut self, number: usize, subject: &mut S) -> StepResult<S> {
        let Some((_, mut held)) = self
            .pins
            .extract_if(number..=number, |_, held| !held.is_adrift)
            .next()
        else {
            return Ok(());
        };
        let result = self.compare(&held.view, Action::DeviceLoad, |offset, found| {
            subject.device_read(&mut held.pin, offset - held.view.bytes.start, found)
        });
        self.pins.insert(number, held);
        result
    }

    /// Has `read` fetch each part of `view`, by its offset in the area.
    fn compare(
        &self,
        view: &View,
        load: Action,
        mut read: impl FnMut(usize, &mut [u8]) -> Result<(), S::Error>,
    ) -> StepResult<S> {
        for part in view.parts(self.whole) {
            let expected = self.model.load(view, &part);
            // No store writes this byte, so a read that does nothing cannot pass.
            let mut found = vec![u8::MAX; part.len()];
            read(part.start, &mut found).map_err(failed(load))?;
            if found == expected {
                continue;
            }
            let first = (found.iter().zip(&expected)).take_while(|(a, b)| a == b);
            let first = first.count();
            let shown = first..part.len().min(first + SHOWN);
            let refutation = Refutation {
                step: self.step,
                load,
                after: self.last_store,
                offset: part.start + first,
                expected: expected[shown.clone()].to_vec(),
                found: found[shown].to_vec(),
                sequence: Vec::new(),
                has_fork: self.done.iter().any(Op::is_fork),
            };
            return Err(Failure::Refuted(Box::new(refutation), Vec::new()));
        }
        Ok(())
    }

    fn map_device(&mut self, process: usize, family: &mut Family<'_, S>) -> StepResult<S> {
        let Some(&key) = self.keys.get(&process) else {
            return Ok(());
        };
        let (subject, space) = family.enter(key);
        let len = self.model.page_size;
        request(subject, space, Request::MapDevice { len }, Action::Map).map(drop)
    }

    fn change(
        &mut self,
        pages: &Pages,
        change: Change,
        family: &mut Family<'_, S>,
    ) -> StepResult<S> {
        let Some(&key) = self.keys.get(&pages.process) else {
            return Ok(());
        };
        let (subject, space) = family.enter(key);
        let changed = changes::apply(subject, space, &mut self.model, pages, change)?;
        if let (Change::FreeLazily, Some(view)) = (change, changed) {
            let start = pages.range.start;
            self.store(&pages.part(start..start + view.pages().len()), None, family)?;
            self.find_pins_adrift(&view, family.subject)?;
        }
        Ok(())
    }

    /// A kernel may have dropped the `freed` pages, or kept them. A pin that has seen the store
    /// since is on pages that were kept, and must hold from here on.
    fn find_pins_adrift(&mut self, freed: &View, subject: &mut S) -> StepResult<S> {
        let on_them = self
            .pins
            .iter()
            .filter(|(_, held)| held.view.shares_a_frame_with(freed));
        let numbers: Vec<usize> = on_them.map(|(&number, _)| number).collect();
        for number in numbers {
            match self.device_load(number, subject) {
                Err(Failure::Refuted(..)) => {
                    self.pins
                        .entry(number)
                        .and_modify(|held| held.is_adrift = true);
                }
                loaded => loaded?,
            }
        }
        Ok(())
    }
}
