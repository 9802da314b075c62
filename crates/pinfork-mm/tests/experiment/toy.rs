//! A toy kernel with every operation, and with at most one [`Fault`].

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use pinfork_mm::{Access, Backing, Feature, Identity, Processes, Request, Sharing, Subject};

use crate::faults::{Fault, Record};

const PAGE: usize = 4096;
pub(crate) const TABLE: usize = 512;
const ZERO_PAGE: usize = 0;

type Result<T = ()> = std::result::Result<T, &'static str>;

#[derive(Default)]
pub(crate) struct Frame {
    /// `None` until it is written.
    pub(crate) bytes: Option<Rc<Vec<u8>>>,
    pub(crate) pins: u32,
    pub(crate) was_unpinned: bool,
    sharers: u32,
    is_dirty: bool,
    /// What an earlier fork copied, until the CPU stores again.
    old_copy: Option<Rc<Vec<u8>>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Plain,
    Huge,
    PrivateFile,
    SharedFile,
}

#[derive(Clone, Copy)]
pub(crate) struct Page {
    pub(crate) frame: usize,
    pub(crate) kind: Kind,
    /// The number of its mapping's first page.
    pub(crate) mapping: usize,
    pub(crate) copy_on_write: bool,
    pub(crate) writable: bool,
    pub(crate) was_split_off: bool,
    was_read: bool,
}

#[derive(Default)]
pub(crate) struct Process {
    pub(crate) pages: Vec<Option<Page>>,
    pub(crate) records: Vec<Record>,
    /// The records as an earlier fork saw them.
    pub(crate) listed: Option<Vec<Record>>,
    pub(crate) generation: usize,
    pub(crate) is_orphan: bool,
    pub(crate) forks: usize,
    pub(crate) exits: usize,
    pub(crate) had_no_pin_left: bool,
    parent: Option<usize>,
    ever_pinned: Vec<Range<usize>>,
}

pub(crate) struct Pin {
    process: usize,
    record: Record,
    frames: Vec<usize>,
    access: Access,
}

#[derive(Default)]
pub(crate) struct Toy {
    pub(crate) fault: Option<Fault>,
    pub(crate) lacks: &'static [Feature],
    pub(crate) identity: Option<Identity>,
    pub(crate) max_pins: Option<usize>,
    pub(crate) frames: Vec<Frame>,
    pub(crate) forks: usize,
    processes: BTreeMap<usize, Process>,
    spare: Option<usize>,
    next_id: usize,
}

fn pages(address: u64, len: usize) -> Range<usize> {
    let start = usize::try_from(address).unwrap();
    start / PAGE..(start + len).div_ceil(PAGE)
}

/// Each page's number, where the bytes are in it, and where they are in the caller's buffer.
fn parts(start: usize, len: usize) -> impl Iterator<Item = (usize, Range<usize>, Range<usize>)> {
    pages(start as u64, len).map(move |page| {
        let bytes = start.max(page * PAGE)..(start + len).min((page + 1) * PAGE);
        let from = |base: usize| bytes.start - base..bytes.end - base;
        (page, from(page * PAGE), from(start))
    })
}

impl Frame {
    fn read(&self, within: Range<usize>, bytes: &mut [u8]) {
        bytes.copy_from_slice(&self.bytes.as_deref().map_or(&[0; PAGE][..], |b| b)[within]);
    }

    fn write(&mut self, within: Range<usize>, bytes: &[u8]) {
        let all = self.bytes.get_or_insert_with(|| Rc::new(vec![0; PAGE]));
        Rc::make_mut(all)[within].copy_from_slice(bytes);
    }
}

impl Toy {
    pub(crate) fn has(&self, fault: Fault) -> bool {
        self.fault == Some(fault)
    }

    fn process(&mut self, id: usize) -> &mut Process {
        self.processes.get_mut(&id).unwrap()
    }

    fn page(&mut self, id: usize, number: usize) -> &mut Page {
        self.process(id).pages[number].as_mut().unwrap()
    }

    fn add_frame(&mut self, bytes: Option<Rc<Vec<u8>>>) -> usize {
        let mut frame = Frame::default();
        (frame.is_dirty, frame.sharers, frame.bytes) = (bytes.is_some(), 1, bytes);
        self.frames.push(frame);
        self.frames.len() - 1
    }

    fn add_process(&mut self, process: Process) -> usize {
        self.next_id += 1;
        self.processes.insert(self.next_id, process);
        self.next_id
    }

    /// Mappings follow one another without a gap, unless they need aligning.
    fn add_mapping(&mut self, id: usize, count: usize, kind: Kind) -> usize {
        let pages = &mut self.process(id).pages;
        let alignment = if kind == Kind::Huge { TABLE } else { 1 };
        let mapping = pages.len().max(3).next_multiple_of(alignment);
        pages.resize(mapping, None);
        pages.resize(mapping + count, Some(Page::untouched(kind, mapping)));
        mapping
    }

