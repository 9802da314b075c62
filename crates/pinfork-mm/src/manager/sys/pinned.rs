//! A pin's frames at its host address: for a host pin to hold, and for the experiment's device.

use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;

use super::{copy, size};
use crate::Access;
use crate::host::Mapped;
use crate::manager::error::Result;
use crate::manager::{Error, PAGE_SIZE, Pin};

/// A pin and its bytes in this process. A host pin keeps it alive, so the frames outlast the device.
#[derive(Debug)]
pub(in crate::manager) struct Pinned {
    pin: Pin,
    bytes: NonNull<[u8]>,
}

// SAFETY: the pointer is only ever handed out, and `Pin` is `Send`.
unsafe impl Send for Pinned {}
// SAFETY: likewise.
unsafe impl Sync for Pinned {}

impl Pinned {
    pub(in crate::manager) fn new(pin: Pin) -> Result<Self> {
        let len = usize::try_from(pin.size()).map_err(|_| Error::invalid("the pin is too long"))?;
        // Sources lock or advise what they pin. On a shared mapping, one would undo another's work.
        pin.map_view()?;
        let bytes = NonNull::slice_from_raw_parts(pin.host_address()?, len);
        Ok(Self { pin, bytes })
    }

    pub(in crate::manager) fn pin(&self) -> &Pin {
        &self.pin
    }
}

// SAFETY: a pin's host address is readable and writable for its size until the pin is dropped, and
// the manager forms no reference over frames.
unsafe impl Mapped for Pinned {
    fn memory(&self) -> NonNull<[u8]> {
        self.bytes
    }
}

impl Pin {
    /// As [`read`](Self::read), but where a driver would.
    pub(in crate::manager) fn read_as_driver(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        let (words, start) = self.words_at_host_address(offset, bytes.len(), Access::ReadOnly)?;
        copy::load(words, start, bytes);
        Ok(())
    }

    /// As [`write`](Self::write), but where a driver would.
    pub(in crate::manager) fn write_as_driver(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let (words, start) = self.words_at_host_address(offset, bytes.len(), Access::ReadWrite)?;
        copy::store(words, start, bytes);
        Ok(())
    }

    /// Its pages up to the end of a transfer, and the byte of them at which that starts.
    fn words_at_host_address(
        &self,
        offset: u64,
        len: usize,
        access: Access,
    ) -> Result<(&[AtomicU64], usize)> {
        let start = self.locate(offset, len, access)?;
        let pages = (start + len as u64).div_ceil(PAGE_SIZE);
        let address = self.host_address()?;
        // SAFETY: the address is within a page of the pin's, whose start this is.
        let first_page = unsafe { address.byte_sub(address.addr().get() % size(1)) };
        // SAFETY: `locate` has checked that these pages are the pin's, so they are mapped while it lives.
        let words = unsafe { copy::words(NonNull::slice_from_raw_parts(first_page, size(pages))) };
        let start = usize::try_from(start).map_err(|_| Error::invalid("the pin is too long"))?;
        Ok((words, start))
    }
}
