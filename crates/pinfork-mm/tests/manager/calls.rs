//! Limits, placement and wild arguments, which the recordings do not reach.

use std::fmt::Debug;

use pinfork_mm::Access;
use pinfork_mm::manager::{
    Address, AddressSpace, Advice, Error, Fault, Limit, Manager, Mapping, MemoryFile, Mirror,
    Options, PAGE_SIZE, Pin, Placement, Protection, Remap,
};

use crate::{byte, process};

const RW: Protection = Protection::READ_WRITE;

#[track_caller]
fn assert_limit<T>(result: Result<T, Error>, limit: Limit) {
    assert!(matches!(result, Err(Error::Limit(met)) if met == limit));
}

#[test]
fn at_the_limit_on_regions_only_what_adds_one_is_refused() {
    let (_, space, base) = process(Options::default().limit(Limit::Regions, 2), 8);
    let page = |number| base + number * PAGE_SIZE;
    space.protect(page(0), 1, Protection::READ).unwrap();
    assert_limit(space.protect(page(4), 1, Protection::READ), Limit::Regions);
    assert_limit(space.unmap(page(4), 1), Limit::Regions);
    assert_limit(
        space.map(Placement::Anywhere, 1, RW, Mapping::Shared),
        Limit::Regions,
    );
    assert_eq!(
        space
            .advise(page(4), 1, Advice::DontFork)
            .unwrap_err()
            .errno(),
        libc::EAGAIN
    );
    space.protect(page(1), 1, Protection::READ).unwrap();
    space.unmap(page(7), 1).unwrap();
    space.pin(page(4), 1, Access::ReadWrite).unwrap();
}

#[test]
fn memory_files_and_host_mappings_have_limits() {
    let options = Options::default()
        .limit(Limit::Memory, 2 * PAGE_SIZE)
        .limit(Limit::Files, 0)
        .limit(Limit::HostMappings, 1);
    let (manager, space, base) = process(options, 16);
    manager.reserve(PAGE_SIZE).unwrap();
    // The second fault gets the reserve, which is the lower frame, so the two are scattered.
    space.fault(base, Fault::Write).unwrap();
    space.fault(base + PAGE_SIZE, Fault::Write).unwrap();
    assert_limit(
        space.fault(base + 2 * PAGE_SIZE, Fault::Write),
        Limit::Memory,
    );
    assert_limit(manager.file(), Limit::Files);
    assert_limit(
        space.map(Placement::Anywhere, 1, RW, Mapping::Shared),
        Limit::Files,
    );
    assert_limit(
        space.pin(base, 2 * PAGE_SIZE, Access::ReadWrite),
        Limit::HostMappings,
    );
    assert_eq!(manager.counters().unwrap().pinned_bytes(), 0);
}

#[test]
fn mappings_are_placed_top_down_and_move_when_they_must() {
    let usable = Address::new(0x10_0000)..Address::new(0x10_8000);
    let (_, space, top) = process(Options::default().addresses(usable), 2);
    let map = |placement, pages| {
        space
            .map(placement, pages * PAGE_SIZE, RW, Mapping::Private)
            .map(Address::get)
            .map_err(|error| error.errno())
    };
    assert_eq!(top.get(), 0x10_6000);
    assert_eq!(map(Placement::FixedIfFree(top), 1), Err(libc::EEXIST));
    assert_eq!(map(Placement::Fixed(Address::new(0)), 1), Err(libc::EPERM));
    assert_eq!(map(Placement::Hint(top), 1), Ok(0x10_5000));
    assert_eq!(
        map(Placement::Hint(Address::new(0x10_0000)), 1),
        Ok(0x10_0000)
    );
    assert_eq!(map(Placement::Anywhere, 5), Err(libc::ENOMEM));
    space.write(top, &[1]).unwrap();
    let moved = space
        .remap(top, 2 * PAGE_SIZE, 4 * PAGE_SIZE, Remap::MayMove)
        .unwrap();
    assert_eq!((moved.get(), byte(&space, moved)), (0x10_1000, 1));
}

#[test]
fn regions_are_listed_with_their_files() {
    let (manager, space, top) = process(Options::default(), 2);
    let file = manager.file().unwrap();
    let mapping = Mapping::SharedFile(&file, 3 * PAGE_SIZE);
    let low = (space.map(Placement::Anywhere, 2 * PAGE_SIZE, RW, mapping)).unwrap();
    space.protect(low, 1, Protection::READ).unwrap();
    let regions = space.regions().unwrap();
    let listed: Vec<_> = (regions.iter())
        .map(|region| {
            (
                region.range(),
                region.protection(),
                region.is_shared(),
                region.file(),
            )
        })
        .collect();
    let in_file = |page| Some((file.id(), page * PAGE_SIZE));
    let expected = [
        (low..low + PAGE_SIZE, Protection::READ, true, in_file(3)),
        (low + PAGE_SIZE..top, RW, true, in_file(4)),
        (top..top + 2 * PAGE_SIZE, RW, false, None),
    ];
    assert_eq!(listed, expected);
    assert_eq!(
        space.region_at(top + 5000).unwrap().as_ref(),
        regions.last()
    );
    assert_eq!(space.region_at(Address::new(0)).unwrap(), None);
}

