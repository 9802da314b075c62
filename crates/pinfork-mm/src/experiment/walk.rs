//! The walk: rounds of random operations, which depend on nothing but the seed.
//!
//! Areas are small and choices lean towards what is pinned, so that pins, forks and exits keep
//! meeting on the same pages.

use alloc::vec::Vec;

use fastrand::Rng;

use super::cases::{EVENTS, Event};
use super::crossing::happen;
use super::model::is_landmark;
use super::op::{Change, FIRST, Layout, Op, Pages};
use super::writer::Writer;
use super::{Experiment, Reach};
use crate::{Access, Backing, Sharing};

const MAX_PROCESSES: usize = 6;
const MAX_PINS: usize = 8;
const MAX_AREAS: usize = 4;
/// The pages of a large area: more than one page table maps.
const LARGE: usize = 530;

/// `huge` lists the kinds of huge page that the walk may ask for.
pub(super) fn rounds(experiment: &Experiment, huge: &[Backing]) -> Vec<Vec<Op>> {
    let mut rng = Rng::with_seed(experiment.seed);
    let round = |number| {
        let mut walk = Walk {
            w: Writer::new(),
            rng: &mut rng,
            layouts: Vec::new(),
            experiment,
            huge,
        };
        walk.map(FIRST);
        // Some state goes stale only after a long history.
        let moves = if number % 16 == 15 { 300 } else { 40 };
        (0..moves).for_each(|_| walk.make_a_move());
        walk.check_everything();
        let mut ops = walk.w.ops;
        ops.retain(|op| {
            experiment.walk_protects || !matches!(op, Op::Change(_, Change::Protect(_)))
        });
        ops
    };
    (0..experiment.rounds).map(round).collect()
}

struct Walk<'a> {
    w: Writer,
    rng: &'a mut Rng,
    /// That of each area.
    layouts: Vec<Layout>,
    experiment: &'a Experiment,
    huge: &'a [Backing],
}

