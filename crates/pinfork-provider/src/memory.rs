//! How a system call reaches the memory of the guest that made it.

use crate::Errno;

/// The memory of the process that makes a call, at the addresses that it uses.
///
/// Addresses and lengths are the guest's, unchecked. A range may be unaligned, cross pages, run
/// into a hole or wrap around, and another thread of the guest may be changing it.
pub trait GuestMemory {
    /// Fills all of `bytes` from `address`, or fails with [`Errno::EFAULT`].
    #[doc(alias = "copy_from_user")]
    fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), Errno>;

    /// Stores all of `bytes` at `address`, or fails with [`Errno::EFAULT`], perhaps having stored
    /// some.
    ///
    /// It must act as the guest's own store would: fail on a read-only page, and break
    /// copy-on-write.
    #[doc(alias = "copy_to_user")]
    fn write(&self, address: u64, bytes: &[u8]) -> Result<(), Errno>;
}

#[cfg(feature = "manager")]
mod manager {
    use pinfork_mm::manager::{Address, AddressSpace};

    use super::{Errno, GuestMemory};

    impl GuestMemory for AddressSpace {
        fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), Errno> {
            Ok(self.read(Address::new(address), bytes)?)
        }

        fn write(&self, address: u64, bytes: &[u8]) -> Result<(), Errno> {
            Ok(self.write(Address::new(address), bytes)?)
        }
    }
}

#[cfg(feature = "vm-memory")]
pub use self::vm::VmMemory;

#[cfg(feature = "vm-memory")]
mod vm {
    use vm_memory::{Bytes, GuestAddress};

    use super::{Errno, GuestMemory};

    /// Any guest memory of rust-vmm's `vm-memory` 0.18, as a [`GuestMemory`].
    ///
    /// A call's pointers are taken for that memory's addresses. So it suits a guest whose
    /// addresses are physical, or a memory that translates them.
    #[derive(Clone, Copy, Debug)]
    pub struct VmMemory<'a, M: ?Sized>(&'a M);

    impl<'a, M: ?Sized> VmMemory<'a, M> {
        /// Borrows `memory` for some calls.
        pub fn new(memory: &'a M) -> Self {
            Self(memory)
        }
    }

    impl<M: vm_memory::GuestMemory + ?Sized> GuestMemory for VmMemory<'_, M> {
        fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), Errno> {
            (self.0.read_slice(bytes, GuestAddress(address))).map_err(|_| Errno::EFAULT)
        }

        fn write(&self, address: u64, bytes: &[u8]) -> Result<(), Errno> {
            (self.0.write_slice(bytes, GuestAddress(address))).map_err(|_| Errno::EFAULT)
        }
    }
}
