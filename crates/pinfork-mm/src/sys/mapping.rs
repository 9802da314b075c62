//! A range of this process's address space.

use std::io;
use std::ops::Range;
#[cfg(feature = "manager")]
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// Mapped pages, unmapped on drop. No Rust reference to plain bytes is ever formed over them.
///
/// Ranges are in bytes from its start. One that lies outside it is a panic.
#[derive(Debug)]
pub(crate) struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: a mapping belongs to the process, and this type only hands out raw pointers into it.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Readable and writable zeros. `flags` has `PRIVATE` or `SHARED`.
    pub(crate) fn anonymous(len: usize, flags: MapFlags) -> io::Result<Self> {
        Self::new(len, READ_WRITE, flags)
    }

    /// Takes addresses, with nothing accessible at them yet.
    #[cfg(feature = "manager")]
    pub(crate) fn reserve(len: usize) -> io::Result<Self> {
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        Self::new(len, ProtFlags::empty(), flags)
    }

    fn new(len: usize, protection: ProtFlags, flags: MapFlags) -> io::Result<Self> {
        // SAFETY: without MAP_FIXED the kernel picks addresses that nothing uses.
        let start = unsafe {
            mm::mmap_anonymous(ptr::null_mut(), len, protection, flags - MapFlags::FIXED)
        }?;
        let start = NonNull::new(start.cast()).ok_or(io::ErrorKind::AddrNotAvailable)?;
        Ok(Self { start, len })
    }

    /// Unmaps all but `len` bytes from the first address that is a multiple of `alignment`.
    pub(crate) fn aligned(mut self, alignment: usize, len: usize) -> Self {
        let mut aligned = self.split_off(self.start.align_offset(alignment));
        drop(aligned.split_off(len));
        aligned
    }

    /// Keeps the first `len` bytes, and returns the rest.
    fn split_off(&mut self, len: usize) -> Self {
        let rest = self.part(len..self.len);
        self.len = len;
        Self {
            start: rest.cast(),
            len: rest.len(),
        }
    }

    /// All of its bytes.
    pub(crate) fn whole(&self) -> NonNull<[u8]> {
        self.part(0..self.len)
    }

    pub(crate) fn part(&self, range: Range<usize>) -> NonNull<[u8]> {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the offset was just checked.
        NonNull::slice_from_raw_parts(unsafe { self.start.add(range.start) }, range.len())
    }

    /// Replaces `range` with `file` from byte `offset`, shared and writable.
    #[cfg(feature = "manager")]
    pub(crate) fn overlay(
        &self,
        range: Range<usize>,
        file: BorrowedFd<'_>,
        offset: u64,
    ) -> io::Result<()> {
        let (part, flags) = (self.part(range), MapFlags::SHARED | MapFlags::FIXED);
        let at = part.as_ptr().cast();
        // SAFETY: the range is ours, and is readable and writable afterwards.
        unsafe { mm::mmap(at, part.len(), READ_WRITE, flags, file, offset) }?;
        Ok(())
    }

    /// Gives advice about the whole mapping.
    pub(crate) fn advise(&self, advice: Advice) -> io::Result<()> {
        self.advise_part(0..self.len, advice)
    }

    pub(crate) fn advise_part(&self, range: Range<usize>, advice: Advice) -> io::Result<()> {
        let part = self.part(range);
        // SAFETY: the range is ours, and no advice unmaps it in this process.
        Ok(unsafe { mm::madvise(part.as_ptr().cast(), part.len(), advice) }?)
    }

    /// Gives up the range without unmapping it. In a forked child, a mapping that was marked
    /// MADV_DONTFORK is already gone, and something else may be there by now.
    #[cfg(feature = "manager")]
    pub(crate) fn abandon(&mut self) {
        self.len = 0;
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.len > 0 {
            // SAFETY: the range is ours, and whatever uses it keeps `self` alive.
            let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) };
        }
    }
}
