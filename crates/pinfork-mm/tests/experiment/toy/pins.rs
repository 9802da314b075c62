//! The toy's pins, and its device.

use std::ops::Range;

use pinfork_mm::{Access, Identity, Subject};

use super::books::Record;
use super::faults::Fault;
use super::slips::{Fact, Slip, facts_about};
use super::{Kind, PAGE, Page, Result, TABLE, Toy, ZERO_PAGE, pages, parts};

pub(crate) struct Pin {
    process: usize,
    record: Record,
    frames: Vec<usize>,
    access: Access,
    /// Frames that a device may be given in place of those.
    copies: Vec<usize>,
}

impl Toy {
    fn pin_leaves_it_shared(&self, id: usize, page: Page, count: usize, access: Access) -> bool {
        let process = &self.processes[&id];
        let (is_zero, is_child) = (page.frame == ZERO_PAGE, process.generation > 0);
        let is_writable = access == Access::ReadWrite;
        self.fault.is_some_and(|fault| match fault {
            Fault::WritablePinDoesNotUnshare => is_writable,
            Fault::ReadOnlyPinDoesNotUnshare => !is_writable && !is_zero,
            Fault::ReadOnlyPinHoldsTheZeroPage => !is_writable && is_zero,
            Fault::ChildsPinDoesNotUnshare => is_child && !is_zero,
            Fault::ChildsPinHoldsTheZeroPage => is_child && is_zero,
            Fault::WritablePinHoldsTheZeroPage => is_zero && is_writable,
            Fault::PinHoldsAZeroPageThatWasRead => is_zero && page.past.has(Fact::WasLoaded),
            Fault::LargePinDoesNotUnshare => count > TABLE && !is_zero,
            Fault::PinHoldsTheFilesPage => page.kind == Kind::PrivateFile,
            Fault::ReadOnlyPinOfReadOnlyPagesDoesNotUnshare => !page.is_writable(),
            Fault::PinAfterAnExitLeavesThePageCopyOnWrite => {
                !is_zero && process.exits > 0 && self.frames[page.frame].sharers == 1
            }
            _ => false,
        })
    }

    /// Gives page `number` of a pin on `pages` a frame of its own, and returns that.
    fn settle(&mut self, id: usize, number: usize, pages: &Range<usize>, access: Access) -> usize {
        let page = *self.page(id, number);
        let is_untouched = page.frame == page.original;
        let is_shared = page.copy_on_write && !is_untouched && self.frames[page.frame].sharers > 1;
        let mut facts = facts_about(&self.processes[&id], &page);
        facts.set(Fact::PinIsReadOnly, access == Access::ReadOnly);
        facts.set(Fact::PinIsWritable, access == Access::ReadWrite);
        facts.set(Fact::PinIsOnePage, pages.len() == 1);
        facts.set(Fact::HeadsItsPin, number == pages.start);
        facts.set(Fact::WasUntouched, is_untouched);
        facts.set(Fact::WasShared, is_shared);
        let must_move = page.copy_on_write && (is_untouched || is_shared);
        let slips = must_move && self.slips(Slip::PinDoesNotUnshare, facts);
        if !slips && !self.pin_leaves_it_shared(id, page, pages.len(), access) {
            self.unshare(id, number);
        }
        let frame = self.page(id, number).frame;
        self.frames[frame].pin_facts = facts;
        frame
    }

    /// Fails at the first page that the process itself has no `access` to.
    fn check_access(&mut self, id: usize, pages: &Range<usize>, access: Access) -> Result {
        let all = self.process(id).pages[pages.clone()].to_vec();
        let allows = |page: &Page| page.is_writable() || page.access == Some(access);
        let Some(bad) = all
            .iter()
            .position(|page| !page.as_ref().is_some_and(allows))
        else {
            return Ok(());
        };
        self.note(id, pages.start..pages.start + bad, Fact::WasInAFailedPin);
        let wrongly_released = match self.fault {
            Some(Fault::FailedPinClearsWhatItTook) => &all[..bad],
            Some(Fault::FailedPinReleasesPagesThatItNeverTook) => &all[bad..],
            _ => &[],
        };
        for page in wrongly_released.iter().flatten() {
            self.frames[page.frame].pins = 0;
        }
        Err("bad address")
    }

