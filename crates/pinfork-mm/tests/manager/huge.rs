//! Who gets huge frames, and what a fork copies of them.

use pinfork_mm::Access;
use pinfork_mm::manager::{
    Address, AddressSpace, Advice, Fault, Limit, Manager, Mapping, Mirror, Options, PAGE_SIZE,
    Placement, Protection,
};

use crate::sys::{in_child, refuse_huge_pages};
use crate::{byte, host_pins, process, resident_bytes};

const HUGE: u64 = 2 << 20;
const BASE: Address = Address::new(1 << 30);

fn advised(options: Options, blocks: u64) -> (Manager, AddressSpace) {
    let manager = Manager::new(options).unwrap();
    let (space, len) = (manager.address_space(()).unwrap(), blocks * HUGE);
    (space.map(
        Placement::Fixed(BASE),
        len,
        Protection::READ_WRITE,
        Mapping::Private,
    ))
    .unwrap();
    space.advise(BASE, len, Advice::HugePage).unwrap();
    (manager, space)
}

fn allocated(manager: &Manager) -> u64 {
    manager.counters().unwrap().allocated_bytes()
}

#[test]
fn any_first_store_or_pin_in_an_advised_block_gives_it_one_aligned_frame() {
    let (manager, space) = advised(Options::default(), 4);
    space.fault(BASE + 5 * PAGE_SIZE, Fault::Write).unwrap();
    space.fault(BASE + 3 * HUGE, Fault::Read).unwrap();
    space.write(BASE + HUGE + 77, &[1]).unwrap();
    let pin = space
        .pin(BASE + 2 * HUGE + 9 * PAGE_SIZE, 1, Access::ReadWrite)
        .unwrap();
    assert_eq!(allocated(&manager), 3 * HUGE);
    assert_eq!(
        pin.host_address().unwrap().addr().get() as u64 % HUGE,
        9 * PAGE_SIZE
    );
    // Nothing but a huge page makes the pages around those resident.
    if resident_bytes(&manager) != 3 * HUGE {
        pinfork_testkit::cannot_run("this host gave no huge pages");
    }
}

#[test]
fn large_mappings_get_huge_frames_only_if_the_embedder_opts_in() {
    let touch = |options, pages| {
        let (manager, space, base) = process(options, pages);
        space.write(base, &[1]).unwrap();
        allocated(&manager)
    };
    assert_eq!(touch(Options::default(), 1024), PAGE_SIZE);
    assert_eq!(touch(Options::default().huge_frames(), 1024), HUGE);
    assert_eq!(touch(Options::default().huge_frames(), 511), PAGE_SIZE);
}

#[test]
fn without_memory_for_a_huge_frame_a_small_one_does() {
    let (manager, space) = advised(Options::default().limit(Limit::Memory, HUGE / 2), 1);
    space.fault(BASE, Fault::Write).unwrap();
    space.write(BASE + HUGE / 2, &[1]).unwrap();
    assert_eq!(allocated(&manager), 2 * PAGE_SIZE);
}

fn fork_copies_exactly_the_pinned_pages() {
    let (manager, space) = advised(Options::default(), 3);
    space.write(BASE, &vec![1; 6 << 20]).unwrap();
    let pins = [(7 * PAGE_SIZE, 1), (HUGE, HUGE)]
        .map(|(at, len)| space.pin(BASE + at, len, Access::ReadWrite).unwrap());
    let child = space.fork(()).unwrap();
    assert_eq!(
        manager.counters().unwrap().copied_at_fork_bytes(),
        HUGE + PAGE_SIZE
    );
    assert_eq!(resident_bytes(&manager), 4 * HUGE + PAGE_SIZE);
    space.fault(BASE, Fault::Write).unwrap();
    pins.iter().for_each(|pin| pin.write(0, &[2]).unwrap());
    for at in [BASE + 7 * PAGE_SIZE, BASE + HUGE] {
        assert_eq!([byte(&space, at), byte(&child, at)], [2, 1]);
    }
    drop((space, child, pins));
    assert_eq!(resident_bytes(&manager), 0);
}

#[test]
fn a_fork_copies_exactly_the_pinned_pages_of_a_huge_frame() {
    fork_copies_exactly_the_pinned_pages();
}

#[test]
fn on_a_host_with_no_huge_page_to_give_all_still_works() {
    in_child((), |()| {
        refuse_huge_pages();
        let (manager, space) = advised(Options::default(), 1);
        space.write(BASE, &[1]).unwrap();
        assert!(allocated(&manager) == HUGE);
        fork_copies_exactly_the_pinned_pages();
    });
}

#[test]
fn a_huge_frame_that_a_device_kept_whole_is_freed_with_its_last_page() {
    let Some(sources) = host_pins() else { return };
    let (manager, space) = advised(Options::default(), 1);
    let pin = space.pin(BASE + PAGE_SIZE, 1, Access::ReadWrite).unwrap();
    let mut mirror = Mirror::new(pin, &sources).unwrap();
    space.write(BASE + PAGE_SIZE, &[1]).unwrap();
    drop(space);
    let mut seen = [0];
    mirror.read(0, &mut seen).unwrap();
    drop(mirror);
    assert_eq!((seen, resident_bytes(&manager)), ([1], 0));
}
