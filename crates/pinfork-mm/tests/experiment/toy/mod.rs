//! A toy kernel with every operation, and with at most one [`Fault`].

mod books;
pub(crate) mod faults;
mod fork;
mod pins;
mod processes;
mod requests;
pub(crate) mod slips;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::Rc;

use pinfork_mm::{Access, Feature, Identity};

use self::books::Record;
use self::faults::Fault;
pub(crate) use self::pins::Pin;
use self::slips::{Fact, Facts, Slip};

pub(crate) const PAGE: usize = 4096;
const TABLE: usize = 512;
const ZERO_PAGE: usize = 0;

pub(crate) type Result<T = ()> = std::result::Result<T, &'static str>;
/// `None` until it is written.
type Bytes = Option<Rc<Vec<u8>>>;

#[derive(Default)]
struct Frame {
    bytes: Bytes,
    pins: u32,
    writable_pins: u32,
    was_unpinned: bool,
    sharers: u32,
    is_dirty: bool,
    /// What an earlier fork copied, until the CPU stores again.
    old_copy: Bytes,
    /// How its latest pin came about.
    pin_facts: Facts,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Plain,
    Heap,
    TransparentHuge,
    Hugetlb,
    PrivateFile,
    SharedFile,
}

#[derive(Clone, Copy)]
struct Page {
    frame: usize,
    /// The frame that it starts with, and that a discard takes it back to.
    original: usize,
    kind: Kind,
    /// The number of its mapping's first page.
    mapping: usize,
    copy_on_write: bool,
    /// It is a child's page that is still its parent's pinned frame, and is owed a copy.
    is_owed: bool,
    access: Option<Access>,
    is_inherited: bool,
    was_split_off: bool,
    /// What has been done to it.
    past: Facts,
}

#[derive(Default)]
struct Process {
    pages: Vec<Option<Page>>,
    records: Vec<Record>,
    /// The records as an earlier fork saw them.
    listed: Option<Vec<Record>>,
    generation: usize,
    is_orphan: bool,
    forks: usize,
    exits: usize,
    had_no_pin_left: bool,
    has_device: bool,
    parent: Option<usize>,
    ever_pinned: Vec<Range<usize>>,
    /// The frames that were pinned when it was forked.
    parents_pins: Vec<usize>,
}

#[derive(Default)]
pub(crate) struct Toy {
    pub(crate) fault: Option<Fault>,
    pub(crate) lacks: Vec<Feature>,
    pub(crate) lacks_huge_pages: bool,
    pub(crate) identity: Option<Identity>,
    pub(crate) max_pins: Option<usize>,
    /// The number of the one call that fails.
    pub(crate) fail_at: Option<usize>,
    pub(crate) calls: usize,
    pub(crate) forks: usize,
    pub(crate) live_pins: usize,
    pub(crate) most_pins: usize,
    /// Each chance to slip that it has had.
    pub(crate) chances: BTreeSet<(Slip, Facts)>,
    frames: Vec<Frame>,
    processes: BTreeMap<usize, Process>,
    spare: Option<usize>,
    started_fork: Option<fork::Started>,
    next_id: usize,
}

fn pages(address: u64, len: usize) -> Range<usize> {
    let start = usize::try_from(address).unwrap();
    start / PAGE..(start + len).div_ceil(PAGE)
}

fn address_of(page: usize) -> u64 {
    (page * PAGE) as u64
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

impl Page {
    fn untouched(kind: Kind, mapping: usize) -> Self {
        Self {
            frame: ZERO_PAGE,
            original: ZERO_PAGE,
            kind,
            mapping,
            copy_on_write: true,
            is_owed: false,
            access: Some(Access::ReadWrite),
            is_inherited: true,
            was_split_off: false,
            past: Facts::default(),
        }
    }

    fn is_writable(&self) -> bool {
        self.access == Some(Access::ReadWrite)
    }

    fn is_huge(&self) -> bool {
        matches!(self.kind, Kind::TransparentHuge | Kind::Hugetlb)
    }
}

impl Toy {
    pub(crate) fn broken(fault: Fault) -> Self {
        Self {
            fault: Some(fault),
            ..Self::default()
        }
    }

    /// The same toy with no feature but fork.
    pub(crate) fn minimal(mut self) -> Self {
        self.lacks = Feature::ALL.to_vec();
        self.lacks.retain(|&feature| feature != Feature::Fork);
        self
    }

    pub(crate) fn live_spaces(&self) -> usize {
        self.processes.len()
    }

    fn has(&self, fault: Fault) -> bool {
        self.fault == Some(fault)
    }

    /// Counts a call, which may be the one that fails.
    fn call(&mut self) -> Result {
        self.calls += 1;
        if self.fail_at == Some(self.calls) {
            return Err("the injected failure");
        }
        Ok(())
    }

    fn process(&mut self, id: usize) -> &mut Process {
        self.processes.get_mut(&id).unwrap()
    }

    fn page(&mut self, id: usize, number: usize) -> &mut Page {
        self.process(id).pages[number].as_mut().unwrap()
    }

    fn note(&mut self, id: usize, pages: Range<usize>, fact: Fact) {
        pages.for_each(|number| self.page(id, number).past.set(fact, true));
    }

    fn add_frame(&mut self, bytes: Bytes) -> usize {
        self.frames.push(Frame {
            is_dirty: bytes.is_some(),
            sharers: 1,
            bytes,
            ..Frame::default()
        });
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
        let alignment = if Page::untouched(kind, 0).is_huge() {
            TABLE
        } else {
            1
        };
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
        // The page of zeros and a file's own page are never anybody's alone.
        if page.copy_on_write && (sharers != 1 || page.frame == page.original) {
            self.release(page.frame);
            self.page(id, number).frame = self.add_frame(self.frames[page.frame].bytes.clone());
        }
        self.page(id, number).copy_on_write = false;
    }

    fn release(&mut self, frame: usize) {
        self.frames[frame].sharers = self.frames[frame].sharers.saturating_sub(1);
    }

    /// Lets go of the frame of `page`. With `fault`, it is freed even if it is pinned.
    fn drop_page(&mut self, page: Page, fault: Fault) {
        self.release(page.frame);
        if self.has(fault) && self.frames[page.frame].sharers == 0 && page.frame != page.original {
            self.frames[page.frame].bytes = None;
        }
    }
}
