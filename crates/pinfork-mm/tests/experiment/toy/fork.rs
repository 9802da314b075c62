//! The toy's fork.

use std::collections::BTreeSet;

use super::faults::Fault;
use super::slips::{Slip, facts_about};
use super::{Bytes, Kind, PAGE, Page, Process, Result, Toy};

/// A fork that another thread has begun.
pub(super) enum Started {
    /// It holds its lock throughout, so it is over before anything else happens.
    Done(Result<usize>),
    /// It has found these pages pinned, and has let go of its lock.
    Planned(Vec<usize>),
}

impl Toy {
    pub(super) fn start_fork(&mut self, id: usize) {
        let pinned = self.plan_fork(id);
        self.started_fork = Some(if self.has(Fault::PinGetsInDuringAFork) {
            Started::Planned(pinned)
        } else {
            Started::Done(self.copy_process(id, &pinned))
        });
    }

    pub(super) fn finish_fork(&mut self, id: usize, started: Started) -> Result<usize> {
        match started {
            Started::Done(child) => child,
            Started::Planned(pinned) => self.copy_process(id, &pinned),
        }
    }

    /// Returns the pages that the child is to get copies of.
    pub(super) fn plan_fork(&mut self, id: usize) -> Vec<usize> {
        self.forks += 1;
        let lists_again = self.has(Fault::PinsAreListedWhenTheirNumberChanges);
        let parent = self.process(id);
        let listed = parent.listed.as_ref().map_or(0, Vec::len);
        if listed == 0 || lists_again && listed != parent.records.len() {
            parent.listed = Some(parent.records.clone());
        }
        let mut pinned = self.seen_as_pinned(&self.processes[&id]);
        pinned.retain(|&number| {
            let page = *self.page(id, number);
            if page.kind == Kind::SharedFile {
                return self.has(Fault::ForkCopiesSharedFiles);
            }
            let facts =
                facts_about(&self.processes[&id], &page).and(self.frames[page.frame].pin_facts);
            page.is_inherited && !self.slips(Slip::ForkShares, facts)
        });
        pinned
    }

    pub(super) fn copy_process(&mut self, id: usize, pinned: &[usize]) -> Result<usize> {
        let spare = self.spare.unwrap_or(usize::MAX);
        if pinned.len() > spare && !self.has(Fault::NoMemoryMeansSharing) {
            if self.has(Fault::FailedForkLeavesCopyOnWrite) {
                self.share(id, pinned[spare]);
            }
            return Err("out of memory");
        }
        let copied: BTreeSet<usize> = pinned.iter().copied().take(spare).collect();
        let mut child = Process {
            generation: self.process(id).generation + 1,
            has_device: self.process(id).has_device,
            parent: Some(id),
            ..Process::default()
        };
        for (number, page) in self.process(id).pages.clone().into_iter().enumerate() {
            let inherited = page.filter(|page| page.is_inherited).map(|page| {
                if copied.contains(&number) {
                    child.parents_pins.push(page.frame);
                    self.inherit_pinned(id, number, page)
                } else {
                    self.inherit_unpinned(id, number, page)
                }
            });
            child.pages.push(inherited);
        }
        self.process(id).forks += 1;
        Ok(self.add_process(child))
    }

    fn inherit_unpinned(&mut self, id: usize, number: usize, page: Page) -> Page {
        match self.fault {
            Some(Fault::ForkSharesEverything | Fault::ForkSharesUnpinnedPages) => page,
            _ if page.kind == Kind::SharedFile => page,
            _ => self.share(id, number),
        }
    }

    fn inherit_pinned(&mut self, id: usize, number: usize, page: Page) -> Page {
        let device_may_store = self.frames[page.frame].writable_pins > 0;
        match self.fault {
            Some(Fault::ForkSharesEverything) => page,
            Some(Fault::CopyWaitsForTheDevice) if device_may_store => Page {
                is_owed: true,
                ..self.share(id, number)
            },
            Some(Fault::ChildSharesUntilTheParentStores | Fault::ChildsStoreMakesNoCopy)
                if device_may_store =>
            {
                Page {
                    is_owed: true,
                    ..page
                }
            }
            _ => {
                let bytes = self.bytes_for_child(id, number, page.frame);
                Page {
                    frame: self.add_frame(bytes),
                    copy_on_write: false,
                    ..page
                }
            }
        }
    }

    /// Makes a page copy-on-write, and returns it for the child.
    fn share(&mut self, id: usize, number: usize) -> Page {
        self.page(id, number).copy_on_write = true;
        let page = *self.page(id, number);
        self.frames[page.frame].sharers += 1;
        page
    }

    fn bytes_for_child(&mut self, id: usize, number: usize, frame: usize) -> Bytes {
        let (parent, frame) = (&self.processes[&id], &mut self.frames[frame]);
        let bytes = frame.bytes.clone();
        match self.fault {
            Some(Fault::ForkGivesTheChildZeros) => None,
            Some(Fault::ChildGetsZerosUnlessTheCpuStored) if !frame.is_dirty => None,
            Some(Fault::CopiesAreReused) if parent.exits > 0 => {
                Some(frame.old_copy.get_or_insert(bytes?).clone())
            }
            Some(Fault::ChildGetsOnlyThePinnedBytes) if parent.generation > 0 => {
                let mut records = parent.records.iter();
                bytes.filter(|_| records.any(|record| record.bytes.contains(&(number * PAGE))))
            }
            _ => bytes,
        }
    }

    /// Gives children the copies of `frame` that they are owed, and leaves it to the parent.
    pub(super) fn pay_owed_copies(&mut self, frame: usize) {
        use Fault::{
            ChildSharesUntilTheParentStores, ChildsStoreMakesNoCopy, CopyWaitsForTheDevice,
        };
        if !matches!(
            self.fault,
            Some(ChildSharesUntilTheParentStores | ChildsStoreMakesNoCopy | CopyWaitsForTheDevice)
        ) {
            return;
        }
        let mut processes = std::mem::take(&mut self.processes);
        let pages = processes
            .values_mut()
            .flat_map(|process| &mut process.pages);
        for page in pages
            .flatten()
            .filter(|page| page.frame == frame && page.is_owed)
        {
            if page.copy_on_write {
                self.release(frame);
            }
            page.frame = self.add_frame(self.frames[frame].bytes.clone());
            (page.copy_on_write, page.is_owed) = (false, false);
        }
        self.processes = processes;
    }
}
