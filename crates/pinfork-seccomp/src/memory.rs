//! A guest's memory during one trapped call.
//!
//! Each visit to another process costs a system call, so reads fetch a whole page, and writes are
//! gathered and made together.

use std::cell::RefCell;
use std::io::{IoSlice, IoSliceMut};

use nix::errno::Errno;
use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use pinfork_provider::GuestMemory;

use crate::call::Call;

/// No architecture has a smaller page.
const PAGE: usize = 4096;

/// Enough for a `msghdr` and the three things that it points to.
const MAX_PAGES: usize = 4;

/// The most that is kept of one call's reads, and of its writes. Only `sendmmsg` and `recvmmsg` can
/// move more bytes, and `process_vm_writev` takes no more pieces.
const MAX_BYTES: usize = 1 << 20;
const MAX_PIECES: usize = 1024;

/// Pieces of a guest's memory, in the order of their use.
#[derive(Debug, Default)]
struct Pieces {
    places: Vec<RemoteIoVec>,
    bytes: Vec<u8>,
}

impl Pieces {
    fn has_room_for(&self, bytes: &[u8]) -> bool {
        self.places.len() < MAX_PIECES && self.bytes.len() + bytes.len() <= MAX_BYTES
    }

    fn push(&mut self, base: usize, bytes: &[u8]) {
        let len = bytes.len();
        self.places.push(RemoteIoVec { base, len });
        self.bytes.extend_from_slice(bytes);
    }

    fn iter(&self) -> impl Iterator<Item = (usize, &[u8])> {
        let mut rest = self.bytes.as_slice();
        (self.places.iter()).filter_map(move |at| Some((at.base, rest.split_off(..at.len)?)))
    }

    /// What `bytes` at `base` become when these pieces are written.
    fn over(&self, base: usize, bytes: &[u8]) -> Vec<u8> {
        let mut after = bytes.to_vec();
        for (start, piece) in self.iter() {
            let (from, to) = (start.saturating_sub(base), base.saturating_sub(start));
            let overlap = after.iter_mut().skip(from).zip(piece.iter().skip(to));
            overlap.for_each(|(byte, new)| *byte = *new);
        }
        after
    }

    fn write(&self, call: &Call) -> nix::Result<()> {
        if self.bytes.is_empty() {
            return Ok(());
        }
        // A thread that has left the call may have put its buffers to another use.
        require_waiting(call)?;
        let written = process_vm_writev(call.thread(), &[IoSlice::new(&self.bytes)], &self.places)?;
        whole(written, self.bytes.len())
    }
}

/// What a call has read, and what it writes.
#[derive(Debug, Default)]
pub(crate) struct Accesses {
    reads: Pieces,
    writes: Pieces,
    /// Some were too many to keep.
    is_partial: bool,
}

impl Accesses {
    /// Makes the writes, in the guest that waits in `call`.
    pub(crate) fn write(&self, call: &Call) -> nix::Result<()> {
        self.writes.write(call)
    }

    /// The bytes that are kept.
    pub(crate) fn size(&self) -> usize {
        self.reads.bytes.len() + self.writes.bytes.len()
    }

    /// Whether all that was read is still there, apart from what the writes have changed.
    pub(crate) fn are_current(&self, call: &Call) -> bool {
        let memory = Memory::of(call);
        let is_current = |(base, then): (usize, &[u8])| {
            let mut now = vec![0; then.len()];
            memory.read_cached(base, &mut now).is_ok()
                && (now == then || now == self.writes.over(base, then))
        };
        !self.is_partial && self.reads.iter().all(is_current)
    }
}

/// Its writes reach the guest through [`into_accesses`](Self::into_accesses).
pub(crate) struct Memory<'a> {
    call: &'a Call,
    /// The address and a copy of each page that was read, newest first.
    pages: RefCell<Vec<(usize, Vec<u8>)>>,
    accesses: RefCell<Accesses>,
}

impl<'a> Memory<'a> {
    pub(crate) fn of(call: &'a Call) -> Self {
        Self {
            call,
            pages: RefCell::default(),
            accesses: RefCell::default(),
        }
    }

