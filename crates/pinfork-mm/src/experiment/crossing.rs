//! The script that tries all [`cases`] side by side in one family, so that they share their forks.

use alloc::vec::Vec;

use super::cases::{self, BLOCK, Case, Event, FirstStore, MEMORIES, Moment, Past, PinKind, Pinner};
use super::op::{Change, FIRST, Op, Pages};
use super::writer::Writer;
use crate::Access;

/// The cases of one [`Pinner`].
#[derive(Clone)]
struct Group {
    /// The process that works on them.
    process: usize,
    /// One for each kind of memory.
    areas: Vec<Pages>,
    blocks: Vec<(Case, Pages)>,
}

pub(super) fn script() -> Vec<Op> {
    let mut w = Writer::new();
    write(&mut w, &cases::all());
    w.ops
}

fn write(w: &mut Writer, cases: &[Case]) {
    let alone = Group::map(w, cases, FIRST, Pinner::Alone);
    let of_parent = Group::map(w, cases, FIRST, Pinner::Parent);
    let of_child = Group::map(w, cases, FIRST, Pinner::Child);
    let of_grandchild = Group::map(w, cases, FIRST, Pinner::Grandchild);
    let child = alone.pin_and_fork(w);

    // These are mapped late, so that only processes that are about to exit come to share them.
    let of_survivor = Group::map(w, cases, FIRST, Pinner::Survivor);
    let second_child = of_parent.pin_and_fork(w);
    let of_orphan = Group::map(w, cases, child, Pinner::Orphan);

    // The child also pins the very ranges that its parent has pinned, and releases every other one.
    let twins = alone.in_process(child);
    w.ops.push(Op::MapDevice(child));
    for (index, (_, block)) in twins.blocks.iter().enumerate() {
        w.pin(block);
        if index % 2 == 0 {
            w.unpin_newest();
        }
    }
    let grandchild = of_child.in_process(child).pin_and_fork(w);
    twins.store_and_look(w, grandchild);
    w.exit(second_child);
    w.exit_leaving_pins(child);

    w.ops.push(Op::MapDevice(FIRST));
    let last_child = of_survivor.pin_and_fork(w);
    let lost_child = w.fork(grandchild);
    w.exit(lost_child);
    let of_both = of_orphan.with(of_grandchild);
    of_both.in_process(grandchild).pin_and_fork(w);

    // The oldest pins have now been through more forks and some exits. One more fork fails half way.
    w.fork_with(FIRST, Some(alone.blocks.len() * BLOCK));
    alone.store_and_look(w, last_child);
    of_parent.store_and_look(w, last_child);

    // A frame that was freed under a pin has had time to be given to somebody else.
    w.device_loads_everywhere();
    w.device_stores_through_left_pins();
    of_child.areas.iter().for_each(|area| w.load(area));
    of_survivor.areas.iter().for_each(|area| w.load(area));
    w.device_loads_everywhere();
}

impl Group {
    /// Has `process` map the blocks of `pinner`, and give each page its past.
    fn map(w: &mut Writer, cases: &[Case], process: usize, pinner: Pinner) -> Self {
        let mut group = Self {
            process,
            areas: Vec::new(),
            blocks: Vec::new(),
        };
        for memory in MEMORIES {
            let mut cases = cases.to_vec();
            cases.retain(|case| case.pinner == pinner && case.memory == memory);
            let area = w.map(process, cases.len() * BLOCK, memory);
            for (case, start) in cases.into_iter().zip((0..).step_by(BLOCK)) {
                let block = area.part(start..start + BLOCK);
                give_pasts(w, &case, &block);
                group.blocks.push((case, block));
            }
            group.areas.push(area);
        }
        group
    }

    /// Its cases and those of `other`, to share one fork.
    fn with(mut self, other: Self) -> Self {
        self.areas.extend(other.areas);
        self.blocks.extend(other.blocks);
        self
    }

    /// The same blocks, as a descendant has inherited them.
    fn in_process(&self, process: usize) -> Self {
        let mut group = self.clone();
        group.process = process;
        for area in &mut group.areas {
            area.process = process;
        }
        for (_, block) in &mut group.blocks {
            block.process = process;
        }
        group
    }

    /// Takes every case through its pin, a fork, its event and the stores. Returns the child.
    fn pin_and_fork(&self, w: &mut Writer) -> usize {
        self.events(w, Moment::BeforeThePin, self.process);
        for (case, block) in &self.blocks {
            pin(w, case, block);
        }
        self.events(w, Moment::BeforeTheFork, self.process);
        let child = w.fork(self.process);
        self.events(w, Moment::AfterTheFork, self.process);
        self.events(w, Moment::InTheChild, child);

        self.first_stores(w, child);
        self.undo_changes(w);
        self.store_and_look(w, child);
        child
    }

