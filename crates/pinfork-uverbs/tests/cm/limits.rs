//! The guest's share of the host kernel's memory.

use pinfork_provider::Errno;
use pinfork_testkit_cm::{Guest, network, wire};
use pinfork_uverbs::{Limit, Proxy};

use crate::{ON_HIDDEN, ON_VISIBLE, PEER, UID, bound, listener, request};

fn limited(limit: Limit, value: u64) -> Guest {
    Guest::new(Proxy::new().with_limit(limit, value), network::addresses())
}

#[test]
fn ids_groups_and_requests_share_one_limit_over_all_files() {
    let mut guest = limited(Limit::ConnectionIds, 3);
    listener(&guest, 4);
    guest.current = 1;
    let id = bound(&guest, "192.0.2.1:7001");
    guest.join(id, UID, "239.0.0.1:0").unwrap();
    assert_eq!(guest.create(UID), Err(Errno::ENOMEM));
    assert_eq!(guest.join(id, UID, "239.0.0.2:0"), Err(Errno::ENOMEM));

    guest.current = 0;
    request(&guest, ON_VISIBLE, PEER);
    assert_eq!(guest.next_event(), Err(Errno::EAGAIN));
    assert_eq!(guest.linux.objects(), 3);
    guest.files.pop();
    assert_eq!(guest.proxy.used(Limit::ConnectionIds), 1);
}

#[test]
fn backlogs_are_charged_as_linux_sizes_them_and_cannot_be_filled_again() {
    let guest = limited(Limit::Backlog, 2050);
    let first = listener(&guest, 0);
    listener(&guest, u32::MAX);
    let last = bound(&guest, ON_VISIBLE);
    assert_eq!(guest.listen(last, 3), Err(Errno::ENOMEM));
    assert_eq!(guest.listen(last, 2), Ok(()));
    guest.send(wire::DESTROY_ID, first).unwrap();
    assert_eq!(guest.listen(last, 2), Err(Errno::EINVAL));
    assert_eq!(guest.proxy.used(Limit::Backlog), 1026);
}

#[test]
fn a_guest_that_reads_no_events_cannot_pile_them_up() {
    for peer in [PEER, ON_HIDDEN] {
        let guest = Guest::default();
        let id = guest.create(UID).unwrap();
        for _ in 0..4 {
            guest.resolve(id, None, peer).unwrap();
            guest.linux.finish_resolutions(None);
        }
        assert_eq!(guest.resolve(id, None, peer), Err(Errno::ENOBUFS));
        assert_eq!(guest.next_event().unwrap().kind, wire::ADDR_ERROR);
        assert_eq!(guest.resolve(id, None, peer), Ok(()));
    }
}

#[test]
fn a_file_counts_for_each_descriptor_that_it_takes() {
    let mut guest = limited(Limit::Files, 8);
    assert_eq!(guest.open().unwrap_err(), Errno::ENFILE);
    guest.files.pop();
    assert_eq!(guest.proxy.used(Limit::Files), 3);
}
