//! What every process and every pin should read.
//!
//! The model has no copy-on-write: its fork gives the child a frame of its own for each private
//! page. A sound subject cannot be told from that by comparing bytes.

use alloc::collections::BTreeMap;
use alloc::rc::Rc;
use alloc::vec;
use alloc::vec::Vec;
use core::ops::Range;

use super::op::{FIRST, Pages};

/// How many bytes at each end of a page stand for all of it.
const EDGE: usize = 8;
/// The pages that one page table maps on x86-64, and on arm64 with 4 KiB pages.
pub(super) const TABLE: usize = 512;

#[derive(Clone, Copy)]
pub(super) struct Page {
    pub(super) address: u64,
    frame: usize,
    pub(super) shared: bool,
    pub(super) writable: bool,
    /// Loads and stores reach it.
    pub(super) watched: bool,
    /// The subject may keep it in another mapping than the page before.
    pub(super) starts_mapping: bool,
}

/// Some bytes of an area, and the pages that they were on when it was taken.
#[derive(Clone)]
pub(super) struct View {
    /// The number of `pages[0]` in the area.
    first: usize,
    pages: Vec<Page>,
    /// Offsets in the area, as are all ranges of bytes here.
    pub(super) bytes: Range<usize>,
    page_size: usize,
}

impl View {
    pub(super) fn address(&self, offset: usize) -> u64 {
        self.page(offset).address + (offset % self.page_size) as u64
    }

    pub(super) fn is_writable(&self) -> bool {
        self.pages.iter().all(|page| page.writable)
    }

    /// Leaves out the pages that a store would fault on.
    pub(super) fn only_writable(mut self) -> Self {
        (self.pages.iter_mut()).for_each(|page| page.watched &= page.writable);
        self
    }

    /// The runs of bytes to transfer, each within one mapping: all of each watched page if `whole`,
    /// and otherwise its edges.
    pub(super) fn parts(&self, whole: bool) -> Vec<Range<usize>> {
        let edge = if whole { self.page_size / 2 } else { EDGE };
        let mut parts = Vec::<Range<usize>>::new();
        for (number, page) in (self.first..).zip(&self.pages).filter(|(_, p)| p.watched) {
            let (start, end) = (number * self.page_size, (number + 1) * self.page_size);
            for part in [start..start + edge, end - edge..end] {
                let part = part.start.max(self.bytes.start)..part.end.min(self.bytes.end);
                let is_apart = page.starts_mapping && part.start == start;
                match parts.last_mut() {
                    _ if part.is_empty() => {}
                    Some(last) if last.end == part.start && !is_apart => last.end = part.end,
                    _ => parts.push(part),
                }
            }
        }
        parts
    }

    fn page(&self, offset: usize) -> &Page {
        &self.pages[offset / self.page_size - self.first]
    }

    /// Each frame under `part`, and the bytes of it that are.
    fn frames(&self, part: &Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
        let starts = (part.start - part.start % self.page_size..part.end).step_by(self.page_size);
        starts.map(move |start| {
            let within = part.start.saturating_sub(start)..self.page_size.min(part.end - start);
            (self.page(start).frame, within)
        })
    }
}

pub(super) struct Model {
    pub(super) page_size: usize,
    zeros: Rc<Vec<u8>>,
    frames: Vec<Rc<Vec<u8>>>,
    /// Each process's areas.
    processes: BTreeMap<usize, BTreeMap<usize, Vec<Page>>>,
    stores: usize,
}

impl Model {
    pub(super) fn new(page_size: usize) -> Self {
        Self {
            page_size,
            zeros: Rc::new(vec![0; page_size]),
            frames: Vec::new(),
            processes: BTreeMap::from([(FIRST, BTreeMap::new())]),
            stores: 0,
        }
    }

    /// The pages of a new private mapping of zeros.
    pub(super) fn mapping(&mut self, address: u64, count: usize) -> Vec<Page> {
        let first_frame = self.frames.len();
        self.frames.resize(first_frame + count, self.zeros.clone());
        let page = |index| Page {
            address: address + (index * self.page_size) as u64,
            frame: first_frame + index,
            shared: false,
            writable: true,
            watched: true,
            starts_mapping: index == 0,
        };
        (0..count).map(page).collect()
    }

