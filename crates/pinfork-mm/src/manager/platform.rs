//! How frames get into the page tables that a guest runs on.

use std::io;
use std::ops::Range;

use super::{Address, Protection};

/// The page tables or host mappings of one address space.
///
/// They are a cache. They start empty, [`AddressSpace::fault`](super::AddressSpace::fault) fills
/// them, and when a method here fails, as the host's do at `vm.max_map_count`, the manager
/// empties them and carries on. Ranges are whole pages.
///
/// When a method returns, no CPU may still have the access that it took away. Methods are called
/// with the manager's lock held, on whichever thread is changing the memory, so they must not use
/// or drop anything of that manager's.
///
/// `()` is the platform of an address space that no CPU runs on.
pub trait Platform: Send + 'static {
    /// Shows the frames at byte `offset` of [`Manager::frames`](super::Manager::frames) at `range`,
    /// in place of whatever is there. With host mappings, this is `MAP_SHARED | MAP_FIXED`.
    fn map(&mut self, range: Range<Address>, offset: u64, protection: Protection)
    -> io::Result<()>;

    /// Removes `range`, all of which is mapped.
    fn unmap(&mut self, range: Range<Address>) -> io::Result<()>;

    /// Removes every mapping. This cannot fail: if it does, kill the guest before returning.
    fn clear(&mut self);

    /// Changes the protection of `range`, all of which is mapped.
    ///
    /// On an error, which is the default, the manager unmaps the range instead. That is correct,
    /// but makes fork slower and costs the parent more faults after it.
    fn protect(&mut self, range: Range<Address>, protection: Protection) -> io::Result<()> {
        let _ = (range, protection);
        Err(io::ErrorKind::Unsupported.into())
    }
}

impl Platform for () {
    fn map(&mut self, _: Range<Address>, _: u64, _: Protection) -> io::Result<()> {
        Ok(())
    }

    fn unmap(&mut self, _: Range<Address>) -> io::Result<()> {
        Ok(())
    }

    fn clear(&mut self) {}
}
