//! Forking, and the GPU's side of a buffer.

#![allow(unsafe_code)]

use std::panic::{self, AssertUnwindSafe};

/// Runs `child` in a forked child, and returns whether that exited with 0.
pub(crate) fn passes_in_child(child: impl FnOnce()) -> bool {
    // SAFETY: glibc keeps its allocator usable in the child, which ends in `_exit`.
    let pid = unsafe { libc::fork() };
    if pid == 0 {
        let failed = panic::catch_unwind(AssertUnwindSafe(child)).is_err();
        // SAFETY: it ends the child.
        unsafe { libc::_exit(failed.into()) };
    }
    let mut status = -1;
    // SAFETY: `status` is valid for writing.
    unsafe { libc::waitpid(pid, &mut status, 0) };
    status == 0
}

/// Has the GPU copy bytes from one of its addresses to another.
pub(crate) fn gpu_copy(to: u64, from: u64, len: usize) {
    // SAFETY: these are the functions' types, and the stand-in checks the addresses.
    unsafe {
        let cuda = libloading::Library::new("libcuda.so.1").unwrap();
        let context = |name: &str| cuda.get::<extern "C" fn(usize) -> u32>(name).unwrap()(0);
        let copy = cuda.get::<extern "C" fn(u64, u64, usize) -> u32>("cuMemcpyDtoD_v2");
        context("cuCtxPushCurrent_v2");
        assert_eq!(copy.unwrap()(to, from, len), 0);
        context("cuCtxPopCurrent_v2");
    }
}
