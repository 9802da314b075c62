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
use crate::{Access, Sharing};

/// How many bytes at each end of a page stand for all of it.
const EDGE: usize = 8;
/// The pages that one page table maps on x86-64, and on arm64 with 4 KiB pages.
pub(super) const TABLE: usize = 512;

#[derive(Clone, Copy)]
pub(super) struct Page {
    pub(super) address: u64,
    frame: usize,
    /// For a page of a file, how it is mapped and the frame of the file's own bytes.
    file: Option<(Sharing, usize)>,
    pub(super) is_mapped: bool,
    /// What the CPU may do.
    pub(super) access: Option<Access>,
    /// A child gets it.
    pub(super) is_inherited: bool,
    /// Loads and stores reach it.
    pub(super) watched: bool,
    /// The subject may keep it in another mapping than the page before.
    starts_mapping: bool,
}

impl Page {
    pub(super) fn is_anonymous(&self) -> bool {
        self.file.is_none()
    }

    pub(super) fn is_writable(&self) -> bool {
        self.allows(Access::ReadWrite)
    }

    fn allows(&self, access: Access) -> bool {
        self.is_mapped && (self.access == Some(Access::ReadWrite) || self.access == Some(access))
    }

    fn is_shared(&self) -> bool {
        matches!(self.file, Some((Sharing::Shared, _)))
    }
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

    pub(super) fn pages(&self) -> &[Page] {
        &self.pages
    }

    /// Whether the CPU has `access` to all of it.
    pub(super) fn allows(&self, access: Access) -> bool {
        self.pages.iter().all(|page| page.allows(access))
    }

    /// Leaves out the pages on which the CPU would fault.
    pub(super) fn only_allowing(mut self, access: Access) -> Self {
        for page in &mut self.pages {
            page.watched &= page.allows(access);
        }
        self
    }

    pub(super) fn shares_a_frame_with(&self, other: &Self) -> bool {
        let is_in_other = |page: &Page| other.pages.iter().any(|its| its.frame == page.frame);
        self.pages.iter().any(is_in_other)
    }

