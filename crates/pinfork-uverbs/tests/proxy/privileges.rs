//! The driver sees the embedder's capabilities. A guest gets none of them unless it is granted one.

use pinfork_provider::Errno;
use pinfork_uverbs::Proxy;
use zerocopy::IntoBytes;

use crate::mock::RXE;
use crate::mock::client::command;
use crate::mock::names::*;
use crate::mock::queues::{WAYS, Way};
use crate::mock::structures::{CreateXsrq, ExCreateQp, ModifyQp, zeros};
use crate::{Sandbox, both_ways};

#[test]
fn controlled_qkey_gets_eperm_unless_it_is_granted() {
    for number in [cmd::MODIFY_QP, cmd::EX_MODIFY_QP] {
        for (proxy, attr_mask, qkey, expected) in [
            (Proxy::new(), QP_QKEY, CONTROLLED_QKEY, Some(Errno::EPERM)),
            (Proxy::new(), QP_QKEY, !CONTROLLED_QKEY, None),
            (Proxy::new(), !QP_QKEY, CONTROLLED_QKEY, None),
            (
                Proxy::new().with_controlled_qkeys(),
                QP_QKEY,
                CONTROLLED_QKEY,
                None,
            ),
        ] {
            let sandbox = Sandbox::new(proxy);
            let change = ModifyQp {
                attr_mask,
                qkey,
                ..zeros()
            };
            let result = sandbox
                .open(RXE)
                .command(&command(number, change.as_bytes()));
            assert_eq!(result.err(), expected, "{change:x?}");
        }
    }
}

#[test]
fn raw_packets_and_another_queue_pairs_number_get_eperm() {
    both_ways(|sandbox, mut client| {
        let raw = ExCreateQp {
            kind: qp_type::RAW_PACKET,
            ..zeros()
        };
        for way in WAYS {
            assert_eq!(client.create_qp(way, raw, &[]), Err(Errno::EPERM));
        }
        let disguised = ExCreateQp {
            kind: qp_type::UD,
            create_flags: CREATE_SOURCE_QPN,
            ..zeros()
        };
        for way in [Way::Method, Way::NewerCommand] {
            assert_eq!(client.create_qp(way, disguised, &[]), Err(Errno::EPERM));
        }
        assert_eq!(sandbox.requests(), 0);
    });
}

#[test]
fn management_xrc_and_tag_matching_queues_are_refused() {
    both_ways(|sandbox, mut client| {
        for (kind, errno) in [
            (qp_type::SMI, Errno::EINVAL),
            (qp_type::GSI, Errno::EINVAL),
            (qp_type::XRC_INI, Errno::EOPNOTSUPP),
            (qp_type::XRC_TGT, Errno::EOPNOTSUPP),
        ] {
            for way in WAYS {
                assert_eq!(
                    client.create_qp(way, ExCreateQp { kind, ..zeros() }, &[]),
                    Err(errno)
                );
            }
        }
        for kind in [XRC_SRQ, TAG_MATCHING_SRQ] {
            let srq = CreateXsrq { kind, ..zeros() };
            assert_eq!(
                client.create(cmd::CREATE_XSRQ, srq.as_bytes()),
                Err(Errno::EOPNOTSUPP)
            );
        }
        assert_eq!(sandbox.requests(), 0);
    });
}
