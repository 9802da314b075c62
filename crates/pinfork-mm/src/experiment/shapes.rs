//! The script of [`Step::PinShapes`](crate::Step::PinShapes): how pins lie to each other, and to
//! the borders in memory.

use alloc::vec::Vec;
use core::ops::Range;

use super::op::{Change, FIRST, Layout, Op, Pages};
use super::writer::Writer;
use crate::{Access, Sharing};

/// The pages that a pair of pins lies in.
const BLOCK: usize = 3;

/// Every way in which one range can lie to another, but for their order.
const PAIRS: [[Range<usize>; 2]; 7] = [
    [0..1, 2..3], // apart
    [0..1, 1..3], // touching
    [0..2, 1..3], // overlapping
    [0..1, 0..3], // with one start
    [2..3, 0..3], // with one end
    [1..2, 0..3], // one inside the other
    [0..2, 0..2], // equal
];

/// Which pin of a pair is released before the fork.
#[derive(Clone, Copy)]
enum Released {
    Neither,
    Older,
    Newer,
}

pub(super) fn script() -> Vec<Op> {
    let mut w = Writer::new();
    let pinned_late = map_across_borders(&mut w);
    let pinned_early = map_across_borders(&mut w);
    for area in &pinned_early {
        w.pin(area);
    }
    pin_pairs(&mut w);
    pin_parts_of_pages(&mut w);
    pin_scattered_frames(&mut w);
    let first_child = w.fork(FIRST);
    for area in &pinned_late {
        w.pin(area);
    }
    for area in w.areas.clone() {
        w.both_write(&area);
    }
    w.exit(first_child);
    change_little_between_forks(&mut w);
    // These have now been through a second fork.
    for area in pinned_early.iter().chain(&pinned_late) {
        w.both_write(area);
    }
    w.ops
}

fn map_across_borders(w: &mut Writer) -> [Pages; 3] {
    [Layout::Pair, Layout::AcrossTables, Layout::Heap].map(|layout| {
        let area = w.map(FIRST, 4, layout);
        w.store(&area);
        area
    })
}

fn pin_pairs(w: &mut Writer) {
    let mut cases = Vec::new();
    for [one, other] in PAIRS {
        for released in [Released::Neither, Released::Older, Released::Newer] {
            cases.push((one.clone(), other.clone(), released));
            cases.push((other.clone(), one.clone(), released));
        }
    }
    let area = w.map(FIRST, cases.len() * BLOCK, Layout::Plain);
    w.store(&area);
    for (index, (older, newer, released)) in cases.into_iter().enumerate() {
        let start = index * BLOCK;
        let [older, newer] =
            [older, newer].map(|pin| area.part(start + pin.start..start + pin.end));
        // In turn, neither is read-only, the older, the newer, both, and again neither.
        let access = |is_read_only| {
            if is_read_only {
                Access::ReadOnly
            } else {
                Access::ReadWrite
            }
        };
        w.pin_as(&older, access(matches!(index % 5, 1 | 3)), false);
        w.pin_as(&newer, access(matches!(index % 5, 2 | 3)), false);
        match released {
            Released::Neither => {}
            Released::Older => w.unpin(w.pins.len() - 2),
            Released::Newer => w.unpin_newest(),
        }
    }
}

/// A pin within one page, one across two, and two that share a page.
fn pin_parts_of_pages(w: &mut Writer) {
    let area = w.map(FIRST, 6, Layout::Plain);
    w.store(&area);
    for pages in [0..1, 1..3, 3..5, 4..6] {
        w.pin_as(&area.part(pages), Access::ReadWrite, true);
    }
    w.unpin_newest();
}

/// Pins whose frames no manager can move side by side: because other pins hold them apart, or
/// because some are a file's.
fn pin_scattered_frames(w: &mut Writer) {
    for layout in [Layout::Plain, Layout::File(Sharing::Shared)] {
        let area = w.map(FIRST, 3, layout);
        w.store(&area);
        area.each().for_each(|page| w.pin(&page));
        let middle = area.part(1..2);
        w.change(&middle, Change::Replace);
        w.pin(&middle);
        w.pin(&area);
    }
}

/// A fork may keep what it found for the next one. So between two forks, only the device stores,
/// and one pin takes the place of another. That is in a child, where the pins are partial too.
fn change_little_between_forks(w: &mut Writer) {
    let area = w.map(FIRST, 4, Layout::Plain);
    w.store(&area);
    let parent = w.fork(FIRST);
    let area = area.of(parent);
    let (kept, dropped, added) = (area.part(0..2), area.part(2..3), area.part(3..4));
    w.pin_as(&kept, Access::ReadWrite, true);
    w.pin(&dropped);
    for _ in 0..2 {
        let child = w.fork(parent);
        w.device_stores(&kept);
        w.load(&area.of(child));
        w.exit(child);
    }
    w.unpin_newest();
    w.pin(&added);
    w.fork(parent);
    w.both_write(&area);
}
