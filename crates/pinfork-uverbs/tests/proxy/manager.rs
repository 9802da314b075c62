//! The proxy on pinfork's memory manager.

use pinfork_mm::manager::{AddressSpace, Manager, Mapping, Options, Placement, Protection};
use pinfork_provider::GuestMemory;
use pinfork_uverbs::Proxy;

use crate::mock::RXE;
use crate::mock::card::Card;
use crate::mock::client::Client;
use crate::mock::names::access::LOCAL_WRITE;

fn map(space: &AddressSpace, len: u64) -> u64 {
    let protection = Protection::READ_WRITE;
    let mapped = space.map(Placement::Anywhere, len, protection, Mapping::Private);
    mapped.unwrap().get()
}

/// What the parent and the child see after a fork, a store by the parent and a write by the device.
fn seen_after_fork(options: Options) -> [[u8; 3]; 2] {
    let (manager, card) = (Manager::new(options).unwrap(), Card::default());
    let parent = manager.address_space(()).unwrap();
    let mut client = Client::open(&Proxy::new(), &card, RXE, &parent, map(&parent, 3 * 4096));
    // It straddles two pages.
    let buffer = map(&parent, 2 * 4096) + 4094;
    GuestMemory::write(&parent, buffer, b"old").unwrap();
    let mr = client.register(buffer, 3, LOCAL_WRITE).unwrap();

    let child = parent.fork(()).unwrap();
    GuestMemory::write(&parent, buffer, b"cpu").unwrap();
    card.dma(mr, buffer, b"dma");
    [&parent, &child].map(|space| {
        let mut seen = [0; 3];
        GuestMemory::read(space, buffer, &mut seen).unwrap();
        seen
    })
}

#[test]
fn dma_survives_fork_and_is_lost_under_plain_copy_on_write() {
    assert_eq!(seen_after_fork(Options::default()), [*b"dma", *b"old"]);
    let broken = Options::default().plain_copy_on_write();
    assert_eq!(seen_after_fork(broken), [*b"cpu", *b"dma"]);
}

#[test]
fn queue_keeps_the_pins_until_the_last_process_that_maps_it_exits() {
    let (manager, card) = (Manager::new(Options::default()).unwrap(), Card::default());
    let parent = manager.address_space(()).unwrap();
    let mut client = Client::open(&Proxy::new(), &card, RXE, &parent, map(&parent, 3 * 4096));
    client.register(map(&parent, 4096), 4096, 0).unwrap();
    let queue = client.file.mmap(libc::MAP_SHARED, 0).unwrap();
    (parent.map_device(Placement::Anywhere, 4096, Protection::READ_WRITE, queue, 0)).unwrap();

    let child = parent.fork(()).unwrap();
    drop(client);
    drop(parent);
    let held = || {
        (
            card.state().objects.len(),
            manager.counters().unwrap().pinned_bytes(),
        )
    };
    assert_eq!(held(), (1, 4096));
    drop(child);
    assert_eq!(held(), (0, 0));
}
