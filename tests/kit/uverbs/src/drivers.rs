//! What each driver makes of its private data, and what memory it takes for a queue.

use pinfork_provider::Errno;
use zerocopy::IntoBytes;

use crate::card::{CardFile, Extent, Object, State};
use crate::guest::DMA_BUF;
use crate::linux::{Bundle, FILLING};
use crate::names::*;
use crate::structures::*;
use crate::sys::{self, copy_to_user};
use crate::{EFA, MLX5, RXE};

/// One more than `RXE_MAX_SRQ_SGE`.
const RXE_TOO_MANY_SEGMENTS: u32 = 28;

/// A new queue: a CQ's entries, a queue pair, or an SRQ's entries and their segments.
#[derive(Clone, Copy)]
pub(crate) enum Asked {
    Cq(u32),
    Qp(ExCreateQp),
    Srq(u32, u32),
}

/// A newer kernel could take any byte that this one reserves for a pointer or a descriptor.
pub(crate) fn check_private_data(driver: u32, command: u32, data: &[u8]) {
    // The most bytes, and the ranges of those that must be zero.
    let (size, reserved): (usize, &[(usize, usize)]) = match (driver, command & !cmd::EXTENDED) {
        (RXE, cmd::MODIFY_SRQ) => (8, &[]),
        (EFA, cmd::GET_CONTEXT) => (8, &[(4, 8)]),
        (EFA, cmd::CREATE_CQ) => (16, &[(0, 4), (11, 16)]),
        (EFA, cmd::CREATE_QP) => (24, &[(0, 4), (19, 24)]),
        (MLX5, cmd::GET_CONTEXT) => (32, &[(8, 16), (17, 24)]),
        (MLX5, cmd::ALLOC_MW) => (8, &[(0, 4), (5, 8)]),
        (MLX5, cmd::CREATE_CQ) => (32, &[(26, 32)]),
        (MLX5, cmd::RESIZE_CQ) => (16, &[(10, 16)]),
        (MLX5, cmd::CREATE_QP) => (56, &[(54, 56)]),
        (MLX5, cmd::MODIFY_QP) => (16, &[]),
        (MLX5, cmd::CREATE_SRQ | cmd::CREATE_XSRQ) => (32, &[(20, 24), (28, 32)]),
        _ => (0, &[]),
    };
    let mut reserved = reserved.iter().flat_map(|&(start, end)| start..end);
    let is_clear = reserved.all(|at| data.get(at).is_none_or(|&byte| byte == 0));
    assert!(
        data.len() <= size && is_clear,
        "the driver got the private data {data:x?}"
    );
}

/// Sets each bit of the private answer to QUERY_DEVICE.
pub(crate) fn offer_everything(bundle: &Bundle) {
    if let Some(&(address, room)) = bundle.outputs.get(&UHW_OUT) {
        copy_to_user(address, &vec![u8::MAX; room]);
    }
}

pub(crate) fn dma_buf_region(driver: u32, descriptor: i32) -> Result<Object, Errno> {
    assert!(
        descriptor == -1 || sys::inode(descriptor) == Some(DMA_BUF.1),
        "the driver got the descriptor {descriptor}"
    );
    match (driver, descriptor) {
        (RXE, _) => Err(Errno::EOPNOTSUPP),
        (_, -1) => Err(Errno::EBADF),
        _ => Ok(Object::new(object::MR)),
    }
}

pub(crate) fn queue(
    state: &mut State,
    driver: u32,
    asked: Asked,
    bundle: &Bundle,
) -> Result<Object, Errno> {
    let mut queue = Object::new(match asked {
        Asked::Cq(_) => object::CQ,
        Asked::Qp(qp) => {
            assert!(matches!(
                qp.kind,
                qp_type::RC | qp_type::UC | qp_type::UD | qp_type::DRIVER
            ));
            assert_eq!(qp.create_flags & CREATE_SOURCE_QPN, 0);
            object::QP
        }
        Asked::Srq(..) => object::SRQ,
    });
    let private = bundle.input(UHW_IN);
    let key_at = match driver {
        MLX5 => return pin_for_mlx5(asked, private, queue),
        RXE if matches!(asked, Asked::Srq(_, RXE_TOO_MANY_SEGMENTS..)) => {
            return Err(Errno::EINVAL);
        }
        RXE => {
            queue.kernel_bytes = rxe_bytes(asked);
            0
        }
        _ => {
            let (bytes, key_at) = efa_bytes(asked, private);
            queue.kernel_bytes = bytes;
            key_at
        }
    };
    queue.key = give_key(state, bundle, key_at)?;
    if let Asked::Srq(_, segments) = asked {
        queue.segments = segments;
    }
    Ok(queue)
}

/// Tells the guest where to map a queue, at that offset of the private output.
fn give_key(state: &mut State, bundle: &Bundle, offset: usize) -> Result<u64, Errno> {
    let (address, room) = bundle.outputs.get(&UHW_OUT).ok_or(Errno::EINVAL)?;
    if *room < offset + size_of::<u64>() {
        return Err(Errno::EINVAL);
    }
    let key = state.next_key();
    copy_to_user(address + offset as u64, key.as_bytes());
    Ok(key)
}