#[test]
fn wild_arguments_neither_panic_nor_leak() {
    let mapped = 0x7fff_ffff_e000;
    let wild = [
        0,
        1,
        PAGE_SIZE,
        mapped,
        1 << 47,
        (1 << 63) - PAGE_SIZE,
        1 << 63,
        !4095,
        u64::MAX,
    ];
    for (a, b, c) in wild
        .into_iter()
        .flat_map(|a| wild.into_iter().flat_map(move |b| wild.map(|c| (a, b, c))))
    {
        let (manager, space, _) = process(Options::default().limit(Limit::Memory, 1 << 20), 1);
        let (at, file) = (Address::new(a), manager.file().unwrap());
        let _ = (
            file.resize(b),
            file.write(c, &[1; 2]),
            file.read(a, &mut [0; 2]),
        );
        let _ = (
            space.write(at, &[1; 2]),
            space.read(at, &mut [0; 2]),
            space.fault(at, Fault::Write),
        );
        let _ = space
            .pin(at, b, Access::ReadWrite)
            .map(|pin| pin.write(c, &[1]));
        for how in [
            Remap::InPlace,
            Remap::KeepOld(None),
            Remap::To(Address::new(c)),
            Remap::MayMove,
        ] {
            let _ = space.remap(at, b, c, how);
        }
        for placement in [Placement::Hint(at), Placement::Fixed(at)] {
            let mapped = space.map(placement, b, RW, Mapping::SharedFile(&file, c));
            let _ = mapped.map(|at| {
                (
                    space.fault(at, Fault::Read),
                    space.remap(at, 0, b, Remap::MayMove),
                )
            });
        }
        let _ = (
            space.advise(at, b, Advice::Remove),
            space.protect(at, b, RW),
            space.fork(()),
            space.unmap(at, b),
            file.resize(a),
        );
        drop((space, file));
        let left = manager.counters().unwrap();
        assert_eq!((left.allocated_bytes(), left.extents()), (0, 0));
    }
}

#[test]
fn no_bytes_pin_a_page_unless_they_are_at_its_start() {
    let (_, space, base) = process(Options::default(), 1);
    let errno = |at| space.pin(at, 0, Access::ReadWrite).unwrap_err().errno();
    assert_eq!(
        [errno(base), errno(base + PAGE_SIZE + 1)],
        [libc::EINVAL, libc::EFAULT]
    );
    let pin = space.pin(base + 5, 0, Access::ReadWrite).unwrap();
    assert_eq!((pin.size(), space.pinned_bytes().unwrap()), (0, PAGE_SIZE));
    assert_eq!(pin.host_address().unwrap().addr().get() % 4096, 5);
}

#[test]
fn anywhere_is_the_highest_gap_that_fits_however_many_are_too_small() {
    let (_, space, base) = process(Options::default(), 4000);
    let page = |number: u64| base + number * PAGE_SIZE;
    for gap in 0..1000 {
        let pages = if gap == 17 || gap == 300 { 3 } else { 2 };
        space.unmap(page(4 * gap + 1), pages * PAGE_SIZE).unwrap();
    }
    let map =
        |pages| (space.map(Placement::Anywhere, pages * PAGE_SIZE, RW, Mapping::Shared)).unwrap();
    assert_eq!([map(3), map(3), map(1)], [page(1201), page(69), page(3998)]);
    assert_eq!(map(3) + 3 * PAGE_SIZE, base);
}

#[test]
fn a_short_copy_changes_exactly_its_bytes_at_any_alignment() {
    let (_, space, base) = process(Options::default(), 1);
    for (start, len) in (0..9).flat_map(|start| (0..20).map(move |len| (start, len))) {
        let (mut expected, mut seen) = (vec![0xff; 4096], vec![0; 4096]);
        space.write(base, &expected).unwrap();
        let (bytes, part): (Vec<u8>, _) = ((0..len).collect(), start..start + usize::from(len));
        space.write(base + start as u64, &bytes).unwrap();
        expected[part.clone()].copy_from_slice(&bytes);
        space.read(base, &mut seen).unwrap();
        seen[part.clone()].fill(0xee);
        space.read(base + start as u64, &mut seen[part]).unwrap();
        assert!(seen == expected, "{len} bytes at {start}");
    }
}

#[test]
fn linuxs_numbers_are_understood_and_a_bad_access_has_its_signal() {
    let all = libc::PROT_READ | libc::PROT_WRITE | libc::PROT_EXEC;
    let protection = Protection::from_bits(all.cast_unsigned()).unwrap();
    assert_eq!(protection, RW | Protection::EXECUTE);
    assert_eq!(
        Protection::from_bits(libc::PROT_GROWSDOWN.cast_unsigned()),
        None
    );
    assert_eq!(Advice::from_number(libc::MADV_REMOVE), Some(Advice::Remove));
    assert_eq!(Advice::from_number(libc::MADV_WILLNEED), None);

    let (_, space, base) = process(Options::default(), 1);
    let denied = space.fault(base + 5, Fault::Execute).unwrap_err();
    assert!(matches!(denied, Error::Protected(_)));
    assert_eq!(
        (denied.errno(), denied.signal()),
        (libc::EFAULT, Some((libc::SIGSEGV, base + 5)))
    );
    space.protect(base, 1, protection).unwrap();
    space.fault(base + 5, Fault::Execute).unwrap();
}

#[test]
fn every_handle_can_be_shared_between_threads() {
    fn shareable<T: Send + Sync + Debug>() {}
    shareable::<(Manager, MemoryFile, AddressSpace, Pin, Mirror, Options)>();
}