    fn unshare(&mut self, id: usize, number: usize) {
        let page = *self.page(id, number);
        let mut sharers = self.frames[page.frame].sharers;
        if self.has(Fault::SharersWrapAt256) {
            sharers %= 256;
        }
        if page.copy_on_write && (sharers != 1 || page.frame == ZERO_PAGE) {
            self.release(page.frame);
            self.page(id, number).frame = self.add_frame(self.frames[page.frame].bytes.clone());
        }
        self.page(id, number).copy_on_write = false;
    }

    fn release(&mut self, frame: usize) {
        self.frames[frame].sharers = self.frames[frame].sharers.saturating_sub(1);
    }

    /// What the child's copy of a pinned page holds.
    fn copy_for_child(&mut self, parent: &Process, number: usize) -> Option<Rc<Vec<u8>>> {
        let frame = &mut self.frames[parent.pages[number]?.frame];
        let bytes = frame.bytes.clone();
        match self.fault {
            Some(Fault::ChildGetsZerosUnlessTheCpuStored) if !frame.is_dirty => None,
            Some(Fault::CopiesAreReused) if parent.exits > 0 => {
                Some(frame.old_copy.get_or_insert(bytes?).clone())
            }
            Some(Fault::ChildGetsOnlyThePinnedBytes) if parent.generation > 0 => {
                let covers = |r: &Record| r.bytes.contains(&(number * PAGE));
                bytes.filter(|_| parent.records.iter().any(covers))
            }
            _ => bytes,
        }
    }

    fn pin_leaves_it_shared(&self, process: &Process, page: Page, pin: (usize, Access)) -> bool {
        let (is_zero, is_child) = (page.frame == ZERO_PAGE, process.generation > 0);
        self.fault.is_some_and(|fault| match fault {
            Fault::ChildsPinDoesNotUnshare => is_child && !is_zero,
            Fault::ChildsPinHoldsTheZeroPage => is_child && is_zero,
            Fault::WritablePinHoldsTheZeroPage => is_zero && pin.1 == Access::ReadWrite,
            Fault::PinHoldsAZeroPageThatWasRead => is_zero && page.was_read,
            Fault::LargePinDoesNotUnshare => pin.0 > TABLE && !is_zero,
            Fault::PinHoldsTheFilesPage => page.kind == Kind::PrivateFile,
            Fault::ReadOnlyPinOfReadOnlyPagesDoesNotUnshare => !page.writable,
            Fault::PinAfterAnExitLeavesThePageCopyOnWrite => {
                !is_zero && process.exits > 0 && self.frames[page.frame].sharers == 1
            }
            _ => false,
        })
    }

    fn frame_of(&mut self, pin: &Pin, number: usize) -> &mut Frame {
        let by_address = self.process(pin.process).pages[number];
        let frame = match by_address {
            Some(page) if self.has(Fault::DeviceFollowsAddresses) && page.writable => {
                self.unshare(pin.process, number);
                self.page(pin.process, number).frame
            }
            _ => pin.frames[number - pin.record.pages.start],
        };
        &mut self.frames[frame]
    }
}

