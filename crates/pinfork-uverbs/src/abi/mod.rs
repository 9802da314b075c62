//! The framing of `rdma_user_ioctl_cmds.h` and `ib_user_verbs.h`.

pub(crate) mod commands;
pub(crate) mod methods;
pub(crate) mod structures;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use pinfork_provider::{Errno, GuestMemory};

/// `RDMA_VERBS_IOCTL`, the one ioctl that the device takes.
pub(crate) const VERBS_IOCTL: u32 = 0xc018_1b01;

/// The unit in which pinned bytes are counted, and the most that an ioctl's attributes may take.
pub(crate) const PAGE_SIZE: u64 = 4096;

/// `UVERBS_ATTR_UHW_IN` and `UVERBS_ATTR_UHW_OUT`: the driver's private data.
pub(crate) const DRIVER_IN: u16 = 0x1000;
pub(crate) const DRIVER_OUT: u16 = 0x1001;

/// The flags of an [`Attribute`].
pub(crate) const MANDATORY: u16 = 1;
pub(crate) const VALID_OUTPUT: u16 = 2;

/// An input of up to this many bytes lies in [`Attribute::data`], where a longer one has a pointer.
pub(crate) const INLINE: usize = 8;

/// The bit of a command's number that says that an [`ExtendedHeader`] follows.
pub(crate) const EXTENDED: u32 = 1 << 31;

/// `ib_uverbs_ioctl_hdr`, which its attributes follow.
#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub(crate) struct Header {
    pub(crate) length: u16,
    pub(crate) object: u16,
    pub(crate) method: u16,
    pub(crate) attributes: u16,
    pub(crate) reserved1: u64,
    pub(crate) driver_id: u32,
    pub(crate) reserved2: u32,
}

/// `ib_uverbs_attr`.
#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub(crate) struct Attribute {
    pub(crate) id: u16,
    pub(crate) len: u16,
    pub(crate) flags: u16,
    pub(crate) reserved: u16,
    pub(crate) data: u64,
}

impl Attribute {
    pub(crate) fn mandatory(id: u16, len: u16, data: u64) -> Self {
        Self {
            id,
            len,
            flags: MANDATORY,
            reserved: 0,
            data,
        }
    }
}

/// `ib_uverbs_cmd_hdr`, with which a `write` starts.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub(crate) struct CommandHeader {
    pub(crate) command: u32,
    pub(crate) in_words: u16,
    pub(crate) out_words: u16,
}

/// `ib_uverbs_ex_cmd_hdr`.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub(crate) struct ExtendedHeader {
    pub(crate) response: u64,
    pub(crate) driver_in_words: u16,
    pub(crate) driver_out_words: u16,
    pub(crate) reserved: u32,
}

/// Copies a value out of the guest.
pub(crate) fn read<T: FromBytes + IntoBytes>(
    memory: &impl GuestMemory,
    address: u64,
) -> Result<T, Errno> {
    let mut value = T::new_zeroed();
    memory.read(address, value.as_mut_bytes())?;
    Ok(value)
}

/// The field at `offset` of a structure. One that is too short gets `ENOSPC`, as on Linux.
pub(crate) fn get<T: FromBytes>(structure: &[u8], offset: usize) -> Result<T, Errno> {
    let field = structure.get(offset..).ok_or(Errno::ENOSPC)?;
    let (value, _) = T::read_from_prefix(field).or(Err(Errno::ENOSPC))?;
    Ok(value)
}

/// Replaces the field that [`get`] reads.
pub(crate) fn set<T: IntoBytes + Immutable>(
    structure: &mut [u8],
    offset: usize,
    value: T,
) -> Result<(), Errno> {
    let field = structure.get_mut(offset..).ok_or(Errno::ENOSPC)?;
    value.write_to_prefix(field).or(Err(Errno::ENOSPC))
}

/// The bytes that a field takes in its structure, as a range.
macro_rules! span {
    ($structure:ty, $field:ident) => {
        const {
            let start = ::std::mem::offset_of!($structure, $field);
            start..start + $crate::abi::size_of_field(|whole: &$structure| &whole.$field)
        }
    };
}
pub(crate) use span;

pub(crate) const fn size_of_field<S, F>(_: fn(&S) -> &F) -> usize {
    size_of::<F>()
}
