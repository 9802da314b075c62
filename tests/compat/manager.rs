//! `pinfork_mm::manager`, as an outside program uses it. Leave this file unchanged.

use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;

use pinfork_mm::Access;
use pinfork_mm::host::PinSources;
use pinfork_mm::manager::{
    Address, AddressSpace, Advice, Counters, Error, Fault, Limit, Manager, Mapping, MemoryFile,
    Mirror, Options, PAGE_SIZE, Pin, Placement, Platform, Protection, Remap,
};

struct Tables;

impl Platform for Tables {
    fn map(&mut self, _: Range<Address>, _: u64, _: Protection) -> io::Result<()> {
        Ok(())
    }

    fn unmap(&mut self, _: Range<Address>) -> io::Result<()> {
        Ok(())
    }

    fn clear(&mut self) {}
}

fn shareable<T: Send + Sync + std::fmt::Debug>(value: T) -> T {
    value
}

#[test]
fn a_process_maps_pins_and_forks() -> Result<(), Error> {
    use Limit::{AddressSpaces, Extents, Files, HostMappings, Pins, Regions};
    let mut options = Options::default()
        .limit(Limit::Memory, 1 << 24)
        .addresses(Address::new(1 << 20)..Address::new(1 << 30));
    for limit in [AddressSpaces, Regions, Extents, Pins, Files, HostMappings] {
        options = options.limit(limit, 100);
    }
    let manager: Manager = shareable(Manager::new(options)?.clone());
    assert!(manager.confirm().verdict().evidence().is_some());
    let _: BorrowedFd<'_> = manager.frames()?;
    manager.reserve(PAGE_SIZE)?;

    let file: MemoryFile = shareable(manager.file()?);
    file.write(0, b"file")?;
    file.resize(PAGE_SIZE)?;
    assert_eq!((file.size()?, file.read(1, &mut [0; 3])?), (PAGE_SIZE, 3));

    let space: AddressSpace = shareable(manager.address_space(Tables)?);
    let all = Protection::READ | Protection::WRITE | Protection::EXECUTE;
    assert_eq!(Protection::from_bits(all.bits()), Some(all));
    assert!(all.contains(Protection::READ_WRITE) && all.contains(Protection::NONE));
    let at = Address::new(1 << 20);
    space.map(Placement::Anywhere, 1, all, Mapping::Shared)?;
    space.map(Placement::Hint(at), 1, all, Mapping::SharedFile(&file, 0))?;
    space.map(Placement::Fixed(at), 1, all, Mapping::PrivateFile(&file, 0))?;
    let own = space.map(
        Placement::FixedIfFree(at + PAGE_SIZE),
        1,
        all,
        Mapping::Private,
    )?;
    for how in [Remap::InPlace, Remap::MayMove, Remap::KeepOld(None)] {
        space.remap(own, PAGE_SIZE, PAGE_SIZE, how)?;
    }
    let own = space.remap(own, PAGE_SIZE, PAGE_SIZE, Remap::To(own + PAGE_SIZE))?;
    use Advice::{DoFork, DontFork, DontNeed, HugePage, KeepOnFork, WipeOnFork};
    for advice in [DontNeed, DontFork, DoFork, WipeOnFork, KeepOnFork, HugePage] {
        space.advise(own, 1, advice)?;
    }
    assert_eq!(Advice::from_number(9), Some(Advice::Remove));
    for fault in [Fault::Read, Fault::Write, Fault::Execute] {
        space.fault(own, fault)?;
    }
    space.write(own, b"a")?;
    space.protect(own, 1, Protection::READ)?;

    space.set_memlock_limit(Some(PAGE_SIZE))?;
    let pin: Pin = shareable(space.pin(at, 4, Access::ReadWrite)?);
    assert_eq!(
        (pin.size(), pin.access(), space.pinned_bytes()?),
        (4, Access::ReadWrite, PAGE_SIZE)
    );
    let _: NonNull<u8> = pin.host_address()?;
    let before: Counters = manager.counters()?;
    let child = space.fork(())?;
    pin.write(0, b"p")?;
    let mut seen = [0; 4];
    child.read(at, &mut seen)?;
    assert_eq!(&seen, b"file");
    pin.read(0, &mut seen)?;
    assert_eq!(&seen, b"pile");
    let now = manager.counters()?;
    assert_eq!(
        (
            now.forks() - before.forks(),
            now.copied_at_fork_bytes() - before.copied_at_fork_bytes()
        ),
        (1, PAGE_SIZE)
    );
    assert_eq!(
        (now.pinned_bytes(), now.shared_bytes(), now.reserved_bytes()),
        (PAGE_SIZE, PAGE_SIZE, 0)
    );
    assert!(now.allocated_bytes() > 0 && now.copied_on_write_bytes() > 0 && now.extents() > 0);

    space.unmap(at, 1)?;
    let error = space.read(at, &mut seen).unwrap_err();
    assert!(matches!(error, Error::Unmapped(address) if address.get() == 1 << 20));
    assert_eq!((error.errno(), error.signal()), (14, Some((11, at))));

    match Mirror::new(pin, &PinSources::default().or_locked_memory()) {
        Ok(mirror) => {
            let mut mirror = shareable(mirror);
            mirror.write(0, b"m")?;
            mirror.read(0, &mut seen)?;
            assert_eq!((&seen, mirror.pin().size()), (b"mile", 4));
            assert!(mirror.provenance().source().is_some());
        }
        Err(error) => assert!(matches!(error, Error::HostPin(_))),
    }
    Ok(())
}

#[test]
fn plain_copy_on_write_earns_no_evidence() -> Result<(), Error> {
    let manager = Manager::new(Options::default().plain_copy_on_write())?;
    assert!(manager.confirm().verdict().evidence().is_none());
    Ok(())
}
