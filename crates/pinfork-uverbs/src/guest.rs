//! What the proxy needs from the sandbox kernel.

use std::os::fd::OwnedFd;

use pinfork_mm::Access;
use pinfork_provider::{Errno, GuestMemory};

use crate::{EventFile, Pinned};

/// The calling process's memory, which can also be pinned for a device.
///
/// With the feature `manager`, pinfork's `AddressSpace` is one.
pub trait PinMemory: GuestMemory {
    /// Pins `len` bytes from `address`, which may be unaligned. `len` is never 0, and the range
    /// never wraps around.
    ///
    /// Until the pin is dropped, the guest and the device must see the same bytes, through any
    /// fork: [`pinfork_mm::confirm`] tests that. Fail with `EFAULT` unless the guest itself has
    /// `access` to the whole range. The proxy never lets a device write under a read-only pin.
    #[doc(alias = "ib_umem_get")]
    fn pin(&self, address: u64, len: u64, access: Access) -> Result<Pinned, Errno>;
}

/// The calling process's identity and descriptors.
pub trait Caller {
    /// A number that its threads share, and that differs after a fork or a change of credentials.
    /// Linux takes a `write` only from whoever opened the device.
    #[doc(alias = "ib_safe_file_access")]
    fn id(&self) -> u64;

    /// Gives `file` the lowest free descriptor, with close-on-exec set.
    fn install(&mut self, file: EventFile) -> Result<i32, Errno>;

    /// The event file behind `descriptor`, if that is open and is one.
    fn event_file(&self, descriptor: i32) -> Option<EventFile>;

    /// A copy of the host's descriptor behind `descriptor`, if the guest may register it as a
    /// dma-buf. Linux checks that it is one.
    ///
    /// The default is for a kernel whose guests have none. On `None` the guest hears what the
    /// driver says of a closed descriptor, which is how NCCL probes for support.
    fn dma_buf(&self, descriptor: i32) -> Option<OwnedFd> {
        let _ = descriptor;
        None
    }

    /// Takes back what [`install`](Self::install) gave, when the guest could not be told of it.
    fn close(&mut self, descriptor: i32);
}
