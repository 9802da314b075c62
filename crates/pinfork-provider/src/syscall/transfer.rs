//! The arguments of the calls that move one datagram, in one form, after Linux's `net/socket.c`,
//! `fs/read_write.c` and `lib/iov_iter.c`.

use smallvec::{SmallVec, smallvec};

use super::arguments::{self, Address, int, length, read_words, size};
use super::numbers::Name;
use super::{Arch, Call};
use crate::socket::MAX_ADDRESS_LEN;
use crate::{Errno, GuestMemory};

/// The most buffers of a datagram, and the most datagrams of a call.
#[doc(alias = "UIO_MAXIOV")]
pub(super) const MAX_COUNT: u64 = 1024;
/// Linux ignores what buffers hold beyond this many bytes.
#[doc(alias = "MAX_RW_COUNT")]
const MAX_SIZE: u64 = 0x7fff_f000;

pub(super) const MSG_DONTWAIT: i32 = 0x40;
/// Marks the calls of a 32-bit guest inside Linux, and is refused from any other.
const MSG_CMSG_COMPAT: i32 = i32::MIN;

/// The `preadv2` position that stands for none.
const NO_POSITION: u64 = u64::MAX;
const RWF_NOWAIT: i32 = 0x8;
const RWF_APPEND: i32 = 0x10;
const RWF_NOAPPEND: i32 = 0x20;
const RWF_ATOMIC: i32 = 0x40;
const RWF_SUPPORTED: i32 = 0x7f;

const IOVEC_SIZE: u64 = 16;
/// Where a receive leaves its results in a `msghdr`.
const NAME_LEN_OFFSET: u64 = 8;
pub(super) const CONTROL_LEN_OFFSET: u64 = 40;
pub(super) const FLAGS_OFFSET: u64 = 48;
/// A `mmsghdr` is a `msghdr` and the length of its datagram.
pub(super) const MMSGHDR_LEN_OFFSET: u64 = 56;
const MMSGHDR_SIZE: u64 = 64;

/// A range of the guest's memory.
#[derive(Clone, Copy, Debug)]
pub(super) struct Buffer {
    pub(super) address: u64,
    pub(super) len: u64,
}

/// Up to this many take no allocation.
#[doc(alias = "UIO_FASTIOV")]
type Buffers = SmallVec<[Buffer; 8]>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Direction {
    Send,
    Receive,
}

/// What only the calls with a `msghdr` have.
#[derive(Clone, Copy, Debug)]
pub(super) struct MessageHeader {
    pub(super) address: u64,
    pub(super) control: Buffer,
}

/// The arguments of a call that sends or receives one datagram, copied in and checked.
///
/// [`Socket::call`](crate::Socket::call) needs none. It is for a supervisor that looks at a call
/// and then lets a kernel move the bytes.
#[derive(Clone, Debug)]
pub struct Transfer {
    direction: Direction,
    buffers: Buffers,
    size: usize,
    flags: i32,
    destination: Address,
    source_at: Option<(u64, u64)>,
    pub(super) header: Option<MessageHeader>,
    /// Linux returns 0 for it without asking the socket.
    pub(super) is_skipped: bool,
}

impl Call {
    /// Its arguments, if it moves one datagram, as the calls other than `sendmmsg` and `recvmmsg`
    /// do. The error is what Linux says before it asks the socket.
    #[inline]
    pub fn transfer(
        &self,
        memory: &(impl GuestMemory + ?Sized),
    ) -> Result<Option<Transfer>, Errno> {
        let [_, address, len, fourth, fifth, sixth] = self.arguments;
        let direction = match self.name {
            Name::Write | Name::WriteV | Name::PWriteV2 | Name::SendTo | Name::SendMsg => {
                Direction::Send
            }
            _ => Direction::Receive,
        };
        let vector = || read_buffers(memory, self.arch, address, len);
        Ok(Some(match self.name {
            Name::Read | Name::Write => {
                // Unlike the other calls, these check the range before they cut it.
                check_range(self.arch, address, len)?;
                let mut transfer = Transfer::new(direction, one(self.arch, address, len)?, 0);
                transfer.is_skipped = len == 0 && direction == Direction::Receive;
                transfer
            }
            Name::ReadV | Name::WriteV => Transfer::vectored(direction, vector()?, 0)?,
            Name::PReadV2 | Name::PWriteV2 if fourth == NO_POSITION => {
                Transfer::vectored(direction, vector()?, int(sixth))?
            }
            Name::SendTo | Name::RecvFrom => {
                let buffers = one(self.arch, address, len)?;
                let mut transfer = Transfer::new(direction, buffers, int(fourth));
                match (fifth, direction) {
                    (0, _) => {}
                    (_, Direction::Send) => {
                        transfer.destination = Address::read(memory, fifth, int(sixth))?;
                    }
                    (_, Direction::Receive) => transfer.source_at = Some((fifth, sixth)),
                }
                transfer
            }
            Name::SendMsg | Name::RecvMsg => {
                Transfer::message(direction, memory, self.arch, address, message_flags(len)?)?
            }
            _ => return Ok(None),
        }))
    }

    /// The address of a `mmsghdr` of `sendmmsg` or `recvmmsg`.
    pub(super) fn entry(&self, index: u64) -> u64 {
        self.arguments[1].wrapping_add(index * MMSGHDR_SIZE)
    }
}

/// The flags of a call that takes a `msghdr`.
#[inline]
pub(super) fn message_flags(register: u64) -> Result<i32, Errno> {
    match int(register) {
        flags if flags & MSG_CMSG_COMPAT == 0 => Ok(flags),
        _ => Err(Errno::EINVAL),
    }
}

