//! What contents cannot show: how much a fork copies, what it records, and what it earns.

use pinfork_mm::Access;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::thread;

use pinfork_mm::manager::{
    Error, Fault, Limit, Mapping, Mirror, Options, PAGE_SIZE, Placement, Protection,
};

use crate::sys::swap_on_host;
use crate::{byte, host_pins, process, resident_bytes};

#[test]
fn a_large_copy_is_exact_and_its_zero_pages_cost_nothing() {
    // With no limit of its own, a manager in a cgroup copies zeros too.
    let options = Options::default().limit(Limit::Memory, 1 << 30);
    let (manager, space, base) = process(options, 3000);
    let mark = |page: u64| {
        if page < 2000 {
            (page % 255) as u8 + 1
        } else {
            0
        }
    };
    let last_byte = |page| base + page * PAGE_SIZE + (PAGE_SIZE - 1);
    (0..3000).for_each(|page| space.write(last_byte(page), &[mark(page)]).unwrap());
    let _pin = space
        .pin(base, 3000 * PAGE_SIZE, Access::ReadWrite)
        .unwrap();
    let before = resident_bytes(&manager);
    let child = space.fork(()).unwrap();
    assert_eq!(resident_bytes(&manager) - before, 2000 * PAGE_SIZE);
    assert!((0..3000).all(|page| byte(&child, last_byte(page)) == mark(page)));
}

#[test]
fn records_grow_with_extents_and_not_with_pages() {
    let (manager, space, base) = process(Options::default(), (1 << 40) / PAGE_SIZE);
    let extents = || manager.counters().unwrap().extents();
    space.write(base + (1 << 39), &vec![1; 200 << 12]).unwrap();
    assert_eq!(extents(), 2);
    let pin = |index: u64| {
        space
            .pin(
                base + (1 << 39) + 2 * index * PAGE_SIZE,
                1,
                Access::ReadWrite,
            )
            .unwrap()
    };
    let pins: Vec<_> = (0..100).map(pin).collect();
    assert_eq!(
        extents(),
        2 + 100,
        "a pin splits neither the mapping nor its extent"
    );
    drop((space.fork(()).unwrap(), pins));
    let _child = space.fork(()).unwrap();
    assert_eq!(extents(), 4);
}

#[test]
fn host_address_is_contiguous_over_scattered_frames() {
    let (_, space, base) = process(Options::default(), 2);
    // A file's frames are never moved.
    (space.map(
        Placement::Fixed(base),
        1,
        Protection::READ_WRITE,
        Mapping::Shared,
    ))
    .unwrap();
    space.write(base + PAGE_SIZE, &[2]).unwrap();
    space.write(base + (PAGE_SIZE - 1), &[1]).unwrap();
    let [scattered, whole] = [2, 1].map(|len| {
        space
            .pin(base + (PAGE_SIZE - 1), len, Access::ReadWrite)
            .unwrap()
    });
    assert_eq!(
        [
            swap_on_host(&scattered, 0, 3),
            swap_on_host(&scattered, 1, 4)
        ],
        [1, 2]
    );
    assert_eq!(
        (swap_on_host(&whole, 0, 5), byte(&space, base + PAGE_SIZE)),
        (3, 4)
    );
}

#[test]
fn real_dma_reaches_the_parent_after_fork_and_outlives_it() {
    let Some(sources) = host_pins() else { return };
    let (manager, space, base) = process(Options::default(), 2);
    space.write(base + PAGE_SIZE, &[1]).unwrap();
    let pin = space
        .pin(base + (PAGE_SIZE - 1), 2, Access::ReadWrite)
        .unwrap();
    let mut mirror = Mirror::new(pin, &sources).unwrap();
    assert!(!mirror.provenance().is_degraded());
    let child = space.fork(()).unwrap();
    space.write(base + (PAGE_SIZE - 1), &[2]).unwrap();
    mirror.write(1, &[3]).unwrap();
    assert_eq!(
        [&space, &child].map(|space| byte(space, base + PAGE_SIZE)),
        [3, 1]
    );
    drop((space, child));
    let mut seen = [0; 2];
    mirror.read(0, &mut seen).unwrap();
    assert_eq!(seen, [2, 3]);
    drop(mirror);
    assert_eq!(manager.counters().unwrap().allocated_bytes(), 0);
}

#[test]
fn a_childs_frames_serve_the_next_fork_up_to_the_bound() {
    let (manager, space, base) = process(Options::default().recycle(6 * PAGE_SIZE), 8);
    let recycled = || manager.counters().unwrap().recycled_bytes() / PAGE_SIZE;
    let _pin = space.pin(base, 8 * PAGE_SIZE, Access::ReadWrite).unwrap();
    for _ in 0..3 {
        let child = space.fork(()).unwrap();
        assert_eq!(recycled(), 0);
        let mut seen = vec![9; 8 << 12];
        child.read(base, &mut seen).unwrap();
        assert!(seen == [0; 8 << 12], "an earlier child's bytes");
        child.write(base, &[7; 8 << 12]).unwrap();
        drop(child);
        assert_eq!((recycled(), resident_bytes(&manager)), (6, 14 * PAGE_SIZE));
    }
    manager.trim().unwrap();
    assert_eq!((recycled(), resident_bytes(&manager)), (0, 8 * PAGE_SIZE));
}

