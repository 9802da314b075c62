//! All that a guest may ask of any driver. Numbers and sizes are those of
//! `ib_user_ioctl_cmds.h` and `ib_user_verbs.h`.
//!
//! A wrong row would let the kernel follow a guest's pointer in this process, so check a new one
//! against the kernel's handler, and not only against the header.

use crate::abi::EXTENDED;
use crate::schema::Field::{self, Channel, Hidden, Registration, Reregistration};
use crate::schema::Kind::{EventFile, Handle, Input, NewEventFile, Number, Output, OutputArray};
use crate::schema::Object::{Ah, Cq, Mr, Mw, Pd, Qp, Srq};
use crate::schema::Verb::{Create, Destroy, GetContext, ModifySrq, Plain, QueryDevice, ResizeCq};
use crate::schema::{Command, Kind, Layout, Method, NOTHING, Verb, bytes, up_to};

pub(crate) const fn method(
    id: (u16, u16),
    verb: Verb,
    attributes: &'static [(u16, Kind)],
) -> Method {
    Method {
        id,
        verb,
        attributes,
    }
}

pub(crate) const fn command(number: u32, verb: Verb, request: Layout, response: Layout) -> Command {
    Command {
        number,
        verb,
        request,
        response,
    }
}

pub(crate) const fn output(known: usize) -> Kind {
    Output(up_to(known))
}

/// The newer REG_MR method is not here: on `EPROTONOSUPPORT` libibverbs uses the command.
#[rustfmt::skip]
pub(crate) static METHODS: &[Method] = &[
    // QUERY_PORT
    method((0, 2), Plain, &[(0, Number), (1, output(48))]),
    // GET_CONTEXT, without FD_ARR, whose descriptors grant capabilities
    method((0, 3), GetContext, &[(0, output(4)), (1, output(8))]),
    // QUERY_GID_TABLE
    method((0, 5), Plain, &[(0, Number), (1, Number), (2, OutputArray), (3, output(8))]),
    // QUERY_GID_ENTRY
    method((0, 6), Plain, &[(0, Number), (1, Number), (2, Number), (3, output(32))]),
    // QUERY_PORT_SPEED
    method((0, 7), Plain, &[(0, Number), (1, output(8))]),
    // CQ_CREATE, without the attributes that bring the guest's own buffer
    method((3, 0), Create(Cq), &[
        (0, Handle), (1, Number), (2, Number), (3, EventFile), (4, Number), (5, Number),
        (6, output(4)), (7, EventFile),
    ]),
    // QP_CREATE, likewise
    method((4, 0), Create(Qp), &[
        (0, Handle), (1, Handle), (2, Handle), (3, Handle), (4, Handle), (5, Handle), (6, Handle),
        (7, Number), (8, Input(up_to(20))), (9, Number), (10, Number), (11, Number),
        (12, EventFile), (13, output(20)), (14, output(4)),
    ]),
    // SRQ_CREATE
    method((5, 0), Create(Srq), &[
        (0, Handle), (1, Handle), (2, Handle), (3, Handle), (4, Number), (5, Number), (6, Number),
        (7, Number), (8, Number), (9, Number), (10, EventFile), (11, output(4)), (12, output(4)),
        (13, output(4)),
    ]),
    // ASYNC_EVENT_ALLOC
    method((16, 0), Plain, &[(0, NewEventFile)]),
    method((1, 0), Destroy(Pd), &[(0, Handle)]),
    method((3, 1), Destroy(Cq), &[(0, Handle), (1, output(8))]),
    method((4, 1), Destroy(Qp), &[(0, Handle), (1, output(4))]),
    method((5, 1), Destroy(Srq), &[(0, Handle), (1, output(4))]),
    method((6, 0), Destroy(Ah), &[(0, Handle)]),
    method((7, 1), Destroy(Mr), &[(0, Handle)]),
    method((8, 0), Destroy(Mw), &[(0, Handle)]),
];

/// `odp_caps` and `xrc_odp_caps`: a guest is not offered the on-demand paging that it cannot have.
const ON_DEMAND_CAPABILITIES: &[Field] = &[Hidden(184..208), Hidden(296..300)];

#[rustfmt::skip]
pub(crate) static COMMANDS: &[Command] = &[
    command(0, GetContext, bytes(8), bytes(8).with(&[Field::NewEventFile(0)])),
    command(1, Plain, bytes(8), bytes(176)), // QUERY_DEVICE
    command(2, Plain, bytes(16), bytes(40)), // QUERY_PORT
    command(3, Create(Pd), bytes(8), bytes(4)),
    command(4, Destroy(Pd), bytes(4), NOTHING),
    command(5, Create(Ah), bytes(56), bytes(4)),
    command(8, Destroy(Ah), bytes(4), NOTHING),
    command(9, Create(Mr), bytes(40).with(&[Registration]), bytes(12)),
    command(11, Plain, bytes(48).with(&[Reregistration]), bytes(8)),
    command(13, Destroy(Mr), bytes(4), NOTHING),
    command(14, Create(Mw), bytes(16), bytes(8)),
    command(16, Destroy(Mw), bytes(4), NOTHING),
    command(17, Plain, bytes(8), bytes(4).with(&[Field::NewEventFile(0)])), // CREATE_COMP_CHANNEL
    command(18, Create(Cq), bytes(32).with(&[Channel(24)]), bytes(8)),
    command(19, ResizeCq, bytes(16), bytes(8)),
    command(20, Destroy(Cq), bytes(16), bytes(8)),
    command(23, Plain, bytes(8), NOTHING), // REQ_NOTIFY_CQ
    command(24, Create(Qp), bytes(56), bytes(32)),
    command(25, Plain, bytes(16), bytes(128)), // QUERY_QP
    command(26, Plain, bytes(112), NOTHING), // MODIFY_QP
    command(27, Destroy(Qp), bytes(16), bytes(4)),
    command(30, Plain, bytes(24), NOTHING), // ATTACH_MCAST
    command(31, Plain, bytes(24), NOTHING), // DETACH_MCAST
    command(32, Create(Srq), bytes(32), bytes(16)),
    command(33, ModifySrq, bytes(16), NOTHING),
    command(34, Plain, bytes(16), bytes(16)), // QUERY_SRQ
    command(35, Destroy(Srq), bytes(16), bytes(4)),
    command(39, Create(Srq), bytes(48), bytes(16)), // CREATE_XSRQ
    command(EXTENDED | 1, QueryDevice, bytes(8), bytes(304).at_least(184).with(ON_DEMAND_CAPABILITIES)),
    command(EXTENDED | 18, Create(Cq), bytes(32).with(&[Channel(16)]), bytes(16)),
    command(EXTENDED | 24, Create(Qp), bytes(64).at_least(52), bytes(40)),
    command(EXTENDED | 26, Plain, bytes(120).at_least(112), bytes(8)), // MODIFY_QP
];
