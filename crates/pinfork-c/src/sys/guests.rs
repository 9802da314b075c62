//! The functions that make and end guests.

use alloc::string::String;
use core::ffi::{c_char, c_int, c_void};
use core::ptr;

use super::pointers::{boundary, boxed, free, output, shared};
use crate::{Guest, Sandbox};

/// Makes a guest with an empty address space, for a first process or an `execve`.
///
/// `platform` is whatever your `new_space` needs. On the host, it is the guest's process id.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfork_guest_spawn(
    sandbox: *const Sandbox,
    platform: usize,
    guest: *mut *mut Guest,
    message: *mut c_char,
) -> c_int {
    let body = |_: &mut String| {
        // SAFETY: the embedder's pointers are as the header says.
        let (guest, sandbox) = unsafe { (output(guest, "guest")?, shared(sandbox, "sandbox")?) };
        *guest = boxed(sandbox.spawn(platform)?);
        Ok(0)
    };
    // SAFETY: as above.
    unsafe { boundary(message, body) }
}

/// The guest's `fork`. There is no other way to a guest, so each hears about its own kernel.
///
/// Copying its descriptors is up to you, with `pinfork_file_dup`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfork_guest_fork(
    parent: *const Guest,
    platform: usize,
    child: *mut *mut Guest,
    message: *mut c_char,
) -> c_int {
    let body = |_: &mut String| {
        // SAFETY: the embedder's pointers are as the header says.
        let (child, parent) = unsafe { (output(child, "child")?, shared(parent, "parent")?) };
        *child = boxed(parent.fork(platform)?);
        Ok(0)
    };
    // SAFETY: as above.
    unsafe { boundary(message, body) }
}

/// Returns the space that your `new_space` or `fork` made for it. On the host, that is null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfork_guest_space(guest: *const Guest) -> *mut c_void {
    // SAFETY: the embedder's pointers are as the header says.
    let guest = unsafe { shared(guest, "guest") };
    match guest.ok().and_then(Guest::of_own_kernel) {
        Some(guest) => guest.space().handle(),
        None => ptr::null_mut(),
    }
}

/// Frees a guest and ends its address space, unless it is null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfork_guest_free(guest: *mut Guest) {
    // SAFETY: we made it, and the embedder is done with it.
    unsafe { free(guest) }
}