    /// Those of a pin's frames whose counts it raises.
    fn counted<'a>(&self, pin: &'a Pin) -> &'a [usize] {
        match self.fault {
            Some(Fault::PinCountsPagesFromItsLength) => {
                &pin.frames[..pin.record.bytes.len().div_ceil(PAGE)]
            }
            _ => &pin.frames,
        }
    }

    fn enter_in_the_books(&mut self, pin: &Pin) {
        let most = if self.has(Fault::CountSaturatesAt255) {
            255
        } else {
            u32::MAX
        };
        for &frame in self.counted(pin) {
            let frame = &mut self.frames[frame];
            frame.pins = most.min(frame.pins + 1);
            frame.writable_pins += u32::from(pin.access == Access::ReadWrite);
        }
        let (fault, record) = (self.fault, &pin.record);
        let process = self.process(pin.process);
        if fault == Some(Fault::PinOverwritesARecordWithItsStart) {
            (process.records).retain(|other| other.pages.start != record.pages.start);
        }
        let is_childs_read_only = process.generation > 0 && pin.access == Access::ReadOnly;
        if fault != Some(Fault::ChildsReadOnlyPinIsIgnored) || !is_childs_read_only {
            process.records.push(record.clone());
        }
        process.ever_pinned.push(record.pages.clone());
    }

    fn take_out_of_the_books(&mut self, pin: &Pin) {
        let clears = self.has(Fault::PinIsAFlag)
            || self.has(Fault::ReadOnlyUnpinClearsTheCount) && pin.access == Access::ReadOnly;
        for &frame in self.counted(pin) {
            let frame = &mut self.frames[frame];
            frame.pins = if clears {
                0
            } else {
                frame.pins.saturating_sub(1)
            };
            frame.writable_pins -= u32::from(pin.access == Access::ReadWrite);
            frame.was_unpinned |= frame.pins == 0;
        }
        let Some(process) = self.processes.get_mut(&pin.process) else {
            return;
        };
        pin.record.strike_out(&mut process.records, self.fault);
        process.had_no_pin_left |= process.records.is_empty();
        if let Some(parent) = process.parent.and_then(|id| self.processes.get_mut(&id))
            && self.fault == Some(Fault::ChildsUnpinReachesItsParent)
        {
            (parent.records).retain(|record| record.bytes != pin.record.bytes);
        }
    }

    /// The frame that the device reaches for page `number`.
    fn frame_for_device(&mut self, pin: &Pin, number: usize) -> usize {
        let index = number - pin.record.pages.start;
        let process = self.processes.get(&pin.process);
        let is_writable =
            process.is_some_and(|p| p.pages[number].is_some_and(|page| page.is_writable()));
        match self.fault {
            Some(Fault::PinIsACopy) => pin.copies[index],
            Some(Fault::PinIsACopyUntilAFork)
                if process.is_some_and(|p| p.forks + p.generation == 0) =>
            {
                pin.copies[index]
            }
            Some(Fault::DeviceFollowsAddresses) if is_writable => {
                self.unshare(pin.process, number);
                self.page(pin.process, number).frame
            }
            Some(Fault::DeviceTakesThePinForOneExtent) => {
                (pin.frames[0] + index).min(self.frames.len() - 1)
            }
            _ => pin.frames[index],
        }
    }
}

impl Subject for Toy {
    type Pin = Pin;

    fn identity(&self) -> Identity {
        self.identity.clone().unwrap_or_else(Identity::unique)
    }

    fn pin(&mut self, id: &mut usize, address: u64, len: usize, access: Access) -> Result<Pin> {
        let (id, pages) = (*id, pages(address, len));
        self.check_access(id, &pages, access)?;
        self.call()?;
        if Some(self.live_pins) == self.max_pins {
            return Err("too many pins");
        }
        let frames = pages
            .clone()
            .map(|number| self.settle(id, number, &pages, access));
        let frames: Vec<usize> = frames.collect();
        let mut copies = Vec::new();
        if self.has(Fault::PinIsACopy) || self.has(Fault::PinIsACopyUntilAFork) {
            copies.extend(
                frames
                    .iter()
                    .map(|&frame| self.add_frame(self.frames[frame].bytes.clone())),
            );
        }
        self.next_id += 1;
        let start = usize::try_from(address).unwrap();
        let record = Record {
            id: self.next_id,
            pages,
            bytes: start..start + len,
        };
        let pin = Pin {
            process: id,
            record,
            frames,
            access,
            copies,
        };
        self.enter_in_the_books(&pin);
        self.live_pins += 1;
        self.most_pins = self.most_pins.max(self.live_pins);
        Ok(pin)
    }

    fn device_read(&mut self, pin: &mut Pin, offset: usize, bytes: &mut [u8]) -> Result {
        assert!(offset + bytes.len() <= pin.record.bytes.len());
        self.call()?;
        for (number, within, part) in parts(pin.record.bytes.start + offset, bytes.len()) {
            let frame = self.frame_for_device(pin, number);
            self.frames[frame].read(within, &mut bytes[part]);
        }
        Ok(())
    }

    fn device_write(&mut self, pin: &mut Pin, offset: usize, bytes: &[u8]) -> Result {
        assert!(offset + bytes.len() <= pin.record.bytes.len() && pin.access == Access::ReadWrite);
        self.call()?;
        for (number, within, part) in parts(pin.record.bytes.start + offset, bytes.len()) {
            let frame = self.frame_for_device(pin, number);
            if !self.has(Fault::ChildSharesUntilTheParentStores) {
                self.pay_owed_copies(frame);
            }
            self.frames[frame].write(within, &bytes[part]);
            let process = self.processes.get_mut(&pin.process);
            if let Some(page) = process.and_then(|process| process.pages[number].as_mut()) {
                page.past.set(Fact::WasStoredByTheDevice, true);
            }
        }
        Ok(())
    }

    fn unpin(&mut self, pin: Pin) -> Result {
        self.take_out_of_the_books(&pin);
        self.live_pins -= 1;
        self.call()
    }
}
