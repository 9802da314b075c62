//! What a kernel brings of its own: an allocator, a panic handler and an entry point.

#![allow(unsafe_code)]

use core::alloc::{GlobalAlloc, Layout};
use core::ffi::{c_int, c_void};

unsafe extern "C" {
    safe fn abort() -> !;
    safe fn aligned_alloc(alignment: usize, size: usize) -> *mut c_void;
    fn free(pointer: *mut c_void);
}

struct Malloc;

#[global_allocator]
static ALLOCATOR: Malloc = Malloc;

// SAFETY: `aligned_alloc` returns null or a fresh block of that size and alignment.
unsafe impl GlobalAlloc for Malloc {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        aligned_alloc(layout.align(), layout.pad_to_align().size()).cast()
    }

    unsafe fn dealloc(&self, pointer: *mut u8, _: Layout) {
        // SAFETY: the caller promises that `pointer` came from `alloc`.
        unsafe { free(pointer.cast()) }
    }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    abort()
}

/// The precompiled `alloc` of a hosted target names this, though nothing here unwinds.
// SAFETY: without std, nothing else defines this symbol.
#[unsafe(no_mangle)]
extern "C" fn rust_eh_personality() -> ! {
    abort()
}

// SAFETY: the C runtime is linked with this library alone, so this is the only `main`.
#[unsafe(no_mangle)]
extern "C" fn main() -> c_int {
    c_int::from(crate::answer_follows_evidence() != Some(true))
}