impl Page {
    fn untouched(kind: Kind, mapping: usize) -> Self {
        Self {
            frame: ZERO_PAGE,
            kind,
            mapping,
            copy_on_write: true,
            writable: true,
            was_split_off: false,
            was_read: false,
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
        Some(if backing == Backing::Base {
            PAGE
        } else {
            TABLE * PAGE
        })
    }

    fn new_space(&mut self) -> Result<usize> {
        assert!(self.processes.is_empty());
        self.frames = vec![Frame::default()];
        Ok(self.add_process(Process::default()))
    }

    fn map(&mut self, id: &mut usize, len: usize, backing: Backing) -> Result<u64> {
        let kind = if backing == Backing::Base {
            Kind::Plain
        } else {
            Kind::Huge
        };
        Ok((self.add_mapping(*id, len / PAGE, kind) * PAGE) as u64)
    }

    fn read(&mut self, id: &mut usize, address: u64, bytes: &mut [u8]) -> Result {
        for (number, within, part) in parts(address.try_into().unwrap(), bytes.len()) {
            let page = self.page(*id, number);
            page.was_read = true;
            let frame = page.frame;
            self.frames[frame].read(within, &mut bytes[part]);
        }
        Ok(())
    }

    fn write(&mut self, id: &mut usize, address: u64, bytes: &[u8]) -> Result {
        for (number, within, part) in parts(address.try_into().unwrap(), bytes.len()) {
            assert!(self.page(*id, number).writable);
            self.unshare(*id, number);
            let frame = self.page(*id, number).frame;
            let frame = &mut self.frames[frame];
            frame.write(within, &bytes[part]);
            (frame.is_dirty, frame.old_copy) = (true, None);
        }
        Ok(())
    }

    fn fork(&mut self, id: &mut usize) -> Result<usize> {
        if self.lacks(Feature::Fork) {
            return Err("there is no fork");
        }
        self.forks += 1;
        let mut parent = self.processes.remove(id).unwrap();
        let listed = parent.listed.as_ref().map(Vec::len);
        if listed.is_none_or(|len| len == 0)
            || self.has(Fault::PinsAreListedWhenTheirNumberChanges)
                && listed != Some(parent.records.len())
        {
            parent.listed = Some(parent.records.clone());
        }
        let mut pinned = self.seen_as_pinned(&parent);
        if !self.has(Fault::ForkCopiesSharedFiles) {
            pinned.retain(|&page| parent.pages[page].is_some_and(|p| p.kind != Kind::SharedFile));
        }
        let spare = self.spare.unwrap_or(usize::MAX);
        if pinned.len() > spare && !self.has(Fault::NoMemoryMeansSharing) {
            if self.has(Fault::FailedForkLeavesCopyOnWrite) {
                let page = parent.pages[pinned[spare]].as_mut().unwrap();
                page.copy_on_write = true;
                self.frames[page.frame].sharers += 1;
            }
            self.processes.insert(*id, parent);
            return Err("out of memory");
        }
        let mut copies = vec![None; parent.pages.len()];
        for &number in pinned.iter().take(spare) {
            let bytes = self.copy_for_child(&parent, number);
            copies[number] = Some(self.add_frame(bytes));
        }
        let mut pages = parent.pages.clone();
        for ((ours, theirs), copy) in parent.pages.iter_mut().zip(&mut pages).zip(copies) {
            match (ours, theirs, copy) {
                (_, Some(theirs), Some(copy)) => {
                    (theirs.frame, theirs.copy_on_write) = (copy, false)
                }
                (Some(ours), Some(theirs), None) if ours.kind != Kind::SharedFile => {
                    (ours.copy_on_write, theirs.copy_on_write) = (true, true);
                    self.frames[ours.frame].sharers += 1;
                }
                _ => {}
            }
        }
        let child = Process {
            pages,
            generation: parent.generation + 1,
            parent: Some(*id),
            ..Process::default()
        };
        parent.forks += 1;
        self.processes.insert(*id, parent);
        Ok(self.add_process(child))
    }

    fn exit(&mut self, id: usize) -> Result {
        let gone = self.processes.remove(&id).unwrap();
        (gone.pages.iter().flatten()).for_each(|page| self.release(page.frame));
        for other in self.processes.values_mut() {
            other.is_orphan |= other.parent == Some(id);
        }
        if let Some(parent) = gone.parent.and_then(|id| self.processes.get_mut(&id)) {
            parent.exits += 1;
            if self.fault == Some(Fault::ChildsExitUnpinsWhatItPinnedInItsParent) {
                (parent.records).retain(|record| !gone.ever_pinned.contains(&record.pages));
            }
        }
        Ok(())
    }

    fn replace(&mut self, id: &mut usize, address: u64, len: usize) -> Result {
        let pages = pages(address, len);
        for number in pages.clone() {
            let new = Page::untouched(Kind::Plain, pages.start);
            let old = std::mem::replace(self.page(*id, number), new).frame;
            self.release(old);
            if self.has(Fault::ReplaceFreesPinnedFrames) && self.frames[old].sharers == 0 {
                self.frames[old].bytes = None;
            }
        }
        Ok(())
    }

    fn request(&mut self, id: &mut usize, request: Request<'_>) -> Result<u64> {
        assert!(!self.lacks(request.feature()));
        Ok(match request {
            Request::Protect {
                address,
                len,
                access,
            } => self.protect(id, address, len, access),
            Request::Remap { address, len } => self.remap(id, address, len),
            Request::MapFile { contents, sharing } => self.map_file(id, contents, sharing),
            Request::LimitMemory { pages } => {
                self.spare = pages;
                0
            }
            _ => return Err("no such request"),
        })
    }
}

impl Subject for Toy {
    type Pin = Pin;

    fn identity(&self) -> Identity {
        self.identity.clone().unwrap_or_else(Identity::unique)
    }

