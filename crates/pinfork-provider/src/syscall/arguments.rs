//! Registers, lengths and addresses, after Linux's `net/socket.c`.

use core::ops::Deref;

use crate::socket::{ADDRESS_LEN, MAX_ADDRESS_LEN};
use crate::{Errno, GuestMemory};

/// An argument of type `int`, whose upper half Linux ignores.
#[expect(clippy::cast_possible_truncation)]
#[inline]
pub(super) fn int(register: u64) -> i32 {
    register as i32
}

/// An argument of type `unsigned int`.
#[inline]
pub(super) fn unsigned(register: u64) -> u64 {
    register & 0xffff_ffff
}

/// A `size_t`. The module is built only where that has 64 bits.
#[expect(clippy::cast_possible_truncation)]
#[inline]
pub(super) fn size(register: u64) -> usize {
    register as usize
}

/// A `socklen_t`, which Linux reads as signed.
#[inline]
pub(super) fn length(len: i32) -> Result<usize, Errno> {
    len.try_into().map_err(|_| Errno::EINVAL)
}

/// As in Linux, any address will do for no bytes.
#[inline]
pub(super) fn read(
    memory: &(impl GuestMemory + ?Sized),
    address: u64,
    bytes: &mut [u8],
) -> Result<(), Errno> {
    if bytes.is_empty() {
        return Ok(());
    }
    memory.read(address, bytes)
}

#[inline]
pub(super) fn write(
    memory: &(impl GuestMemory + ?Sized),
    address: u64,
    bytes: &[u8],
) -> Result<(), Errno> {
    if bytes.is_empty() {
        return Ok(());
    }
    memory.write(address, bytes)
}

#[inline]
pub(super) fn read_words<const N: usize>(
    memory: &(impl GuestMemory + ?Sized),
    address: u64,
) -> Result<[u64; N], Errno> {
    let mut words = [[0; 8]; N];
    memory.read(address, words.as_flattened_mut())?;
    Ok(words.map(u64::from_ne_bytes))
}

#[inline]
pub(super) fn read_int(memory: &(impl GuestMemory + ?Sized), address: u64) -> Result<i32, Errno> {
    let mut bytes = [0; 4];
    memory.read(address, &mut bytes)?;
    Ok(i32::from_ne_bytes(bytes))
}

/// Stores a `socklen_t`, or the `msg_len` of a `mmsghdr`.
#[inline]
pub(super) fn write_length(
    memory: &(impl GuestMemory + ?Sized),
    address: u64,
    len: usize,
) -> Result<(), Errno> {
    memory.write(address, &int(len as u64).to_ne_bytes())
}

/// As much of the guest's socket address as netlink looks at.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Address {
    bytes: [u8; ADDRESS_LEN],
    len: usize,
}

impl Address {
    #[doc(alias = "move_addr_to_kernel")]
    pub(super) fn read(
        memory: &(impl GuestMemory + ?Sized),
        address: u64,
        len: i32,
    ) -> Result<Self, Errno> {
        let (mut storage, len) = ([0; MAX_ADDRESS_LEN], length(len)?);
        let given = storage.get_mut(..len).ok_or(Errno::EINVAL)?;
        read(memory, address, given)?;
        Ok(Self {
            bytes: core::array::from_fn(|index| storage[index]),
            len: len.min(ADDRESS_LEN),
        })
    }
}

impl Deref for Address {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

/// Stores as much of an address as the guest has room for, and then its whole length.
#[doc(alias = "move_addr_to_user")]
pub(super) fn write_address(
    memory: &(impl GuestMemory + ?Sized),
    address: [u8; ADDRESS_LEN],
    to: u64,
    len_at: u64,
) -> Result<(), Errno> {
    let room = length(read_int(memory, len_at)?)?;
    write(memory, to, &address[..room.min(ADDRESS_LEN)])?;
    write_length(memory, len_at, ADDRESS_LEN)
}
