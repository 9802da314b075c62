//! The functions on what guests find under /dev/infiniband and /sys.

use alloc::string::String;
use alloc::vec::Vec;
use core::ffi::{c_char, c_int};

use pinfork_provider::CharDevice;

use super::pointers::{boundary, check, shared, text};
use crate::Sandbox;
use crate::failure::Result;

const S_IFCHR: u32 = 0o20_000;

/// What `stat` reports of a node in /dev/infiniband, a path in /sys or an open file.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Node {
    /// A device's name, such as "uverbs0". It is empty for anything else.
    pub name: [c_char; 32],
    /// `st_mode`.
    pub mode: u32,
    /// Of a device's `st_rdev`.
    pub major: u32,
    /// The same.
    pub minor: u32,
    /// `st_ino`, in /sys.
    pub inode: u64,
    /// `st_size`, in /sys.
    pub len: u64,
}

impl Node {
    pub(super) fn of_device(device: &CharDevice) -> Self {
        let mut node = Self {
            mode: S_IFCHR | 0o666,
            major: device.major(),
            minor: device.minor(),
            ..Self::default()
        };
        // Linux's limit is the same, so no name is cut.
        let [name @ .., _nul] = &mut node.name;
        for (to, from) in name.iter_mut().zip(device.name().bytes()) {
            *to = c_char::from_ne_bytes([from]);
        }
        node
    }
}

/// What a guest can read at a path in /sys.
#[derive(Clone, Copy)]
pub(crate) enum Contents {
    File,
    Link,
    Folder,
}

/// Copies as many of `items` as there is room for, and returns how many there are.
///
/// # Safety
///
/// Unless it is null or misaligned, `to` has `room` for so many.
unsafe fn fill<T: Copy>(to: *mut T, room: usize, name: &str, items: &[T]) -> Result<c_int> {
    if room > 0 {
        check(to, name)?;
        // SAFETY: the caller's promise.
        unsafe { to.copy_from_nonoverlapping(items.as_ptr(), items.len().min(room)) };
    }
    Ok(c_int::try_from(items.len()).unwrap_or(c_int::MAX))
}

/// Lists guests' /dev/infiniband. Returns how many nodes it has, and fills in up to `room` of them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfork_sandbox_nodes(
    sandbox: *const Sandbox,
    nodes: *mut Node,
    room: usize,
    message: *mut c_char,
) -> c_int {
    let body = |_: &mut String| {
        // SAFETY: the embedder's pointers are as the header says.
        let devices = unsafe { shared(sandbox, "sandbox") }?.nodes();
        let found: Vec<Node> = devices.iter().map(Node::of_device).collect();
        // SAFETY: as above.
        unsafe { fill(nodes, room, "nodes", &found) }
    };
    // SAFETY: as above.
    unsafe { boundary(message, body) }
}

/// The guest's `stat` of `path` below /sys, or its `lstat` unless `follows`.
///
/// This and the next three serve a read-only tree of just the devices that guests see. Show it in
/// place of the host's /sys. They fail with the guest's errno.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfork_sysfs_stat(
    sandbox: *const Sandbox,
    path: *const c_char,
    follows: c_int,
    node: *mut Node,
    message: *mut c_char,
) -> c_int {
    let body = |_: &mut String| {
        // SAFETY: the embedder's pointers are as the header says.
        let (sandbox, path) = unsafe { (shared(sandbox, "sandbox")?, text(path, "path")?) };
        let found = sandbox.sysfs_stat(&path, follows != 0)?;
        // SAFETY: as above.
        unsafe { fill(node, 1, "node", &[found]) }.and(Ok(0))
    };
    // SAFETY: as above.
    unsafe { boundary(message, body) }
}

/// Returns the length of a file, and copies up to `room` bytes of it. No NUL is added.
///
/// Call it at the guest's first `read` and not at `open`: an empty GID slot fails only then.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfork_sysfs_read(
    sandbox: *const Sandbox,
    path: *const c_char,
    bytes: *mut c_char,
    room: usize,
    message: *mut c_char,
) -> c_int {
    // SAFETY: the embedder's pointers are as the header says.
    unsafe { read(sandbox, path, Contents::File, bytes, room, message) }
}

/// The same for the text of a link.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfork_sysfs_read_link(
    sandbox: *const Sandbox,
    path: *const c_char,
    bytes: *mut c_char,
    room: usize,
    message: *mut c_char,
) -> c_int {
    // SAFETY: the embedder's pointers are as the header says.
    unsafe { read(sandbox, path, Contents::Link, bytes, room, message) }
}

/// The same for the names in a folder, without "." and "..". Each ends in a NUL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfork_sysfs_list(
    sandbox: *const Sandbox,
    path: *const c_char,
    bytes: *mut c_char,
    room: usize,
    message: *mut c_char,
) -> c_int {
    // SAFETY: the embedder's pointers are as the header says.
    unsafe { read(sandbox, path, Contents::Folder, bytes, room, message) }
}

/// # Safety
///
/// The pointers are as the header says of `pinfork_sysfs_read`.
unsafe fn read(
    sandbox: *const Sandbox,
    path: *const c_char,
    contents: Contents,
    bytes: *mut c_char,
    room: usize,
    message: *mut c_char,
) -> c_int {
    let body = |_: &mut String| {
        // SAFETY: the caller's promise.
        let (sandbox, path) = unsafe { (shared(sandbox, "sandbox")?, text(path, "path")?) };
        let found = sandbox.sysfs_read(&path, contents)?;
        // SAFETY: as above.
        unsafe { fill(bytes.cast(), room, "bytes", &found) }
    };
    // SAFETY: as above.
    unsafe { boundary(message, body) }
}
