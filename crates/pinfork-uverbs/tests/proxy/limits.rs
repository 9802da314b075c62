//! Each limit holds over all of a guest's files, and what is released can be taken again.

use pinfork_provider::Errno;
use pinfork_uverbs::{Limit, Proxy};
use zerocopy::IntoBytes;

use crate::mock::client::{attribute, number};
use crate::mock::names::{SRQ_MAX_WR, cmd, qp_type, query_gid_table};
use crate::mock::queues::{WAYS, Way, rc_pair};
use crate::mock::structures::{Capacity, EfaCq, EfaQp, ExCreateQp, ModifySrq, zeros};
use crate::mock::{EFA, RXE};
use crate::{BUFFER, Sandbox, both_ways};

#[test]
fn objects_are_counted_over_all_files() {
    let sandbox = Sandbox::new(Proxy::new().with_limit(Limit::Objects, 2));
    let (mut first, mut second) = (sandbox.open(RXE), sandbox.open(RXE));
    let mr = first.register(BUFFER, 1, 0).unwrap();
    second.create_plain(cmd::ALLOC_PD).unwrap();
    assert_eq!(
        second.create_cq(Way::Method, 1, &[]).err(),
        Some(Errno::ENOMEM)
    );
    assert_eq!(second.register(BUFFER, 1, 0), Err(Errno::ENOMEM));
    assert_eq!((sandbox.requests(), sandbox.held()), (2, (2, 1)));
    first.deregister(mr).unwrap();
    second.create_cq(Way::Method, 1, &[]).unwrap();
}

#[test]
fn pinned_bytes_are_counted_in_whole_pages() {
    let sandbox = Sandbox::new(Proxy::new().with_limit(Limit::PinnedBytes, 3 * 4096));
    let (mut first, mut second) = (sandbox.open(RXE), sandbox.open(RXE));
    first.register(BUFFER + 4095, 2, 0).unwrap();
    assert_eq!(second.register(BUFFER, 4097, 0), Err(Errno::ENOMEM));
    assert_eq!(second.register(0, u64::MAX - 4095, 0), Err(Errno::ENOMEM));
    second.register(BUFFER, 4096, 0).unwrap();
    drop(first);
    second.register(BUFFER, 4097, 0).unwrap();
}

#[test]
fn devices_and_event_files_share_one_limit() {
    let sandbox = Sandbox::new(Proxy::new().with_limit(Limit::Files, 2));
    let mut client = sandbox.open(RXE);
    client.create_plain(cmd::CREATE_COMP_CHANNEL).unwrap();
    assert_eq!(
        client.create_plain(cmd::CREATE_COMP_CHANNEL),
        Err(Errno::ENFILE)
    );
    let (host, node) = sandbox.card.open(RXE);
    let another = sandbox.proxy.open_on(host, &node, &client.process);
    assert_eq!(
        (another.err(), sandbox.requests()),
        (Some(Errno::ENFILE), 1)
    );
    client.process.open.clear();
    client.create_plain(cmd::CREATE_COMP_CHANNEL).unwrap();
}

#[test]
fn request_that_is_too_large_gets_e2big() {
    let sandbox = Sandbox::new(Proxy::new().with_limit(Limit::RequestBytes, 1032));
    let mut client = sandbox.open(RXE);
    let mut table = |len| {
        let attributes = [
            number(query_gid_table::ENTRY_SIZE, 32_u64),
            attribute(query_gid_table::ENTRIES, len, BUFFER),
        ];
        client.method(query_gid_table::METHOD, &attributes)
    };
    assert_eq!(table(1025).err(), Some(Errno::E2BIG));
    table(1024).unwrap();
}

/// A queue pair that takes 256 MiB of the kernel's memory on soft-RoCE.
fn huge_pair() -> ExCreateQp {
    let capacity = Capacity {
        send_wr: 131_071,
        recv_wr: 131_071,
        send_sge: 32,
        recv_sge: 32,
        inline: 0,
    };
    ExCreateQp {
        capacity,
        ..rc_pair()
    }
}