#[test]
fn recycled_frames_are_zeros_to_whoever_needs_them_as_the_last_memory() {
    for through_reserve in [false, true] {
        let options = Options::default().limit(Limit::Memory, 4 << 12);
        let (manager, space, base) = process(options.recycle(u64::MAX), 4);
        space.fork(()).unwrap().write(base, &[7; 4 << 12]).unwrap();
        assert_eq!(manager.counters().unwrap().recycled_bytes(), 4 << 12);
        if through_reserve {
            manager.reserve(4 << 12).unwrap();
        }
        (0..4).for_each(|page| space.fault(base + page * PAGE_SIZE, Fault::Write).unwrap());
        assert!((0..4).all(|page| byte(&space, base + page * PAGE_SIZE) == 0));
        assert_eq!(manager.counters().unwrap().recycled_bytes(), 0);
    }
}

#[test]
fn the_limit_on_extents_stops_forks_and_maps_but_never_a_store() {
    let (_, space, base) = process(Options::default().limit(Limit::Extents, 500), 400);
    let page = |number: u64| base + number * PAGE_SIZE;
    (0..100).for_each(|run| space.write(page(4 * run), &[1; 3 << 12]).unwrap());
    let children: Vec<_> = std::iter::from_fn(|| space.fork(()).ok()).collect();
    assert_eq!(children.len(), 3);
    for run in 0..100 {
        space.write(page(4 * run + 1), &[2]).unwrap();
    }
    (0..400).for_each(|number| children[0].fault(page(number), Fault::Write).unwrap());
    let refused = space.map(Placement::Anywhere, 1, Protection::READ, Mapping::Private);
    assert!(matches!(refused, Err(Error::Limit(Limit::Extents))));
    assert_eq!([byte(&space, page(5)), byte(&children[0], page(5))], [2, 1]);
}

#[test]
fn a_fork_that_may_not_copy_enough_fails_and_can_be_tried_again() {
    let (_, space, base) = process(Options::default(), 2);
    let _pin = space.pin(base, 2 * PAGE_SIZE, Access::ReadWrite).unwrap();
    space.set_fork_copy_limit(Some(PAGE_SIZE)).unwrap();
    assert_eq!(space.fork(()).unwrap_err().errno(), libc::ENOMEM);
    space.set_fork_copy_limit(Some(2 * PAGE_SIZE)).unwrap();
    space.fork(()).unwrap();
}

#[test]
fn lent_threads_share_a_large_copy_and_a_lender_may_lend_none() {
    const PAGES: u64 = 10_000;
    for threads in [0, 3] {
        let lent = Arc::new(AtomicU32::new(0));
        let count = Arc::clone(&lent);
        let options = Options::default()
            .recycle(u64::MAX)
            .lend_threads(move |copy| {
                count.fetch_add(1, Relaxed);
                thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(copy))));
            });
        let (_, space, base) = process(options, PAGES);
        let small = space.pin(base, 1, Access::ReadWrite).unwrap();
        drop((space.fork(()).unwrap(), small));
        assert_eq!(lent.load(Relaxed), 0);

        let _pin = (space.pin(base, PAGES * PAGE_SIZE, Access::ReadWrite)).unwrap();
        // Into new frames, and then into those that the first child left.
        for round in 1..3 {
            let mark = |page: u64| (page % 251) as u8 + round;
            let at = |page| base + page * PAGE_SIZE;
            (0..PAGES).for_each(|page| space.write(at(page), &[mark(page)]).unwrap());
            let child = space.fork(()).unwrap();
            assert!((0..PAGES).all(|page| byte(&child, at(page)) == mark(page)));
            assert_eq!(lent.load(Relaxed), u32::from(round));
        }
    }
}

#[test]
fn the_counters_add_up_forks_and_copies() {
    let (manager, space, base) = process(Options::default(), 3);
    space.write(base, &[1; 3 << 12]).unwrap();
    let _pin = space.pin(base, 1, Access::ReadWrite).unwrap();
    let [child, _] = [(); 2].map(|()| space.fork(()).unwrap());
    child.write(base + PAGE_SIZE, &[2]).unwrap();
    let now = manager.counters().unwrap();
    assert_eq!(
        [
            now.forks(),
            now.copied_at_fork_bytes(),
            now.copied_on_write_bytes()
        ],
        [2, 2 * PAGE_SIZE, PAGE_SIZE]
    );
}
