//! All that a guest may ask of any driver. The sizes are those of `ib_user_ioctl_verbs.h` and
//! `ib_user_verbs.h`.
//!
//! A wrong row would let the kernel follow a guest's pointer in this process, so check a new one
//! against the kernel's handler, and not only against the header.

use std::mem::offset_of;

use crate::abi::commands::*;
use crate::abi::methods::*;
use crate::abi::span;
use crate::abi::structures::{
    self, CreateCq, CreateQp, CreateSrq, CreateXsrq, ExCreateCq, ExCreateQp, ExQueryDeviceResponse,
    GetContextResponse, Membership, QpCapacity, RegMr, ReregMr,
};
use crate::schema::Field::{self, Channel, Hidden};
use crate::schema::Kind::{
    Address, DmaBuf, DmaBufNumber, EventFile, Handle, Input, NewEventFile, Number, Output,
    OutputArray, Subject,
};
use crate::schema::Object::{Ah, Cq, Mr, Mw, Pd, Qp, Srq};
use crate::schema::Verb::{
    AttachMulticast, Create, Destroy, DetachMulticast, GetContext, ModifyQp, ModifySrq, Plain,
    QueryDevice, Reregister, ResizeCq,
};
use crate::schema::{Command, Kind, Layout, Method, NOTHING, Verb, all_of, bytes, up_to};

