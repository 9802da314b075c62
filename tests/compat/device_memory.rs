//! Device memory, huge frames and recycling in `pinfork_mm::manager`, as an outside program uses
//! them. Leave this file unchanged.

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;

use pinfork_mm::Access;
use pinfork_mm::manager::{
    Address, DeviceMapping, DevicePlatform, Error, Manager, Mapping, Options, PAGE_SIZE, Placement,
    Platform, Protection, Remap,
};

/// Shows one byte of device memory.
struct Tables(u8);

impl Platform for Tables {
    fn map(&mut self, _: Range<Address>, _: u64, _: Protection) -> io::Result<()> {
        Ok(())
    }

    fn unmap(&mut self, _: Range<Address>) -> io::Result<()> {
        Ok(())
    }

    fn clear(&mut self) {}

    fn devices(&mut self) -> Option<&mut dyn DevicePlatform> {
        Some(self)
    }
}

impl DevicePlatform for Tables {
    fn map_device(&mut self, mapping: &DeviceMapping<'_>) -> io::Result<()> {
        let (range, file): (Range<Address>, BorrowedFd<'_>) = (mapping.range(), mapping.file());
        assert_eq!((range.start + PAGE_SIZE, file.as_raw_fd()), (range.end, 0));
        assert_eq!(mapping.offset(), PAGE_SIZE);
        assert_eq!(mapping.clone().protection(), Protection::READ_WRITE);
        Ok(())
    }

    fn move_device(&mut self, _: Range<Address>, _: Address) -> io::Result<()> {
        Ok(())
    }

    fn inherit(&mut self, mappings: &[DeviceMapping<'_>]) -> io::Result<()> {
        mappings.iter().try_for_each(|one| self.map_device(one))
    }

    fn clear_range(&mut self, _: Range<Address>) {}

    fn read_device(&mut self, _: Address, bytes: &mut [u8]) -> io::Result<()> {
        bytes.fill(self.0);
        Ok(())
    }

    fn write_device(&mut self, _: Address, bytes: &[u8]) -> io::Result<()> {
        self.0 = bytes[0];
        Ok(())
    }
}

#[test]
fn a_queue_is_mapped_moved_and_inherited() -> Result<(), Error> {
    let space = Manager::new(Options::default())?.address_space(Tables(0))?;
    let (file, rw) = (Arc::new(io::stdin()), Protection::READ_WRITE);
    let at = space.map_device(Placement::Anywhere, 1, rw, file.clone(), PAGE_SIZE)?;
    let at = space.remap(at, 1, 1, Remap::To(Address::new(1 << 20)))?;
    space.write(at, &[7])?;
    let mut seen = [0];
    space.read(at, &mut seen)?;
    assert_eq!(seen, [7]);
    let children = (space.fork(Tables(7))?, space.fork(())?);
    drop((space, children));
    assert_eq!(Arc::strong_count(&file), 1);
    Ok(())
}

#[test]
fn a_fork_of_huge_frames_is_limited_and_recycled() -> Result<(), Error> {
    let manager = Manager::new(Options::default().huge_frames())?;
    manager.recycle(1 << 20)?;
    let (space, rw) = (manager.address_space(())?, Protection::READ_WRITE);
    let at = space.map(Placement::Anywhere, 2 << 20, rw, Mapping::Private)?;
    let _pin = space.pin(at + 1, 0, Access::ReadWrite)?;
    assert_eq!(manager.counters()?.allocated_bytes(), 2 << 20);
    space.set_fork_copy_limit(Some(0))?;
    assert_eq!(space.fork(()).unwrap_err().errno(), 12);
    space.set_fork_copy_limit(None)?;
    drop(space.fork(())?);
    assert_eq!(manager.counters()?.recycled_bytes(), PAGE_SIZE);
    Ok(())
}
