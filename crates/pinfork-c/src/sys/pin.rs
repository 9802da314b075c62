//! A pin that a kernel written in C has given.

use core::ffi::c_void;
use core::ptr::NonNull;

use pinfork_mm::Access;
#[cfg(not(feature = "std"))]
use pinfork_provider::Errno;

use super::callbacks::Callbacks;

/// Pinned bytes at an address of this process. Dropping it releases them.
pub(crate) struct Pin {
    kernel: Callbacks,
    handle: *mut c_void,
    bytes: NonNull<[u8]>,
    access: Access,
}

// SAFETY: any thread may release a pin, and its bytes belong to no thread.
unsafe impl Send for Pin {}

impl Pin {
    /// # Safety
    ///
    /// `handle` is a pin of `kernel`'s, which keeps `bytes` mapped for `access`.
    pub(super) unsafe fn new(
        kernel: Callbacks,
        handle: *mut c_void,
        bytes: NonNull<[u8]>,
        access: Access,
    ) -> Self {
        Self {
            kernel,
            handle,
            bytes,
            access,
        }
    }
}

#[cfg(feature = "std")]
impl From<Pin> for pinfork_sandbox::Pinned {
    fn from(pin: Pin) -> Self {
        // SAFETY: the bytes stay mapped until `pin` is dropped, and we form no reference to them.
        unsafe { Self::new(pin.bytes, pin.access, pin) }
    }
}

#[cfg(not(feature = "std"))]
impl Pin {
    /// Reads as a device does, from `offset` bytes after the pin's first.
    pub(crate) fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<(), Errno> {
        let source = self.locate(offset, bytes.len())?;
        // SAFETY: the range is within the pinned bytes, which no reference covers.
        unsafe { source.copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len()) };
        Ok(())
    }

    /// Writes as a device does.
    pub(crate) fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<(), Errno> {
        if self.access != Access::ReadWrite {
            return Err(Errno::EFAULT);
        }
        let target = self.locate(offset, bytes.len())?;
        // SAFETY: as above, and the pin allows writing.
        unsafe { target.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(())
    }

    fn locate(&self, offset: usize, len: usize) -> Result<*mut u8, Errno> {
        match offset.checked_add(len) {
            Some(end) if end <= self.bytes.len() => {
                Ok(self.bytes.cast::<u8>().as_ptr().wrapping_add(offset))
            }
            _ => Err(Errno::EFAULT),
        }
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        // SAFETY: it is this kernel's, and this is its last use.
        unsafe { self.kernel.unpin(self.handle) }
    }
}
