//! The caller's process id and descriptors, which are the embedder's to keep.

use alloc::sync::Arc;
use core::ffi::{c_int, c_void};
#[cfg(feature = "std")]
use std::os::fd::{FromRawFd, OwnedFd};

use pinfork_provider::Errno;

use super::pointers::structure;
use crate::failure::{Failure, Result};
use crate::{File, backend};

/// The thread that makes a call: its process id, and its table of descriptors.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Task {
    /// Of this structure.
    pub size: usize,
    /// For the callbacks.
    pub context: *mut c_void,
    /// What `getpid` gives it.
    pub pid: u32,
    /// Gives `file` the lowest free descriptor and returns that, or fails with -EMFILE. If it
    /// succeeds, the reference is yours to close.
    pub install: Option<
        unsafe extern "C" fn(context: *mut c_void, file: *mut File, close_on_exec: c_int) -> c_int,
    >,
    /// Returns a `pinfork_file_dup` of the file behind `descriptor`, which is the guest's and may be
    /// any number. Returns null if that is not one of pinfork's.
    pub file: Option<unsafe extern "C" fn(context: *mut c_void, descriptor: c_int) -> *mut File>,
    /// Closes what `install` gave, when the guest could not be told of it.
    pub close: Option<unsafe extern "C" fn(context: *mut c_void, descriptor: c_int)>,
    /// Optional: returns a new host descriptor for the dma-buf behind the guest's `descriptor`, for a
    /// card to register. pinfork closes it. Returns -1 if the guest has no such thing.
    pub dma_buf: Option<unsafe extern "C" fn(context: *mut c_void, descriptor: c_int) -> c_int>,
}

/// A [`Task`] that has all its callbacks, for the length of one call.
#[cfg_attr(
    not(feature = "std"),
    expect(dead_code, reason = "the proxy uses the last two")
)]
pub(crate) struct Descriptors {
    context: *mut c_void,
    pid: u32,
    install: unsafe extern "C" fn(*mut c_void, *mut File, c_int) -> c_int,
    file: unsafe extern "C" fn(*mut c_void, c_int) -> *mut File,
    close: unsafe extern "C" fn(*mut c_void, c_int),
    dma_buf: Option<unsafe extern "C" fn(*mut c_void, c_int) -> c_int>,
}

impl Descriptors {
    /// # Safety
    ///
    /// `task` is null or is as the header says, for as long as the result lives.
    pub(super) unsafe fn from_pointer(task: *const Task) -> Result<Self> {
        // SAFETY: the caller's promise.
        let task = unsafe { structure(task, "task") }?;
        Ok(Self {
            context: task.context,
            pid: task.pid,
            install: task.install.ok_or_else(|| Failure::null("task->install"))?,
            file: task.file.ok_or_else(|| Failure::null("task->file"))?,
            close: task.close.ok_or_else(|| Failure::null("task->close"))?,
            dma_buf: task.dma_buf,
        })
    }

    pub(crate) fn pid(&self) -> u32 {
        self.pid
    }

    pub(crate) fn install(
        &mut self,
        file: backend::File,
        close_on_exec: bool,
    ) -> core::result::Result<i32, Errno> {
        let file = Arc::into_raw(Arc::new(File(file))).cast_mut();
        // SAFETY: the embedder gave the callback with this context.
        let descriptor = unsafe { (self.install)(self.context, file, close_on_exec.into()) };
        if descriptor < 0 {
            // SAFETY: after a failure the reference is still ours.
            drop(unsafe { Arc::from_raw(file) });
            return Err(Errno::from_raw(descriptor));
        }
        Ok(descriptor)
    }

    pub(crate) fn file(&self, descriptor: i32) -> Option<backend::File> {
        // SAFETY: the embedder gave the callback with this context.
        let file = unsafe { (self.file)(self.context, descriptor) };
        if file.is_null() {
            return None;
        }
        // SAFETY: it is a reference that the embedder has made for us.
        let file = unsafe { Arc::from_raw(file) };
        Some(file.0.clone())
    }

    #[cfg(feature = "std")]
    pub(crate) fn dma_buf(&self, descriptor: i32) -> Option<OwnedFd> {
        // SAFETY: the embedder gave the callback with this context.
        let copy = unsafe { self.dma_buf?(self.context, descriptor) };
        // SAFETY: it is a descriptor that the embedder has made for us.
        (copy >= 0).then(|| unsafe { OwnedFd::from_raw_fd(copy) })
    }

    #[cfg(feature = "std")]
    pub(crate) fn close(&mut self, descriptor: i32) {
        // SAFETY: the embedder gave the callback with this context.
        unsafe { (self.close)(self.context, descriptor) }
    }
}
