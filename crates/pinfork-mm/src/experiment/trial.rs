//! One step's apparatus: a parent, its children, its pins, and what each of them should read.
//!
//! Only bytes are compared, never frame numbers, and no two stores write the same bytes.

use alloc::vec;
use alloc::vec::Vec;
use core::fmt;
use core::ops::Range;

use crate::{Access, Backing, Refutation, Step, Subject};

/// How many ordinary pages a step works on.
const PAGES: usize = 3;
/// The largest ordinary page. It bounds what the experiment allocates.
const MAX_PAGE: usize = 2 << 20;
/// How many bytes a refutation shows.
const SHOWN: usize = 8;

/// A call to the subject.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operation {
    NewSpace,
    Map,
    Pin,
    Unpin,
    Fork,
    Exit,
    ParentStore,
    DeviceStore,
    ChildStore,
    ParentLoad,
    DeviceLoad,
    ChildLoad,
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NewSpace => "making a space",
            Self::Map => "mapping",
            Self::Pin => "pinning",
            Self::Unpin => "unpinning",
            Self::Fork => "forking",
            Self::Exit => "an exit",
            Self::ParentStore => "the parent's store",
            Self::DeviceStore => "the device's store",
            Self::ChildStore => "a child's store",
            Self::ParentLoad => "the parent's load",
            Self::DeviceLoad => "the device's load",
            Self::ChildLoad => "a child's load",
        })
    }
}

/// Why a step ended early.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Stop<E> {
    #[error("{0}")]
    Refuted(Refutation),
    #[error("{0} failed: {1}")]
    Failed(Operation, E),
    #[error("the subject gave {0}")]
    Nonsense(&'static str),
}

pub(super) type Went<S, T = ()> = Result<T, Stop<<S as Subject>::Error>>;

/// An address space, and the bytes that it should hold.
struct Process<S: Subject + ?Sized> {
    space: S::Space,
    expected: Vec<u8>,
}

/// A pin, and the offsets that it covers.
struct Pinned<S: Subject + ?Sized> {
    pin: S::Pin,
    range: Range<usize>,
}

pub(super) struct Trial<'a, S: Subject + ?Sized> {
    subject: &'a mut S,
    step: Step,
    /// The size of an ordinary page.
    pub(super) page: usize,
    /// The address of offset 0.
    start: u64,
    parent: Process<S>,
    children: Vec<Process<S>>,
    pins: Vec<Pinned<S>>,
    stores: u8,
}

impl<'a, S: Subject + ?Sized> Trial<'a, S> {
    /// Runs `script` in a new address space, and releases all that it made however it ends.
    pub(super) fn run(
        subject: &'a mut S,
        step: Step,
        script: impl FnOnce(&mut Self) -> Went<S>,
    ) -> Went<S> {
        let size = |backing| {
            let size = subject.page_size(backing);
            size.filter(|size| size.is_power_of_two() && (64..=1 << 30).contains(size))
                .ok_or(Stop::Nonsense("an impossible page size"))
        };
        let (page, backing_page) = (size(Backing::Base)?, size(step.backing())?);
        if page > MAX_PAGE {
            return Err(Stop::Nonsense("an impossible page size"));
        }
        let space = subject.new_space().map_err(failed(Operation::NewSpace))?;
        let expected = vec![0; PAGES * page];
        let mut trial = Self {
            subject,
            step,
            page,
            start: 0,
            parent: Process { space, expected },
            children: Vec::new(),
            pins: Vec::new(),
            stores: 0,
        };
        let went = trial.map(backing_page).and_then(|()| script(&mut trial));
        went.and(trial.release())
    }

    fn map(&mut self, backing_page: usize) -> Went<S> {
        let used = self.all().end;
        let len = used.next_multiple_of(backing_page);
        let address = (self.subject)
            .map(&mut self.parent.space, len, self.step.backing())
            .map_err(failed(Operation::Map))?;
        if !address.is_multiple_of(backing_page as u64) || address.checked_add(len as u64).is_none()
        {
            return Err(Stop::Nonsense("an impossible address"));
        }
        // The end of a huge page, since a fork that looks only at its head would miss a pin there.
        self.start = address + (len - used) as u64;
        Ok(())
    }

    fn release(self) -> Went<S> {
        let mut went = Ok(());
        for Pinned { pin, .. } in self.pins {
            went = went.and(self.subject.unpin(pin).map_err(failed(Operation::Unpin)));
        }
        for Process { space, .. } in self.children.into_iter().chain([self.parent]) {
            went = went.and(self.subject.exit(space).map_err(failed(Operation::Exit)));
        }
        went
    }

    /// Every offset.
    pub(super) fn all(&self) -> Range<usize> {
        0..PAGES * self.page
    }

