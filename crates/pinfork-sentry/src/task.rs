//! A guest process, and what its system calls have in common.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use pinfork_mm::manager::{self, Address, AddressSpace};
use pinfork_provider::Socket;

use crate::dma::Device;
use crate::stub::Stub;
use crate::sys::Registers;

const MAX_DESCRIPTORS: u64 = 64;
/// The most bytes that one system call moves.
pub(crate) const MAX_TRANSFER: usize = 16 << 20;

pub(crate) struct Task {
    pub(crate) pid: u32,
    pub(crate) space: AddressSpace,
    pub(crate) stub: Stub,
    pub(crate) registers: Registers,
    pub(crate) descriptors: BTreeMap<u64, Descriptor>,
    /// From the end of the program to the break.
    pub(crate) heap: Range<u64>,
    /// Whether its system call has to be tried again.
    pub(crate) blocked: bool,
    /// The instruction and the address, if its last stop was a protection fault.
    pub(crate) last_violation: Option<(u64, u64)>,
}

/// An open file. A child shares its parent's.
#[derive(Clone)]
pub(crate) enum Descriptor {
    Input,
    Output,
    Errors,
    Netlink {
        socket: Rc<RefCell<Socket>>,
        blocks: bool,
    },
    Dma(Rc<RefCell<Device>>),
}

/// Why a system call does not return a value.
#[derive(Debug)]
pub(crate) enum Stop {
    Errno(i32),
    /// Not until another process has run.
    Blocked,
    /// The process ends, with this status for `wait4`.
    Exit(i32),
}

pub(crate) type Reply<T = u64> = Result<T, Stop>;

impl From<manager::Error> for Stop {
    fn from(error: manager::Error) -> Self {
        Self::Errno(error.errno())
    }
}

impl From<pinfork_provider::Errno> for Stop {
    fn from(errno: pinfork_provider::Errno) -> Self {
        Self::Errno(errno.raw())
    }
}

impl From<std::io::Error> for Stop {
    fn from(error: std::io::Error) -> Self {
        Self::Errno(error.raw_os_error().unwrap_or(libc::EIO))
    }
}

/// An `int` argument, of whose register Linux reads the low half.
#[allow(clippy::cast_possible_truncation, reason = "that is the point")]
pub(crate) fn int(register: u64) -> i32 {
    register as i32
}

/// `len`, cut to what one call moves.
pub(crate) fn capped(len: u64) -> usize {
    usize::try_from(len).map_or(MAX_TRANSFER, |len| len.min(MAX_TRANSFER))
}

impl Task {
    pub(crate) fn new(pid: u32, space: AddressSpace, stub: Stub) -> Self {
        let descriptors = (0..)
            .zip([Descriptor::Input, Descriptor::Output, Descriptor::Errors])
            .collect();
        Self {
            pid,
            space,
            registers: stub.initial,
            stub,
            descriptors,
            heap: 0..0,
            blocked: false,
            last_violation: None,
        }
    }

    pub(crate) fn open(&mut self, descriptor: Descriptor) -> Reply {
        let free = (0..MAX_DESCRIPTORS).find(|number| !self.descriptors.contains_key(number));
        let number = free.ok_or(Stop::Errno(libc::EMFILE))?;
        self.descriptors.insert(number, descriptor);
        Ok(number)
    }

    pub(crate) fn descriptor(&self, number: u64) -> Reply<&Descriptor> {
        self.descriptors
            .get(&number)
            .ok_or(Stop::Errno(libc::EBADF))
    }

    /// Reads `len` bytes, or [`MAX_TRANSFER`] if that is less.
    pub(crate) fn read(&self, address: u64, len: u64) -> Reply<Vec<u8>> {
        let mut bytes = vec![0; capped(len)];
        self.space.read(Address::new(address), &mut bytes)?;
        Ok(bytes)
    }

    /// Reads a structure of `N` 64-bit fields.
    pub(crate) fn read_words<const N: usize>(&self, address: u64) -> Reply<[u64; N]> {
        let mut words = [[0; 8]; N];
        self.space
            .read(Address::new(address), words.as_flattened_mut())?;
        Ok(words.map(u64::from_ne_bytes))
    }

    pub(crate) fn write(&self, address: u64, bytes: &[u8]) -> Reply<()> {
        Ok(self.space.write(Address::new(address), bytes)?)
    }

    /// Reads an array of `iovec`, each an address and a length.
    pub(crate) fn read_vectors(&self, address: u64, count: u64) -> Reply<Vec<[u64; 2]>> {
        if count > libc::UIO_MAXIOV as u64 {
            return Err(Stop::Errno(libc::EINVAL));
        }
        (0..count)
            .map(|index| self.read_words(address.wrapping_add(16 * index)))
            .collect()
    }

    /// Reads what `vectors` point to, up to [`MAX_TRANSFER`].
    pub(crate) fn gather(&self, vectors: &[[u64; 2]]) -> Reply<Vec<u8>> {
        let mut bytes = Vec::new();
        for &[address, len] in vectors {
            bytes.extend(self.read(address, len.min((MAX_TRANSFER - bytes.len()) as u64))?);
        }
        Ok(bytes)
    }
}