#[test]
fn by_default_a_guest_gets_under_512_mib_of_the_kernels_queues() {
    for way in WAYS {
        both_ways(|sandbox, mut client| {
            let qp = client.create_qp(way, huge_pair(), &[]).unwrap();
            assert_eq!(
                sandbox.proxy.used(Limit::QueueBytes),
                (256 << 20) + 2 * 4096
            );
            assert_eq!(client.create_qp(way, huge_pair(), &[]), Err(Errno::ENOMEM));
            assert_eq!(client.create_srq(way, 1 << 19, 27, &[]), Err(Errno::ENOMEM));
            assert_eq!(client.create_cq(way, 1 << 20, &[]), Err(Errno::ENOMEM));
            client.destroy_queue(cmd::DESTROY_QP, qp).unwrap();
            client.create_qp(way, huge_pair(), &[]).unwrap();
        });
    }
}

#[test]
fn resize_is_charged_for_the_new_queue_in_place_of_the_old() {
    let sandbox = Sandbox::new(Proxy::new().with_limit(Limit::QueueBytes, 1 << 20));
    let mut client = sandbox.open(RXE);
    let cq = client.create_cq(Way::Method, 1, &[]).unwrap();
    assert_eq!(client.resize_cq(cq, 8191, &[]), Err(Errno::ENOMEM));
    client.resize_cq(cq, 4095, &[]).unwrap();
    assert_eq!(sandbox.proxy.used(Limit::QueueBytes), 4096 * 128 + 4096);

    let srq = client.create_srq(Way::Method, 1, 27, &[]).unwrap();
    let mut resize = |max_wr| {
        let change = ModifySrq {
            srq,
            attr_mask: SRQ_MAX_WR,
            max_wr,
            ..zeros()
        };
        client
            .queue_by_command(cmd::MODIFY_SRQ, change.as_bytes(), BUFFER.as_bytes())
            .err()
    };
    assert_eq!([resize(1023), resize(511)], [Some(Errno::ENOMEM), None]);
}

#[test]
fn destroyed_or_resized_queue_stays_charged_while_it_is_mapped() {
    both_ways(|sandbox, mut client| {
        let charged = || sandbox.proxy.used(Limit::QueueBytes);
        let file = client.file.clone();
        let map = |handle| {
            file.mmap(libc::MAP_SHARED, sandbox.object(handle).key)
                .unwrap()
        };
        let cq = client.create_cq(Way::Method, 1023, &[]).unwrap();
        let (one, first) = (charged(), map(cq));
        client.resize_cq(cq, 1023, &[]).unwrap();
        let second = map(cq);
        let unmapped = client.create_cq(Way::Method, 1023, &[]).unwrap();
        for cq in [cq, unmapped] {
            client.destroy_queue(cmd::DESTROY_CQ, cq).unwrap();
        }
        assert_eq!(charged(), 2 * one);
        drop(first);
        assert_eq!(charged(), one);
        drop(second);
        assert_eq!(charged(), 0);
    });
}

#[test]
fn efas_rings_count_as_queue_bytes() {
    let sandbox = Sandbox::new(Proxy::new().with_limit(Limit::QueueBytes, 3 * 4096));
    let mut client = sandbox.open(EFA);
    let cq = EfaCq {
        entry_size: 32,
        sub_cqs: 2,
        ..zeros()
    };
    client.create_cq(Way::Method, 65, cq.as_bytes()).unwrap();
    let srd = ExCreateQp {
        kind: qp_type::DRIVER,
        ..zeros()
    };
    let mut create = |rq_ring_size| {
        let private = EfaQp {
            rq_ring_size,
            ..zeros()
        };
        client.create_qp(Way::Method, srd, private.as_bytes()).err()
    };
    assert_eq!([create(4097), create(4096)], [Some(Errno::ENOMEM), None]);
}
