//! Guest memory at an address of this process.

use std::fmt;
use std::ptr::{self, NonNull};

use pinfork_mm::Access;
use pinfork_provider::Errno;

/// Pinned guest memory and where it is in this process. Dropping it releases the pin.
///
/// The proxy drops it only once the driver has let go of the memory.
pub struct Pinned {
    address: usize,
    len: usize,
    access: Access,
    _guard: Box<dyn Send>,
}

impl Pinned {
    /// The pinned `bytes`, which `guard` holds until it is dropped. The driver gets their address,
    /// which must lie as far into its page as the guest's does.
    ///
    /// # Safety
    ///
    /// Until `guard` is dropped, `bytes` stay mapped and no Rust reference covers them. A device
    /// may read them at any time, and write them if `access` is [`Access::ReadWrite`].
    pub unsafe fn new(bytes: NonNull<[u8]>, access: Access, guard: impl Send + 'static) -> Self {
        Self {
            address: bytes.as_ptr().expose_provenance(),
            len: bytes.len(),
            access,
            _guard: Box::new(guard),
        }
    }

    /// The address for the driver, if it may have `access` to `len` bytes there. Safe code can
    /// hand over another pin than was asked for.
    pub fn address_for(&self, len: u64, access: Access) -> Option<u64> {
        let allowed = access == self.access || access == Access::ReadOnly;
        (allowed && len <= self.len as u64).then_some(self.address as u64)
    }

    /// Reads as a device does, from `offset` bytes after the pin's first. Past its end, `EFAULT`.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<(), Errno> {
        let source = self.locate(offset, bytes.len(), Access::ReadOnly)?;
        // SAFETY: the range is within the pinned bytes, which are mapped, and which no reference
        // covers, so not `bytes` either.
        unsafe { ptr::copy_nonoverlapping(source, bytes.as_mut_ptr(), bytes.len()) };
        Ok(())
    }

    /// Writes as a device does. Past the pin's end, or if it is read-only, `EFAULT`.
    pub fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<(), Errno> {
        let target = self.locate(offset, bytes.len(), Access::ReadWrite)?;
        // SAFETY: as above, and the pin allows writing.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), target, bytes.len()) };
        Ok(())
    }

    fn locate(&self, offset: usize, len: usize, access: Access) -> Result<*mut u8, Errno> {
        let end = offset.checked_add(len).ok_or(Errno::EFAULT)?;
        self.address_for(end as u64, access).ok_or(Errno::EFAULT)?;
        Ok(ptr::with_exposed_provenance_mut(self.address + offset))
    }
}

impl fmt::Debug for Pinned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Pinned").field("len", &self.len)).finish_non_exhaustive()
    }
}

#[cfg(feature = "manager")]
mod manager {
    use std::ptr::NonNull;

    use pinfork_mm::Access;
    use pinfork_mm::manager::{Address, AddressSpace};
    use pinfork_provider::Errno;

    use super::Pinned;
    use crate::PinMemory;

    impl PinMemory for AddressSpace {
        fn pin(&self, address: u64, len: u64, access: Access) -> Result<Pinned, Errno> {
            let size = usize::try_from(len).or(Err(Errno::EINVAL))?;
            let pin = self.pin(Address::new(address), len, access)?;
            let bytes = NonNull::slice_from_raw_parts(pin.host_address()?, size);
            // SAFETY: a pin's host address is readable and writable for its size until the pin is
            // dropped, and the manager forms no reference over frames.
            Ok(unsafe { Pinned::new(bytes, access, pin) })
        }
    }
}
