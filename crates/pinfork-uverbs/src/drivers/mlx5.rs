//! NVIDIA's ConnectX, from `mlx5-abi.h` and `mlx5_user_ioctl_cmds.h`.
//!
//! Its queues and their doorbell records are the guest's memory. The private data has their
//! addresses but no lengths, so each sum here is the driver's own, and names its function.

use std::mem::offset_of;

use pinfork_provider::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Driver;
use crate::abi::methods::{create_cq, methods};
use crate::abi::structures::qp_type;
use crate::abi::{self, span};
use crate::allowlist::{method, output};
use crate::queue::{Buffer, Queue, Storage, slots};
use crate::schema::Field::MustBeZero;
use crate::schema::Kind::{Number, Subject};
use crate::schema::Object::{Ah, Cq, Mw, Pd, Qp, Srq, Uar};
use crate::schema::Verb::{self, Create, Destroy, GetContext, ModifyQp, QueryDevice};
use crate::schema::{Layout, NOTHING, all_of, up_to};

pub(super) static MLX5: Driver = Driver {
    id: 1,
    abi: 1,
    data: &[
        (GetContext, NEW_CONTEXT, up_to(72)),
        (QueryDevice, NOTHING, up_to(112)),
        (Create(Pd), NOTHING, up_to(4)),
        (Create(Ah), NOTHING, up_to(16)),
        (Create(Mw), NEW_MW, up_to(8)),
        (Create(Cq), NEW_CQ, up_to(8)),
        (Verb::ResizeCq, RESIZED_CQ, NOTHING),
        (Create(Qp), NEW_QP, up_to(40)),
        (ModifyQp, up_to(16), up_to(16)),
        (Create(Srq), NEW_SRQ, up_to(8)),
    ],
    attributes: &[(create_cq::METHOD, CREATE_CQ_UAR_INDEX, Number)],
    methods: &[
        method(
            alloc_uar::METHOD,
            Create(Uar),
            &[
                (alloc_uar::HANDLE, Subject),
                (alloc_uar::TYPE, Number),
                (alloc_uar::MMAP_OFFSET, output(8)),
                (alloc_uar::MMAP_LENGTH, output(4)),
                (alloc_uar::PAGE_ID, output(4)),
            ],
        ),
        method(
            destroy_uar::METHOD,
            Destroy(Uar),
            &[(destroy_uar::HANDLE, Subject)],
        ),
    ],
    commands: &[],
    storage,
};

/// `MLX5_IB_OBJECT_UAR`.
const UAR: u16 = 0x1008;
/// `MLX5_IB_ATTR_CREATE_CQ_UAR_INDEX`.
const CREATE_CQ_UAR_INDEX: u16 = 0x1002;

methods! {
    alloc_uar = (UAR, 0x1000) {
        HANDLE = 0x1000,
        TYPE = 0x1001,
        MMAP_OFFSET = 0x1002,
        MMAP_LENGTH = 0x1003,
        PAGE_ID = 0x1004,
    }
    destroy_uar = (UAR, 0x1001) { HANDLE = 0x1000 }
}

/// `mlx5_ib_alloc_ucontext_req_v2`.
#[repr(C)]
struct AllocContext {
    total_num_bfregs: u32,
    num_low_latency_bfregs: u32,
    flags: u32,
    comp_mask: u32,
    max_cqe_version: u8,
    reserved: [u8; 7],
    lib_caps: u64,
}

/// `mlx5_ib_alloc_mw`.
#[repr(C)]
struct AllocMw {
    comp_mask: u32,
    num_klms: u8,
    reserved: [u8; 3],
}

/// `mlx5_ib_create_cq`.
#[derive(FromBytes)]
#[repr(C)]
struct CreateCq {
    buf_addr: u64,
    db_addr: u64,
    cqe_size: u32,
    cqe_comp_en: u8,
    cqe_comp_res_format: u8,
    flags: u16,
    uar_page_index: u16,
    reserved: [u8; 6],
}

/// `mlx5_ib_resize_cq`.
#[derive(FromBytes)]
#[repr(C)]
struct ResizeCq {
    buf_addr: u64,
    cqe_size: u16,
    reserved: [u8; 6],
}

/// `mlx5_ib_create_qp`.
#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct CreateQp {
    buf_addr: u64,
    db_addr: u64,
    sq_wqe_count: u32,
    rq_wqe_count: u32,
    rq_wqe_shift: u32,
    flags: u32,
    uidx: u32,
    bfreg_index: u32,
    /// A key for a DC target. For raw packets it is the address of the send queue.
    access_key: u64,
    ece_options: u32,
    dci_streams: [u8; 2],
    reserved: u16,
}

/// `mlx5_ib_create_srq`.
#[repr(C)]
struct CreateSrq {
    buf_addr: u64,
    db_addr: u64,
    flags: u32,
    reserved0: u32,
    uidx: u32,
    reserved1: u32,
}

/// `flags` asks for DEVX, whose firmware commands are opaque and which pins any address of this
/// process. Refused, libmlx5 asks again without it.
const NEW_CONTEXT: Layout = up_to(size_of::<AllocContext>()).with(&[
    MustBeZero(span!(AllocContext, flags)),
    MustBeZero(span!(AllocContext, comp_mask)),
    MustBeZero(span!(AllocContext, reserved)),
]);
const NEW_MW: Layout = up_to(size_of::<AllocMw>()).with(&[
    MustBeZero(span!(AllocMw, comp_mask)),
    MustBeZero(span!(AllocMw, reserved)),
]);
const NEW_CQ: Layout = all_of::<CreateCq>()
    .at_least(offset_of!(CreateCq, uar_page_index))
    .with(&[MustBeZero(span!(CreateCq, reserved))]);