    fn pin(&mut self, id: &mut usize, address: u64, len: usize, access: Access) -> Result<Pin> {
        if Some(self.process(*id).records.len()) == self.max_pins {
            return Err("too many pins");
        }
        let (pages, mut frames) = (pages(address, len), Vec::new());
        for number in pages.clone() {
            let page = *self.page(*id, number);
            assert!(page.writable || access == Access::ReadOnly);
            if !self.pin_leaves_it_shared(&self.processes[id], page, (pages.len(), access)) {
                self.unshare(*id, number);
            }
            let frame = self.page(*id, number).frame;
            let most = if self.has(Fault::CountSaturatesAt255) {
                255
            } else {
                u32::MAX
            };
            self.frames[frame].pins = most.min(self.frames[frame].pins + 1);
            frames.push(frame);
        }
        self.next_id += 1;
        let start = usize::try_from(address).unwrap();
        let record = Record {
            id: self.next_id,
            pages,
            bytes: start..start + len,
        };
        let (fault, process) = (self.fault, self.process(*id));
        if fault == Some(Fault::PinOverwritesARecordWithItsStart) {
            (process.records).retain(|other| other.pages.start != record.pages.start);
        }
        let is_childs_read_only = process.generation > 0 && access == Access::ReadOnly;
        if fault != Some(Fault::ChildsReadOnlyPinIsIgnored) || !is_childs_read_only {
            process.records.push(record.clone());
        }
        process.ever_pinned.push(record.pages.clone());
        Ok(Pin {
            process: *id,
            record,
            frames,
            access,
        })
    }

    fn device_read(&mut self, pin: &mut Pin, offset: usize, bytes: &mut [u8]) -> Result {
        assert!(offset + bytes.len() <= pin.record.bytes.len());
        for (number, within, part) in parts(pin.record.bytes.start + offset, bytes.len()) {
            self.frame_of(pin, number).read(within, &mut bytes[part]);
        }
        Ok(())
    }

    fn device_write(&mut self, pin: &mut Pin, offset: usize, bytes: &[u8]) -> Result {
        assert!(offset + bytes.len() <= pin.record.bytes.len() && pin.access == Access::ReadWrite);
        for (number, within, part) in parts(pin.record.bytes.start + offset, bytes.len()) {
            self.frame_of(pin, number).write(within, &bytes[part]);
        }
        Ok(())
    }

    fn unpin(&mut self, pin: Pin) -> Result {
        let clears = self.has(Fault::ReadOnlyUnpinClearsTheCount) && pin.access == Access::ReadOnly;
        for &frame in &pin.frames {
            let frame = &mut self.frames[frame];
            frame.pins = if clears {
                0
            } else {
                frame.pins.saturating_sub(1)
            };
            frame.was_unpinned |= frame.pins == 0;
        }
        let mut records = std::mem::take(&mut self.process(pin.process).records);
        self.strike_out(&mut records, &pin.record);
        let process = self.process(pin.process);
        process.had_no_pin_left |= records.is_empty();
        process.records = records;
        if let Some(parent) = process.parent.and_then(|id| self.processes.get_mut(&id))
            && self.fault == Some(Fault::ChildsUnpinReachesItsParent)
        {
            (parent.records).retain(|record| record.bytes != pin.record.bytes);
        }
        Ok(())
    }
}

impl Toy {
    fn protect(&mut self, id: &mut usize, at: u64, len: usize, to: Access) -> u64 {
        let (pages, loses_it) = (pages(at, len), self.has(Fault::ProtectMakesCopyOnWrite));
        for number in pages.clone() {
            let page = self.page(*id, number);
            page.writable = to == Access::ReadWrite;
            page.was_split_off |= page.mapping != pages.start;
            page.copy_on_write |= loses_it;
            let frame = page.frame;
            self.frames[frame].sharers += u32::from(loses_it);
        }
        at
    }

    fn remap(&mut self, id: &mut usize, address: u64, len: usize) -> u64 {
        let mapping = self.add_mapping(*id, len / PAGE, Kind::Plain);
        let all = &mut self.process(*id).pages;
        for (old, new) in pages(address, len).zip(mapping..) {
            all[new] = all[old].take().map(|page| Page { mapping, ..page });
        }
        (mapping * PAGE) as u64
    }

    fn map_file(&mut self, id: &mut usize, contents: &[u8], how: Sharing) -> u64 {
        let kind = match how {
            Sharing::Shared => Kind::SharedFile,
            _ => Kind::PrivateFile,
        };
        let mapping = self.add_mapping(*id, contents.len() / PAGE, kind);
        for (bytes, number) in contents.chunks(PAGE).zip(mapping..) {
            let frame = self.add_frame(Some(Rc::new(bytes.to_vec())));
            // The file itself is a sharer.
            self.frames[frame].sharers += 1;
            let page = self.page(*id, number);
            (page.frame, page.copy_on_write) = (frame, kind == Kind::PrivateFile);
        }
        (mapping * PAGE) as u64
    }
}
