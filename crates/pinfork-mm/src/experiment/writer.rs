//! Writing a script: numbering what it makes, and spelling out the checks that all scripts share.

use alloc::vec;
use alloc::vec::Vec;

use super::op::{Change, FIRST, Layout, Op, Pages};
use crate::Access;

pub(super) struct Writer {
    pub(super) ops: Vec<Op>,
    /// The living processes, the oldest first.
    pub(super) processes: Vec<usize>,
    /// The pins that are held, the oldest first.
    pub(super) pins: Vec<(usize, Pages)>,
    /// The pins that have outlived their process.
    left_pins: Vec<usize>,
    pub(super) areas: Vec<Pages>,
    forks: usize,
    pins_made: usize,
}

impl Writer {
    pub(super) fn new() -> Self {
        Self {
            ops: Vec::new(),
            processes: vec![FIRST],
            pins: Vec::new(),
            left_pins: Vec::new(),
            areas: Vec::new(),
            forks: 0,
            pins_made: 0,
        }
    }

    pub(super) fn map(&mut self, process: usize, count: usize, layout: Layout) -> Pages {
        let area = Pages {
            process,
            area: self.areas.len(),
            range: 0..count,
        };
        self.areas.push(area.clone());
        self.ops.push(Op::Map(area.clone(), layout));
        area
    }

    pub(super) fn store(&mut self, pages: &Pages) {
        self.ops.push(Op::Store(pages.clone()));
    }

    pub(super) fn load(&mut self, pages: &Pages) {
        self.ops.push(Op::Load(pages.clone()));
    }

    pub(super) fn change(&mut self, pages: &Pages, change: Change) {
        self.ops.push(Op::Change(pages.clone(), change));
    }

    pub(super) fn pin(&mut self, pages: &Pages) {
        self.pin_as(pages, Access::ReadWrite, false);
    }

    pub(super) fn pin_as(&mut self, pages: &Pages, access: Access, partial: bool) {
        self.pins.push((self.pins_made, pages.clone()));
        self.ops.push(Op::Pin {
            pin: self.pins_made,
            pages: pages.clone(),
            access,
            partial,
        });
        self.pins_made += 1;
    }

    /// Releases the pin at `index` of those that are held.
    pub(super) fn unpin(&mut self, index: usize) {
        self.ops.push(Op::Unpin(self.pins.remove(index).0));
    }

    pub(super) fn unpin_newest(&mut self) {
        self.unpin(self.pins.len() - 1);
    }

    pub(super) fn fork(&mut self, parent: usize) -> usize {
        self.fork_with(parent, None)
    }

    pub(super) fn fork_with(&mut self, parent: usize, spare: Option<usize>) -> usize {
        self.forks += 1;
        self.processes.push(self.forks);
        self.ops.push(Op::Fork {
            parent,
            child: self.forks,
            spare,
        });
        self.forks
    }

    pub(super) fn exit(&mut self, process: usize) {
        self.processes.retain(|&other| other != process);
        self.pins.retain(|(_, pages)| pages.process != process);
        self.ops.push(Op::Exit(process));
    }

    pub(super) fn exit_leaving_pins(&mut self, process: usize) {
        self.processes.retain(|&other| other != process);
        let left = self
            .pins
            .extract_if(.., |(_, pages)| pages.process == process);
        self.left_pins.extend(left.map(|(pin, _)| pin));
        self.ops.push(Op::ExitLeavingPins(process));
    }

    /// The device loads through every process's pins on `pages`.
    pub(super) fn device_loads(&mut self, pages: &Pages) {
        let loads = self.pins_on(pages).map(|(pin, _)| Op::DeviceLoad(*pin));
        self.ops.extend(loads.collect::<Vec<_>>());
    }

    pub(super) fn device_loads_everywhere(&mut self) {
        let held = self.pins.iter().map(|(pin, _)| pin);
        let loads = held.chain(&self.left_pins).map(|&pin| Op::DeviceLoad(pin));
        self.ops.extend(loads);
    }

    /// The device stores through one process's pins on `pages`.
    pub(super) fn device_stores(&mut self, pages: &Pages) {
        let own = self.pins_on(pages);
        let own = own.filter(|(_, pinned)| pinned.process == pages.process);
        let stores = own.map(|(pin, _)| Op::DeviceStore(*pin));
        self.ops.extend(stores.collect::<Vec<_>>());
    }

    pub(super) fn device_stores_through_left_pins(&mut self) {
        let stores = self.left_pins.iter().map(|&pin| Op::DeviceStore(pin));
        self.ops.extend(stores);
    }

    /// A process stores. Its pins must show that, and no other pin or process may.
    pub(super) fn cpu_writes(&mut self, pages: &Pages) {
        self.store(pages);
        self.device_loads(pages);
        self.others_load(pages);
    }

    /// The device stores through a process's pins, and the process must see that.
    pub(super) fn device_writes(&mut self, pages: &Pages) {
        self.device_stores(pages);
        self.load(pages);
    }

    /// The device goes first, as the CPU's store would end any sharing before it was seen.
    pub(super) fn both_write(&mut self, pages: &Pages) {
        self.device_writes(pages);
        self.cpu_writes(pages);
    }

    pub(super) fn others_load(&mut self, pages: &Pages) {
        let others = self.processes.iter().filter(|&&p| p != pages.process);
        self.ops.extend(others.map(|&p| Op::Load(pages.of(p))));
    }

    /// The pins, of any process, on any of `pages`.
    fn pins_on(&self, pages: &Pages) -> impl Iterator<Item = &(usize, Pages)> {
        self.pins.iter().filter(move |(_, pinned)| {
            let (a, b) = (&pinned.range, &pages.range);
            pinned.area == pages.area && a.start < b.end && b.start < a.end
        })
    }
}
