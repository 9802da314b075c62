//! One step's mapping and pins, and what the parent, its children and the device should read there.
//!
//! Only bytes are compared, never frame numbers, and no two stores write the same bytes.

use alloc::vec;
use alloc::vec::Vec;
use core::ops::Range;

use super::family::Family;
use super::steps::{Move, PAGES};
use super::stop::{Operation, Stop, Went, failed};
use crate::{Refutation, Step, Subject};

/// How many bytes a refutation shows.
const SHOWN: usize = 8;

pub(super) struct Trial<S: Subject + ?Sized> {
    step: Step,
    /// The address of offset 0.
    start: u64,
    /// What the parent, and so the device, should read.
    expected: Vec<u8>,
    /// The number of each child that was forked for this trial, and what it should read.
    children: Vec<(usize, Vec<u8>)>,
    /// Each pin, and the offsets that it covers.
    pins: Vec<(S::Pin, Range<usize>)>,
    stores: u8,
}

impl<S: Subject + ?Sized> Trial<S> {
    /// Maps memory for `step`, in which an ordinary page has `page` bytes.
    pub(super) fn new(family: &mut Family<'_, S>, step: Step, page: usize) -> Went<S, Self> {
        let used = PAGES * page;
        let backing_page = family.page_size(step.backing())?;
        let len = used.next_multiple_of(backing_page);
        let address = family.subject.map(&mut family.parent, len, step.backing());
        let address = address.map_err(failed(Operation::Map))?;
        let end = address.checked_add(len as u64);
        let end = end.filter(|end| end.is_multiple_of(backing_page as u64));
        Ok(Self {
            step,
            // The end of a huge page, since a fork that looks only at its head would miss a pin there.
            start: end.ok_or(Stop::Nonsense("an impossible address"))? - used as u64,
            expected: vec![0; used],
            children: Vec::new(),
            pins: Vec::new(),
            stores: 0,
        })
    }

    /// Makes a move. For a fork or an exit, `family` has just carried it out.
    pub(super) fn make(&mut self, next: Move, family: &mut Family<'_, S>) -> Went<S> {
        let all = 0..self.expected.len();
        match next {
            Move::Fill(range) => self.parent_stores(range, family)?,
            Move::Pin(range) => {
                let (address, access) = (self.start + range.start as u64, self.step.access());
                let pin = family
                    .subject
                    .pin(&mut family.parent, address, range.len(), access);
                self.pins
                    .push((pin.map_err(failed(Operation::Pin))?, range));
            }
            Move::UnpinOldest => {
                let (pin, _) = self.pins.remove(0);
                family
                    .subject
                    .unpin(pin)
                    .map_err(failed(Operation::Unpin))?;
            }
            Move::Fork => (self.children).push((family.children.len() - 1, self.expected.clone())),
            Move::ChildrenExit => self.children.clear(),
            Move::ParentWrites => {
                self.parent_stores(all, family)?;
                self.check_device(Operation::ParentStore, family)?;
                self.check_children(Operation::ParentStore, family)?;
            }
            Move::DeviceWrites => {
                for (pin, range) in &mut self.pins {
                    let bytes = stamp(&mut self.stores, &mut self.expected, range.clone());
                    let stored = family.subject.device_write(pin, 0, bytes);
                    stored.map_err(failed(Operation::DeviceStore))?;
                }
                self.check_parent(Operation::DeviceStore, family)?;
            }
            Move::CheckChildren => self.check_children(Operation::DeviceStore, family)?,
            Move::ChildrenWrite(range) => {
                let address = self.start + range.start as u64;
                for (child, expected) in &mut self.children {
                    let bytes = stamp(&mut self.stores, expected, range.clone());
                    let stored = family
                        .subject
                        .write(&mut family.children[*child], address, bytes);
                    stored.map_err(failed(Operation::ChildStore))?;
                }
                self.check_device(Operation::ChildStore, family)?;
                self.check_parent(Operation::ChildStore, family)?;
            }
        }
        Ok(())
    }

    /// Releases every pin, even after one has failed.
    pub(super) fn release(self, family: &mut Family<'_, S>) -> Went<S> {
        let mut went = Ok(());
        for (pin, _) in self.pins {
            went = went.and(family.subject.unpin(pin).map_err(failed(Operation::Unpin)));
        }
        went
    }

    fn parent_stores(&mut self, range: Range<usize>, family: &mut Family<'_, S>) -> Went<S> {
        let address = self.start + range.start as u64;
        let bytes = stamp(&mut self.stores, &mut self.expected, range);
        let stored = family.subject.write(&mut family.parent, address, bytes);
        stored.map_err(failed(Operation::ParentStore))
    }

    fn check_device(&mut self, after: Operation, family: &mut Family<'_, S>) -> Went<S> {
        let look = Look(self.step, Operation::DeviceLoad, after);
        self.pins.iter_mut().try_for_each(|(pin, range)| {
            look.compare(&self.expected, range.clone(), |found| {
                family.subject.device_read(pin, 0, found)
            })
        })
    }

    fn check_parent(&self, after: Operation, family: &mut Family<'_, S>) -> Went<S> {
        let look = Look(self.step, Operation::ParentLoad, after);
        look.compare(&self.expected, 0..self.expected.len(), |found| {
            family.subject.read(&mut family.parent, self.start, found)
        })
    }

    fn check_children(&self, after: Operation, family: &mut Family<'_, S>) -> Went<S> {
        let look = Look(self.step, Operation::ChildLoad, after);
        self.children.iter().try_for_each(|(child, expected)| {
            look.compare(expected, 0..expected.len(), |found| {
                family
                    .subject
                    .read(&mut family.children[*child], self.start, found)
            })
        })
    }
}

/// A step, the load that it checks, and the store that came before.
#[derive(Clone, Copy)]
struct Look(Step, Operation, Operation);

impl Look {
    fn compare<E>(
        self,
        expected: &[u8],
        range: Range<usize>,
        read: impl FnOnce(&mut [u8]) -> Result<(), E>,
    ) -> Result<(), Stop<E>> {
        let Self(step, load, after) = self;
        let expected = &expected[range.clone()];
        // No stamp has a zero in it, so a read that does nothing cannot pass.
        let mut found = vec![0; expected.len()];
        read(&mut found).map_err(failed(load))?;
        if found == expected {
            return Ok(());
        }
        let first = found
            .iter()
            .zip(expected)
            .take_while(|(a, b)| a == b)
            .count();
        let shown = first..expected.len().min(first + SHOWN);
        Err(Stop::Refuted(Refutation {
            step,
            load,
            after,
            offset: range.start + first,
            expected: expected[shown.clone()].to_vec(),
            found: found[shown].to_vec(),
        }))
    }
}

/// Puts new bytes in `range` of `memory` and returns them.
///
/// Each byte differs from what any earlier store put at its offset, and is not 0. The period is a
/// prime, so that neighbouring pages differ too.
fn stamp<'m>(stores: &mut u8, memory: &'m mut [u8], range: Range<usize>) -> &'m [u8] {
    const PERIOD: u8 = 251;
    *stores += 1;
    let mut period: Vec<u8> = (1..=PERIOD).collect();
    period.rotate_left((range.start + 16 * usize::from(*stores)) % usize::from(PERIOD));
    for chunk in memory[range.clone()].chunks_mut(period.len()) {
        chunk.copy_from_slice(&period[..chunk.len()]);
    }
    &memory[range]
}
