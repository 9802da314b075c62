//! AWS's Elastic Fabric Adapter, from `efa-abi.h`.
//!
//! The driver allocates the queues and the guest maps them, so no private data holds an address.

use std::mem::offset_of;

use pinfork_provider::Errno;
use zerocopy::FromBytes;

use super::Driver;
use crate::abi::methods::{methods, object};
use crate::abi::{self, PAGE_SIZE, span};
use crate::allowlist::{method, output};
use crate::queue::{Queue, Storage};
use crate::schema::Field::{Capabilities, MappingKey, MustBeZero};
use crate::schema::Kind::Handle;
use crate::schema::Object::{Ah, Cq, Pd, Qp};
use crate::schema::Verb::{Create, GetContext, Plain, QueryDevice};
use crate::schema::{Layout, NOTHING, up_to};

pub(super) static EFA: Driver = Driver {
    id: 17,
    abi: 1,
    data: &[
        (GetContext, NEW_CONTEXT, up_to(24)),
        (QueryDevice, NOTHING, DEVICE),
        (Create(Pd), NOTHING, up_to(8)),
        (Create(Ah), NOTHING, up_to(8)),
        (Create(Cq), NEW_CQ, CQ),
        (Create(Qp), NEW_QP, QP),
    ],
    attributes: &[],
    methods: &[method(
        query_mr::METHOD,
        Plain,
        &[
            (query_mr::HANDLE, Handle),
            (query_mr::RESP_IC_ID_VALIDITY, output(2)),
            (query_mr::RESP_RECV_IC_ID, output(2)),
            (query_mr::RESP_RDMA_READ_IC_ID, output(2)),
            (query_mr::RESP_RDMA_RECV_IC_ID, output(2)),
        ],
    )],
    commands: &[],
    storage,
};

methods! {
    query_mr = (object::MR, 0x1000) {
        HANDLE = 0x1000,
        RESP_IC_ID_VALIDITY = 0x1001,
        RESP_RECV_IC_ID = 0x1002,
        RESP_RDMA_READ_IC_ID = 0x1003,
        RESP_RDMA_RECV_IC_ID = 0x1004,
    }
}

/// `efa_ibv_alloc_ucontext_cmd`.
#[repr(C)]
struct AllocContext {
    supported_caps: u32,
    reserved: [u8; 4],
}

/// `efa_ibv_ex_query_device_resp`.
#[repr(C)]
struct QueryDeviceResponse {
    limits: [u32; 5],
    device_caps: u32,
}

/// `efa_ibv_create_cq`.
#[derive(FromBytes)]
#[repr(C)]
struct CreateCq {
    comp_mask: u32,
    cq_entry_size: u32,
    num_sub_cqs: u16,
    flags: u8,
    reserved: [u8; 5],
}

/// `efa_ibv_create_cq_resp`.
#[repr(C)]
struct CreateCqResponse {
    comp_mask: u32,
    q_mmap_key: u64,
    rest: [u8; 24],
}

/// `efa_ibv_create_qp`.
#[derive(FromBytes)]
#[repr(C)]
struct CreateQp {
    comp_mask: u32,
    rq_ring_size: u32,
    sq_ring_size: u32,
    driver_qp_type: u32,
    flags: u16,
    sl: u8,
    reserved: [u8; 5],
}

/// `efa_ibv_create_qp_resp`.
#[repr(C)]
struct CreateQpResponse {
    comp_mask: u32,
    offsets: [u32; 3],
    rq_mmap_key: u64,
    rest: [u8; 40],
}

// A newer kernel could give `comp_mask` or the reserved bytes a meaning that needs translating.
const NEW_CONTEXT: Layout =
    up_to(size_of::<AllocContext>()).with(&[MustBeZero(span!(AllocContext, reserved))]);
const NEW_CQ: Layout = up_to(size_of::<CreateCq>()).with(&[
    MustBeZero(span!(CreateCq, comp_mask)),
    MustBeZero(span!(CreateCq, reserved)),
]);
const NEW_QP: Layout = up_to(size_of::<CreateQp>()).with(&[
    MustBeZero(span!(CreateQp, comp_mask)),
    MustBeZero(span!(CreateQp, reserved)),
]);

// The proxy must learn each key: a guest that left no room for one could still guess it.
const CQ: Layout = up_to(size_of::<CreateCqResponse>())
    .at_least(span!(CreateCqResponse, q_mmap_key).end)
    .with(&[MappingKey(offset_of!(CreateCqResponse, q_mmap_key))]);
const QP: Layout = up_to(size_of::<CreateQpResponse>())
    .at_least(span!(CreateQpResponse, rq_mmap_key).end)
    .with(&[MappingKey(offset_of!(CreateQpResponse, rq_mmap_key))]);

/// The `EFA_QUERY_DEVICE_CAPS_` that need nothing of the proxy. Bit 7 is for a completion queue in
/// the guest's own memory, and bit 8 for completion counters.
const RDMA_READ: u32 = 1 << 0;
const RNR_RETRY: u32 = 1 << 1;
const CQ_NOTIFICATIONS: u32 = 1 << 2;
const CQ_WITH_SGID: u32 = 1 << 3;
const DATA_POLLING_128: u32 = 1 << 4;
const RDMA_WRITE: u32 = 1 << 5;
const UNSOLICITED_WRITE_RECV: u32 = 1 << 6;
const SQ_64_BIT_REQ_ID: u32 = 1 << 9;

const DEVICE: Layout = up_to(size_of::<QueryDeviceResponse>()).with(&[Capabilities {
    offset: offset_of!(QueryDeviceResponse, device_caps),
    served: RDMA_READ
        | RNR_RETRY
        | CQ_NOTIFICATIONS
        | CQ_WITH_SGID
        | DATA_POLLING_128
        | RDMA_WRITE
        | UNSOLICITED_WRITE_RECV
        | SQ_64_BIT_REQ_ID,
}]);

fn storage(queue: Queue, private: &mut [u8]) -> Result<Storage, Errno> {
    let bytes = match queue {
        Queue::Completion { cqe } => {
            let cq: CreateCq = abi::get(private, 0)?;
            (cqe.checked_mul(cq.cq_entry_size))
                .and_then(|ring| ring.checked_mul(cq.num_sub_cqs.into()))
                .ok_or(Errno::EINVAL)?
        }
        // The send queue is in the card.
        Queue::Pair { .. } => abi::get::<CreateQp>(private, 0)?.rq_ring_size,
        Queue::ResizedCompletion { .. } | Queue::Shared { .. } | Queue::ResizedShared { .. } => {
            return Err(Errno::EOPNOTSUPP);
        }
    };
    Ok(Storage::in_kernel(
        u64::from(bytes).next_multiple_of(PAGE_SIZE),
    ))
}