    pub(super) fn pin(&mut self, range: Range<usize>, access: Access) -> Went<S> {
        let address = self.start + range.start as u64;
        let pin = (self.subject)
            .pin(&mut self.parent.space, address, range.len(), access)
            .map_err(failed(Operation::Pin))?;
        self.pins.push(Pinned { pin, range });
        Ok(())
    }

    pub(super) fn unpin_oldest(&mut self) -> Went<S> {
        let Pinned { pin, .. } = self.pins.remove(0);
        self.subject.unpin(pin).map_err(failed(Operation::Unpin))
    }

    pub(super) fn fork(&mut self) -> Went<S> {
        let space = self.subject.fork(&mut self.parent.space);
        self.children.push(Process {
            space: space.map_err(failed(Operation::Fork))?,
            expected: self.parent.expected.clone(),
        });
        Ok(())
    }

    pub(super) fn oldest_child_exits(&mut self) -> Went<S> {
        let Process { space, .. } = self.children.remove(0);
        self.subject.exit(space).map_err(failed(Operation::Exit))
    }

    /// The parent stores to `range`. Nothing is checked yet.
    pub(super) fn fill(&mut self, range: Range<usize>) -> Went<S> {
        let address = self.start + range.start as u64;
        let bytes = stamp(&mut self.stores, &mut self.parent.expected, range);
        (self.subject.write(&mut self.parent.space, address, bytes))
            .map_err(failed(Operation::ParentStore))
    }

    /// The parent stores everywhere, and the device must see it through every pin.
    pub(super) fn parent_writes(&mut self) -> Went<S> {
        self.fill(self.all())?;
        self.check_device(Operation::ParentStore)
    }

    /// The device stores through each pin, and the parent must see it.
    pub(super) fn device_writes(&mut self) -> Went<S> {
        for Pinned { pin, range } in &mut self.pins {
            let bytes = stamp(&mut self.stores, &mut self.parent.expected, range.clone());
            (self.subject.device_write(pin, 0, bytes)).map_err(failed(Operation::DeviceStore))?;
        }
        self.check_parent(Operation::DeviceStore)
    }

    /// Each child stores to `range`, and neither the device nor the parent may see it.
    pub(super) fn children_write(&mut self, range: Range<usize>) -> Went<S> {
        let address = self.start + range.start as u64;
        for Process { space, expected } in &mut self.children {
            let bytes = stamp(&mut self.stores, expected, range.clone());
            (self.subject.write(space, address, bytes)).map_err(failed(Operation::ChildStore))?;
        }
        self.check_device(Operation::ChildStore)?;
        self.check_parent(Operation::ChildStore)
    }

    fn check_device(&mut self, after: Operation) -> Went<S> {
        for Pinned { pin, range } in &mut self.pins {
            let look = Look::new(self.step, Operation::DeviceLoad, after);
            look.compare(&self.parent.expected, range.clone(), |found| {
                self.subject.device_read(pin, 0, found)
            })?;
        }
        Ok(())
    }

    fn check_parent(&mut self, after: Operation) -> Went<S> {
        let Process { space, expected } = &mut self.parent;
        Look::new(self.step, Operation::ParentLoad, after).compare(
            expected,
            0..expected.len(),
            |found| self.subject.read(space, self.start, found),
        )
    }

    /// Each child must still hold what the parent held when it forked.
    pub(super) fn check_children(&mut self, after: Operation) -> Went<S> {
        for Process { space, expected } in &mut self.children {
            Look::new(self.step, Operation::ChildLoad, after).compare(
                expected,
                0..expected.len(),
                |found| self.subject.read(space, self.start, found),
            )?;
        }
        Ok(())
    }
}

/// Which load is checked, and what came before it.
struct Look {
    step: Step,
    load: Operation,
    after: Operation,
}

impl Look {
    fn new(step: Step, load: Operation, after: Operation) -> Self {
        Self { step, load, after }
    }

    fn compare<E>(
        self,
        expected: &[u8],
        range: Range<usize>,
        read: impl FnOnce(&mut [u8]) -> Result<(), E>,
    ) -> Result<(), Stop<E>> {
        let expected = &expected[range.clone()];
        // No stamp is all zeros, so a read that does nothing cannot pass.
        let mut found = vec![0; expected.len()];
        read(&mut found).map_err(failed(self.load))?;
        if found == expected {
            return Ok(());
        }
        let first = (found.iter().zip(expected))
            .take_while(|(a, b)| a == b)
            .count();
        let shown = first..expected.len().min(first + SHOWN);
        Err(Stop::Refuted(Refutation {
            step: self.step,
            load: self.load,
            after: self.after,
            offset: range.start + first,
            expected: expected[shown.clone()].to_vec(),
            found: found[shown].to_vec(),
        }))
    }
}

fn failed<E>(operation: Operation) -> impl FnOnce(E) -> Stop<E> {
    move |error| Stop::Failed(operation, error)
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
