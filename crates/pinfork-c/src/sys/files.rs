//! The functions on an open file, for the calls that all of a kernel's files take alike.

use alloc::string::String;
use alloc::sync::Arc;
use core::ffi::{c_char, c_int};
use core::ptr;

use super::paths::Node;
use super::pointers::{boundary, boxed, check, free, output, shared};
use crate::{File, Mapping, backend};

/// Adds a reference, for `dup`, `fork` or SCM_RIGHTS, and returns `file`. It may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfork_file_dup(file: *mut File) -> *mut File {
    if !file.is_null() {
        // SAFETY: it came from `Arc::into_raw`, and the embedder holds a reference.
        unsafe { Arc::increment_strong_count(file) };
    }
    file
}

/// Drops a reference, unless `file` is null. That can call `unpin`, so hold no lock that it takes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfork_file_close(file: *mut File) {
    let body = |_: &mut String| {
        if !file.is_null() {
            // SAFETY: it came from `Arc::into_raw`, and the embedder gives up its reference.
            drop(unsafe { Arc::from_raw(file) });
        }
        Ok(0)
    };
    // SAFETY: there is no message.
    unsafe { boundary(ptr::null_mut(), body) };
}

/// Returns the `revents` that the guest's `poll` finds at this moment, if it asks for everything.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfork_file_poll(file: *const File, message: *mut c_char) -> c_int {
    let body = |_: &mut String| {
        // SAFETY: the embedder's pointers are as the header says.
        let file = unsafe { shared(file, "file") }?;
        Ok(backend::poll(&file.0)?.into())
    };
    // SAFETY: as above.
    unsafe { boundary(message, body) }
}

/// Returns a host descriptor to sleep on, which is always the same and is the file's to close.
///
/// It polls as readable while the file has input or an error, and when it may have. After a wake,
/// make the waiting call again, or ask `pinfork_file_poll`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfork_file_readiness(file: *const File, message: *mut c_char) -> c_int {
    let body = |_: &mut String| {
        // SAFETY: the embedder's pointers are as the header says.
        let file = unsafe { shared(file, "file") }?;
        backend::readiness(&file.0)
    };
    // SAFETY: as above.
    unsafe { boundary(message, body) }
}

/// Fills in `node` for the guest's `fstat`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfork_file_stat(
    file: *const File,
    node: *mut Node,
    message: *mut c_char,
) -> c_int {
    let body = |_: &mut String| {
        // SAFETY: the embedder's pointers are as the header says.
        let File(file) = unsafe { shared(file, "file") }?;
        check(node, "node")?;
        let found = match file.node() {
            Some(device) => Node::of_device(device),
            None => Node {
                mode: file.mode(),
                ..Node::default()
            },
        };
        // SAFETY: as above.
        unsafe { node.write(found) };
        Ok(0)
    };
    // SAFETY: as above.
    unsafe { boundary(message, body) }
}

/// The guest's `mmap` of a device's queue. Returns a host descriptor, or the guest's negative errno.
///
/// Map it shared, where the guest runs, at `offset`. It is `mapping`'s to close.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfork_file_mmap(
    file: *const File,
    flags: c_int,
    offset: u64,
    mapping: *mut *mut Mapping,
    message: *mut c_char,
) -> c_int {
    let body = |_: &mut String| {
        // SAFETY: the embedder's pointers are as the header says.
        let (mapping, file) = unsafe { (output(mapping, "mapping")?, shared(file, "file")?) };
        let (descriptor, held) = backend::mmap(&file.0, flags, offset)?;
        *mapping = boxed(held);
        Ok(descriptor)
    };
    // SAFETY: as above.
    unsafe { boundary(message, body) }
}

/// Frees a mapping once no guest has any page of it, unless it is null. That too can call `unpin`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfork_mapping_free(mapping: *mut Mapping) {
    // SAFETY: we made it, and the embedder is done with it.
    unsafe { free(mapping) }
}
