//! Carrying out one script's operations on the subject and on the model, and comparing the two.
//!
//! Only bytes are compared, never frame numbers.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::vec;
use alloc::vec::Vec;
use core::mem;
use core::ops::RangeBounds;

use super::area::{self, end_of};
use super::call::Call;
use super::failure::{Failure, StepResult, failed, request};
use super::family::Family;
use super::model::{Model, View};
use super::op::{FIRST, Layout, Op, Pages};
use crate::{Access, Refutation, Request, Step, Subject};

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
    last_store: Call,
}

struct Held<P> {
    pin: P,
    process: usize,
    access: Access,
    view: View,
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
            last_store: Call::Map,
        }
    }

    /// Carries out `op`, or as much of it as makes sense now.
    pub(super) fn apply(&mut self, op: &Op, family: &mut Family<'_, S>) -> StepResult<S> {
        let result = match op {
            Op::Map(area, layout) => self.map(area, *layout, family),
            Op::Store(pages) => self.store(pages, family),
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
            Op::Replace(pages) => self.replace(pages, family),
            Op::Protect(pages, access) => self.protect(pages, *access, family),
            Op::Remap(pages) => self.remap(pages, family),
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
        area::map(family.enter(key), &mut self.model, area, layout)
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

    fn exit(&mut self, process: usize, family: &mut Family<'_, S>) -> StepResult<S> {
        let Some(&key) = self.keys.get(&process) else {
            return Ok(());
        };
        self.unpin(.., Some(process), family.subject)?;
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
        let Some(mut view) = view.filter(|view| view.is_writable() || access == Access::ReadOnly)
        else {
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
            pin: pin.map_err(failed(Call::Pin))?,
            process: pages.process,
            access,
            view,
        };
        self.pins.insert(number, held);
        Ok(())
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
            result = result.and(subject.unpin(held.pin).map_err(failed(Call::Unpin)));
        }
        result
    }

    fn store(&mut self, pages: &Pages, family: &mut Family<'_, S>) -> StepResult<S> {
        let Some(view) = self.model.view(pages, |_, _| true) else {
            return Ok(());
        };
        let (view, stamp) = (view.only_writable(), self.model.next_stamp());
        let (subject, space) = family.enter(self.keys[&pages.process]);
        self.last_store = match pages.process {
            FIRST => Call::ParentStore,
            _ => Call::ChildStore,
        };
        view.parts(self.whole).iter().try_for_each(|part| {
            let bytes = stamp(part);
            self.model.store(&view, part, &bytes);
            let stored = subject.write(space, view.address(part.start), &bytes);
            stored.map_err(failed(self.last_store))
        })
    }

    fn device_store(&mut self, number: usize, subject: &mut S) -> StepResult<S> {
        let held = self.pins.get_mut(&number);
        let Some(Held { pin, view, .. }) = held.filter(|held| held.access == Access::ReadWrite)
        else {
            return Ok(());
        };
        let stamp = self.model.next_stamp();
        self.last_store = Call::DeviceStore;
        view.parts(self.whole).iter().try_for_each(|part| {
            let bytes = stamp(part);
            self.model.store(view, part, &bytes);
            let stored = subject.device_write(pin, part.start - view.bytes.start, &bytes);
            stored.map_err(failed(Call::DeviceStore))
        })
    }

    fn load(&self, pages: &Pages, family: &mut Family<'_, S>) -> StepResult<S> {
        let Some(view) = self.model.view(pages, |_, _| true) else {
            return Ok(());
        };
        let (subject, space) = family.enter(self.keys[&pages.process]);
        let call = match pages.process {
            FIRST => Call::ParentLoad,
            _ => Call::ChildLoad,
        };
        self.compare(&view, call, |offset, found| {
            subject.read(space, view.address(offset), found)
        })
    }

    fn device_load(&mut self, number: usize, subject: &mut S) -> StepResult<S> {
        let Some(mut held) = self.pins.remove(&number) else {
            return Ok(());
        };
        let result = self.compare(&held.view, Call::DeviceLoad, |offset, found| {
            subject.device_read(&mut held.pin, offset - held.view.bytes.start, found)
        });
        self.pins.insert(number, held);
        result
    }

    /// Has `read` fetch each part of `view`, by its offset in the area.
    fn compare(
        &self,
        view: &View,
        load: Call,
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
            };
            return Err(Failure::Refuted(Box::new(refutation), Vec::new()));
        }
        Ok(())
    }

    fn replace(&mut self, pages: &Pages, family: &mut Family<'_, S>) -> StepResult<S> {
        let Some(view) = self.model.contiguous(pages) else {
            return Ok(());
        };
        let (subject, space) = family.enter(self.keys[&pages.process]);
        let (address, len) = (view.address(view.bytes.start), view.bytes.len());
        let replaced = subject.replace(space, address, len);
        replaced.map_err(failed(Call::Change))?;
        let zeros = self.model.mapping(address, len / self.model.page_size);
        for (page, mut new) in self.model.split(pages, &view).iter_mut().zip(zeros) {
            new.watched = page.watched;
            *page = new;
        }
        Ok(())
    }

    fn protect(&mut self, pages: &Pages, to: Access, family: &mut Family<'_, S>) -> StepResult<S> {
        let Some(view) = self.model.contiguous(pages) else {
            return Ok(());
        };
        let (subject, space) = family.enter(self.keys[&pages.process]);
        let (address, len) = (view.address(view.bytes.start), view.bytes.len());
        request(
            subject,
            space,
            Request::Protect {
                address,
                len,
                access: to,
            },
            Call::Change,
        )?;
        for page in self.model.split(pages, &view) {
            page.writable = to == Access::ReadWrite;
        }
        Ok(())
    }

    fn remap(&mut self, pages: &Pages, family: &mut Family<'_, S>) -> StepResult<S> {
        let Some(view) = self.model.view(pages, |_, next| !next.starts_mapping) else {
            return Ok(());
        };
        let (subject, space) = family.enter(self.keys[&pages.process]);
        let (old, len) = (view.address(view.bytes.start), view.bytes.len());
        let new = request(
            subject,
            space,
            Request::Remap { address: old, len },
            Call::Change,
        )?;
        end_of(new, len, self.model.page_size)?;
        if new == old {
            return Err(Failure::Nonsense(
                "the old address for pages that should move",
            ));
        }
        for page in self.model.split(pages, &view) {
            page.address = page.address - old + new;
        }
        Ok(())
    }
}
