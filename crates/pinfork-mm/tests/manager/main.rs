//! The memory manager, through its public API.

#![cfg(feature = "manager")]

mod budget;
mod calls;
mod devices;
mod embedder_fork;
mod faults;
mod forks;
mod harness;
mod huge;
mod locks;
mod model;
mod scatter;
mod sys;

use std::fs::File;
use std::os::unix::fs::MetadataExt;

use pinfork_mm::manager::{
    Address, AddressSpace, Manager, Mapping, Options, PAGE_SIZE, Placement, Protection,
};

/// A manager, and a process with `pages` of private memory.
fn process(options: Options, pages: u64) -> (Manager, AddressSpace, Address) {
    let manager = Manager::new(options).unwrap();
    let space = manager.address_space(()).unwrap();
    let base = space.map(
        Placement::Anywhere,
        pages * PAGE_SIZE,
        Protection::READ_WRITE,
        Mapping::Private,
    );
    (manager, space, base.unwrap())
}

fn byte(space: &AddressSpace, address: Address) -> u8 {
    let mut byte = [0];
    space.read(address, &mut byte).unwrap();
    byte[0]
}

/// What the host has allocated for frames.
fn resident_bytes(manager: &Manager) -> u64 {
    let frames = File::from(manager.frames().unwrap().try_clone_to_owned().unwrap());
    frames.metadata().unwrap().blocks() * 512
}

/// The default chain, if a source in it works here.
fn host_pins() -> Option<pinfork_mm::host::PinSources> {
    let sources = pinfork_mm::host::PinSources::default();
    let works = pinfork_mm::host::confirm(&sources)
        .verdict()
        .evidence()
        .is_some();
    if !works {
        pinfork_testkit::cannot_run("this host has no pin source");
    }
    works.then_some(sources)
}
