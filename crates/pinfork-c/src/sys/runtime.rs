//! What stands in for std: the embedder's allocator, its clock, and its way to stop.

use core::alloc::{GlobalAlloc, Layout};
use core::ffi::c_void;
use core::panic::PanicInfo;
use core::time::Duration;

unsafe extern "C" {
    /// Yours to define, without std: returns so many bytes at a multiple of `alignment`, or null.
    fn pinfork_allocate(size: usize, alignment: usize) -> *mut c_void;
    /// Yours to define, without std: frees them, given the same size and alignment.
    fn pinfork_free(pointer: *mut c_void, size: usize, alignment: usize);
    /// Yours to define, without std: a clock that never goes back, for a guest's timeouts.
    fn pinfork_now_ns() -> u64;
    /// Yours to define, without std: never returns. Memory ran out, or pinfork has a bug.
    fn pinfork_abort() -> !;
}

/// The time since some fixed moment.
pub(crate) fn now() -> Duration {
    // SAFETY: it takes nothing.
    Duration::from_nanos(unsafe { pinfork_now_ns() })
}

struct Imported;

#[global_allocator]
static ALLOCATOR: Imported = Imported;

// SAFETY: the header asks of the two functions what this trait does.
unsafe impl GlobalAlloc for Imported {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: it takes any size and alignment.
        unsafe { pinfork_allocate(layout.size(), layout.align()) }.cast()
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller promises that `pointer` came from `alloc` with this layout.
        unsafe { pinfork_free(pointer.cast(), layout.size(), layout.align()) }
    }
}

#[panic_handler]
fn panic(_: &PanicInfo<'_>) -> ! {
    // SAFETY: it takes nothing, and does not return.
    unsafe { pinfork_abort() }
}
