//! What a sandbox needs from whatever forks its guests.

use std::io;

use pinfork_mm::{Access, Identity};
use pinfork_provider::{Errno, GuestMemory};
use pinfork_uverbs::Pinned;

use crate::{Trial, TrialResult};

/// A sandbox kernel's memory manager: whatever forks the guests, and pins their memory.
///
/// Implement it for a manager of your own. [`Managed`](crate::Managed) is pinfork's manager, and
/// [`Host`](crate::Host) is the kernel that runs this process.
///
/// A manager is sound if it keeps two rules, which the experiment tests:
///
/// - A private page that is pinned is never shared. So `pin` first gives the process its own copy,
///   even to read, and `fork` gives the child a copy at once, or fails.
/// - No page leaves a pinned frame, unless the guest itself unmaps or discards it.
pub trait Kernel: Sized {
    /// An address space.
    type Space: GuestMemory;
    /// What you supply for each new address space, such as its page tables. It may be `()`.
    type Platform;

    /// Makes an empty address space, for [`Sandbox::spawn`](crate::Sandbox::spawn).
    fn new_space(&self, platform: Self::Platform) -> Result<Self::Space, Errno>;

    /// Copies an address space, for [`Guest::fork`](crate::Guest::fork).
    fn fork(&self, parent: &Self::Space, platform: Self::Platform) -> Result<Self::Space, Errno>;

    /// Pins `len` bytes from `address`, and says where they are in this process.
    ///
    /// This is the only pin: a real driver gets the address that it returns, and the experiment
    /// reads and writes there. Until the result is dropped, the guest and that address must show
    /// the same bytes, through any fork.
    ///
    /// The range may be unaligned and may overlap other pins. It is never empty, and never wraps
    /// around. Fail with `EFAULT` unless the guest itself has `access` to all of it.
    #[doc(alias = "ib_umem_get", alias = "pin_user_pages")]
    fn pin(
        &self,
        space: &Self::Space,
        address: u64,
        len: u64,
        access: Access,
    ) -> Result<Pinned, Errno>;

    /// Gives the experiment processes to work on, by one of `trial`'s methods.
    fn experiment(&self, trial: Trial<'_, Self>) -> io::Result<TrialResult>;

    /// Whom evidence names. Only the kernels of this crate have a name before their sandbox does.
    #[doc(hidden)]
    fn identity(&self, _: Sealed) -> Identity {
        Identity::unique()
    }
}

/// No other crate can name this, so none can call or replace a method that takes it.
#[derive(Debug)]
#[allow(unreachable_pub, reason = "it appears in a public trait")]
pub struct Sealed;
