//! Guest memory at an address of this process.

use std::fmt;
use std::ptr::NonNull;

use pinfork_mm::Access;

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
    pub(crate) fn address_for(&self, len: u64, access: Access) -> Option<u64> {
        let allowed = access == self.access || access == Access::ReadOnly;
        (allowed && len <= self.len as u64).then_some(self.address as u64)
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
