//! Scripts whose counts and sizes pass the limits that implementations tend to have.

use alloc::vec;
use alloc::vec::Vec;

use super::op::{FIRST, Layout, Op, Pages};
use super::writer::Writer;
use super::{Experiment, Reach};
use crate::{Access, Backing};

/// Past a counter of 8 bits.
const OVER_256: usize = 260;
/// Past Linux's `GUP_PIN_COUNTING_BIAS`, and a table of 1,024 entries.
const OVER_1024: usize = 1030;

fn script(write: impl FnOnce(&mut Writer)) -> Vec<Op> {
    let mut w = Writer::new();
    write(&mut w);
    w.ops
}

/// A child is forked, both write, and the child exits.
fn survive_a_fork(w: &mut Writer, areas: &[Pages]) {
    let child = w.fork(FIRST);
    areas.iter().for_each(|area| w.both_write(area));
    w.exit(child);
}

pub(super) fn many_pins(experiment: &Experiment) -> Vec<Vec<Op>> {
    let (stacked, apart, mappings) = match experiment.brief {
        true => (OVER_256, 34, 10),
        false => (OVER_1024, OVER_1024, OVER_256),
    };
    let on_one_page = script(|w| {
        let area = w.map(FIRST, 1, Layout::Plain);
        w.store(&area);
        // A counter that wraps reads 0 at a power of two.
        for count in 1..=stacked {
            w.pin(&area);
            if count >= 256 && count.is_power_of_two() {
                w.fork(FIRST);
                w.store(&area);
                w.ops.push(Op::DeviceLoad(0));
            }
        }
        // One that saturates reads 0 too early on the way down.
        (1..stacked).for_each(|_| w.unpin(0));
        survive_a_fork(w, &[area]);
    });
    let on_every_other_page = script(|w| {
        let area = [w.map(FIRST, 2 * apart, Layout::Plain)];
        w.store(&area[0]);
        (0..apart).for_each(|pin| w.pin(&area[0].part(2 * pin..2 * pin + 1)));
        survive_a_fork(w, &area);
        if !experiment.brief {
            (0..apart / 2).for_each(|index| w.unpin(index));
            survive_a_fork(w, &area);
        }
    });
    let in_many_mappings = script(|w| {
        for _ in 0..mappings {
            let area = w.map(FIRST, 1, Layout::Plain);
            w.store(&area);
            w.pin(&area);
        }
        survive_a_fork(w, &w.areas.clone());
    });
    // The crossed cases, which the host cannot try, have more than a brief script of the last two.
    if experiment.brief && experiment.reach == Reach::AnyProcess {
        return vec![on_one_page];
    }
    vec![on_one_page, on_every_other_page, in_many_mappings]
}

pub(super) fn large_pins(
    experiment: &Experiment,
    page_size: usize,
    huge: &[Backing],
) -> Vec<Vec<Op>> {
    // Over 4 MiB and two page tables, on each kind of page; then over 16 MiB or, with tiny pages,
    // a counter of 16 bits.
    let mut areas = vec![(1100, Layout::Plain)];
    areas.extend(
        huge.iter()
            .map(|&kind| (1100, Layout::AcrossHugePages(kind))),
    );
    areas.push((((17 << 20) / page_size).min(66_000), Layout::Large));
    if experiment.brief {
        areas = vec![(1100, Layout::Large)];
        // The host seldom has two huge pages to spare.
        if experiment.reach == Reach::AnyProcess {
            areas.extend(huge.iter().map(|&kind| (6, Layout::AcrossHugePages(kind))));
        }
    }
    let mut scripts = Vec::new();
    for (count, layout) in areas {
        let large = |write: &dyn Fn(&mut Writer, &Pages)| on_an_area(count, layout, write);
        scripts.push(large(&pin_and_fork));
        if experiment.brief || layout != Layout::Large {
            continue;
        }
        for access in [Access::ReadWrite, Access::ReadOnly] {
            scripts.push(large(&|w, area| {
                w.fork(FIRST);
                w.pin_as(area, access, false);
            }));
        }
        // A small pin far into a large mapping, once a large one has gone.
        scripts.push(large(&|w, area| {
            w.pin(area);
            w.pin(&area.part(count - 1..count));
            w.unpin(0);
            w.fork(FIRST);
        }));
    }
    scripts
}

/// For a subject that refuses a large pin, and may have a fault below its limit.
pub(super) fn ever_smaller_pins() -> impl Iterator<Item = Vec<Op>> {
    let counts = [550, 275, 140, 70, 35, 18].into_iter();
    counts.map(|count| on_an_area(count, Layout::Large, &pin_and_fork))
}

fn on_an_area(count: usize, layout: Layout, write: &dyn Fn(&mut Writer, &Pages)) -> Vec<Op> {
    script(|w| {
        let area = w.map(FIRST, count, layout);
        w.store(&area);
        write(w, &area);
        w.both_write(&area);
    })
}

fn pin_and_fork(w: &mut Writer, area: &Pages) {
    w.pin(&area.part(1..area.range.end));
    w.fork(FIRST);
}

pub(super) fn many_forks(experiment: &Experiment) -> Vec<Vec<Op>> {
    let (count, generations) = if experiment.brief {
        (9, 10)
    } else {
        (OVER_256, 18)
    };
    let on_two_pages = |write: &dyn Fn(&mut Writer, &Pages, &Pages)| {
        on_an_area(2, Layout::Plain, &|w, area| {
            write(w, &area.part(0..1), &area.part(1..2))
        })
    };
    let mut scripts = Vec::new();
    // With the parent, so many share the second page when it is pinned that 8 bits count to 1.
    scripts.push(on_two_pages(&|w, early, late| {
        w.pin(early);
        (0..count.min(256)).for_each(|_| _ = w.fork(FIRST));
        w.pin(late);
    }));
    if !experiment.brief {
        scripts.push(on_two_pages(&|w, early, late| {
            w.pin(early);
            for _ in 0..count {
                let child = w.fork(FIRST);
                w.cpu_writes(early);
                w.exit(child);
            }
            w.pin(late);
            w.fork(FIRST);
        }));
    }
    if experiment.reach == Reach::AnyProcess {
        scripts.push(on_two_pages(&|w, early, _| {
            let mut parent = FIRST;
            for _ in 0..generations {
                w.pin(&early.of(parent));
                let child = w.fork(parent);
                w.store(&early.of(parent));
                w.device_loads(early);
                w.load(&early.of(child));
                parent = child;
            }
        }));
    }
    scripts
}