impl Transfer {
    /// Whether it sends.
    pub fn is_send(&self) -> bool {
        self.direction == Direction::Send
    }

    /// How many bytes its buffers hold in all.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Its `MSG_` flags.
    pub fn flags(&self) -> i32 {
        self.flags
    }

    /// The start of the address that a send names, as [`Socket::send`](crate::Socket::send)
    /// takes it.
    pub(crate) fn destination(&self) -> Option<&[u8]> {
        Some(&*self.destination).filter(|address| !address.is_empty())
    }

    /// Where a receive wants the sender's address, and where its `socklen_t` is.
    pub fn source_at(&self) -> Option<(u64, u64)> {
        self.source_at
    }

    /// Copies the start of its buffers into `bytes`, until either ends.
    #[inline]
    pub(crate) fn gather(
        &self,
        memory: &(impl GuestMemory + ?Sized),
        mut bytes: &mut [u8],
    ) -> Result<(), Errno> {
        for buffer in &self.buffers {
            let (part, rest) = bytes.split_at_mut(size(buffer.len).min(bytes.len()));
            arguments::read(memory, buffer.address, part)?;
            bytes = rest;
        }
        Ok(())
    }

    #[inline]
    pub(super) fn scatter(
        &self,
        memory: &(impl GuestMemory + ?Sized),
        mut bytes: &[u8],
    ) -> Result<(), Errno> {
        for buffer in &self.buffers {
            let (part, rest) = bytes.split_at(size(buffer.len).min(bytes.len()));
            arguments::write(memory, buffer.address, part)?;
            bytes = rest;
        }
        Ok(())
    }

    #[inline]
    fn new(direction: Direction, buffers: Buffers, flags: i32) -> Self {
        Self {
            direction,
            size: buffers.iter().map(|buffer| size(buffer.len)).sum(),
            buffers,
            flags,
            destination: Address::default(),
            source_at: None,
            header: None,
            is_skipped: false,
        }
    }

    /// `readv` and its kin, with their `RWF_` flags checked as `kiocb_set_rw_flags` does.
    fn vectored(direction: Direction, buffers: Buffers, flags: i32) -> Result<Self, Errno> {
        let has = |all: i32| flags & all == all;
        let mut transfer = Self::new(direction, buffers, 0);
        if transfer.size == 0 {
            transfer.is_skipped = true;
        } else if flags & !RWF_SUPPORTED != 0 {
            return Err(Errno::EOPNOTSUPP);
        } else if has(RWF_APPEND | RWF_NOAPPEND) {
            return Err(Errno::EINVAL);
        } else if has(RWF_ATOMIC) {
            return Err(Errno::EOPNOTSUPP);
        } else if has(RWF_NOWAIT) {
            transfer.flags = MSG_DONTWAIT;
        }
        Ok(transfer)
    }

    #[doc(alias = "copy_msghdr_from_user")]
    #[inline]
    pub(super) fn message(
        direction: Direction,
        memory: &(impl GuestMemory + ?Sized),
        arch: Arch,
        address: u64,
        flags: i32,
    ) -> Result<Self, Errno> {
        let [name, name_len, vector, count, control, control_len, _] = read_words(memory, address)?;
        let name_len = if name == 0 { 0 } else { length(int(name_len))? };
        let destination = match direction {
            Direction::Send => {
                Address::read(memory, name, int(name_len.min(MAX_ADDRESS_LEN) as u64))?
            }
            Direction::Receive => Address::default(),
        };
        if count > MAX_COUNT {
            return Err(Errno::EMSGSIZE);
        }
        let wants_source = direction == Direction::Receive && name != 0;
        let control = Buffer {
            address: control,
            len: control_len,
        };
        Ok(Self {
            destination,
            source_at: wants_source.then_some((name, address.wrapping_add(NAME_LEN_OFFSET))),
            header: Some(MessageHeader { address, control }),
            ..Self::new(direction, read_buffers(memory, arch, vector, count)?, flags)
        })
    }
}

#[inline]
fn check_range(arch: Arch, address: u64, len: u64) -> Result<(), Errno> {
    (arch.is_user_range(address, len).then_some(())).ok_or(Errno::EFAULT)
}

#[doc(alias = "import_ubuf")]
#[inline]
fn one(arch: Arch, address: u64, len: u64) -> Result<Buffers, Errno> {
    let len = len.min(MAX_SIZE);
    check_range(arch, address, len)?;
    Ok(smallvec![Buffer { address, len }])
}

#[doc(alias = "import_iovec")]
#[inline]
fn read_buffers(
    memory: &(impl GuestMemory + ?Sized),
    arch: Arch,
    vector: u64,
    count: u64,
) -> Result<Buffers, Errno> {
    if count > MAX_COUNT {
        return Err(Errno::EINVAL);
    }
    let mut buffers = Buffers::new();
    for index in 0..count {
        let [address, len] = read_words(memory, vector.wrapping_add(index * IOVEC_SIZE))?;
        if len.cast_signed() < 0 {
            return Err(Errno::EINVAL);
        }
        buffers.push(Buffer { address, len });
    }
    if let [only] = buffers[..] {
        return one(arch, only.address, only.len);
    }
    let mut left = MAX_SIZE;
    for buffer in &mut buffers {
        check_range(arch, buffer.address, buffer.len)?;
        buffer.len = buffer.len.min(left);
        left -= buffer.len;
    }
    Ok(buffers)
}
