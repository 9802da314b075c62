//! Soft-RoCE, from `rdma_user_rxe.h`. The driver allocates the queues, and its outputs say where to
//! `mmap` them.

use std::mem::offset_of;

use pinfork_provider::Errno;

use super::Driver;
use crate::abi::commands::POST_SEND;
use crate::abi::structures::{PostSend, QpCapacity};
use crate::abi::{PAGE_SIZE, span};
use crate::allowlist::command;
use crate::queue::{Queue, Storage, slots};
use crate::schema::Field::{self, Fixed, MappingKey, MustBeZero, OutputPointer};
use crate::schema::Object::{Ah, Cq, Qp, Srq};
use crate::schema::Verb::{Create, GetContext, ModifySrq, Plain, ResizeCq};
use crate::schema::{Layout, NOTHING, all_of, bytes, up_to};

pub(super) static RXE: Driver = Driver {
    id: 14,
    abi: 2,
    data: &[
        (GetContext, NOTHING, NOTHING),
        (Create(Ah), NOTHING, up_to(8)),
        (Create(Cq), NOTHING, ONE_QUEUE),
        (Create(Qp), NOTHING, TWO_QUEUES),
        (Create(Srq), NOTHING, QUEUE_AND_NUMBER),
        (ResizeCq, NOTHING, ONE_QUEUE),
        (ModifySrq, MODIFY_SRQ, NOTHING),
    ],
    attributes: &[],
    methods: &[],
    commands: &[command(POST_SEND, Plain, DOORBELL, bytes(4))],
    storage,
};

/// The size of `mminfo`, which starts with the offset at which to map a queue.
const MMINFO: usize = 16;
const ONE_QUEUE: Layout = up_to(MMINFO).with(&[MappingKey(0)]);
const TWO_QUEUES: Layout = up_to(2 * MMINFO).with(&[MappingKey(0), MappingKey(MMINFO)]);
const QUEUE_AND_NUMBER: Layout = up_to(MMINFO + 8).with(&[MappingKey(0)]);

/// `rxe_modify_srq_cmd`: the driver stores the resized queue's `mminfo` through a pointer.
const MODIFY_SRQ: Layout = bytes(8).with(&[OutputPointer {
    offset: 0,
    layout: ONE_QUEUE,
}]);

/// Linux allocates `wqe_size` bytes even for no work request, and a size that it cannot allocate
/// can be a kernel warning, which is fatal under `panic_on_warn`. This is what libibverbs sends.
const WQE_SIZE: Field = Fixed {
    offset: offset_of!(PostSend, wqe_size),
    value: 128,
};

/// POST_SEND with no work request and no scatter entry, which starts on what is in the queue.
const DOORBELL: Layout = all_of::<PostSend>().with(&[
    MustBeZero(span!(PostSend, wr_count)),
    MustBeZero(span!(PostSend, sge_count)),
    WQE_SIZE,
]);

/// The sizes of `rxe_cqe`, `rxe_send_wqe`, `rxe_recv_wqe` and `ib_sge`.
const COMPLETION: u32 = 72;
const SEND: u32 = 208;
const RECEIVE: u32 = 40;
const SEGMENT: u32 = 16;
const CACHE_LINE: u32 = 64;

/// Of `rxe_param.h`. Past them, a guest gets the driver's `EINVAL` and not the limit's `ENOMEM`.
const MAX_ENTRIES: u32 = 1 << 20;
const MAX_SEGMENTS: u32 = 32;
const MAX_SHARED_SEGMENTS: u32 = 27;

fn storage(queue: Queue, _: &mut [u8]) -> Result<Storage, Errno> {
    let bytes = match queue {
        Queue::Completion { cqe } | Queue::ResizedCompletion { cqe, .. } => {
            ring(cqe, COMPLETION, 0)?
        }
        Queue::Pair {
            capacity, has_srq, ..
        } => pair(capacity, has_srq)?,
        Queue::Shared { max_wr, max_sge } => ring(max_wr, RECEIVE, max_sge)?,
        // The call does not say how large the entries are, so they count as the largest.
        Queue::ResizedShared { max_wr, .. } => ring(max_wr, RECEIVE, MAX_SHARED_SEGMENTS)?,
    };
    Ok(Storage::in_kernel(bytes))
}

fn pair(capacity: QpCapacity, has_srq: bool) -> Result<u64, Errno> {
    // Inline data takes the place of the segments.
    let segments = capacity
        .max_send_sge
        .max(capacity.max_inline_data.div_ceil(SEGMENT));
    let send = ring(capacity.max_send_wr, SEND, segments)?;
    if has_srq {
        return Ok(send);
    }
    Ok(send + ring(capacity.max_recv_wr, RECEIVE, capacity.max_recv_sge)?)
}

/// What `rxe_queue_init` allocates. Its header is counted as a whole page.
fn ring(entries: u32, fixed_bytes: u32, segments: u32) -> Result<u64, Errno> {
    if entries > MAX_ENTRIES || segments > MAX_SEGMENTS {
        return Err(Errno::EINVAL);
    }
    let stride = (fixed_bytes + SEGMENT * segments)
        .max(CACHE_LINE)
        .next_power_of_two();
    Ok(PAGE_SIZE + (slots(entries) * u64::from(stride)).next_multiple_of(PAGE_SIZE))
}
