//! What the experiment loads and stores with.

use std::io;

use super::{Address, AddressSpace, Platform};

/// What runs one address space's loads and stores for [`Manager::subject`](super::Manager::subject).
///
/// They must go through the [`Platform`] as a guest's do, and call [`AddressSpace::fault`] only
/// when it denies them.
pub trait Cpu {
    /// The page tables that it runs on.
    type Platform: Platform;

    /// Hands over its page tables. It is asked once, and they are empty then.
    fn platform(&self) -> Self::Platform;

    /// Loads bytes, which may be unaligned and may span pages.
    fn load(&mut self, space: &AddressSpace, address: Address, bytes: &mut [u8]) -> io::Result<()>;

    /// Stores bytes, which may be unaligned and may span pages.
    fn store(&mut self, space: &AddressSpace, address: Address, bytes: &[u8]) -> io::Result<()>;
}
