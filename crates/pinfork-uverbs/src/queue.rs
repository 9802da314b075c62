//! The queue that a call creates or resizes, and the memory that it takes.
//!
//! No call states that size. The driver derives it from numbers that each method and command keeps
//! in a place of its own, so this module finds them, and the driver's module does the sum.

use pinfork_mm::Access;
use pinfork_provider::Errno;

use crate::abi::commands::{
    CREATE_CQ, CREATE_QP, CREATE_SRQ, CREATE_XSRQ, EX_CREATE_CQ, EX_CREATE_QP, MODIFY_SRQ,
    RESIZE_CQ,
};
use crate::abi::methods::{MethodId, create_cq, create_qp, create_srq};
use crate::abi::structures::{
    CreateCq, CreateQp, CreateSrq, CreateXsrq, ExCreateCq, ExCreateQp, ModifySrq, NewQp,
    QpCapacity, ResizeCq, qp_type,
};
use crate::abi::{self, PAGE_SIZE};
use crate::limits::Budget;
use crate::pin::{Backing, Pin};
use crate::privilege;
use crate::request::Request;
use crate::schema::Rule;
use crate::{Limit, PinMemory};

/// `IB_UVERBS_SRQT_BASIC`. The other kinds are for XRC and for tag matching.
const BASIC_SRQ: u64 = 0;
/// `IB_SRQ_MAX_WR`, in `attr_mask`.
const RESIZES_SRQ: u32 = 1 << 0;
/// `IB_QP_CREATE_SOURCE_QPN`, in `create_flags`.
const HAS_SOURCE_QPN: u32 = 1 << 10;
/// Aligned to its size, a record stays within its page. Linux 6.12 does not check that.
const DOORBELL_RECORD: u64 = 8;

/// What a call asks for, in the terms that all drivers share.
#[derive(Clone, Copy)]
pub(crate) enum Queue {
    Completion {
        cqe: u32,
    },
    ResizedCompletion {
        handle: u32,
        cqe: u32,
    },
    Pair {
        kind: u64,
        capacity: QpCapacity,
        has_srq: bool,
    },
    Shared {
        max_wr: u32,
        max_sge: u32,
    },
    ResizedShared {
        handle: u32,
        max_wr: u32,
    },
}

impl Queue {
    /// `structure` is a command's request, or a method's one input.
    pub(crate) fn of(request: &Request, structure: &[u8]) -> Result<Option<Self>, Errno> {
        match request.rule {
            Rule::Method(method) => Self::of_method(method.id, request, structure),
            Rule::Command(command) => Self::of_command(command.number, structure),
        }
    }

    /// The handle of the queue that it replaces.
    pub(crate) fn resized(self) -> Option<u32> {
        match self {
            Self::ResizedCompletion { handle, .. } | Self::ResizedShared { handle, .. } => {
                Some(handle)
            }
            _ => None,
        }
    }

    fn of_method(id: MethodId, request: &Request, structure: &[u8]) -> Result<Option<Self>, Errno> {
        let has = |id| request.attribute(id).is_some();
        let queue = match id {
            create_cq::METHOD => Self::Completion {
                cqe: request.number(create_cq::CQE)?,
            },
            create_qp::METHOD => Self::pair(
                request.number(create_qp::TYPE)?,
                abi::get(structure, 0).or(Err(Errno::EINVAL))?,
                has(create_qp::SRQ_HANDLE),
                has(create_qp::SOURCE_QPN),
            )?,
            create_srq::METHOD => Self::shared(
                request.number(create_srq::TYPE)?,
                request.number(create_srq::MAX_WR)?,
                request.number(create_srq::MAX_SGE)?,
            )?,
            _ => return Ok(None),
        };
        Ok(Some(queue))
    }

