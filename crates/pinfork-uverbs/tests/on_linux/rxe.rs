//! What a guest must not get of soft-RoCE.

use std::process::Command;

use pinfork_provider::Errno;
use pinfork_testkit::run;
use pinfork_testkit_uverbs::client::{By, Client};
use pinfork_testkit_uverbs::guest::Descriptors;
use pinfork_testkit_uverbs::names::cmd;
use pinfork_testkit_uverbs::queues::{Way, rc_pair};
use pinfork_testkit_uverbs::structures::{Capacity, ExCreateQp, parse};
use pinfork_uverbs::{Limit, Proxy};

use crate::trace::TracedMemory;
use crate::{device, open};

pub(crate) fn each_queue_is_charged_what_the_kernel_allocates() {
    let (proxy, memory) = (Proxy::new(), TracedMemory::new());
    let mut client = open(&proxy, "rxe0", &memory, By::Write);
    client.create_plain(cmd::GET_CONTEXT).unwrap();
    let pd = client.create_plain(cmd::ALLOC_PD).unwrap();

    let mut allocated = 0;
    // The driver's answer has an `mminfo` for each ring, whose third word is its size.
    let mut compare = |client: &Client<'_, TracedMemory>, rings: usize| {
        let answer: [[u32; 4]; 2] = parse(&client.load(client.output, 32).unwrap());
        allocated += answer[..rings]
            .iter()
            .map(|ring| u64::from(ring[2]))
            .sum::<u64>();
        let charged = proxy.used(Limit::QueueBytes);
        // A ring of less than a page shares that with its header.
        assert!(
            (allocated..=allocated + 2 * 4096).contains(&charged),
            "{allocated} {charged}"
        );
        allocated = charged;
    };
    for (count, segments, inline) in [
        (1, 1, 0),
        (255, 3, 0),
        (256, 4, 0),
        (1000, 5, 305),
        (4095, 27, 0),
    ] {
        let cq = client.create_cq(Way::Method, count, &[]).unwrap();
        compare(&client, 1);
        client
            .create_srq(Way::Method, count, segments, &[])
            .unwrap();
        compare(&client, 1);
        let capacity = Capacity {
            send_wr: count,
            recv_wr: count,
            send_sge: segments,
            recv_sge: segments,
            inline,
        };
        let qp = ExCreateQp {
            handles: [pd, cq, cq, 0],
            capacity,
            ..rc_pair()
        };
        client.create_qp(Way::Method, qp, &[]).unwrap();
        compare(&client, 2);
    }
}

pub(crate) fn device_that_took_over_a_node_is_not_opened() {
    let listed = device("rxe0");
    run(Command::new("rdma").args("link delete rxe0".split(' '))).success();
    run(Command::new("rdma").args("link add hidden type rxe netdev dummy0".split(' '))).success();
    let hidden = device("hidden");
    assert_eq!(
        (hidden.uverbs(), hidden.node_guid()),
        (listed.uverbs(), listed.node_guid())
    );

    let open = |device| Proxy::new().open(device, &Descriptors::default()).err();
    assert_eq!([open(&listed), open(&hidden)], [Some(Errno::ENODEV), None]);
}
