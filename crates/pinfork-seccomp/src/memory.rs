//! A guest's memory during one trapped call.

use std::cell::RefCell;
use std::io::{IoSlice, IoSliceMut};

use nix::errno::Errno;
use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use pinfork_provider::GuestMemory;

use crate::notification::Notification;

/// Each visit to another process costs a system call, so writes wait for [`commit`](Self::commit).
/// No trapped call makes more than two, of a few bytes each.
pub(crate) struct Memory<'a> {
    notification: &'a Notification<'a>,
    writes: RefCell<Writes>,
}

#[derive(Default)]
struct Writes {
    places: Vec<RemoteIoVec>,
    bytes: Vec<u8>,
}

impl<'a> Memory<'a> {
    pub(crate) fn of(notification: &'a Notification<'a>) -> Self {
        Self {
            notification,
            writes: RefCell::default(),
        }
    }

    pub(crate) fn array<const N: usize>(&self, address: u64) -> nix::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fetch(address, &mut bytes)?;
        Ok(bytes)
    }

    /// False for a guest that is not dumpable or is another user's, unless we are privileged.
    pub(crate) fn is_within_reach(&self) -> nix::Result<bool> {
        match self.copy_in(self.notification.instruction_pointer(), &mut [0]) {
            Ok(_) | Err(Errno::EFAULT) => Ok(true),
            // A thread that was killed just now is out of reach too, which is nothing to report.
            Err(_) => self.require_waiting().map(|()| false),
        }
    }

    pub(crate) fn store(&self, address: u64, bytes: &[u8]) {
        let mut writes = self.writes.borrow_mut();
        writes.places.push(place(address, bytes.len()));
        writes.bytes.extend_from_slice(bytes);
    }

    /// Makes the writes.
    pub(crate) fn commit(self) -> nix::Result<()> {
        let Writes { places, bytes } = self.writes.take();
        if bytes.is_empty() {
            return Ok(());
        }
        // A thread that has left the call may have put its buffers to another use.
        self.require_waiting()?;
        let thread = self.notification.thread();
        let written = process_vm_writev(thread, &[IoSlice::new(&bytes)], &places)?;
        require_whole(written, bytes.len())
    }

    fn fetch(&self, address: u64, bytes: &mut [u8]) -> nix::Result<()> {
        require_whole(self.copy_in(address, bytes)?, bytes.len())?;
        // Had the thread died, its id might by now be a stranger's, and so would the bytes.
        self.require_waiting()
    }

    fn copy_in(&self, address: u64, bytes: &mut [u8]) -> nix::Result<usize> {
        let remote = [place(address, bytes.len())];
        let thread = self.notification.thread();
        process_vm_readv(thread, &mut [IoSliceMut::new(bytes)], &remote)
    }

    fn require_waiting(&self) -> nix::Result<()> {
        match self.notification.still_waits() {
            true => Ok(()),
            false => Err(Errno::EINTR),
        }
    }
}

impl GuestMemory for Memory<'_> {
    fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), pinfork_provider::Errno> {
        let fetched = self.fetch(address, bytes);
        fetched.map_err(|_| pinfork_provider::Errno::EFAULT)
    }

    fn write(&self, address: u64, bytes: &[u8]) -> Result<(), pinfork_provider::Errno> {
        self.store(address, bytes);
        Ok(())
    }
}

/// The one argument that a call reads, which has been copied in already.
pub(crate) struct Copied<'a>(pub(crate) &'a [u8]);

impl GuestMemory for Copied<'_> {
    fn read(&self, _: u64, bytes: &mut [u8]) -> Result<(), pinfork_provider::Errno> {
        let copy = self.0.get(..bytes.len());
        bytes.copy_from_slice(copy.ok_or(pinfork_provider::Errno::EFAULT)?);
        Ok(())
    }

    fn write(&self, _: u64, _: &[u8]) -> Result<(), pinfork_provider::Errno> {
        Err(pinfork_provider::Errno::EFAULT)
    }
}

fn require_whole(copied: usize, wanted: usize) -> nix::Result<()> {
    match copied == wanted {
        true => Ok(()),
        false => Err(Errno::EFAULT),
    }
}

#[expect(clippy::cast_possible_truncation)] // Only 64-bit architectures are supported.
fn place(address: u64, len: usize) -> RemoteIoVec {
    let base = address as usize;
    RemoteIoVec { base, len }
}