const RESIZED_CQ: Layout = all_of::<ResizeCq>().with(&[MustBeZero(span!(ResizeCq, reserved))]);
const NEW_QP: Layout = all_of::<CreateQp>()
    .at_least(offset_of!(CreateQp, ece_options))
    .with(&[MustBeZero(span!(CreateQp, reserved))]);
const NEW_SRQ: Layout = all_of::<CreateSrq>()
    .at_least(offset_of!(CreateSrq, flags))
    .with(&[
        MustBeZero(span!(CreateSrq, reserved0)),
        MustBeZero(span!(CreateSrq, reserved1)),
    ]);

/// Of [`CreateQp::flags`]: the two ends of a dynamic connection, and all flags up to `DCI_STREAM`.
const DC_TARGET: u32 = 1 << 4;
const DC_INITIATOR: u32 = 1 << 5;
const KNOWN_QP_FLAGS: u32 = (1 << 12) - 1;

/// `MLX5_SEND_WQE_BB`, and the sizes of `mlx5_wqe_data_seg` and `mlx5_wqe_srq_next_seg`.
const SEND_BLOCK: u64 = 64;
const SEGMENT: u64 = 16;
const SRQ_LINK: u64 = 16;
const SMALLEST_SRQ_ENTRY: u64 = 32;
/// What the card's three bits for the size of a receive can say, as powers of two.
const RECEIVE_SHIFTS: std::ops::RangeInclusive<u32> = 4..=11;

fn storage(queue: Queue, private: &mut [u8]) -> Result<Storage, Errno> {
    match queue {
        Queue::Completion { cqe } => {
            let cq: CreateCq = abi::get(private, 0)?;
            Ok(Storage {
                doorbell_at: Some(offset_of!(CreateCq, db_addr)),
                ..completions(offset_of!(CreateCq, buf_addr), cqe, cq.cqe_size)?
            })
        }
        Queue::ResizedCompletion { cqe, .. } => {
            let cq: ResizeCq = abi::get(private, 0)?;
            completions(offset_of!(ResizeCq, buf_addr), cqe, cq.cqe_size.into())
        }
        Queue::Pair { kind, .. } => {
            let mut qp: CreateQp = abi::get(private, 0)?;
            let storage = pair(kind, &mut qp)?;
            abi::set(private, 0, qp)?;
            Ok(storage)
        }
        Queue::Shared { max_wr, max_sge } => shared(max_wr, max_sge),
        // As the driver says.
        Queue::ResizedShared { .. } => Err(Errno::EINVAL),
    }
}

/// As `create_cq_user` and `resize_user`.
fn completions(address_at: usize, cqe: u32, entry_size: u32) -> Result<Storage, Errno> {
    // A resize does not check this, and would tell the card of entries larger than those it pinned.
    if entry_size != 64 && entry_size != 128 {
        return Err(Errno::EINVAL);
    }
    Ok(Storage {
        buffer: Some(buffer(address_at, slots(cqe), entry_size.into())?),
        entries: Some(slots(cqe)),
        ..Storage::default()
    })
}

/// As `set_user_buf_size`.
fn pair(kind: u64, qp: &mut CreateQp) -> Result<Storage, Errno> {
    // Kernels differ on whether the type or the flags decide, so the two must agree.
    let end = qp.flags & (DC_TARGET | DC_INITIATOR);
    let agrees = match end {
        0 => kind != qp_type::DRIVER,
        DC_TARGET | DC_INITIATOR => kind == qp_type::DRIVER,
        _ => false,
    };
    if !agrees || qp.flags & !KNOWN_QP_FLAGS != 0 {
        return Err(Errno::EINVAL);
    }
    // A target has no queue of its own.
    if end == DC_TARGET {
        (qp.buf_addr, qp.db_addr) = (0, 0);
        return Ok(Storage::default());
    }
    if qp.access_key != 0 {
        return Err(Errno::EOPNOTSUPP);
    }

    let receives = match qp.rq_wqe_count {
        0 => 0,
        count if RECEIVE_SHIFTS.contains(&qp.rq_wqe_shift) => u64::from(count) << qp.rq_wqe_shift,
        _ => return Err(Errno::EINVAL),
    };
    let len = receives + SEND_BLOCK * u64::from(qp.sq_wqe_count);
    let mut storage = Storage {
        doorbell_at: Some(offset_of!(CreateQp, db_addr)),
        ..Storage::default()
    };
    if len == 0 {
        qp.buf_addr = 0;
    } else {
        storage.buffer = Some(buffer(offset_of!(CreateQp, buf_addr), 1, len)?);
    }
    Ok(storage)
}

/// As `mlx5_ib_create_srq`.
fn shared(max_wr: u32, max_sge: u32) -> Result<Storage, Errno> {
    let entry = SRQ_LINK + SEGMENT * u64::from(max_sge);
    let stride = entry.next_power_of_two().max(SMALLEST_SRQ_ENTRY);
    Ok(Storage {
        buffer: Some(buffer(
            offset_of!(CreateSrq, buf_addr),
            slots(max_wr),
            stride,
        )?),
        doorbell_at: Some(offset_of!(CreateSrq, db_addr)),
        ..Storage::default()
    })
}

/// The driver does its sums in an `int`, so past that its length would not be ours.
fn buffer(address_at: usize, count: u64, stride: u64) -> Result<Buffer, Errno> {
    let len = count
        .checked_mul(stride)
        .filter(|&len| i32::try_from(len).is_ok());
    Ok(Buffer {
        address_at,
        len: len.ok_or(Errno::EINVAL)?,
    })
}
