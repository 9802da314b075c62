//! What gets through at all, and with which errno the rest is refused.

use pinfork_provider::Errno;
use pinfork_testkit_cm::{Guest, wire};

use crate::{ON_VISIBLE, UID, bound};

#[test]
fn commands_that_take_infiniband_addresses_or_make_events_never_reach_the_host() {
    let guest = Guest::default();
    let body = [0; 400];
    let lengths = (body.len(), body.len());
    for command in (wire::MIGRATE_ID + 1..40).chain([u32::MAX]) {
        assert_eq!(guest.write(command, lengths, &body), Err(Errno::EINVAL));
    }
    let get_option = guest.write(wire::GET_OPTION, lengths, &body);
    assert_eq!(get_option, Err(Errno::ENOSYS));
    assert_eq!(guest.linux.commands(), 0);
}

#[test]
fn an_infiniband_address_is_refused_in_the_ip_commands() {
    const AF_IB: u16 = 27;

    let guest = Guest::default();
    let id = bound(&guest, ON_VISIBLE);
    let before = guest.linux.commands();
    for command in [wire::BIND_IP, wire::RESOLVE_IP, wire::JOIN_IP_MCAST] {
        let offset = wire::layout(command).unwrap().address.unwrap();
        let fill = |body: &mut [u8]| wire::put(body, offset, &AF_IB.to_ne_bytes());
        assert_eq!(guest.send_with(command, id, fill), Err(Errno::EINVAL));
    }
    assert_eq!(guest.linux.commands(), before);
}

#[test]
fn options_of_an_id_can_be_set_but_not_its_path() {
    const LEVEL_ID: u32 = 0;
    const LEVEL_IB: u32 = 1;
    const TOS: u32 = 0;
    const REUSEADDR: u32 = 1;
    const PATH: u32 = 1;
    const PATH_LEN: u32 = 72;

    let guest = Guest::default();
    let id = bound(&guest, ON_VISIBLE);
    assert_eq!(guest.set_option(id, LEVEL_ID, TOS, 1), Ok(()));
    assert_eq!(guest.set_option(id, LEVEL_ID, REUSEADDR, 4), Ok(()));
    let too_long = guest.set_option(id, LEVEL_ID, TOS, u32::MAX);
    assert_eq!(too_long, Err(Errno::EINVAL));
    let path = guest.set_option(id, LEVEL_IB, PATH, PATH_LEN);
    assert_eq!(path, Err(Errno::ENOSYS));
}

#[test]
fn lengths_are_checked_as_linux_checks_them() {
    let guest = Guest::default();
    let id = bound(&guest, ON_VISIBLE);
    let write = |command, lengths| guest.write(command, lengths, &guest.body(command, id));
    assert_eq!(write(wire::DISCONNECT, (5, 0)), Err(Errno::EINVAL));
    assert_eq!(write(wire::DESTROY_ID, (16, 3)), Err(Errno::ENOSPC));
    assert_eq!(write(wire::CONNECT, (279, 0)), Err(Errno::EINVAL));
    assert_eq!(write(wire::QUERY_ROUTE, (16, 199)), Err(Errno::ENOSPC));
    // A librdmacm of before 2020 sends no ECE, and has no room for the device's index.
    assert!(write(wire::CONNECT, (280, 0)).is_ok());
    let route = write(wire::QUERY_ROUTE, (16, wire::route::DEVICE_INDEX)).unwrap();
    assert_eq!(route[wire::route::PORT], 1);
    assert_eq!(wire::get_u32(&route, wire::route::DEVICE_INDEX), 0);
}

#[test]
fn an_id_serves_only_its_own_file_and_a_file_only_its_opener() {
    let mut guest = Guest::default();
    let id = guest.create(UID).unwrap();
    assert_eq!(guest.send(wire::DESTROY_ID, id + 1), Err(Errno::ENOENT));
    guest.current = 1;
    assert_eq!(guest.send(wire::DESTROY_ID, id), Err(Errno::EINVAL));
    guest.pid += 1;
    assert_eq!(guest.create(UID), Err(Errno::EACCES));
    assert_eq!(guest.linux.objects(), 1);
}

#[test]
fn an_id_cannot_be_taken_from_another_guests_file() {
    let (mut thief, owner) = (Guest::default(), Guest::default());
    let id = owner.create(UID).unwrap();
    assert_eq!(thief.create(UID), Ok(id));
    thief.files.push(owner.files[0].clone());
    assert_eq!(thief.migrate(id, 2), Err(Errno::EINVAL));
}

#[test]
fn what_a_guest_cannot_be_told_of_is_undone() {
    let mut guest = Guest::default();
    let id = bound(&guest, ON_VISIBLE);
    guest.has_bad_pointers = true;
    assert_eq!(guest.create(UID), Err(Errno::EFAULT));
    assert_eq!(guest.join(id, UID, "239.0.0.1:0"), Err(Errno::EFAULT));
    assert_eq!(guest.linux.objects(), 1);
    assert!(!guest.is_readable());
}
