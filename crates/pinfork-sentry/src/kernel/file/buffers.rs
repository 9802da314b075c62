//! The guest memory that one call reads or fills.

use pinfork_mm::manager::{Address, Protection};

use crate::kernel::Task;
use crate::kernel::abi::size;
use crate::kernel::errno::{Errno, Result, require};
use crate::kernel::memory::Memory;

/// Linux's `MAX_RW_COUNT`.
const MAX_LEN: u64 = 0x7fff_f000;

/// The address and the length of each part.
pub(in crate::kernel) struct Buffers(Vec<[u64; 2]>);

impl Buffers {
    pub(in crate::kernel) fn one(address: u64, len: u64) -> Self {
        Self(vec![[address, len.min(MAX_LEN)]])
    }

    pub(in crate::kernel) fn len(&self) -> usize {
        self.0.iter().map(|&[_, len]| size(len)).sum()
    }

    /// How many bytes come before the first that does not allow `access`.
    pub(in crate::kernel) fn accessible_len(&self, memory: &Memory, access: Protection) -> usize {
        let mut total = 0;
        for &[address, len] in &self.0 {
            let accessible = memory.accessible_len(address, len, access);
            total += size(accessible);
            if accessible < len {
                break;
            }
        }
        total
    }

    /// The address and the length of each piece of the `len` bytes that follow the first `skip`.
    fn pieces(&self, mut skip: usize, mut len: usize) -> impl Iterator<Item = (Address, usize)> {
        self.0.iter().filter_map(move |&[address, part_len]| {
            let skipped = skip.min(size(part_len));
            let taken = len.min(size(part_len) - skipped);
            (skip, len) = (skip - skipped, len - taken);
            (taken > 0).then_some((Address::new(address) + skipped as u64, taken))
        })
    }

    /// Copies out at most `len` bytes, from `offset` on.
    pub(in crate::kernel) fn gather(
        &self,
        memory: &Memory,
        offset: usize,
        len: usize,
    ) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len.min(self.len() - offset)];
        let mut rest = &mut bytes[..];
        for (address, len) in self.pieces(offset, len) {
            let piece;
            (piece, rest) = rest.split_at_mut(len);
            memory.space().read(address, piece)?;
        }
        Ok(bytes)
    }

    /// Copies in as much of `bytes` as fits, from `offset` on.
    pub(in crate::kernel) fn scatter(
        &self,
        memory: &Memory,
        offset: usize,
        mut bytes: &[u8],
    ) -> Result<()> {
        for (address, len) in self.pieces(offset, bytes.len()) {
            let piece;
            (piece, bytes) = bytes.split_at(len);
            memory.space().write(address, piece)?;
        }
        Ok(())
    }
}

impl Task {
    /// Reads an array of `iovec`s.
    pub(in crate::kernel) fn read_vectors(&self, address: u64, count: u64) -> Result<Buffers> {
        require(count <= libc::UIO_MAXIOV as u64, Errno::EINVAL)?;
        let mut parts: Vec<[u64; 2]> = self.read_array(address, size(count))?;
        let mut room = MAX_LEN;
        for [_, len] in &mut parts {
            require(len.cast_signed() >= 0, Errno::EINVAL)?;
            *len = room.min(*len);
            room -= *len;
        }
        Ok(Buffers(parts))
    }
}
