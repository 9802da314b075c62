//! AWS's Elastic Fabric Adapter, from `efa-abi.h`. It was never run on a card.
//!
//! The driver allocates the queues and the guest maps them, so no private data holds an address.

use super::Driver;
use crate::allowlist::{method, output};
use crate::schema::Field::MustBeZero;
use crate::schema::Kind::Handle;
use crate::schema::Object::{Ah, Cq, Pd, Qp};
use crate::schema::Verb::{Create, GetContext, Plain, QueryDevice};
use crate::schema::{Layout, NOTHING, up_to};

// A newer kernel could give `comp_mask` or the reserved bytes a meaning that needs translating.
const ALLOC_UCONTEXT: Layout = up_to(8).with(&[MustBeZero(4..8)]);
const CREATE_CQ: Layout = up_to(16).with(&[MustBeZero(0..4), MustBeZero(11..16)]);
const CREATE_QP: Layout = up_to(24).with(&[MustBeZero(0..4), MustBeZero(19..24)]);

pub(super) static EFA: Driver = Driver {
    id: 17,
    abi: 1,
    data: &[
        (GetContext, ALLOC_UCONTEXT, up_to(24)),
        (QueryDevice, NOTHING, up_to(24)),
        (Create(Pd), NOTHING, up_to(8)),
        (Create(Ah), NOTHING, up_to(8)),
        (Create(Cq), CREATE_CQ, up_to(40)),
        (Create(Qp), CREATE_QP, up_to(64)),
    ],
    // EFA_IB_METHOD_MR_QUERY
    methods: &[method(
        (7, 0x1000),
        Plain,
        &[
            (0x1000, Handle),
            (0x1001, output(2)),
            (0x1002, output(2)),
            (0x1003, output(2)),
            (0x1004, output(2)),
        ],
    )],
    commands: &[],
};
