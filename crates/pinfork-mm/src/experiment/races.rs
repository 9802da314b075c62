//! The scripts of [`Step::Races`](crate::Step::Races): one thread pins and stores while another
//! forks.
//!
//! Whichever comes first, the parent and the device must afterwards see the same bytes. Only the
//! child's copy of a page that was stored to meanwhile could be either, and is not looked at.

use alloc::vec::Vec;

use super::op::{FIRST, Layout, Op, Pages};
use super::writer::Writer;

/// Pinned pages that are there to make each fork last.
const BALLAST: usize = 512;
/// The pages that are pinned during a fork, one by one.
const RACING: usize = 48;
const ROUNDS: usize = 12;
/// A store comes after so many pins. A store can take far longer than a pin, so each of these
/// spreads the pins over another length of time.
const PINS_PER_STORE: [usize; 4] = [1, 3, 12, RACING];

pub(super) fn scripts() -> Vec<Vec<Op>> {
    PINS_PER_STORE.map(script).into()
}

fn script(pins_per_store: usize) -> Vec<Op> {
    let mut w = Writer::new();
    // A fork that goes by address comes to the ballast between the two, whichever way they grow.
    let early = w.map(FIRST, RACING / 2, Layout::Plain);
    let ballast = w.map(FIRST, BALLAST, Layout::Plain);
    let late = w.map(FIRST, RACING / 2, Layout::Plain);
    let stored = w.map(FIRST, RACING, Layout::Plain);
    w.store(&ballast);
    w.pin(&ballast);
    stored.each().step_by(2).for_each(|page| w.pin(&page));
    for _ in 0..ROUNDS {
        race(&mut w, [&early, &late], &stored, pins_per_store);
    }
    w.ops
}

fn race(w: &mut Writer, pinned: [&Pages; 2], stored: &Pages, pins_per_store: usize) {
    let [early, late] = pinned;
    for area in [early, late, stored] {
        w.store(area);
    }

    w.ops.push(Op::StartFork(FIRST));
    let mut to_store = stored.each();
    let to_pin = early.each().zip(late.each()).flat_map(<[Pages; 2]>::from);
    for (count, page) in (1_usize..).zip(to_pin) {
        w.pin(&page);
        if count.is_multiple_of(pins_per_store)
            && let Some(page) = to_store.next()
        {
            w.store(&page);
        }
    }
    let child = w.fork(FIRST);

    w.load(stored);
    w.device_loads(stored);
    for area in [early, late, stored] {
        w.both_write(area);
    }
    w.exit(child);
    for _ in 0..RACING {
        w.unpin_newest();
    }
}
