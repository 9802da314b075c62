//! However memory was touched, a pin of it has a host address, and the host's records stay small.

use std::fs;

use pinfork_mm::Access;
use pinfork_mm::manager::{
    Address, AddressSpace, Advice, Fault, Limit, Mapping, Options, PAGE_SIZE, Pin, Placement,
    Protection, Remap,
};

use crate::sys::{in_child, swap_on_host};
use crate::{byte, process};

const CHUNK: u64 = 16 * PAGE_SIZE;

fn pin(space: &AddressSpace, address: Address, len: u64) -> Pin {
    space.pin(address, len, Access::ReadWrite).unwrap()
}

#[test]
fn a_gibibyte_touched_in_any_order_takes_no_host_mapping() {
    const CHUNKS: u64 = 17 << 10;
    let orders: [fn(u64) -> u64; 3] = [
        |turn| CHUNKS - 1 - turn,
        |turn| turn / 2 + turn % 2 * CHUNKS / 2,
        |turn| turn * 7919 % CHUNKS,
    ];
    for (order, mapping) in
        orders
            .into_iter()
            .zip([Mapping::Private, Mapping::Private, Mapping::Shared])
    {
        let (_, space, _) = process(Options::default().limit(Limit::HostMappings, 0), 1);
        let (base, len) = (Address::new(1 << 40), CHUNKS * CHUNK);
        (space.map(Placement::Fixed(base), len, Protection::READ_WRITE, mapping)).unwrap();
        let mut parts = Vec::new();
        for turn in 0..CHUNKS {
            let at = base + order(turn) * CHUNK;
            space.fault(at, Fault::Write).unwrap();
            parts.extend((turn % 1000 == 0).then(|| pin(&space, at, 1)));
        }
        pin(&space, base, len).host_address().unwrap();
    }
}

#[test]
fn buffers_that_are_mapped_one_after_another_are_each_in_one_piece() {
    let (manager, space, base) = process(Options::default(), 1);
    let extents = || manager.counters().unwrap().extents();
    space.write(base, &[1]).unwrap();
    for len in [4 << 20, (5 << 20) + PAGE_SIZE, 8 << 20] {
        let buffer = space
            .map(
                Placement::Anywhere,
                len,
                Protection::READ_WRITE,
                Mapping::Private,
            )
            .unwrap();
        for offset in (0..len).step_by(4096) {
            space.fault(buffer + offset, Fault::Write).unwrap();
        }
        let before = extents();
        let _pin = pin(&space, buffer, len);
        assert_eq!(extents() - before, 1);
    }
}

#[test]
fn a_buffer_in_the_place_of_a_smaller_one_is_in_one_piece() {
    let (manager, space, _) = process(Options::default(), 1);
    let extents = || manager.counters().unwrap().extents();
    for len in [4 << 20, 16 << 20, 64 << 20].map(|len| len + 3 * PAGE_SIZE) {
        let (anywhere, writable) = (Placement::Anywhere, Protection::READ_WRITE);
        let buffer = (space.map(anywhere, len, writable, Mapping::Private)).unwrap();
        drop(pin(&space, buffer, len));
        let before = extents();
        let _pin = pin(&space, buffer, len);
        assert_eq!(extents() - before, 1, "{len}");
        space.unmap(buffer, len).unwrap();
    }
}

/// 16 MiB, of which 256 pieces would need a host mapping each, and 32 can have one.
const HEAP_CHUNKS: u64 = 256;

fn heap() -> (AddressSpace, Address) {
    let options = Options::default()
        .limit(Limit::HostMappings, 32)
        .recycle(4 << 20);
    let (_, space, base) = process(options, HEAP_CHUNKS * 16);
    space.write(base, &vec![1; 16 << 20]).unwrap();
    (space, base)
}

/// Forks, and then writes `byte` to every `step`th chunk. The child's heap is elsewhere meanwhile,
/// so it is the parent that moves to the copies.
fn write_after_fork(space: &AddressSpace, base: Address, step: usize, byte: u8) -> AddressSpace {
    let child = space.fork(()).unwrap();
    let (away, len) = (Address::new(1 << 30), HEAP_CHUNKS * CHUNK);
    child.remap(base, len, len, Remap::To(away)).unwrap();
    for chunk in (0..HEAP_CHUNKS).step_by(step) {
        space
            .write(base + chunk * CHUNK, &[byte; 16 << 12])
            .unwrap();
    }
    child.remap(away, len, len, Remap::To(base)).unwrap();
    child
}

#[track_caller]
fn assert_reachable(space: &AddressSpace, base: Address, expected: impl Fn(u64) -> u8) {
    let whole = pin(space, base, HEAP_CHUNKS * CHUNK);
    for chunk in 0..HEAP_CHUNKS {
        let offset = chunk * CHUNK + 2 * PAGE_SIZE;
        assert_eq!(
            swap_on_host(&whole, offset.try_into().unwrap(), 9),
            expected(chunk)
        );
        assert_eq!(byte(space, base + offset), 9);
    }
}

