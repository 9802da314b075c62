//! The toy's loads, stores, mappings and exits.

use pinfork_mm::{Backing, Feature, Processes, Request};

use super::faults::Fault;
use super::slips::Fact;
use super::{Frame, Kind, PAGE, Page, Process, Result, TABLE, Toy, address_of, pages, parts};

impl Toy {
    /// `unshares` is false for a store that goes straight to the frame.
    pub(super) fn store(&mut self, id: usize, address: u64, bytes: &[u8], unshares: bool) {
        for (number, within, part) in parts(address.try_into().unwrap(), bytes.len()) {
            assert!(self.page(id, number).is_writable());
            if unshares {
                self.unshare(id, number);
            }
            if self.process(id).parent.is_none() || !self.has(Fault::ChildsStoreMakesNoCopy) {
                let frame = self.page(id, number).frame;
                self.pay_owed_copies(frame);
            }
            let frame = self.page(id, number).frame;
            let frame = &mut self.frames[frame];
            frame.write(within, &bytes[part]);
            (frame.is_dirty, frame.old_copy) = (true, None);
        }
    }

    fn end(&mut self, id: usize) {
        let gone = self.processes.remove(&id).unwrap();
        for &page in gone.pages.iter().flatten() {
            self.drop_page(page, Fault::ExitFreesPinnedFrames);
        }
        if self.has(Fault::ExitUnpinsTheParent) {
            for &frame in &gone.parents_pins {
                self.frames[frame].pins = 0;
            }
        }
        for other in self.processes.values_mut() {
            other.is_orphan |= other.parent == Some(id);
        }
        if let Some(parent) = gone.parent.and_then(|id| self.processes.get_mut(&id)) {
            parent.exits += 1;
            if self.fault == Some(Fault::ChildsExitUnpinsWhatItPinnedInItsParent) {
                (parent.records).retain(|record| !gone.ever_pinned.contains(&record.pages));
            }
        }
    }
}

impl Processes for Toy {
    type Space = usize;
    type Error = &'static str;

    fn lacks(&self, feature: Feature) -> bool {
        self.lacks.contains(&feature)
    }

    fn page_size(&self, backing: Backing) -> Option<usize> {
        match backing {
            Backing::Base => Some(PAGE),
            _ if self.lacks_huge_pages => None,
            _ => Some(TABLE * PAGE),
        }
    }

    fn new_space(&mut self) -> Result<usize> {
        assert!(self.processes.is_empty() && self.live_pins == 0);
        self.call()?;
        self.frames = vec![Frame::default()];
        Ok(self.add_process(Process::default()))
    }

    fn map(&mut self, id: &mut usize, len: usize, backing: Backing) -> Result<u64> {
        self.call()?;
        let kind = match backing {
            Backing::Base => Kind::Plain,
            Backing::Hugetlb => Kind::Hugetlb,
            _ => Kind::TransparentHuge,
        };
        Ok(address_of(self.add_mapping(*id, len / PAGE, kind)))
    }

    fn read(&mut self, id: &mut usize, address: u64, bytes: &mut [u8]) -> Result {
        self.call()?;
        for (number, within, part) in parts(address.try_into().unwrap(), bytes.len()) {
            let page = self.page(*id, number);
            assert!(page.access.is_some());
            page.past.set(Fact::WasLoaded, true);
            let frame = page.frame;
            self.frames[frame].read(within, &mut bytes[part]);
        }
        Ok(())
    }

    fn write(&mut self, id: &mut usize, address: u64, bytes: &[u8]) -> Result {
        self.call()?;
        if !(self.has(Fault::StoreDuringAForkIsLost) && self.started_fork.is_some()) {
            self.store(*id, address, bytes, true);
        }
        Ok(())
    }

    fn fork(&mut self, id: &mut usize) -> Result<usize> {
        if let Some(started) = self.started_fork.take() {
            return self.finish_fork(*id, started);
        }
        self.call()?;
        if self.lacks(Feature::Fork) {
            return Err("there is no fork");
        }
        let pinned = self.plan_fork(*id);
        self.copy_process(*id, &pinned)
    }

    fn exit(&mut self, id: usize) -> Result {
        self.end(id);
        self.call()
    }

    fn replace(&mut self, id: &mut usize, address: u64, len: usize) -> Result {
        self.call()?;
        let pages = pages(address, len);
        for number in pages.clone() {
            let new = Page::untouched(Kind::Plain, pages.start);
            let old = std::mem::replace(self.page(*id, number), new);
            self.drop_page(old, Fault::ReplaceFreesPinnedFrames);
        }
        Ok(())
    }

    fn request(&mut self, id: &mut usize, request: Request<'_>) -> Result<u64> {
        assert!(!self.lacks(request.feature()));
        self.call()?;
        Ok(self.carry_out(*id, request))
    }
}
