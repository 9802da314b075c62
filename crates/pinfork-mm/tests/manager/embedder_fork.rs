//! The process that holds a manager forks.

use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Barrier};
use std::thread;

use pinfork_mm::Access;
use pinfork_mm::manager::{
    Address, Error, Fault, Mapping, Mirror, Options, PAGE_SIZE, Placement, Platform, Protection,
};

use crate::sys::in_child;
use crate::{byte, host_pins, process};

#[track_caller]
fn assert_inherited<T>(result: Result<T, Error>) {
    assert!(matches!(result, Err(Error::Inherited)));
}

fn start_afresh() {
    let (_, space, base) = process(Options::default(), 1);
    let pin = space.pin(base, 1, Access::ReadWrite).unwrap();
    pin.write(0, &[9]).unwrap();
    assert_eq!(byte(&space.fork(()).unwrap(), base), 9);
}

#[test]
fn child_gets_errors_and_its_drops_release_nothing() {
    let (manager, space, base) = process(Options::default(), 2);
    let file = manager.file().unwrap();
    file.write(0, &[2]).unwrap();
    space.write(base, &[1]).unwrap();
    let pin = space.pin(base, 2 * PAGE_SIZE, Access::ReadWrite).unwrap();
    pin.host_address().unwrap();
    let before = manager.counters().unwrap();

    let (manager, space, file, pin) = in_child((manager, space, file, pin), |inherited| {
        let (manager, space, file, pin) = &inherited;
        assert_inherited(manager.frames());
        assert_inherited(manager.reserve(PAGE_SIZE));
        assert_inherited(space.write(base, &[7]));
        assert_inherited(space.fork(()));
        assert_inherited(file.resize(0));
        assert_inherited(pin.write(0, &[7]));
        assert_inherited(pin.host_address());
        // The new manager's mapping may well be where the old one's was.
        let (_, fresh, base) = process(Options::default(), 1);
        drop(inherited);
        let _pin = fresh.pin(base, 1, Access::ReadWrite).unwrap();
        fresh.fork(()).unwrap();
    });

    assert_eq!(manager.counters().unwrap(), before);
    let mut seen = [0; 2];
    pin.read(0, &mut seen[..1]).unwrap();
    file.read(0, &mut seen[1..]).unwrap();
    assert_eq!((byte(&space, base), seen), (1, [1, 2]));
}

/// Keeps its address space's lock from one meeting at the barrier to the next.
struct Stalls(Arc<Barrier>);

impl Platform for Stalls {
    fn map(&mut self, _: Range<Address>, _: u64, _: Protection) -> io::Result<()> {
        self.0.wait();
        self.0.wait();
        Ok(())
    }

    fn unmap(&mut self, _: Range<Address>) -> io::Result<()> {
        Ok(())
    }

    fn clear(&mut self) {}
}

#[test]
fn child_never_waits_for_a_lock_that_was_held_at_the_fork() {
    let (manager, space, base) = process(Options::default(), 1);
    let barrier = Arc::new(Barrier::new(2));
    let stalling = manager.address_space(Stalls(barrier.clone())).unwrap();
    stalling
        .map(
            Placement::Fixed(base),
            1,
            Protection::READ,
            Mapping::Private,
        )
        .unwrap();
    let holder = thread::spawn(move || stalling.fault(base, Fault::Read).unwrap());
    barrier.wait();
    let _parents = in_child((manager, space), |(manager, space)| {
        assert_inherited(manager.counters());
        drop((manager, space));
        start_afresh();
    });
    barrier.wait();
    holder.join().unwrap();
}

#[test]
fn mirror_survives_a_thousand_forks_beside_a_pinning_thread() {
    let Some(sources) = host_pins() else { return };
    let (manager, space, base) = process(Options::default(), 2);
    let space = Arc::new(space);
    let mirror =
        |address| Mirror::new(space.pin(address, 1, Access::ReadWrite).unwrap(), &sources).unwrap();
    let (mut kept, done) = (mirror(base), AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Relaxed) {
                drop((mirror(base + PAGE_SIZE), space.fork(()).unwrap()));
                thread::yield_now();
            }
        });
        let forks = scope.spawn(|| {
            for round in (0..250).cycle().take(1000) {
                kept = in_child(kept, |mut kept| {
                    assert_inherited(kept.write(0, &[255]));
                    drop(kept);
                    start_afresh();
                });
                kept.write(0, &[round]).unwrap();
                assert_eq!(byte(&space, base), round);
            }
            drop(kept);
        });
        let outcome = forks.join();
        done.store(true, Relaxed);
        outcome.unwrap();
    });
    assert_eq!(manager.counters().unwrap().pinned_bytes(), 0);
}