pub(crate) const fn method(id: MethodId, verb: Verb, attributes: &'static [(u16, Kind)]) -> Method {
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

/// An output of up to `known` bytes, which are all just numbers.
pub(crate) const fn output(known: usize) -> Kind {
    Output(up_to(known))
}

pub(crate) static METHODS: &[Method] = &[
    // Without FD_ARR, whose descriptors grant capabilities.
    method(
        get_context::METHOD,
        GetContext,
        &[
            (get_context::NUM_COMP_VECTORS, output(4)),
            (get_context::CORE_SUPPORT, output(8)),
        ],
    ),
    method(
        alloc_async_event::METHOD,
        Plain,
        &[(alloc_async_event::FD_HANDLE, NewEventFile)],
    ),
    method(
        query_port::METHOD,
        Plain,
        &[
            (query_port::PORT_NUM, Number),
            (query_port::RESP, output(48)),
        ],
    ),
    method(
        query_port_speed::METHOD,
        Plain,
        &[
            (query_port_speed::PORT_NUM, Number),
            (query_port_speed::RESP, output(8)),
        ],
    ),
    method(
        query_gid_table::METHOD,
        Plain,
        &[
            (query_gid_table::ENTRY_SIZE, Number),
            (query_gid_table::FLAGS, Number),
            (query_gid_table::RESP_ENTRIES, OutputArray),
            (query_gid_table::RESP_NUM_ENTRIES, output(8)),
        ],
    ),
    method(
        query_gid_entry::METHOD,
        Plain,
        &[
            (query_gid_entry::PORT, Number),
            (query_gid_entry::GID_INDEX, Number),
            (query_gid_entry::FLAGS, Number),
            (query_gid_entry::RESP_ENTRY, output(32)),
        ],
    ),
    // Without DMA_HANDLE, whose objects cannot be made.
    method(
        reg_mr::METHOD,
        Create(Mr),
        &[
            (reg_mr::HANDLE, Subject),
            (reg_mr::PD_HANDLE, Handle),
            (reg_mr::IOVA, Number),
            (reg_mr::ADDR, Address),
            (reg_mr::LENGTH, Number),
            (reg_mr::ACCESS_FLAGS, Number),
            (reg_mr::FD, DmaBuf),
            (reg_mr::FD_OFFSET, Number),
            (reg_mr::RESP_LKEY, output(4)),
            (reg_mr::RESP_RKEY, output(4)),
        ],
    ),
    method(
        reg_dmabuf_mr::METHOD,
        Create(Mr),
        &[
            (reg_dmabuf_mr::HANDLE, Subject),
            (reg_dmabuf_mr::PD_HANDLE, Handle),
            (reg_dmabuf_mr::OFFSET, Number),
            (reg_dmabuf_mr::LENGTH, Number),
            (reg_dmabuf_mr::IOVA, Number),
            (reg_dmabuf_mr::FD, DmaBufNumber),
            (reg_dmabuf_mr::ACCESS_FLAGS, Number),
            (reg_dmabuf_mr::RESP_LKEY, output(4)),
            (reg_dmabuf_mr::RESP_RKEY, output(4)),
        ],
    ),
    // Without BUFFER_VA, BUFFER_FD, BUF_UMEM and the like, which bring memory of their own.
    method(
        create_cq::METHOD,
        Create(Cq),
        &[
            (create_cq::HANDLE, Subject),
            (create_cq::CQE, Number),
            (create_cq::USER_HANDLE, Number),
            (create_cq::COMP_CHANNEL, EventFile),
            (create_cq::COMP_VECTOR, Number),
            (create_cq::FLAGS, Number),
            (create_cq::RESP_CQE, output(4)),
            (create_cq::EVENT_FD, EventFile),
        ],
    ),
    // Without the three BUF_UMEM attributes, for the same reason.
    method(
        create_qp::METHOD,
        Create(Qp),
        &[
            (create_qp::HANDLE, Subject),
            (create_qp::XRCD_HANDLE, Handle),
            (create_qp::PD_HANDLE, Handle),
            (create_qp::SRQ_HANDLE, Handle),
            (create_qp::SEND_CQ_HANDLE, Handle),
            (create_qp::RECV_CQ_HANDLE, Handle),
            (create_qp::IND_TABLE_HANDLE, Handle),
            (create_qp::USER_HANDLE, Number),
            (create_qp::CAP, Input(all_of::<QpCapacity>())),
            (create_qp::TYPE, Number),
            (create_qp::FLAGS, Number),
            (create_qp::SOURCE_QPN, Number),
            (create_qp::EVENT_FD, EventFile),
            (create_qp::RESP_CAP, output(size_of::<QpCapacity>())),
            (create_qp::RESP_QP_NUM, output(4)),
        ],
    ),
    method(
        create_srq::METHOD,
        Create(Srq),
        &[
            (create_srq::HANDLE, Subject),
            (create_srq::PD_HANDLE, Handle),
            (create_srq::XRCD_HANDLE, Handle),
            (create_srq::CQ_HANDLE, Handle),
            (create_srq::USER_HANDLE, Number),
            (create_srq::MAX_WR, Number),
            (create_srq::MAX_SGE, Number),
            (create_srq::LIMIT, Number),
            (create_srq::MAX_NUM_TAGS, Number),
            (create_srq::TYPE, Number),
            (create_srq::EVENT_FD, EventFile),
            (create_srq::RESP_MAX_WR, output(4)),
            (create_srq::RESP_MAX_SGE, output(4)),
            (create_srq::RESP_SRQ_NUM, output(4)),
        ],
    ),
    method(
        destroy_pd::METHOD,
        Destroy(Pd),
        &[(destroy_pd::HANDLE, Subject)],
    ),
    method(
        destroy_ah::METHOD,
        Destroy(Ah),
        &[(destroy_ah::HANDLE, Subject)],
    ),
    method(
        destroy_mr::METHOD,
        Destroy(Mr),
        &[(destroy_mr::HANDLE, Subject)],
    ),
    method(
        destroy_mw::METHOD,
        Destroy(Mw),
        &[(destroy_mw::HANDLE, Subject)],
    ),
    method(
        destroy_cq::METHOD,
        Destroy(Cq),
        &[(destroy_cq::HANDLE, Subject), (destroy_cq::RESP, output(8))],
    ),
    method(
        destroy_qp::METHOD,
        Destroy(Qp),
        &[(destroy_qp::HANDLE, Subject), (destroy_qp::RESP, output(4))],
    ),
    method(
        destroy_srq::METHOD,
        Destroy(Srq),
        &[
            (destroy_srq::HANDLE, Subject),
            (destroy_srq::RESP, output(4)),
        ],
    ),
];

const CONTEXT: Layout = all_of::<GetContextResponse>().with(&[Field::NewEventFile(offset_of!(
    GetContextResponse,
    async_fd
))]);

const CHANNEL: Layout = bytes(4).with(&[Field::NewEventFile(0)]);

/// A guest is not offered what it cannot have: on-demand paging, tag matching and device memory.
const DEVICE: Layout = all_of::<ExQueryDeviceResponse>()
    .at_least(offset_of!(ExQueryDeviceResponse, odp_caps))
    .with(&[
        Hidden(span!(ExQueryDeviceResponse, odp_caps)),
        Hidden(span!(ExQueryDeviceResponse, xrc_odp_caps)),
        Hidden(span!(ExQueryDeviceResponse, tm_caps)),
        Hidden(span!(ExQueryDeviceResponse, max_dm_size)),
    ]);

const NEW_CQ: Layout = all_of::<CreateCq>().with(&[Channel(offset_of!(CreateCq, comp_channel))]);

const EX_NEW_CQ: Layout =
    all_of::<ExCreateCq>().with(&[Channel(offset_of!(ExCreateCq, comp_channel))]);

const EX_NEW_QP: Layout = all_of::<ExCreateQp>().at_least(offset_of!(ExCreateQp, create_flags));

/// The plain command's request, and then a rate limit.
const EX_QP_CHANGE: Layout = bytes(120).at_least(size_of::<structures::ModifyQp>());

/// Each row has the command, what it does, its request and its response.
#[rustfmt::skip]
pub(crate) static COMMANDS: &[Command] = &[
    command(GET_CONTEXT,         GetContext,      bytes(8),                          CONTEXT),
    command(CREATE_COMP_CHANNEL, Plain,           bytes(8),                          CHANNEL),
    command(QUERY_DEVICE,        Plain,           bytes(8),                          bytes(176)),
    command(EX_QUERY_DEVICE,     QueryDevice,     bytes(8),                          DEVICE),
    command(QUERY_PORT,          Plain,           bytes(16),                         bytes(40)),

    command(ALLOC_PD,            Create(Pd),      bytes(8),                          bytes(4)),
    command(DEALLOC_PD,          Destroy(Pd),     bytes(4),                          NOTHING),
    command(CREATE_AH,           Create(Ah),      bytes(56),                         bytes(4)),
    command(DESTROY_AH,          Destroy(Ah),     bytes(4),                          NOTHING),

    command(REG_MR,              Create(Mr),      all_of::<RegMr>(),                 bytes(12)),
    command(REREG_MR,            Reregister,      all_of::<ReregMr>(),               bytes(8)),
    command(DEREG_MR,            Destroy(Mr),     bytes(4),                          NOTHING),
    command(ALLOC_MW,            Create(Mw),      bytes(16),                         bytes(8)),
    command(DEALLOC_MW,          Destroy(Mw),     bytes(4),                          NOTHING),

    command(CREATE_CQ,           Create(Cq),      NEW_CQ,                            bytes(8)),
    command(EX_CREATE_CQ,        Create(Cq),      EX_NEW_CQ,                         bytes(16)),
    command(RESIZE_CQ,           ResizeCq,        all_of::<structures::ResizeCq>(),  bytes(8)),
    command(EX_MODIFY_CQ,        Plain,           bytes(16),                         NOTHING),
    command(REQ_NOTIFY_CQ,       Plain,           bytes(8),                          NOTHING),
    command(DESTROY_CQ,          Destroy(Cq),     bytes(16),                         bytes(8)),

    command(CREATE_QP,           Create(Qp),      all_of::<CreateQp>(),              bytes(32)),
    command(EX_CREATE_QP,        Create(Qp),      EX_NEW_QP,                         bytes(40)),
    command(QUERY_QP,            Plain,           bytes(16),                         bytes(128)),
    command(MODIFY_QP,           ModifyQp,        all_of::<structures::ModifyQp>(),  NOTHING),
    command(EX_MODIFY_QP,        ModifyQp,        EX_QP_CHANGE,                      bytes(8)),
    command(ATTACH_MCAST,        AttachMulticast, all_of::<Membership>(),            NOTHING),
    command(DETACH_MCAST,        DetachMulticast, all_of::<Membership>(),            NOTHING),
    command(DESTROY_QP,          Destroy(Qp),     bytes(16),                         bytes(4)),

    command(CREATE_SRQ,          Create(Srq),     all_of::<CreateSrq>(),             bytes(16)),
    command(CREATE_XSRQ,         Create(Srq),     all_of::<CreateXsrq>(),            bytes(16)),
    command(QUERY_SRQ,           Plain,           bytes(16),                         bytes(16)),
    command(MODIFY_SRQ,          ModifySrq,       all_of::<structures::ModifySrq>(), NOTHING),
    command(DESTROY_SRQ,         Destroy(Srq),    bytes(16),                         bytes(4)),
];