    fn events(&self, w: &mut Writer, now: Moment, process: usize) {
        for (case, block) in &self.blocks {
            if let Some((event, moment)) = case.event
                && moment == now
            {
                happen(w, event, &block.of(process), case.spares_a_page);
            }
        }
    }

    fn first_stores(&self, w: &mut Writer, child: usize) {
        let blocks_of = |first| {
            let chosen = self.blocks.iter();
            let chosen = chosen.filter(move |(case, _)| case.first_store == first);
            chosen.map(|(_, block)| block)
        };
        blocks_of(FirstStore::Child).for_each(|block| w.store(&block.of(child)));
        blocks_of(FirstStore::Device).for_each(|block| w.device_stores(block));
        blocks_of(FirstStore::Pinner).for_each(|block| w.store(block));
        for area in &self.areas {
            w.device_loads(area);
            w.load(area);
        }
    }

    fn undo_changes(&self, w: &mut Writer) {
        for (case, block) in &self.blocks {
            if case.kind == PinKind::OfReadOnlyPages {
                w.change(block, Change::WRITABLE);
            }
            if let Some((Event::Change(change), moment)) = case.event
                && let Some(undo) = change.undo()
                && moment != Moment::InTheChild
            {
                w.change(block, undo);
            }
        }
    }

    /// The pinner stores everywhere. The device must see that, and `child` must not.
    fn store_and_look(&self, w: &mut Writer, child: usize) {
        for area in &self.areas {
            w.store(area);
            w.device_loads(area);
        }
        for area in &self.areas {
            w.load(&area.of(child));
        }
    }
}

fn give_pasts(w: &mut Writer, case: &Case, block: &Pages) {
    for (past, page) in case.pasts.into_iter().zip(block.each()) {
        match past {
            Past::Untouched => {}
            Past::Loaded => w.load(&page),
            Past::Stored => w.store(&page),
            Past::StoredByTheDevice => {
                w.pin(&page);
                w.device_stores(&page);
                w.unpin_newest();
                if case.has_read_back {
                    w.load(&page);
                }
            }
        }
    }
    for event in case.early_events.into_iter().flatten() {
        // A store would wipe out the other pasts, so it takes only half of the block.
        let pages = match event {
            Event::Store(_) | Event::Change(Change::Discard | Change::FreeLazily) => {
                block.halves()[usize::from(case.spares_a_page)].clone()
            }
            _ => block.clone(),
        };
        happen(w, event, &pages, false);
    }
}

fn pin(w: &mut Writer, case: &Case, block: &Pages) {
    let access = match case.kind {
        PinKind::Writable => Access::ReadWrite,
        PinKind::ReadOnly | PinKind::OfReadOnlyPages => Access::ReadOnly,
    };
    if case.kind == PinKind::OfReadOnlyPages {
        w.change(block, Change::READ_ONLY);
    }
    if case.pins_page_by_page {
        block.each().for_each(|page| w.pin_as(&page, access, false));
    } else {
        w.pin_as(block, access, false);
    }
}

/// Writes `event` on `block`, or on all of it but the first page.
pub(super) fn happen(w: &mut Writer, event: Event, block: &Pages, spares_a_page: bool) {
    let (start, end) = (block.range.start, block.range.end);
    let pages = block.part(start + usize::from(spares_a_page)..end);
    match event {
        Event::Change(Change::Unmap) => {
            w.change(&pages, Change::Unmap);
            w.ops.push(Op::FailingPin(block.clone()));
        }
        Event::Change(change) => w.change(&pages, change),
        Event::PassingChange(change) => {
            w.change(&pages, change);
            if let Some(undo) = change.undo() {
                w.change(&pages, undo);
            }
        }
        Event::Store(storer) => w.ops.push(Op::StoreBy(pages, storer)),
        Event::FailingPin => {
            // Pages of the range lie on both sides of the one that it fails at.
            let bad = start.midpoint(end);
            let bad = block.part(bad..bad + 1);
            w.change(&bad, Change::READ_ONLY);
            w.ops.push(Op::FailingPin(block.clone()));
            w.change(&bad, Change::WRITABLE);
        }
        Event::PassingPin => {
            w.pin(&pages);
            w.unpin_newest();
        }
    }
}
