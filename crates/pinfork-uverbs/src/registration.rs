//! REG_MR and REREG_MR, the two commands that name guest memory for a device.

use pinfork_mm::Access;
use pinfork_provider::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::abi::{self, PAGE_SIZE};
use crate::limits::{Budget, Charge};
use crate::{Limit, PinMemory, Pinned};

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

#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct RegMr {
    response: u64,
    start: u64,
    length: u64,
    iova: u64,
    pd: u32,
    access: u32,
}

#[derive(Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct ReregMr {
    response: u64,
    mr: u32,
    flags: u32,
    start: u64,
    length: u64,
    iova: u64,
    pd: u32,
    access: u32,
}

/// The pin behind a memory region.
#[derive(Debug)]
pub(crate) struct Registration {
    _pin: Pinned,
    _charge: Charge,
    pub(crate) access: Access,
}

impl Registration {
    /// Pins what the REG_MR in `request` names, and puts the host's address in place of the
    /// guest's. Work requests go by the iova, which stays.
    pub(crate) fn new(
        request: &mut [u8],
        memory: &impl PinMemory,
        budget: &Budget,
    ) -> Result<Self, Errno> {
        let mut command: RegMr = abi::get(request, 0)?;
        let start = command.start;
        if start % PAGE_SIZE != command.iova % PAGE_SIZE {
            return Err(Errno::EINVAL);
        }
        command.access = checked_flags(command.access)?;
        let size = (start.checked_add(command.length))
            .and_then(|end| end.checked_next_multiple_of(PAGE_SIZE))
            .map(|end| end - (start - start % PAGE_SIZE));
        let size = size.filter(|&size| size > 0).ok_or(Errno::EINVAL)?;
        let charge = budget.charge(Limit::PinnedBytes, size)?;

        // For no bytes at an unaligned address, Linux pins that page.
        let len = command.length.max(1);
        let access = access_for(command.access);
        let pin = memory.pin(start, len, access)?;
        command.start = pin.address_for(len, access).ok_or(Errno::EFAULT)?;
        abi::set(request, 0, command)?;
        Ok(Self {
            _pin: pin,
            _charge: charge,
            access,
        })
    }
}

/// Checks the REREG_MR in `request` and clears its addresses. If it would let the device write,
/// returns the region's handle.
pub(crate) fn reregister(request: &mut [u8]) -> Result<Option<u32>, Errno> {
    let asked: ReregMr = abi::get(request, 0)?;
    // Neither rxe nor efa can move a region to other memory, and this is what they say.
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
    abi::set(request, 0, command)?;
    Ok((access_for(access) == Access::ReadWrite).then_some(asked.mr))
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
