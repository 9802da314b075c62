//! Which drivers are served, and their private data.

use pinfork_provider::{CharDevice, Errno};
use pinfork_uverbs::Proxy;

use crate::mock::client::{By, Command, EXTENDED, FILLING, attribute, command, pair, words};
use crate::mock::guest::{Descriptors, READ_ONLY};
use crate::mock::{EFA, RXE};
use crate::{BUFFER, LOCAL_WRITE, Sandbox, both_ways};

#[test]
fn other_drivers_are_refused_by_name() {
    let node = |abi| CharDevice::new("uverbs0", 231, 192, abi);
    let proxy = Proxy::new();
    for (node, words) in [
        (node(1).with_driver_id(1), "the mlx5 driver"),
        (node(1).with_driver_id(21), "the ionic driver"),
        (node(1).with_driver_id(999), "id 999"),
        (node(1).with_driver_id(0), "netlink"),
        (node(1), "netlink"),
        (node(1).with_driver_id(EFA), "never run on a card"),
        (node(3).with_driver_id(RXE), "version 3"),
    ] {
        let why = proxy.supports(&node).unwrap_err().to_string();
        assert!(why.contains(words), "{why}");
        let opened = proxy.open(&node, &Descriptors::default());
        assert_eq!(opened.err(), Some(Errno::EOPNOTSUPP));
    }
    assert_eq!(proxy.supports(&node(2).with_driver_id(RXE)), Ok(()));
}

#[test]
fn only_a_uverbs_node_is_opened() {
    for name in ["../null", "uverbs0/../../null", "uverbs", "umad0"] {
        let node = CharDevice::new(name, 1, 3, 2).with_driver_id(RXE);
        let opened = Proxy::new().open(&node, &Descriptors::default());
        assert_eq!(opened.err(), Some(Errno::ENOENT));
    }
}

#[test]
fn rxe_stores_a_resized_shared_queue_through_the_guests_pointer() {
    both_ways(|sandbox, mut client| {
        let mut modify = |mask, pointer| {
            let modified = client.command(&Command {
                driver_input: &words(&[pointer]),
                ..command(33, &words(&[pair(0, mask), 0]), 0)
            });
            modified.map(drop)
        };
        assert_eq!(modify(1, BUFFER), Ok(()));
        assert_eq!(modify(1, READ_ONLY), Err(Errno::EFAULT));
        // Setting only the limit does not follow the pointer.
        assert_eq!(modify(2, 0), Ok(()));
        let expected = [&[FILLING; 16][..], &[0]].concat();
        assert_eq!(client.load(BUFFER, 17), Ok(expected));
        assert_eq!(sandbox.requests(), 3);
    });
}

#[test]
fn rxe_takes_its_doorbell_and_no_work_request() {
    both_ways(|sandbox, mut client| {
        let mut post = |requests, entries| {
            let input = words(&[0, pair(7, requests), pair(entries, 128)]);
            client.create(28, &input, 4).map(drop)
        };
        assert_eq!(post(1, 0), Err(Errno::EOPNOTSUPP));
        assert_eq!(post(0, 1), Err(Errno::EOPNOTSUPP));
        assert_eq!(post(0, 0), Ok(()));
        let seen = sandbox.card.state().last.core_in.clone();
        assert_eq!(seen, words(&[0, pair(7, 0), pair(0, 128)]));
    });
}

#[test]
fn doorbell_cannot_choose_how_much_the_kernel_allocates() {
    both_ways(|sandbox, mut client| {
        for size in [0, 8 << 20, u32::MAX] {
            client
                .create(28, &words(&[0, 7, pair(0, size)]), 4)
                .unwrap();
            let seen = sandbox.card.state().last.core_in.clone();
            assert_eq!(seen, words(&[0, 7, pair(0, 128)]));
        }
    });
}

/// The private data of rdma-core's efa provider, from opening a device to an SRD queue pair.
#[test]
fn efa_gets_its_private_data_whole_and_refuses_reserved_bytes() {
    let sandbox = Sandbox::new(Proxy::new().with_efa());
    let mut client = sandbox.open(EFA);
    let context = words(&[pair(3, 0)]);
    let cq = words(&[pair(0, 32), pair(2 | 1 << 16, 0)]);
    let qp = words(&[pair(0, 4096), pair(8192, 0), pair(1 | 8 << 16, 0)]);
    for (id, input, output) in [((0, 3), context, 24), ((3, 0), cq, 40), ((4, 0), qp, 64)] {
        let mut send = |input: &[u8]| {
            let data = [
                client.input(0x1000, 0, input),
                attribute(0x1001, output, BUFFER),
            ];
            let handle = [attribute(0, 0, 0)];
            let handle = if id == (0, 3) { &[][..] } else { &handle };
            client.method(id, &[handle, &data].concat())?;
            client.load(BUFFER, output)
        };
        assert_eq!(send(&input), Ok(vec![FILLING; output]));
        assert_eq!(sandbox.card.state().last.driver_in, input);
        let reserved = [&input[..input.len() - 1], &[1]].concat();
        assert_eq!(send(&reserved), Err(Errno::EOPNOTSUPP));
    }

    for by in [By::Ioctl, By::Write] {
        client.by = by;
        for (number, input, output, driver_output) in
            [(EXTENDED | 1, 8, 304, 24), (3, 8, 4, 8), (5, 56, 4, 8)]
        {
            let response = client.command(&Command {
                driver_output,
                ..command(number, &vec![0; input], output)
            });
            assert_eq!(response.unwrap()[output..], vec![FILLING; driver_output]);
        }
        assert_eq!(client.create(28, &[0; 24], 4), Err(Errno::EOPNOTSUPP));
    }

    let mr = client.register(BUFFER, 4096, LOCAL_WRITE).unwrap();
    let query = [
        attribute(0x1000, 0, mr.into()),
        attribute(0x1001, 2, BUFFER + 100),
    ];
    client.method((7, 0x1000), &query).unwrap();
    assert_eq!(client.load(BUFFER + 100, 3), Ok(vec![FILLING, FILLING, 0]));
    drop(client);
    assert_eq!(sandbox.held(), (0, 0));
}
