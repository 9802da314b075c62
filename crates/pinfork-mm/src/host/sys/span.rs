//! Bytes that a device may write at any time, and so never lie behind a plain Rust reference.

use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::{fmt, io, slice};

use rustix::mm::{mlock, munlock};

/// A mapping in this process that may be handed to a device.
///
/// # Safety
///
/// `memory` always returns the same bytes. They stay mapped, readable and writable until `self` is
/// dropped, and no Rust reference but an atomic one covers them.
pub unsafe trait Mapped: Send + Sync + 'static {
    /// Its bytes.
    fn memory(&self) -> NonNull<[u8]>;
}

/// Memory to be pinned. It is never empty, and stays mapped while this or a clone lives.
///
/// A guest or a device may write it at any time, so do not form a reference over it.
#[derive(Clone)]
pub struct Span {
    mapping: Arc<dyn Mapped>,
    range: Range<usize>,
}

impl Span {
    /// The bytes `range` of `mapping`, or `EINVAL` if they are none or lie outside it.
    pub fn new(mapping: Arc<dyn Mapped>, range: Range<usize>) -> io::Result<Self> {
        if range.is_empty() || range.end > mapping.memory().len() {
            return Err(io::Error::from_raw_os_error(libc::EINVAL));
        }
        Ok(Self { mapping, range })
    }

    /// Its first byte, which need not be the first of a page.
    pub fn as_ptr(&self) -> *mut u8 {
        (self.mapping.memory().as_ptr().cast::<u8>()).wrapping_add(self.range.start)
    }

    /// Its length in bytes.
    #[allow(clippy::len_without_is_empty, reason = "it never is")]
    pub fn len(&self) -> usize {
        self.range.len()
    }

    /// `EFAULT` unless the span has `len` bytes at `offset`.
    pub(in crate::host) fn check(&self, offset: usize, len: usize) -> io::Result<()> {
        match offset.checked_add(len) {
            Some(end) if end <= self.len() => Ok(()),
            _ => Err(io::Error::from_raw_os_error(libc::EFAULT)),
        }
    }

    pub(in crate::host) fn chunks(&self, limit: usize) -> impl Iterator<Item = Self> {
        self.range.clone().step_by(limit).map(move |start| Self {
            mapping: self.mapping.clone(),
            range: start..self.range.end.min(start + limit),
        })
    }

    pub(super) fn iovec(&self) -> libc::iovec {
        libc::iovec {
            iov_base: self.as_ptr().cast(),
            iov_len: self.len(),
        }
    }

    /// The `len` bytes at `offset`, for a CPU that may race with a guest's.
    pub(in crate::host) fn atomic(&self, offset: usize, len: usize) -> io::Result<&[AtomicU8]> {
        self.check(offset, len)?;
        // SAFETY: the bytes are in bounds and writable, and others may change atomic ones.
        Ok(unsafe { slice::from_raw_parts(self.as_ptr().wrapping_add(offset).cast(), len) })
    }

    /// Loads with the CPU, from the experiment's own memory, which nothing else is writing.
    pub(in crate::host) fn load(&self, offset: usize, bytes: &mut [u8]) -> io::Result<()> {
        self.check(offset, bytes.len())?;
        let from = self.as_ptr().wrapping_add(offset);
        // SAFETY: the source is in bounds and readable, and no reference such as `bytes` covers it.
        unsafe { ptr::copy_nonoverlapping(from, bytes.as_mut_ptr(), bytes.len()) };
        Ok(())
    }

    /// Stores with the CPU, likewise.
    pub(in crate::host) fn store(&self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        self.check(offset, bytes.len())?;
        let to = self.as_ptr().wrapping_add(offset);
        // SAFETY: the target is in bounds and writable, and no reference such as `bytes` covers it.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), to, bytes.len()) };
        Ok(())
    }

    pub(in crate::host) fn lock(&self) -> io::Result<()> {
        // SAFETY: locking changes no byte.
        Ok(unsafe { mlock(self.as_ptr().cast(), self.len()) }?)
    }

    pub(in crate::host) fn unlock(&self) {
        // SAFETY: unlocking changes no byte. It fails only for memory that is not mapped.
        let _ = unsafe { munlock(self.as_ptr().cast(), self.len()) };
    }
}

impl fmt::Debug for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Span({:p}, {} bytes)", self.as_ptr(), self.len())
    }
}
