//! Soft-RoCE, from `rdma_user_rxe.h`. Its outputs say where to `mmap` a queue.

use super::Driver;
use crate::allowlist::command;
use crate::schema::Field::{self, Fixed, MustBeZero, OutputPointer};
use crate::schema::Object::{Ah, Cq, Qp, Srq};
use crate::schema::Verb::{Create, GetContext, ModifySrq, Plain, ResizeCq};
use crate::schema::{Layout, NOTHING, bytes, up_to};

/// `rxe_modify_srq_cmd`: the driver stores the resized queue's `mminfo` through a pointer.
const MODIFY_SRQ: Layout = up_to(8).with(&[OutputPointer { offset: 0, len: 16 }]);

/// Linux allocates `wqe_size` bytes even for no work request, and a size that it cannot allocate
/// can be a kernel warning, which is fatal under `panic_on_warn`. This is what libibverbs sends.
const WQE_SIZE: Field = Fixed {
    offset: 20,
    value: 128,
};

/// POST_SEND with no work request and no scatter entry, which starts on what is in the queue.
const DOORBELL: Layout = bytes(24).with(&[MustBeZero(12..20), WQE_SIZE]);

pub(super) static RXE: Driver = Driver {
    id: 14,
    abi: 2,
    data: &[
        (GetContext, NOTHING, NOTHING),
        (Create(Ah), NOTHING, up_to(8)),
        (Create(Cq), NOTHING, up_to(16)),
        (Create(Qp), NOTHING, up_to(32)),
        (Create(Srq), NOTHING, up_to(24)),
        (ResizeCq, NOTHING, up_to(16)),
        (ModifySrq, MODIFY_SRQ, NOTHING),
    ],
    methods: &[],
    commands: &[command(28, Plain, DOORBELL, bytes(4))],
};
