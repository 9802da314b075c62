//! What goes on while one address space is stuck in its platform.

use std::io;
use std::ops::Range;
use std::sync::{Arc, Barrier};
use std::thread;

use pinfork_mm::Access;
use pinfork_mm::manager::{
    Address, Error, Fault, Mapping, Options, PAGE_SIZE, Placement, Platform, Protection,
};

use crate::{byte, process};

/// Calls its function when a fork write-protects it.
struct OnProtect<F>(F);

impl<F: FnMut() + Send + 'static> Platform for OnProtect<F> {
    fn map(&mut self, _: Range<Address>, _: u64, _: Protection) -> io::Result<()> {
        Ok(())
    }

    fn unmap(&mut self, _: Range<Address>) -> io::Result<()> {
        Ok(())
    }

    fn clear(&mut self) {}

    fn protect(&mut self, _: Range<Address>, _: Protection) -> io::Result<()> {
        self.0();
        Ok(())
    }
}

#[test]
fn a_fork_holds_up_only_the_address_space_that_forks() {
    let (manager, elder, base) = process(Options::default(), 3);
    elder.write(base, &[1; 3 << 12]).unwrap();
    let barrier = Arc::new(Barrier::new(2));
    let inside = barrier.clone();
    let stall = OnProtect(move || {
        inside.wait();
        inside.wait();
    });
    let parent = elder.fork(stall).unwrap();
    parent.fault(base + 2 * PAGE_SIZE, Fault::Write).unwrap();
    let pin = parent.pin(base, 1, Access::ReadWrite).unwrap();

    let forking = thread::spawn(move || parent.fork(()).unwrap());
    barrier.wait();
    elder.fault(base, Fault::Write).unwrap();
    elder.write(base, &[2]).unwrap();
    let shared = elder.map(
        Placement::Anywhere,
        1,
        Protection::READ_WRITE,
        Mapping::Shared,
    );
    let held = elder.pin(shared.unwrap(), 1, Access::ReadWrite).unwrap();
    manager.file().unwrap().write(0, &[1]).unwrap();
    manager.reserve(PAGE_SIZE).unwrap();
    pin.host_address().unwrap();
    drop((elder.fork(()).unwrap(), held, pin, elder));
    barrier.wait();
    assert_eq!(byte(&forking.join().unwrap(), base), 1);
}

#[test]
fn a_platform_that_panics_ends_only_its_own_address_space() {
    let (_, elder, base) = process(Options::default(), 1);
    let broken = elder.fork(OnProtect(|| panic!("on purpose"))).unwrap();
    broken.fault(base, Fault::Write).unwrap();
    thread::scope(|scope| scope.spawn(|| broken.fork(())).join().unwrap_err());
    assert!(matches!(broken.read(base, &mut [0]), Err(Error::Poisoned)));
    drop(broken);
    assert_eq!(byte(&elder.fork(()).unwrap(), base), 0);
}
