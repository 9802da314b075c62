//! Device mappings, where the model does not reach: refusals, and what their files keep alive.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use pinfork_mm::Access;
use pinfork_mm::manager::{
    Address, AddressSpace, DeviceMapping, DevicePlatform, Error, Manager, Options, PAGE_SIZE, Pin,
    Placement, Platform, Protection, Remap,
};

use crate::harness::cpu::queue;
use crate::process;

fn map(space: &AddressSpace, file: impl AsFd + Send + Sync + 'static) -> Result<Address, Error> {
    space.map_device(
        Placement::Anywhere,
        2 * PAGE_SIZE,
        Protection::READ_WRITE,
        Arc::new(file),
        0,
    )
}

/// Refuses every change to device memory with `errno`, but the first mapping.
struct Stubborn {
    has_devices: bool,
    mapped: bool,
    errno: i32,
}

impl Stubborn {
    fn new(has_devices: bool, errno: i32) -> Self {
        Self {
            has_devices,
            mapped: false,
            errno,
        }
    }

    fn refuse(&self) -> io::Result<()> {
        Err(io::Error::from_raw_os_error(self.errno))
    }
}

impl Platform for Stubborn {
    fn map(&mut self, _: Range<Address>, _: u64, _: Protection) -> io::Result<()> {
        Ok(())
    }

    fn unmap(&mut self, _: Range<Address>) -> io::Result<()> {
        self.refuse()
    }

    fn clear(&mut self) {}

    fn protect(&mut self, _: Range<Address>, _: Protection) -> io::Result<()> {
        self.refuse()
    }

    fn devices(&mut self) -> Option<&mut dyn DevicePlatform> {
        self.has_devices.then_some(self)
    }
}

impl DevicePlatform for Stubborn {
    fn map_device(&mut self, _: &DeviceMapping<'_>) -> io::Result<()> {
        match std::mem::replace(&mut self.mapped, true) {
            true => self.refuse(),
            false => Ok(()),
        }
    }

    fn move_device(&mut self, _: Range<Address>, _: Address) -> io::Result<()> {
        self.refuse()
    }

    fn inherit(&mut self, _: &[DeviceMapping<'_>]) -> io::Result<()> {
        self.refuse()
    }

    fn clear_range(&mut self, _: Range<Address>) {}
}

#[test]
fn a_platform_without_devices_neither_maps_nor_inherits_one() {
    let (manager, space, _) = process(Options::default(), 1);
    let plain = || Stubborn::new(false, 0);
    let refused = map(&manager.address_space(plain()).unwrap(), queue(0));
    assert_eq!(refused.unwrap_err().errno(), libc::ENODEV);
    space.fork(plain()).unwrap();
    map(&space, queue(0)).unwrap();
    assert_eq!(space.fork(plain()).unwrap_err().errno(), libc::ENOMEM);
}

#[test]
fn the_hosts_refusal_is_the_guests_errno_and_the_mapping_stays() {
    for errno in [libc::ENOMEM, libc::EINVAL] {
        let manager = Manager::new(Options::default()).unwrap();
        let space = manager.address_space(Stubborn::new(true, errno)).unwrap();
        let file = Arc::new(queue(0));
        let at = map(&space, file.clone()).unwrap();
        let refusals = [
            map(&space, queue(0)).map(drop),
            space.protect(at, 1, Protection::READ),
            space
                .remap(at, 1, 1, Remap::To(Address::new(1 << 30)))
                .map(drop),
            space.unmap(at, 1),
        ];
        assert_eq!(
            refusals.map(|refusal| refusal.unwrap_err().errno()),
            [errno; 4]
        );
        assert_eq!(space.read(at, &mut [0]).unwrap_err().errno(), libc::EFAULT);
        assert!(space.fork(Stubborn::new(true, errno)).is_err());
        assert_eq!(
            (
                manager.counters().unwrap().extents(),
                Arc::strong_count(&file)
            ),
            (1, 2)
        );
    }
}

/// What a proxy gives: it keeps a registration, and uses an address space when it is dropped.
struct Proxy {
    file: File,
    space: Arc<AddressSpace>,
    _pin: Pin,
}

impl AsFd for Proxy {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        assert_eq!(self.space.pinned_bytes().unwrap(), PAGE_SIZE);
    }
}

#[test]
fn a_queue_keeps_its_pins_until_its_last_page_is_gone_everywhere() {
    for child_exits_last in [false, true] {
        let (_, space, base) = process(Options::default(), 1);
        let space = Arc::new(space);
        let proxy = Proxy {
            file: queue(0),
            space: space.clone(),
            _pin: space.pin(base, 1, Access::ReadWrite).unwrap(),
        };
        let at = map(&space, proxy).unwrap();
        let child = Some(space.fork(()).unwrap()).filter(|_| child_exits_last);
        space.unmap(at, 1).unwrap();
        assert_eq!(space.pinned_bytes().unwrap(), PAGE_SIZE);
        space.unmap(at + PAGE_SIZE, 1).unwrap();
        assert_eq!(space.pinned_bytes().unwrap() > 0, child_exits_last);
        drop(child);
        assert_eq!(space.pinned_bytes().unwrap(), 0);
    }
}
