//! One page of another kernel's memory file, mapped here so that the host can pin it.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ptr::{self, NonNull};

use pinfork_mm::host::Mapped;
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

pub(crate) const PAGE: usize = 4096;

pub(crate) struct Frame(NonNull<u8>);

// SAFETY: it only hands out a raw pointer.
unsafe impl Send for Frame {}
// SAFETY: as above.
unsafe impl Sync for Frame {}

// SAFETY: it is mapped for reading and writing until `drop`, and hands out no reference.
unsafe impl Mapped for Frame {
    fn memory(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.0, PAGE)
    }
}

impl Frame {
    pub(crate) fn at(file: &File, offset: u64) -> io::Result<Self> {
        let (protection, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED);
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start = unsafe { mmap(ptr::null_mut(), PAGE, protection, flags, file, offset) }?;
        Ok(Self(NonNull::new(start.cast()).unwrap()))
    }
}

impl Drop for Frame {
    fn drop(&mut self) {
        // SAFETY: the page is ours, and a pin on it keeps `self` alive.
        unsafe { munmap(self.0.as_ptr().cast(), PAGE) }.unwrap();
    }
}
