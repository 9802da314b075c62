//! Events, with the guest's own numbers, and the counts of them that librdmacm waits for.

use pinfork_provider::Errno;
use pinfork_testkit_cm::network::VISIBLE;
use pinfork_testkit_cm::{Guest, wire};

use crate::{ON_VISIBLE, PEER, UID, bound, listener, request};

fn next(guest: &Guest) -> (u32, u64, u32) {
    let event = guest.next_event().unwrap();
    (event.kind, event.uid, event.id)
}

/// An id with two unread events.
fn resolved(guest: &Guest, uid: u64) -> u32 {
    let id = guest.create(uid).unwrap();
    guest.resolve(id, None, PEER).unwrap();
    guest.linux.finish_resolutions(Some(VISIBLE));
    guest.send(wire::RESOLVE_ROUTE, id).unwrap();
    id
}

#[test]
fn an_accepted_request_has_the_user_id_that_the_guest_gave_it() {
    let guest = Guest::default();
    let id = listener(&guest, 1);
    request(&guest, ON_VISIBLE, PEER);
    assert!(guest.would_wake() && guest.is_readable());
    assert_eq!(guest.accept(id + 1, 5), Err(Errno::ENOENT));
    assert_eq!(next(&guest), (wire::CONNECT_REQUEST, UID, id + 1));
    guest.accept(id + 1, 5).unwrap();
    assert_eq!(next(&guest), (wire::ESTABLISHED, 5, id + 1));
    assert!(!guest.would_wake());
}

#[test]
fn an_event_that_cannot_be_stored_is_kept() {
    let mut guest = Guest::default();
    let id = resolved(&guest, UID);
    guest.has_bad_pointers = true;
    assert_eq!(guest.next_event(), Err(Errno::EFAULT));
    guest.has_bad_pointers = false;
    assert_eq!(next(&guest), (wire::ADDR_RESOLVED, UID, id));
    assert_eq!(guest.send(wire::DESTROY_ID, id), Ok(1));
    assert_eq!(guest.next_event(), Err(Errno::EAGAIN));
}

#[test]
fn an_id_without_a_user_id_has_no_events() {
    let guest = Guest::default();
    resolved(&guest, 0);
    assert!(!guest.is_readable());
}

#[test]
fn unread_events_move_with_their_id_in_order_and_wake_the_new_file() {
    let mut guest = Guest::default();
    let id = resolved(&guest, UID);
    guest.current = 1;
    assert_eq!(guest.migrate(id, 0), Ok(0));
    for kind in [wire::ADDR_RESOLVED, wire::ROUTE_RESOLVED] {
        assert!(guest.would_wake());
        assert_eq!(next(&guest), (kind, UID, id));
    }
    guest.current = 0;
    assert!(!guest.would_wake());
    assert_eq!(guest.migrate(id, 1), Ok(2));
}

#[test]
fn a_listener_stays_in_its_file() {
    let mut guest = Guest::default();
    let id = listener(&guest, 1);
    guest.current = 1;
    assert_eq!(guest.migrate(id, 0), Err(Errno::EBUSY));
}

#[test]
fn a_groups_events_count_on_it_and_on_its_id_and_go_when_it_is_left() {
    let guest = Guest::default();
    let id = bound(&guest, ON_VISIBLE);
    let heard = guest.join(id, 5, "239.0.0.1:0").unwrap();
    let unheard = guest.join(id, 6, "239.0.0.2:0").unwrap();
    assert_eq!(next(&guest), (wire::MULTICAST_JOIN, 5, heard));
    assert_eq!(guest.send(wire::LEAVE_MCAST, unheard), Ok(0));
    assert_eq!(guest.send(wire::LEAVE_MCAST, heard), Ok(1));
    assert_eq!(guest.next_event(), Err(Errno::EAGAIN));
    assert_eq!(guest.send(wire::DESTROY_ID, id), Ok(1));
}

#[test]
fn destroying_a_listener_rejects_the_request_that_poll_announced() {
    let guest = Guest::default();
    let id = listener(&guest, 2);
    request(&guest, ON_VISIBLE, PEER);
    request(&guest, ON_VISIBLE, PEER);
    assert!(guest.is_readable());
    assert_eq!(guest.send(wire::DESTROY_ID, id), Ok(0));
    assert_eq!(guest.linux.objects(), 0);
    assert!(!guest.would_wake());
}