/// As `rxe_queue_init`.
fn rxe_ring(entries: u32, entry_size: u32) -> u64 {
    const HEADER: u64 = 384;
    HEADER + round_up(entries) * u64::from(entry_size.max(64).next_power_of_two())
}

fn rxe_bytes(asked: Asked) -> u64 {
    let receives = |entries, segments: u32| rxe_ring(entries, 40 + 16 * segments);
    match asked {
        Asked::Cq(cqe) => rxe_ring(cqe, 72),
        Asked::Srq(entries, segments) => receives(entries, segments),
        Asked::Qp(ExCreateQp {
            capacity, is_srq, ..
        }) => {
            let sends = rxe_ring(
                capacity.send_wr,
                208 + capacity.inline.max(16 * capacity.send_sge),
            );
            match is_srq {
                0 => sends + receives(capacity.recv_wr, capacity.recv_sge),
                _ => sends,
            }
        }
    }
}

/// The queue's bytes, and where the private output has its key.
fn efa_bytes(asked: Asked, private: &[u8]) -> (u64, usize) {
    match asked {
        Asked::Cq(cqe) => {
            let cq: EfaCq = parse(private);
            ((cqe * cq.entry_size * u32::from(cq.sub_cqs)).into(), 8)
        }
        Asked::Qp(_) => (parse::<EfaQp>(private).rq_ring_size.into(), 16),
        Asked::Srq(..) => panic!("efa has no shared queues"),
    }
}

fn round_up(entries: u32) -> u64 {
    (u64::from(entries) + 1).next_power_of_two()
}

/// The guest's stores must reach the card, so the pin must be writable whatever Linux asks for.
fn queue_memory(address: u64, len: u64) -> Option<Extent> {
    Some(Extent {
        address,
        len,
        writable: true,
    })
}

fn pin_for_mlx5(asked: Asked, private: &[u8], mut queue: Object) -> Result<Object, Errno> {
    let Mlx5Srq {
        buffer, doorbell, ..
    } = parse(private);
    let len = match asked {
        Asked::Cq(cqe) => {
            queue.entries = round_up(cqe);
            queue.entries * u64::from(parse::<Mlx5Cq>(private).cqe_size)
        }
        Asked::Srq(entries, segments) => {
            round_up(entries) * (16 + 16 * u64::from(segments)).next_power_of_two().max(32)
        }
        Asked::Qp(_) => {
            let qp: Mlx5Qp = parse(private);
            if qp.flags & (MLX5_DCT | MLX5_DCI) == MLX5_DCT {
                assert_eq!((buffer, doorbell), (0, 0));
                return Ok(queue);
            }
            assert_eq!(qp.sq_buffer_or_key, 0);
            let receives = u64::from(qp.rq_count)
                .checked_shl(qp.rq_shift)
                .ok_or(Errno::EINVAL)?;
            receives + 64 * u64::from(qp.sq_count)
        }
    };
    if len > 0 {
        queue.memory = queue_memory(buffer, len);
    } else {
        assert_eq!(buffer, 0);
    }
    assert_eq!(doorbell % 8, 0);
    queue.doorbell = queue_memory(doorbell / 4096 * 4096, 4096);
    Ok(queue)
}

pub(crate) fn resize_cq(
    state: &mut State,
    file: &CardFile,
    asked: ResizeCq,
    bundle: &Bundle,
) -> Result<(), Errno> {
    let mut cq = state
        .find(file.number, object::CQ, asked.cq.into())?
        .clone();
    if file.driver != MLX5 {
        cq.key = give_key(state, bundle, 0)?;
        cq.kernel_bytes = rxe_bytes(Asked::Cq(asked.cqe));
    } else if cq.entries != round_up(asked.cqe) {
        let resize: Mlx5Resize = parse(bundle.input(UHW_IN));
        cq.entries = round_up(asked.cqe);
        cq.memory = queue_memory(resize.buffer, cq.entries * u64::from(resize.cqe_size));
    }
    *state.find(file.number, object::CQ, asked.cq.into())? = cq;
    Ok(())
}

pub(crate) fn modify_srq(
    state: &mut State,
    file: &CardFile,
    asked: ModifySrq,
    bundle: &Bundle,
) -> Result<(), Errno> {
    let key = state.next_key();
    let srq = state.find(file.number, object::SRQ, asked.srq.into())?;
    if asked.attr_mask & SRQ_MAX_WR != 0 {
        assert_eq!(file.driver, RXE);
        copy_to_user(
            parse(bundle.input(UHW_IN)),
            &[key.to_ne_bytes(), [FILLING; 8]].concat(),
        );
        srq.key = key;
        srq.kernel_bytes = rxe_bytes(Asked::Srq(asked.max_wr, srq.segments));
    }
    Ok(())
}