    pub(crate) fn into_accesses(self) -> Accesses {
        self.accesses.into_inner()
    }

    pub(crate) fn array<const N: usize>(&self, address: u64) -> nix::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.read_cached(base(address), &mut bytes)?;
        Ok(bytes)
    }

    fn read_cached(&self, base: usize, bytes: &mut [u8]) -> nix::Result<()> {
        let (start, offset) = (base - base % PAGE, base % PAGE);
        if offset + bytes.len() > PAGE {
            return self.fetch(base, bytes);
        }
        let mut pages = self.pages.borrow_mut();
        let index = match pages.iter().position(|(held, _)| *held == start) {
            Some(index) => index,
            None => {
                let mut copy = vec![0; PAGE];
                self.fetch(start, &mut copy)?;
                pages.truncate(MAX_PAGES - 1);
                pages.insert(0, (start, copy));
                0
            }
        };
        bytes.copy_from_slice(&pages[index].1[offset..offset + bytes.len()]);
        Ok(())
    }

    fn fetch(&self, base: usize, bytes: &mut [u8]) -> nix::Result<()> {
        whole(copy_in(self.call, base, bytes)?, bytes.len())?;
        match self.call.number() {
            // What these read only says where the result goes, and the write checks the thread. A
            // failure here could come after the datagram has left the queue.
            libc::SYS_recvfrom | libc::SYS_recvmsg | libc::SYS_recvmmsg => Ok(()),
            // Had the thread died, its id might by now be a stranger's, and so would the bytes.
            _ => require_waiting(self.call),
        }
    }
}

impl GuestMemory for Memory<'_> {
    fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), pinfork_provider::Errno> {
        self.read_cached(base(address), bytes).map_err(fault)?;
        let mut accesses = self.accesses.borrow_mut();
        match accesses.reads.has_room_for(bytes) {
            true => accesses.reads.push(base(address), bytes),
            false => accesses.is_partial = true,
        }
        Ok(())
    }

    fn write(&self, address: u64, bytes: &[u8]) -> Result<(), pinfork_provider::Errno> {
        let mut accesses = self.accesses.borrow_mut();
        if !accesses.writes.has_room_for(bytes) {
            accesses.is_partial = true;
            let earlier = std::mem::take(&mut accesses.writes);
            earlier.write(self.call).map_err(fault)?;
        }
        accesses.writes.push(base(address), bytes);
        Ok(())
    }
}

/// False for a guest that is not dumpable or is another user's, unless we are privileged.
pub(crate) fn is_within_reach(call: &Call) -> nix::Result<bool> {
    match copy_in(call, base(call.instruction_pointer()), &mut [0]) {
        Ok(_) | Err(Errno::EFAULT) => Ok(true),
        // A thread that was killed just now is out of reach too, which is nothing to report.
        Err(_) => require_waiting(call).map(|()| false),
    }
}

fn copy_in(call: &Call, base: usize, bytes: &mut [u8]) -> nix::Result<usize> {
    let len = bytes.len();
    let remote = [RemoteIoVec { base, len }];
    process_vm_readv(call.thread(), &mut [IoSliceMut::new(bytes)], &remote)
}

fn require_waiting(call: &Call) -> nix::Result<()> {
    call.still_waits().then_some(()).ok_or(Errno::EINTR)
}

fn whole(copied: usize, wanted: usize) -> nix::Result<()> {
    (copied == wanted).then_some(()).ok_or(Errno::EFAULT)
}

fn fault(errno: Errno) -> pinfork_provider::Errno {
    pinfork_provider::Errno::from_raw(errno as i32)
}

#[expect(clippy::cast_possible_truncation)] // Only 64-bit architectures are supported.
fn base(address: u64) -> usize {
    address as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn writes_change_only_the_bytes_that_they_overlap() {
        let mut writes = Pieces::default();
        for (base, bytes) in [
            (0, &b"far"[..]),
            (8, b"abc"),
            (13, b"d"),
            (15, b"ef"),
            (16, b"g"),
        ] {
            writes.push(base, bytes);
        }
        assert_eq!(writes.over(10, b"012345"), b"c12d4e");
    }
}