    /// The runs of bytes to transfer, each with no gap in its addresses: all of each watched page if `whole`,
    /// and otherwise its edges.
    pub(super) fn parts(&self, whole: bool) -> Vec<Range<usize>> {
        let edge = if whole { self.page_size / 2 } else { EDGE };
        let mut parts = Vec::<Range<usize>>::new();
        for (number, _) in (self.first..).zip(&self.pages).filter(|(_, p)| p.watched) {
            let (start, end) = (number * self.page_size, (number + 1) * self.page_size);
            for part in [start..start + edge, end - edge..end] {
                let part = part.start.max(self.bytes.start)..part.end.min(self.bytes.end);
                let follows = |last: &Range<usize>| {
                    last.end == part.start
                        && self.address(last.end - 1) + 1 == self.address(part.start)
                };
                match parts.last_mut() {
                    _ if part.is_empty() => {}
                    Some(last) if follows(last) => last.end = part.end,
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
    /// While a fork is under way, the frames that have been stored to since it began.
    raced: Option<Vec<usize>>,
}

impl Model {
    pub(super) fn new(page_size: usize) -> Self {
        Self {
            page_size,
            zeros: Rc::new(vec![0; page_size]),
            frames: Vec::new(),
            processes: BTreeMap::from([(FIRST, BTreeMap::new())]),
            stores: 0,
            raced: None,
        }
    }

    /// The pages of a new private mapping of zeros.
    pub(super) fn mapping(&mut self, address: u64, count: usize) -> Vec<Page> {
        let first_frame = self.frames.len();
        self.frames.resize(first_frame + count, self.zeros.clone());
        let page = |index| Page {
            address: address + (index * self.page_size) as u64,
            frame: first_frame + index,
            file: None,
            is_mapped: true,
            access: Some(Access::ReadWrite),
            is_inherited: true,
            watched: true,
            starts_mapping: index == 0,
        };
        (0..count).map(page).collect()
    }

    pub(super) fn add_area(&mut self, to: &Pages, pages: Vec<Page>) {
        let areas = self.processes.entry(to.process).or_default();
        areas.insert(to.area, pages);
    }

    /// The pages of a new mapping of a file of `contents`.
    pub(super) fn file(&mut self, address: u64, contents: &[u8], sharing: Sharing) -> Vec<Page> {
        let mut pages = self.mapping(address, contents.len() / self.page_size);
        for (page, bytes) in pages.iter_mut().zip(contents.chunks(self.page_size)) {
            self.frames[page.frame] = Rc::new(bytes.to_vec());
            page.file = Some((sharing, page.frame));
            if sharing == Sharing::Private {
                page.frame = self.copy_of(page.frame);
            }
        }
        pages
    }

    /// A new private page of zeros, to put in the place of `old`.
    pub(super) fn replacement(&mut self, old: &Page) -> Page {
        Page {
            watched: old.watched,
            starts_mapping: false,
            ..self.mapping(old.address, 1)[0]
        }
    }

    /// Gives a private page a new frame, with the bytes that it had at first.
    pub(super) fn discard(&mut self, page: &mut Page) {
        page.frame = match page.file {
            None => self.replacement(page).frame,
            Some((Sharing::Private, original)) => self.copy_of(original),
            Some((Sharing::Shared, _)) => page.frame,
        };
    }

    fn copy_of(&mut self, frame: usize) -> usize {
        self.frames.push(self.frames[frame].clone());
        self.frames.len() - 1
    }

    pub(super) fn start_fork(&mut self) {
        self.raced = Some(Vec::new());
    }

    pub(super) fn fork(&mut self, parent: usize, child: usize) {
        let raced = self.raced.take().unwrap_or_default();
        let mut areas = self.processes[&parent].clone();
        for page in areas.values_mut().flatten() {
            page.is_mapped &= page.is_inherited;
            if !page.is_shared() {
                // The child may have the bytes from before a racing store, or those from after it.
                page.watched &= !raced.contains(&page.frame);
                page.frame = self.copy_of(page.frame);
            }
        }
        self.processes.insert(child, areas);
    }

    pub(super) fn exit(&mut self, process: usize) {
        self.processes.remove(&process);
    }

    /// Those of `pages` that exist, up to the first that does not `follow` the one before.
    fn run(&self, pages: &Pages, follow: impl Fn(&Page, &Page) -> bool) -> Option<View> {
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

    /// Those of `pages` that the area has, whether they are still mapped or not.
    pub(super) fn view(&self, pages: &Pages) -> Option<View> {
        self.run(pages, |_, _| true)
    }

    /// Those of `pages` whose addresses have no gap, whether they are still mapped or not.
    pub(super) fn side_by_side(&self, pages: &Pages) -> Option<View> {
        self.run(pages, |page, next| self.is_next(page, next))
    }

    /// Those of `pages` that one call can name, since they are mapped and have no gap.
    pub(super) fn contiguous(&self, pages: &Pages) -> Option<View> {
        let view = self.run(pages, |page, next| {
            next.is_mapped && self.is_next(page, next)
        });
        view.filter(|view| view.pages[0].is_mapped)
    }

    /// Those of `pages` that are sure to be in the same mapping as the first.
    pub(super) fn in_one_mapping(&self, pages: &Pages) -> Option<View> {
        let view = self.run(pages, |_, next| !next.starts_mapping);
        view.filter(|view| view.pages[0].is_mapped)
    }

    fn is_next(&self, page: &Page, next: &Page) -> bool {
        page.address + self.page_size as u64 == next.address
    }

    /// Puts `changed` in place of the first of `pages`, as a mapping of its own.
    pub(super) fn set_apart(&mut self, pages: &Pages, changed: &[Page]) {
        let areas = self.processes.entry(pages.process).or_default();
        let area = areas.entry(pages.area).or_default();
        let range = pages.range.start..pages.range.start + changed.len();
        area[range.clone()].copy_from_slice(changed);
        for border in [range.start, range.end] {
            if let Some(page) = area.get_mut(border) {
                page.starts_mapping = true;
            }
        }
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
            if let Some(raced) = &mut self.raced {
                raced.push(frame);
            }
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