    pub(super) fn add_area(&mut self, to: &Pages, pages: Vec<Page>) {
        let areas = self.processes.entry(to.process).or_default();
        areas.insert(to.area, pages);
    }

    pub(super) fn fork(&mut self, parent: usize, child: usize) {
        let mut areas = self.processes[&parent].clone();
        for page in areas.values_mut().flatten().filter(|page| !page.shared) {
            self.frames.push(self.frames[page.frame].clone());
            page.frame = self.frames.len() - 1;
        }
        self.processes.insert(child, areas);
    }

    pub(super) fn exit(&mut self, process: usize) {
        self.processes.remove(&process);
    }

    /// Those of `pages` that exist, up to the first that does not `follow` the one before.
    pub(super) fn view(
        &self,
        pages: &Pages,
        follow: impl Fn(&Page, &Page) -> bool,
    ) -> Option<View> {
        let area = self.processes.get(&pages.process)?.get(&pages.area)?;
        let first = pages.range.start;
        let run = area.get(first..pages.range.end.min(area.len()))?;
        let run = run.chunk_by(follow).next()?;
        Some(View {
            first,
            pages: run.to_vec(),
            bytes: first * self.page_size..(first + run.len()) * self.page_size,
            page_size: self.page_size,
        })
    }

    /// Those of `pages` that one call can name, since their addresses have no gap.
    pub(super) fn contiguous(&self, pages: &Pages) -> Option<View> {
        self.view(pages, |a, b| a.address + self.page_size as u64 == b.address)
    }

    /// Sets the pages of `view` apart as mappings of their own, and returns them.
    pub(super) fn split(&mut self, of: &Pages, view: &View) -> &mut [Page] {
        let areas = self.processes.entry(of.process).or_default();
        let area = areas.entry(of.area).or_default();
        let range = view.first..view.first + view.pages.len();
        for border in [range.start, range.end] {
            if let Some(page) = area.get_mut(border) {
                page.starts_mapping = true;
            }
        }
        &mut area[range]
    }

    pub(super) fn load(&self, view: &View, part: &Range<usize>) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(part.len());
        for (frame, within) in view.frames(part) {
            bytes.extend_from_slice(&self.frames[frame][within]);
        }
        bytes
    }

    pub(super) fn store(&mut self, view: &View, part: &Range<usize>, mut bytes: &[u8]) {
        for (frame, within) in view.frames(part) {
            let (now, later) = bytes.split_at(within.len());
            Rc::make_mut(&mut self.frames[frame])[within].copy_from_slice(now);
            bytes = later;
        }
    }

    /// What the next store writes at any offsets.
    ///
    /// No byte is 0, or what one of the last 250 stores put at its offset. The period is a prime, so
    /// that neighbouring pages differ too.
    pub(super) fn next_stamp(&mut self) -> impl Fn(&Range<usize>) -> Vec<u8> + use<> {
        const PERIOD: usize = 251;
        self.stores += 1;
        let shift = 16 * self.stores;
        move |part| {
            let mut byte = u8::try_from((part.start + shift) % PERIOD).unwrap_or(0);
            let mut period = vec![0; part.len().min(PERIOD)];
            period.fill_with(|| {
                byte = if usize::from(byte) == PERIOD {
                    1
                } else {
                    byte + 1
                };
                byte
            });
            let mut bytes = period.repeat(part.len().div_ceil(PERIOD));
            bytes.truncate(part.len());
            bytes
        }
    }
}

/// Whether the page `number` of an area of `count` is next to an end, a power of two or a multiple
/// of a page table's span.
pub(super) fn is_landmark(number: usize, count: usize) -> bool {
    let is_round = |n: usize| n.is_multiple_of(TABLE) || n >= 16 && n.is_power_of_two();
    number + 2 >= count || (number.saturating_sub(1)..=number + 1).any(is_round)
}
