//! Which drivers are served, and the private data of rxe and efa.

use pinfork_provider::{CharDevice, Device, Errno};
use pinfork_uverbs::Proxy;
use zerocopy::IntoBytes;

use crate::mock::client::{Command, attribute, command, handle};
use crate::mock::guest::{Descriptors, READ_ONLY};
use crate::mock::linux::FILLING;
use crate::mock::names::*;
use crate::mock::queues::{WAYS, Way, rc_pair};
use crate::mock::structures::{EfaCq, EfaQp, ModifySrq, PostSend, parse, zeros};
use crate::mock::{EFA, MLX5, RXE};
use crate::{BUFFER, both_ways, both_ways_on};

fn open(node: CharDevice) -> Option<Errno> {
    let device = Device::new(0, "card0").with_uverbs(Some(node));
    Proxy::new().open(&device, &Descriptors::default()).err()
}

#[test]
fn mlx5_efa_and_rxe_are_served_by_default_and_other_drivers_are_refused_by_name() {
    let (mlx4, ionic) = (2, 21);
    let node = |abi| CharDevice::new("uverbs0", 231, 192, abi);
    let proxy = Proxy::new();
    for (node, words) in [
        (node(1).with_driver_id(mlx4), "the mlx4 driver"),
        (node(1).with_driver_id(ionic), "the ionic driver"),
        (node(1).with_driver_id(999), "id 999"),
        (node(1).with_driver_id(0), "netlink"),
        (node(1), "netlink"),
        (node(3).with_driver_id(RXE), "version 3"),
    ] {
        let why = proxy.supports(&node).unwrap_err().to_string();
        assert!(why.contains(words), "{why}");
        assert_eq!(open(node), Some(Errno::EOPNOTSUPP));
    }
    for (driver, abi) in [(MLX5, 1), (EFA, 1), (RXE, 2)] {
        assert_eq!(proxy.supports(&node(abi).with_driver_id(driver)), Ok(()));
    }
}

#[test]
fn only_a_uverbs_node_is_opened() {
    for name in ["../null", "uverbs0/../../null", "uverbs", "umad0"] {
        let node = CharDevice::new(name, 1, 3, 2).with_driver_id(RXE);
        assert_eq!(open(node), Some(Errno::ENOENT));
    }
}

#[test]
fn rxe_stores_a_resized_shared_queue_through_the_guests_pointer() {
    both_ways(|sandbox, mut client| {
        let srq = client.create_srq(Way::Method, 1, 1, &[]).unwrap();
        let mut modify = |attr_mask, pointer: u64| {
            let change = ModifySrq {
                srq,
                attr_mask,
                ..zeros()
            };
            let modified = client.command(&Command {
                driver_input: pointer.as_bytes(),
                ..command(cmd::MODIFY_SRQ, change.as_bytes())
            });
            modified.map(drop)
        };
        assert_eq!(modify(SRQ_MAX_WR, READ_ONLY), Err(Errno::EFAULT));
        assert_eq!(modify(SRQ_MAX_WR, BUFFER), Ok(()));
        // Setting only the limit does not follow the pointer.
        assert_eq!(modify(SRQ_LIMIT, 0), Ok(()));
        let expected = [sandbox.object(srq).key.as_bytes(), &[FILLING; 8], &[0]].concat();
        assert_eq!(client.load(BUFFER, 17), Ok(expected));
    });
}

#[test]
fn rxe_takes_its_doorbell_and_no_work_request() {
    both_ways(|sandbox, mut client| {
        let mut post = |wr_count, sge_count| {
            let post = PostSend {
                qp: 7,
                wr_count,
                sge_count,
                ..zeros()
            };
            client.create(cmd::POST_SEND, post.as_bytes()).map(drop)
        };
        assert_eq!(post(1, 0), Err(Errno::EOPNOTSUPP));
        assert_eq!(post(0, 1), Err(Errno::EOPNOTSUPP));
        assert_eq!(post(0, 0), Ok(()));
        assert_eq!(parse::<PostSend>(&sandbox.card.state().last.core_in).qp, 7);
    });
}

#[test]
fn rxes_doorbell_cannot_choose_how_much_the_kernel_allocates() {
    both_ways(|sandbox, mut client| {
        for wqe_size in [0, 8 << 20, u32::MAX] {
            let post = PostSend {
                wqe_size,
                ..zeros()
            };
            client.create(cmd::POST_SEND, post.as_bytes()).unwrap();
            assert_eq!(
                parse::<PostSend>(&sandbox.card.state().last.core_in).wqe_size,
                128
            );
        }
    });
}

#[test]
fn efa_gets_its_private_data_whole_and_refuses_reserved_bytes() {
    let cq = EfaCq {
        entry_size: 32,
        sub_cqs: 2,
        flags: 1,
        ..zeros()
    };
    let qp = EfaQp {
        rq_ring_size: 4096,
        sq_ring_size: 8192,
        flags: 1,
        sl: 8,
        ..zeros()
    };
    let reserved = [0, 0, 0, 0, 1];
    for way in WAYS {
        both_ways_on(EFA, |sandbox, mut client| {
            client.create_cq(way, 1, cq.as_bytes()).unwrap();
            assert_eq!(sandbox.card.state().last.driver_in, cq.as_bytes());
            client.create_qp(way, rc_pair(), qp.as_bytes()).unwrap();
            assert_eq!(sandbox.card.state().last.driver_in, qp.as_bytes());

            let bad_cq = client.create_cq(way, 1, EfaCq { reserved, ..cq }.as_bytes());
            let bad_qp = client.create_qp(way, rc_pair(), EfaQp { reserved, ..qp }.as_bytes());
            let doorbell = client.create_plain(cmd::POST_SEND);
            assert_eq!([bad_cq, bad_qp, doorbell], [Err(Errno::EOPNOTSUPP); 3]);
        });
    }
}

#[test]
fn efa_answers_its_query_of_a_region() {
    both_ways_on(EFA, |_, mut client| {
        let mr = client.register(BUFFER, 4096, 0).unwrap();
        let query = [
            handle(efa_query_mr::HANDLE, mr),
            attribute(efa_query_mr::VALIDITY, 2, BUFFER),
        ];
        client.method(efa_query_mr::METHOD, &query).unwrap();
        assert_eq!(client.load(BUFFER, 3), Ok(vec![FILLING, FILLING, 0]));
    });
}

#[test]
fn efa_is_offered_only_the_capabilities_that_are_served() {
    // Not bit 7, CQ_WITH_EXT_MEM, nor bit 8, COMP_CNTR, nor any that is yet to come.
    let served = 0b10_0111_1111;
    both_ways_on(EFA, |_, mut client| {
        let response = client.command(&Command {
            driver_output: 24,
            ..command(cmd::EX_QUERY_DEVICE, &[0; 8])
        });
        let private: [u32; 6] = parse(&response.unwrap()[304..]);
        assert_eq!(private[..5], [u32::MAX; 5]);
        assert_eq!(private[5], served);
    });
}
