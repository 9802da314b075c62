//! Anonymous mappings of our own.

use std::io;
use std::ptr::{self, NonNull};

use libc::{MAP_ANONYMOUS, MAP_PRIVATE, c_int};

use super::span::Mapped;
use super::{check, page_size};

/// Readable and writable anonymous memory, unmapped on drop.
#[derive(Debug)]
pub(in crate::host) struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: it owns its memory, which is reached only through raw pointers.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

// SAFETY: it is mapped for reading and writing until `drop`, and hands out no reference.
unsafe impl Mapped for Mapping {
    fn memory(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.start, self.len)
    }
}

impl Mapping {
    /// Private memory in ordinary pages.
    pub(in crate::host) fn private(len: usize) -> io::Result<Self> {
        let mapping = Self::new(len, MAP_PRIVATE)?;
        // io_uring would charge a huge page whole. A kernel that refuses the advice has none.
        let _ = mapping.advise(libc::MADV_NOHUGEPAGE);
        Ok(mapping)
    }

    /// Memory that forked children share.
    pub(super) fn shared(len: usize) -> io::Result<Self> {
        Self::new(len, libc::MAP_SHARED)
    }

    /// A page that reads as zeros in a forked child.
    pub(super) fn wiped_on_fork() -> io::Result<Self> {
        let mapping = Self::new(page_size(), MAP_PRIVATE)?;
        mapping.advise(libc::MADV_WIPEONFORK)?;
        Ok(mapping)
    }

    /// One transparent huge page of `len` bytes, or an error if the kernel gave ordinary ones.
    pub(in crate::host) fn transparent_huge(len: usize) -> io::Result<Self> {
        let mut mapping = Self::new(2 * len, MAP_PRIVATE)?;
        mapping.shrink_to(mapping.start.align_offset(len), len);
        mapping.advise(libc::MADV_HUGEPAGE)?;
        mapping.touch()?;
        let mut resident = vec![0; len / page_size()];
        // SAFETY: `resident` has a byte for each page.
        check(unsafe { libc::mincore(mapping.as_ptr().cast(), len, resident.as_mut_ptr()) })?;
        match resident.iter().all(|page| page & 1 == 1) {
            true => Ok(mapping),
            false => Err(io::Error::other("the kernel gave no huge page")),
        }
    }

    /// One hugetlb page of `len` bytes.
    pub(in crate::host) fn hugetlb(len: usize) -> io::Result<Self> {
        let size = len.trailing_zeros().cast_signed() << libc::MAP_HUGE_SHIFT;
        let mapping = Self::new(len, MAP_PRIVATE | libc::MAP_HUGETLB | size)?;
        mapping.touch()?;
        Ok(mapping)
    }

    fn new(len: usize, flags: c_int) -> io::Result<Self> {
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start = unsafe { map(ptr::null_mut(), len, flags) }?;
        Ok(Self { start, len })
    }

    pub(in crate::host) fn as_ptr(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    /// Undoes `MADV_DONTFORK`.
    pub(in crate::host) fn let_children_inherit(&self) -> io::Result<()> {
        self.advise(libc::MADV_DOFORK)
    }

    /// Puts new, zeroed, private pages at the same address.
    pub(in crate::host) fn replace_pages(&self) -> io::Result<()> {
        // SAFETY: the range is ours, stays readable and writable, and lies behind no reference.
        unsafe { map(self.as_ptr(), self.len, MAP_PRIVATE | libc::MAP_FIXED) }.map(drop)
    }

    fn advise(&self, advice: c_int) -> io::Result<()> {
        // SAFETY: the range is ours, and no advice given in this file unmaps it here.
        check(unsafe { libc::madvise(self.as_ptr().cast(), self.len, advice) }).map(drop)
    }

    /// Has the kernel store to the first bytes. Where a cgroup allows no hugetlb page, that is
    /// `EFAULT`, while a store of our own would be `SIGBUS`.
    fn touch(&self) -> io::Result<()> {
        // SAFETY: the mapping is larger than a `utsname`.
        check(unsafe { libc::uname(self.as_ptr().cast()) }).map(drop)
    }

    /// Unmaps all but `len` bytes at `offset`.
    fn shrink_to(&mut self, offset: usize, len: usize) {
        let at = |offset| self.start.map_addr(|start| start.saturating_add(offset));
        let part = |start, len| Self { start, len };
        let (head, tail) = (
            part(at(0), offset),
            part(at(offset + len), self.len - offset - len),
        );
        (self.start, self.len) = (at(offset), len);
        drop((head, tail));
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.len > 0 {
            // SAFETY: the range is ours, and whatever uses it keeps `self` alive.
            unsafe { libc::munmap(self.as_ptr().cast(), self.len) };
        }
    }
}

/// # Safety
///
/// With `MAP_FIXED`, the range must be the caller's to replace.
unsafe fn map(address: *mut u8, len: usize, flags: c_int) -> io::Result<NonNull<u8>> {
    let protection = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: the caller vouches for a fixed address.
    let start = unsafe {
        libc::mmap(
            address.cast(),
            len,
            protection,
            flags | MAP_ANONYMOUS,
            -1,
            0,
        )
    };
    NonNull::new(start.cast())
        .filter(|_| start != libc::MAP_FAILED)
        .ok_or_else(io::Error::last_os_error)
}
