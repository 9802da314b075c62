//! How frames and device memory get into the page tables that a guest runs on.

use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;

use super::{Address, Protection};

/// The page tables or host mappings of one address space.
///
/// They are a cache. They start empty, [`AddressSpace::fault`](super::AddressSpace::fault) fills
/// them, and when a method here fails, as the host's do at `vm.max_map_count`, the manager
/// empties them and carries on. Ranges are whole pages.
///
/// When a method returns, no CPU may still have the access that it took away. Methods are called
/// with the address space's lock held, on whichever thread is changing the memory, so they must not
/// use or drop anything of that manager's. Two platforms can be called at the same time.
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

    /// This platform, if it can show device memory. By default it cannot, and
    /// [`AddressSpace::map_device`](super::AddressSpace::map_device) fails with `ENODEV`.
    fn devices(&mut self) -> Option<&mut dyn DevicePlatform> {
        None
    }
}

/// What a [`Platform`] needs in order to show a driver's memory, such as a queue.
///
/// A driver may let a queue be mapped only once, so these mappings are no cache. The manager
/// changes them with [`Platform::protect`] and [`Platform::unmap`], and calls [`Platform::clear`]
/// only at exit while there are any. If a change fails with `ENOMEM`, it removes the frames and
/// tries once more. After that the guest gets the errno, so a call that fails must change nothing.
pub trait DevicePlatform {
    /// Maps a driver's memory where nothing is mapped. On a host, this is `MAP_SHARED | MAP_FIXED`.
    fn map_device(&mut self, mapping: &DeviceMapping<'_>) -> io::Result<()>;

    /// Moves all or part of one device mapping to where nothing is mapped.
    #[doc(alias = "mremap")]
    fn move_device(&mut self, from: Range<Address>, to: Address) -> io::Result<()>;

    /// Makes this, the platform of a new child, show `mappings` as its parent's does, and nothing
    /// else. They are in order of address, and there may be none. An error fails the fork.
    ///
    /// A host process gets them only by being a host fork of the parent's. It then unmaps the rest.
    fn inherit(&mut self, mappings: &[DeviceMapping<'_>]) -> io::Result<()>;

    /// Removes whatever is in `range`, which reaches from one device mapping, or from an end of the
    /// guest's addresses, to the next. This cannot fail: if it does, kill the guest before returning.
    fn clear_range(&mut self, range: Range<Address>);

    /// Reads a readable device mapping for a system call. On an error, which is the default, the
    /// guest gets `EFAULT`.
    fn read_device(&mut self, address: Address, bytes: &mut [u8]) -> io::Result<()> {
        let _ = (address, bytes);
        Err(io::ErrorKind::Unsupported.into())
    }

    /// As [`read_device`](Self::read_device), to write.
    fn write_device(&mut self, address: Address, bytes: &[u8]) -> io::Result<()> {
        let _ = (address, bytes);
        Err(io::ErrorKind::Unsupported.into())
    }
}

/// A range of a guest's addresses that shows a driver's memory.
#[derive(Clone, Debug)]
pub struct DeviceMapping<'a> {
    pub(super) range: Range<Address>,
    pub(super) file: BorrowedFd<'a>,
    pub(super) offset: u64,
    pub(super) protection: Protection,
}

impl<'a> DeviceMapping<'a> {
    /// Where it is, in whole pages.
    pub fn range(&self) -> Range<Address> {
        self.range.clone()
    }

    /// The driver's file on the host.
    pub fn file(&self) -> BorrowedFd<'a> {
        self.file
    }

    /// The offset of its first byte in that file.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// What the CPU may do to it.
    pub fn protection(&self) -> Protection {
        self.protection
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

    fn protect(&mut self, _: Range<Address>, _: Protection) -> io::Result<()> {
        Ok(())
    }

    fn devices(&mut self) -> Option<&mut dyn DevicePlatform> {
        Some(self)
    }
}

impl DevicePlatform for () {
    fn map_device(&mut self, _: &DeviceMapping<'_>) -> io::Result<()> {
        Ok(())
    }

    fn move_device(&mut self, _: Range<Address>, _: Address) -> io::Result<()> {
        Ok(())
    }

    fn inherit(&mut self, _: &[DeviceMapping<'_>]) -> io::Result<()> {
        Ok(())
    }

    fn clear_range(&mut self, _: Range<Address>) {}
}
