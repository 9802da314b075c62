//! The calls that name memory for a region: REG_MR as a command and as a method, REG_DMABUF_MR and
//! REREG_MR.

use pinfork_mm::Access;
use pinfork_provider::Errno;

use crate::abi::methods::{reg_dmabuf_mr, reg_mr};
use crate::abi::structures::{RegMr, ReregMr};
use crate::abi::{self, PAGE_SIZE};
use crate::limits::Budget;
use crate::pin::{Pin, whole_pages};
use crate::request::{Change, Request};
use crate::schema::Rule;
use crate::{Limit, PinMemory};

/// Of `enum ib_uverbs_access_flags`.
const LOCAL_WRITE: u32 = 1 << 0;
const REMOTE_WRITE: u32 = 1 << 1;
const REMOTE_ATOMIC: u32 = 1 << 3;
const MW_BIND: u32 = 1 << 4;
const ON_DEMAND: u32 = 1 << 6;
const RELAXED_ORDERING: u32 = 1 << 20;
/// From local write to persistent flush.
const KNOWN: u32 = (1 << 10) - 1;
/// Linux ignores those of these that it does not know, and so does the proxy.
const OPTIONAL: u32 = KNOWN << 20;

/// Of `enum ib_mr_rereg_flags`.
const CHANGE_PD: u32 = 2;
const CHANGE_ACCESS: u32 = 4;

/// Pins what `request` registers, and puts the host's address in place of the guest's. Work
/// requests go by the iova, which stays.
///
/// `structure` is a command's request, and `address` is the one that a method gave.
pub(crate) fn register(
    request: &mut Request,
    structure: &mut [u8],
    address: Option<u64>,
    memory: &impl PinMemory,
    budget: &Budget,
) -> Result<(), Errno> {
    let pin = |start: u64, len: u64, iova: u64, flags: u32| {
        if start % PAGE_SIZE != iova % PAGE_SIZE {
            return Err(Errno::EINVAL);
        }
        Pin::new(memory, budget, start, len, access_for(flags))
    };
    let Rule::Method(method) = request.rule else {
        let mut command: RegMr = abi::get(structure, 0)?;
        command.access = checked_flags(command.access)?;
        let pin = pin(command.start, command.length, command.iova, command.access)?;
        command.start = pin.host_address;
        request.backing.buffer = Some(pin);
        return abi::set(structure, 0, command);
    };
    if method.id == reg_dmabuf_mr::METHOD {
        return charge_dma_buf(
            request,
            reg_dmabuf_mr::OFFSET,
            reg_dmabuf_mr::LENGTH,
            budget,
        );
    }
    match (address, request.attribute(reg_mr::FD)) {
        (Some(start), None) => {
            let flags = u32::try_from(request.number::<u64>(reg_mr::ACCESS_FLAGS)?);
            let flags = checked_flags(flags.or(Err(Errno::EINVAL))?)?;
            let len = request.number(reg_mr::LENGTH)?;
            let pin = pin(start, len, request.number(reg_mr::IOVA)?, flags)?;
            request.replace(reg_mr::ACCESS_FLAGS, flags.into());
            request.replace(reg_mr::ADDR, pin.host_address);
            request.backing.buffer = Some(pin);
            Ok(())
        }
        (None, Some(_)) => charge_dma_buf(request, reg_mr::FD_OFFSET, reg_mr::LENGTH, budget),
        _ => Err(Errno::EINVAL),
    }
}

/// There is nothing to pin, because the driver holds the dma-buf itself.
fn charge_dma_buf(
    request: &mut Request,
    offset_id: u16,
    length_id: u16,
    budget: &Budget,
) -> Result<(), Errno> {
    let size = whole_pages(request.number(offset_id)?, request.number(length_id)?);
    let charge = budget.charge(Limit::DmaBufBytes, size.ok_or(Errno::EINVAL)?)?;
    request.backing.charge = Some(charge);
    Ok(())
}

/// Checks the REREG_MR in `structure`, and clears its addresses.
pub(crate) fn reregister(structure: &mut [u8]) -> Result<Option<Change>, Errno> {
    let asked: ReregMr = abi::get(structure, 0)?;
    // Only mlx5 can move a region to other memory. It may then leave the old region alive under a
    // handle that nobody is told, so there is no moment at which the old pin is known to be free.
    if asked.flags & !(CHANGE_PD | CHANGE_ACCESS) != 0 {
        return Err(Errno::EOPNOTSUPP);
    }
    let access = match asked.flags & CHANGE_ACCESS {
        0 => 0,
        _ => checked_flags(asked.access)?,
    };
    let command = ReregMr {
        mr: asked.mr,
        flags: asked.flags,
        pd: asked.pd,
        access,
        ..ReregMr::default()
    };
    abi::set(structure, 0, command)?;
    Ok((access_for(access) == Access::ReadWrite).then_some(Change::MakeWritable(asked.mr)))
}

fn checked_flags(flags: u32) -> Result<u32, Errno> {
    if flags & !(KNOWN | OPTIONAL) != 0 {
        return Err(Errno::EINVAL);
    }
    // The driver would follow this process's page tables, which are not the guest's.
    if flags & ON_DEMAND != 0 {
        return Err(Errno::EOPNOTSUPP);
    }
    Ok(flags & (KNOWN | RELAXED_ORDERING))
}

/// As Linux's `ib_access_writable`. A window may grant more than its region does.
fn access_for(flags: u32) -> Access {
    match flags & (LOCAL_WRITE | REMOTE_WRITE | REMOTE_ATOMIC | MW_BIND) {
        0 => Access::ReadOnly,
        _ => Access::ReadWrite,
    }
}