    fn of_command(number: u32, structure: &[u8]) -> Result<Option<Self>, Errno> {
        let pair = |qp: NewQp, create_flags: u32| {
            let has_source_qpn = create_flags & HAS_SOURCE_QPN != 0;
            Self::pair(
                qp.qp_type.into(),
                qp.capacity,
                qp.is_srq != 0,
                has_source_qpn,
            )
        };
        let queue = match number {
            CREATE_CQ => {
                let CreateCq { cqe, .. } = abi::get(structure, 0)?;
                Self::Completion { cqe }
            }
            EX_CREATE_CQ => {
                let ExCreateCq { cqe, .. } = abi::get(structure, 0)?;
                Self::Completion { cqe }
            }
            RESIZE_CQ => {
                let ResizeCq { cq, cqe, .. } = abi::get(structure, 0)?;
                Self::ResizedCompletion { handle: cq, cqe }
            }
            CREATE_QP => {
                let asked: CreateQp = abi::get(structure, 0)?;
                pair(asked.qp, 0)?
            }
            EX_CREATE_QP => {
                let asked: ExCreateQp = abi::get(structure, 0)?;
                pair(asked.qp, asked.create_flags)?
            }
            CREATE_SRQ => {
                let asked: CreateSrq = abi::get(structure, 0)?;
                Self::shared(BASIC_SRQ, asked.max_wr, asked.max_sge)?
            }
            CREATE_XSRQ => {
                let asked: CreateXsrq = abi::get(structure, 0)?;
                Self::shared(asked.srq_type.into(), asked.max_wr, asked.max_sge)?
            }
            MODIFY_SRQ => {
                let asked: ModifySrq = abi::get(structure, 0)?;
                if asked.attr_mask & RESIZES_SRQ == 0 {
                    return Ok(None);
                }
                Self::ResizedShared {
                    handle: asked.srq,
                    max_wr: asked.max_wr,
                }
            }
            _ => return Ok(None),
        };
        Ok(Some(queue))
    }

    fn pair(
        kind: u64,
        capacity: QpCapacity,
        has_srq: bool,
        has_source_qpn: bool,
    ) -> Result<Self, Errno> {
        privilege::check_new_pair(kind, has_source_qpn)?;
        match kind {
            qp_type::RC | qp_type::UC | qp_type::UD | qp_type::DRIVER => Ok(Self::Pair {
                kind,
                capacity,
                has_srq,
            }),
            qp_type::XRC_INI | qp_type::XRC_TGT => Err(Errno::EOPNOTSUPP),
            _ => Err(Errno::EINVAL),
        }
    }

    fn shared(kind: u64, max_wr: u32, max_sge: u32) -> Result<Self, Errno> {
        if kind != BASIC_SRQ {
            return Err(Errno::EOPNOTSUPP);
        }
        Ok(Self::Shared { max_wr, max_sge })
    }
}

/// The slots of a ring that holds `count` entries: one stays empty, and they are a power of two.
pub(crate) fn slots(count: u32) -> u64 {
    (u64::from(count) + 1).next_power_of_two()
}

/// Where a driver keeps a queue.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Storage {
    /// What it allocates in the host's kernel.
    pub(crate) kernel_bytes: u64,
    /// The entries, if they are the guest's memory.
    pub(crate) buffer: Option<Buffer>,
    /// The offset in the private input of the address of a doorbell record.
    pub(crate) doorbell_at: Option<usize>,
    /// See [`Backing::entries`].
    pub(crate) entries: Option<u64>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Buffer {
    /// The offset of its address in the private input.
    pub(crate) address_at: usize,
    /// What the driver pins there. With a smaller figure, the card would get our memory that follows.
    pub(crate) len: u64,
}

impl Storage {
    pub(crate) fn in_kernel(kernel_bytes: u64) -> Self {
        Self {
            kernel_bytes,
            ..Self::default()
        }
    }

    /// Charges and pins it, and puts the host's addresses in `private` in place of the guest's.
    ///
    /// The pins are writable even where the card only reads, since the guest's stores must reach it.
    pub(crate) fn reserve(
        self,
        private: &mut [u8],
        memory: &impl PinMemory,
        budget: &Budget,
    ) -> Result<Backing, Errno> {
        let mut backing = Backing {
            entries: self.entries,
            ..Backing::default()
        };
        if self.kernel_bytes > 0 {
            backing.charge = Some(budget.charge(Limit::QueueBytes, self.kernel_bytes)?);
        }
        if let Some(Buffer { address_at, len }) = self.buffer {
            let start = abi::get(private, address_at)?;
            let pin = Pin::new(memory, budget, start, len, Access::ReadWrite)?;
            abi::set(private, address_at, pin.host_address)?;
            backing.buffer = Some(pin);
        }
        if let Some(address_at) = self.doorbell_at {
            let record: u64 = abi::get(private, address_at)?;
            if !record.is_multiple_of(DOORBELL_RECORD) {
                return Err(Errno::EINVAL);
            }
            // The driver shares one pin among the records of a page, until the last of them goes.
            let within = record % PAGE_SIZE;
            let pin = Pin::new(
                memory,
                budget,
                record - within,
                PAGE_SIZE,
                Access::ReadWrite,
            )?;
            abi::set(private, address_at, pin.host_address + within)?;
            backing.doorbell = Some(pin);
        }
        Ok(backing)
    }
}