impl Walk<'_> {
    fn make_a_move(&mut self) {
        match self.below(100) {
            0..24 => self.pin(),
            24..34 => self.unpin(),
            34..52 => self.fork(),
            52..60 => self.exit(),
            60..66 => {
                let pages = self.any_pages();
                self.w.store(&pages);
            }
            66..70 => {
                let pages = self.any_pages();
                self.w.load(&pages);
            }
            70..85 => {
                let pages = self.pinned_pages();
                self.check(&pages);
            }
            85..88 if self.layouts.len() < MAX_AREAS => {
                let process = self.actor();
                self.map(process);
            }
            _ => self.change_a_mapping(),
        }
    }

    fn map(&mut self, process: usize) {
        // The host cannot pin across mappings, and is charged for a huge page whole.
        let is_free = self.experiment.reach == Reach::AnyProcess;
        let layout = match self.below(16) {
            0 if is_free => Layout::Large,
            1 | 2 => Layout::AcrossTables,
            3..=5 if is_free => Layout::Pair,
            6 | 12 if is_free && !self.huge.is_empty() => {
                Layout::AcrossHugePages(self.huge[self.below(self.huge.len())])
            }
            // The first area is one that every subject has.
            7..=9 if !self.layouts.is_empty() => Layout::File(Sharing::Private),
            10 | 11 if !self.layouts.is_empty() => Layout::File(Sharing::Shared),
            _ => Layout::Plain,
        };
        let count = match layout {
            Layout::Large => LARGE,
            Layout::Plain => 1 + self.below(8),
            _ => 2 * (1 + self.below(3)),
        };
        self.layouts.push(layout);
        let area = self.w.map(process, count, layout);
        // Otherwise its pages are first touched by a load, a pin or a fork.
        if self.rng.bool() {
            self.w.store(&area);
        }
    }

    fn pin(&mut self) {
        if self.w.pins.len() == MAX_PINS {
            self.unpin();
        }
        let (held, mut pages) = (self.pinned_pages(), self.any_pages());
        // Records that are nearly alike get mixed up.
        if held.area == pages.area {
            let (old, new) = (&held.range, &pages.range);
            match self.below(8) {
                0 => pages = held,
                1 => pages.range = old.clone(),
                2 if old.start < new.end => pages = held.part(old.start..new.end),
                3 if new.start < old.end => pages = held.part(new.start..old.end),
                _ => {}
            }
        }
        if self.experiment.reach == Reach::FirstProcess {
            pages.process = FIRST;
        }
        let access = match self.below(4) {
            0 => Access::ReadOnly,
            _ => Access::ReadWrite,
        };
        let partial = self.below(4) == 0;
        self.w.pin_as(&pages, access, partial);
        if self.below(4) == 0 {
            self.check(&pages);
        }
    }

    fn unpin(&mut self) {
        if !self.w.pins.is_empty() {
            let index = self.below(self.w.pins.len());
            if self.rng.bool() {
                self.check(&self.w.pins[index].1.clone());
            }
            self.w.unpin(index);
        }
    }

    fn fork(&mut self) {
        if self.w.processes.len() == MAX_PROCESSES {
            self.exit();
        }
        let parent = self.actor();
        if self.below(8) == 0 {
            // Whether that fork fails is not known here, so nothing more is asked of its child.
            let spare = self.below(4);
            let child = self.w.fork_with(parent, Some(spare));
            self.check_pins_of(parent);
            self.w.exit(child);
        }
        self.w.fork(parent);
        if self.rng.bool() {
            self.check_pins_of(parent);
        }
    }

    fn exit(&mut self) {
        let spared = usize::from(self.experiment.reach == Reach::FirstProcess || self.rng.bool());
        if self.w.processes.len() > 1 {
            let index = spared + self.below(self.w.processes.len() - spared);
            let process = self.w.processes[index];
            if self.experiment.reach == Reach::AnyProcess && self.below(4) == 0 {
                self.w.exit_leaving_pins(process);
            } else {
                self.w.exit(process);
            }
        }
    }

    fn change_a_mapping(&mut self) {
        let mut pages = self.any_pages();
        pages.process = self.actor();
        // Linux changes a hugetlb page only whole.
        if self.layouts[pages.area] == Layout::AcrossHugePages(Backing::Hugetlb) {
            return;
        }
        let is_on_the_host = self.experiment.reach == Reach::FirstProcess;
        let is_file = matches!(self.layouts[pages.area], Layout::File(_));
        match self.below(if is_on_the_host { 6 } else { 12 }) {
            0 => self.w.change(&pages, Change::Replace),
            // The host moves pages with MREMAP_DONTUNMAP, which took no file before Linux 5.13.
            1 | 2 if is_on_the_host && is_file => {}
            1 | 2 => self.w.change(&pages, Change::Remap),
            6.. => self.any_event(&pages),
            _ => {
                self.w.change(&pages, Change::READ_ONLY);
                for _ in 0..self.below(3) {
                    // io_uring cannot pin pages that are read-only.
                    match self.rng.bool() || self.experiment.reach == Reach::FirstProcess {
                        true => self.fork(),
                        false => self.pin(),
                    }
                }
                self.w.change(&pages, Change::WRITABLE);
            }
        }
    }

    fn any_event(&mut self, pages: &Pages) {
        let event = EVENTS[self.below(EVENTS.len())];
        happen(&mut self.w, event, pages, false);
        if let Event::Change(change) = event
            && let Some(undo) = change.undo()
        {
            self.fork();
            self.w.change(pages, undo);
        }
    }

    /// The pages' process, the device or another process stores, and the others look.
    fn check(&mut self, pages: &Pages) {
        match self.below(5) {
            0 => {
                let other = self.any_process();
                self.w.cpu_writes(&pages.of(other));
            }
            1 => {
                self.w.device_writes(pages);
                self.w.others_load(pages);
            }
            _ => self.w.cpu_writes(pages),
        }
    }

    fn check_pins_of(&mut self, process: usize) {
        for (_, pages) in self.w.pins.clone() {
            if pages.process == process {
                self.check(&pages);
            }
        }
    }

    fn check_everything(&mut self) {
        self.w.device_loads_everywhere();
        self.w.device_stores_through_left_pins();
        for area in self.w.areas.clone() {
            for process in self.w.processes.clone() {
                let pins = &self.w.pins;
                if (pins.iter()).any(|(_, p)| (p.process, p.area) == (process, area.area)) {
                    self.w.both_write(&area.of(process));
                }
            }
        }
    }

    /// A process that may map, pin and fork: more often than not, one that has pins.
    fn actor(&mut self) -> usize {
        match (self.experiment.reach, self.below(3)) {
            (Reach::FirstProcess, _) => FIRST,
            (Reach::AnyProcess, 0) => self.any_process(),
            (Reach::AnyProcess, _) => self.pinned_pages().process,
        }
    }

    fn any_process(&mut self) -> usize {
        let index = self.below(self.w.processes.len());
        self.w.processes[index]
    }

    fn any_pages(&mut self) -> Pages {
        let (index, process) = (self.below(self.w.areas.len()), self.any_process());
        let area = self.w.areas[index].of(process);
        let count = area.range.end;
        let mut page = || loop {
            let number = self.below(count);
            if count < LARGE || is_landmark(number, count) {
                break number;
            }
        };
        let (a, b) = (page(), page());
        area.part(a.min(b)..a.max(b) + 1)
    }

    fn pinned_pages(&mut self) -> Pages {
        if self.w.pins.is_empty() {
            return self.any_pages();
        }
        let index = self.below(self.w.pins.len());
        self.w.pins[index].1.clone()
    }

    /// Drawn as 32 bits, so that a seed gives the same walk on every machine.
    fn below(&mut self, bound: usize) -> usize {
        self.rng.u32(..) as usize % bound
    }
}
