//! Hidden devices and denied addresses.

use pinfork_provider::{Device, Errno, Inventory, Protocol};
use pinfork_testkit_cm::network::{self, HIDDEN, VISIBLE};
use pinfork_testkit_cm::{Event, Guest, wire};
use pinfork_uverbs::{Addresses, Proxy, RdmaCm};

use crate::{ON_HIDDEN, ON_NO_DEVICE, ON_VISIBLE, PEER, UID, WILDCARD, bound, listener, request};

fn no_device_for(id: u32) -> Result<Event, Errno> {
    Ok(Event {
        uid: UID,
        id,
        kind: wire::ADDR_ERROR,
        status: -Errno::ENODEV.raw(),
    })
}

#[test]
fn by_default_no_address_is_allowed() {
    let guest = Guest::new(Proxy::new(), Addresses::default());
    let id = guest.create(UID).unwrap();
    for local in [ON_VISIBLE, WILDCARD, "0.0.0.0:0", "[::]:0", "127.0.0.1:0"] {
        assert_eq!(guest.bind(id, local), Err(Errno::EACCES), "{local}");
    }
    assert_eq!(guest.listen(id, 1), Err(Errno::EACCES));
    assert_eq!(guest.resolve(id, None, PEER), Err(Errno::EACCES));
    assert_eq!(guest.linux.commands(), 1);
}

#[test]
fn any_address_does_not_include_the_privileged_ports() {
    let guest = Guest::new(Proxy::new(), Addresses::any());
    let id = guest.create(UID).unwrap();
    for local in ["192.0.2.1:1023", "0.0.0.0:1", "[::]:80"] {
        assert_eq!(guest.bind(id, local), Err(Errno::EACCES), "{local}");
    }
    assert_eq!(guest.bind(id, ON_VISIBLE), Ok(()));
}

#[test]
fn only_the_allowed_addresses_and_ports_are_used() {
    let guest = Guest::default();
    let id = guest.create(UID).unwrap();
    for local in ["192.0.2.2:7000", "192.0.2.1:8000", "0.0.0.0:6999"] {
        assert_eq!(guest.bind(id, local), Err(Errno::EACCES), "{local}");
        assert_eq!(guest.resolve(id, Some(local), PEER), Err(Errno::EACCES));
    }
    for peer in [
        "192.0.2.9:4420",
        "192.0.2.200:0",
        "[::ffff:192.0.2.200]:7000",
    ] {
        assert_eq!(guest.resolve(id, None, peer), Err(Errno::EACCES), "{peer}");
    }
    assert_eq!(guest.resolve(id, None, PEER), Ok(()));
    assert_eq!(guest.join(id, UID, "239.1.1.1:0"), Err(Errno::EACCES));
}

#[test]
fn a_port_that_the_kernel_chose_cannot_be_listened_on_unless_it_is_allowed() {
    let guest = Guest::default();
    for id in [bound(&guest, "192.0.2.1:0"), guest.create(UID).unwrap()] {
        assert_eq!(guest.listen(id, 1), Err(Errno::EACCES));
    }
}

#[test]
fn a_source_that_the_routes_chose_must_be_allowed_too() {
    let only_peers = Addresses::none().with_peers("0.0.0.0/0".parse().unwrap(), 0..=u16::MAX);
    let guest = Guest::new(Proxy::new(), only_peers);
    let id = guest.create(UID).unwrap();
    assert_eq!(guest.resolve(id, None, PEER), Err(Errno::EACCES));
    let unrouted = guest.resolve(id, None, "10.0.0.1:7000");
    assert_eq!(unrouted, Err(network::ENETUNREACH));
}

#[test]
fn an_address_on_a_hidden_device_acts_as_one_without_rdma() {
    for address in [ON_HIDDEN, ON_NO_DEVICE] {
        let guest = Guest::default();
        let id = guest.create(UID).unwrap();
        assert_eq!(guest.bind(id, address), Err(Errno::ENODEV));
        assert_eq!(guest.resolve(id, Some(address), PEER), Err(Errno::ENODEV));
        assert_eq!(guest.resolve(id, None, address), Ok(()));
        assert_eq!(guest.next_event(), no_device_for(id));
        // The id is none the worse.
        assert_eq!(guest.bind(id, ON_VISIBLE), Ok(()));
        assert_eq!(guest.linux.objects(), 1);
    }
}

