//! The mock's pointers and descriptors.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};

use pinfork_mm::Access;
use pinfork_provider::Errno;
use pinfork_uverbs::{Host, Pinned};

use crate::card::CardFile;

// SAFETY: it follows only the pointers that Linux would, makes each descriptor anew, and touches
// registered memory only while the region is in its table.
unsafe impl Host for CardFile {
    unsafe fn ioctl(&self, request: &mut [u8]) -> Result<(), Errno> {
        self.serve(request)
    }
}

/// The mock guest's addresses are past those of any process, so one that got through shows here.
fn host_pointer(address: u64) -> *mut u8 {
    assert!(
        (4096..1 << 57).contains(&address),
        "the driver got the pointer {address:#x}"
    );
    ptr::with_exposed_provenance_mut(address.try_into().unwrap())
}

pub(crate) fn copy_from_user(address: u64, len: usize) -> Vec<u8> {
    // SAFETY: the caller of `Host::ioctl` vouches for it, which is what is being tested.
    unsafe { std::slice::from_raw_parts(host_pointer(address), len) }.to_vec()
}

pub(crate) fn copy_to_user(address: u64, bytes: &[u8]) {
    if !bytes.is_empty() {
        // SAFETY: as above.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), host_pointer(address), bytes.len()) }
    }
}

/// What tells one open socket from another, or `None` if the descriptor is closed.
pub(crate) fn inode(descriptor: i32) -> Option<u64> {
    let mut found = MaybeUninit::uninit();
    // SAFETY: `found` has room for the answer.
    let open = unsafe { libc::fstat(descriptor, found.as_mut_ptr()) } == 0;
    // SAFETY: the call filled it.
    open.then(|| unsafe { found.assume_init() }.st_ino)
}

/// A pin at a made-up host address.
pub(crate) fn pinned(address: u64, len: u64, access: Access, guard: impl Send + 'static) -> Pinned {
    let first = NonNull::new(host_pointer(address)).unwrap();
    let bytes = NonNull::slice_from_raw_parts(first, len.try_into().unwrap());
    // SAFETY: these only go to the mock driver, which nobody has do DMA into them.
    unsafe { Pinned::new(bytes, access, guard) }
}