#[test]
fn a_heap_written_between_forks_is_gathered() {
    for pinned_in_pieces in [false, true] {
        let (space, base) = heap();
        drop(write_after_fork(&space, base, 2, 2));
        drop(write_after_fork(&space, base, 3, 3));
        let pieces = (0..HEAP_CHUNKS).filter(|_| pinned_in_pieces);
        let _pins: Vec<_> = pieces
            .map(|chunk| pin(&space, base + chunk * CHUNK, CHUNK))
            .collect();
        assert_reachable(&space, base, |chunk| match (chunk % 3, chunk % 2) {
            (0, _) => 3,
            (_, 0) => 2,
            _ => 1,
        });
    }
}

#[test]
fn frames_return_to_the_side_of_older_pins_even_if_a_child_has_the_place() {
    for child_lives in [false, true] {
        let (space, base) = heap();
        let pages = (0..HEAP_CHUNKS).map(|chunk| pin(&space, base + chunk * CHUNK, 1));
        let _pins: Vec<_> = pages.collect();
        let child = Some(write_after_fork(&space, base, 1, 2)).filter(|_| child_lives);
        assert_reachable(&space, base, |_| 2);
        if let Some(child) = child {
            let mut seen = vec![0; 16 << 20];
            child.read(base, &mut seen).unwrap();
            assert!(seen == vec![1; 16 << 20]);
        }
    }
}

#[test]
fn a_parent_keeps_its_frames_through_forks_stores_and_pins() {
    const PAGES: u64 = 4096;
    let (manager, space, base) = process(Options::default().limit(Limit::HostMappings, 0), PAGES);
    space.write(base, &vec![1; 16 << 20]).unwrap();
    let whole = || pin(&space, base, PAGES * PAGE_SIZE).host_address().unwrap();
    let (before, mut random) = (whole(), fastrand::Rng::with_seed(1));
    let (mut children, mut pins) = (Vec::new(), Vec::new());
    for _ in 0..8 {
        children.push(space.fork(()).unwrap());
        for _ in 0..100 {
            let mut page = || base + random.u64(..PAGES) * PAGE_SIZE;
            space.fault(page(), Fault::Write).unwrap();
            space.write(page(), &[2]).unwrap();
            pins.push(pin(&space, page(), 1));
        }
    }
    assert_eq!(whole(), before);
    assert!((0..PAGES).all(|page| byte(&children[0], base + page * PAGE_SIZE) == 1));
    drop(children);
    assert_eq!(
        manager.counters().unwrap().allocated_bytes(),
        PAGES * PAGE_SIZE
    );
}

#[test]
fn a_heap_that_forks_have_scattered_around_many_small_pins_still_has_a_host_address() {
    const PAGES: u64 = 8192;
    // The heap, the pins and the limit are each a twelfth of a real job's.
    let (_, space, base) = process(Options::default().limit(Limit::HostMappings, 1365), PAGES);
    space.write(base, &vec![1; 32 << 20]).unwrap();
    let (away, len) = (Address::new(1 << 30), PAGES * PAGE_SIZE);
    let (mut children, mut pins, mut random) =
        (Vec::new(), Vec::new(), fastrand::Rng::with_seed(1));
    let mut page = || base + random.u64(..PAGES) * PAGE_SIZE;
    for _ in 0..8 {
        let child = space.fork(()).unwrap();
        child.remap(base, len, len, Remap::To(away)).unwrap();
        (0..500).for_each(|_| space.write(page(), &[2]).unwrap());
        child.remap(away, len, len, Remap::To(base)).unwrap();
        pins.extend((0..125).map(|_| pin(&space, page(), 1)));
        children.push(child);
    }
    pin(&space, base, len).host_address().unwrap();
}

#[test]
fn churn_leaves_the_host_no_page_tables() {
    let page_tables_kib = || {
        let status = fs::read_to_string("/proc/self/status").unwrap();
        let line = status
            .lines()
            .find(|line| line.starts_with("VmPTE:"))
            .unwrap();
        line.split_whitespace()
            .nth(1)
            .unwrap()
            .parse::<u64>()
            .unwrap()
    };
    in_child((), |()| {
        let (_, space, base) = process(Options::default(), 1);
        let (before, mut held) = (page_tables_kib(), None);
        // The old pin still has the page's place, so each round is in a new block: 8 MiB of tables.
        for _ in 0..2000 {
            space.advise(base, 1, Advice::DontNeed).unwrap();
            held = Some(pin(&space, base, 1));
        }
        drop(held);
        assert!(page_tables_kib() < before + 1024);
    });
}
