//! A pin's frames as memory that a host pin can hold.

use std::ptr::NonNull;

use crate::host::Mapped;
use crate::manager::error::Result;
use crate::manager::{Error, Pin};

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
