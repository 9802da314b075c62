//! A range of this process's address space.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::{self, NonNull};

use super::bytes;
use crate::host::check;
use crate::manager::address::{Pages, count};

/// Mapped pages, unmapped on drop. No Rust reference is ever formed over them.
#[derive(Debug)]
pub(super) struct HostMapping {
    base: NonNull<u8>,
    len: usize,
}

// SAFETY: a mapping belongs to the process, and this type only hands out raw pointers into it.
unsafe impl Send for HostMapping {}
// SAFETY: as above.
unsafe impl Sync for HostMapping {}

impl HostMapping {
    /// Takes addresses, with nothing accessible at them yet.
    pub(super) fn reserve(pages: u64) -> io::Result<Self> {
        let (len, protection) = (bytes(pages)?, libc::PROT_NONE);
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: without MAP_FIXED the kernel picks addresses that nothing uses.
        let base = unsafe { libc::mmap(ptr::null_mut(), len, protection, flags, -1, 0) };
        match NonNull::new(base.cast()) {
            Some(pointer) if base != libc::MAP_FAILED => Ok(Self { base: pointer, len }),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// As [`reserve`](Self::reserve), at an address that is a multiple of `alignment` pages.
    pub(super) fn reserve_aligned(pages: u64, alignment: u64) -> io::Result<Self> {
        let (len, multiple) = (bytes(pages)?, bytes(alignment)?);
        let mut front = Self::reserve(pages + alignment)?;
        let slack = front.base.align_offset(multiple);
        let mut aligned = front.split_off(slack);
        drop((front, aligned.split_off(len)));
        Ok(aligned)
    }

    /// Keeps the first `len` bytes, and returns the rest.
    fn split_off(&mut self, len: usize) -> Self {
        let rest = self
            .len
            .checked_sub(len)
            .expect("a length within the mapping");
        self.len = len;
        // SAFETY: the offset was just checked.
        let base = unsafe { self.base.add(len) };
        Self { base, len: rest }
    }

    /// Replaces `pages` of this mapping with `file` from page `first`.
    pub(super) fn overlay(
        &mut self,
        pages: &Pages,
        file: BorrowedFd<'_>,
        first: u64,
    ) -> io::Result<()> {
        let (at, len) = self.span(pages);
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        let (flags, fd) = (libc::MAP_SHARED | libc::MAP_FIXED, file.as_raw_fd());
        // SAFETY: the range is within this mapping, which no reference covers.
        match unsafe {
            libc::mmap(
                at.as_ptr().cast(),
                len,
                protection,
                flags,
                fd,
                bytes(first)?,
            )
        } {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            _ => Ok(()),
        }
    }

    pub(super) fn advise(&self, pages: &Pages, advice: libc::c_int) -> io::Result<()> {
        let (at, len) = self.span(pages);
        // SAFETY: the range is within this mapping, which no reference covers.
        check(unsafe { libc::madvise(at.as_ptr().cast(), len, advice) }).map(drop)
    }

    /// The address and the size of `pages`, which must be within the mapping.
    pub(super) fn span(&self, pages: &Pages) -> (NonNull<u8>, usize) {
        let size = |pages| bytes::<usize>(pages).unwrap_or(usize::MAX);
        assert!(pages.start <= pages.end && size(pages.end) <= self.len);
        // SAFETY: the offset was just checked.
        (
            unsafe { self.base.add(size(pages.start)) },
            size(count(pages)),
        )
    }

    /// Gives up the range without unmapping it. In a forked child, a mapping that was marked
    /// MADV_DONTFORK is already gone, and something else may be there by now.
    pub(super) fn abandon(&mut self) {
        self.len = 0;
    }
}

impl Drop for HostMapping {
    fn drop(&mut self) {
        if self.len > 0 {
            // SAFETY: the range is ours, and nothing uses it after this.
            unsafe { libc::munmap(self.base.as_ptr().cast(), self.len) };
        }
    }
}