#[test]
fn a_loopback_address_that_takes_a_hidden_device_fails_to_resolve() {
    let guest = Guest::default();
    let id = guest.create(UID).unwrap();
    guest.resolve(id, None, "127.0.0.1:7000").unwrap();
    assert_eq!(guest.linux.objects(), 0);
    assert_eq!(guest.next_event(), no_device_for(id));
    assert_eq!(guest.send(wire::DESTROY_ID, id), Ok(1));
}

#[test]
fn an_id_that_changed_routes_put_on_a_hidden_device_is_of_no_use_before_or_after_its_event() {
    let tried = [wire::GET_EVENT, wire::QUERY_ROUTE, wire::RESOLVE_ROUTE];
    for first in tried.into_iter().chain([wire::CONNECT, wire::INIT_QP_ATTR]) {
        let guest = Guest::default();
        let id = bound(&guest, WILDCARD);
        guest.resolve(id, None, PEER).unwrap();
        assert_eq!(guest.send(wire::CONNECT, id), Err(Errno::EINVAL));
        guest.linux.finish_resolutions(Some(HIDDEN));
        if first != wire::GET_EVENT {
            assert_eq!(guest.send(first, id), Err(Errno::ENODEV));
        }
        assert_eq!(guest.next_event(), no_device_for(id));
        assert_eq!(guest.next_event(), Err(Errno::EAGAIN));
        assert_eq!(guest.send(wire::CONNECT, id), Err(Errno::ENODEV));
        assert_eq!(guest.linux.objects(), 0);
    }
}

#[test]
fn an_id_that_has_landed_on_a_hidden_device_does_not_resolve_again() {
    let guest = Guest::default();
    let id = bound(&guest, WILDCARD);
    guest.resolve(id, None, PEER).unwrap();
    guest.linux.finish_resolutions(Some(HIDDEN));
    assert_eq!(guest.resolve(id, None, PEER), Err(Errno::ENODEV));
    assert_eq!(guest.next_event(), no_device_for(id));
    assert_eq!(guest.linux.objects(), 0);
}

#[test]
fn a_wildcard_listener_hears_only_allowed_requests_on_visible_devices() {
    let guest = Guest::default();
    let id = listener(&guest, 8);
    request(&guest, ON_HIDDEN, "198.51.100.9:50000");
    request(&guest, "192.0.2.2:7000", "192.0.2.9:50000");
    request(&guest, ON_VISIBLE, "192.0.2.200:50000");
    assert!(!guest.is_readable());
    assert!(!guest.would_wake());
    assert_eq!(guest.linux.objects(), 1);

    request(&guest, ON_HIDDEN, "198.51.100.9:50000");
    request(&guest, ON_VISIBLE, "192.0.2.9:50000");
    let event = guest.next_event().unwrap();
    assert_eq!((event.kind, event.uid), (wire::CONNECT_REQUEST, UID));
    let [_, peer] = guest.addresses(event.id).unwrap();
    assert_eq!(peer, "192.0.2.9:50000".parse().ok());
    // librdmacm waits until it has acknowledged this many.
    assert_eq!(guest.send(wire::DESTROY_ID, id), Ok(1));
}

#[test]
fn a_device_is_known_by_index_and_guid_and_is_never_iwarp() {
    let visible = || Device::new(VISIBLE, "visible").with_guids(0, 0);
    let with = |device| Inventory::new([device]).unwrap();
    for inventory in [
        with(visible().with_guids(1, 1)),
        with(Device::new(VISIBLE + 1, "other").with_guids(0, 0)),
        with(visible().with_protocol(Some(Protocol::Iwarp))),
        // Without indices, a GUID of 0 could be any device's.
        with(visible()).into_unlisted(),
    ] {
        let mut guest = Guest::default();
        let visible = move || inventory.clone();
        guest.rdma_cm = RdmaCm::new(&guest.proxy, network::addresses(), visible);
        guest.files[0] = guest.open().unwrap();
        let id = guest.create(UID).unwrap();
        assert_eq!(guest.bind(id, ON_VISIBLE), Err(Errno::ENODEV));
    }
}
