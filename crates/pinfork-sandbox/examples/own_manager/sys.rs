//! All that is unsafe: the host address of a pin, and three calls for ptrace.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::num::NonZeroUsize;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::ptr::NonNull;

use nix::sys::mman::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};
use nix::sys::ptrace;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::Pid;
use pinfork_sandbox::{Access, Errno, Pinned};

use crate::manager::PAGE_SIZE;

/// Some frames, mapped side by side in this process. A driver pins them through this mapping.
pub(crate) struct View {
    start: NonNull<c_void>,
    len: usize,
}

// SAFETY: a mapping belongs to no thread.
unsafe impl Send for View {}

impl View {
    pub(crate) fn new(frames: &File, offsets: &[u64]) -> io::Result<Self> {
        const ONE_PAGE: NonZeroUsize = NonZeroUsize::new(PAGE_SIZE).unwrap();
        let len = offsets.len() * PAGE_SIZE;
        let room = NonZeroUsize::new(len).ok_or(io::ErrorKind::InvalidInput)?;
        // SAFETY: the host chooses the address, so nothing is replaced.
        let start =
            unsafe { mmap_anonymous(None, room, ProtFlags::PROT_NONE, MapFlags::MAP_PRIVATE) }?;
        let view = Self { start, len };

        let protection = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        let flags = MapFlags::MAP_SHARED | MapFlags::MAP_FIXED;
        for (index, offset) in offsets.iter().enumerate() {
            let page = start.addr().checked_add(index * PAGE_SIZE);
            // SAFETY: the page lies in the room that we have just made.
            unsafe {
                mmap(
                    page,
                    ONE_PAGE,
                    protection,
                    flags,
                    frames,
                    offset.cast_signed(),
                )
            }?;
        }
        Ok(view)
    }

    /// Gives `len` bytes from `offset` to pinfork, which drops `pins` once the device has let go.
    ///
    /// `offset` is how far into its page the guest's address lies. A card needs the same here.
    pub(crate) fn into_pinned(
        self,
        offset: u64,
        len: u64,
        access: Access,
        pins: impl Send + 'static,
    ) -> Result<Pinned, Errno> {
        let offset = usize::try_from(offset).or(Err(Errno::EINVAL))?;
        let len = usize::try_from(len).or(Err(Errno::EINVAL))?;
        assert!(offset <= self.len && len <= self.len - offset);
        // SAFETY: that is within the mapping.
        let start = unsafe { self.start.cast::<u8>().add(offset) };
        let bytes = NonNull::slice_from_raw_parts(start, len);
        // SAFETY: the bytes stay mapped until `self` is dropped, and we form no reference to them.
        Ok(unsafe { Pinned::new(bytes, access, (self, pins)) })
    }
}

impl Drop for View {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing uses it any more.
        let _ = unsafe { munmap(self.start, self.len) };
    }
}

/// Makes a program start under ptrace. It gets no `SIGCHLD`, which would interrupt its calls.
pub(crate) fn traced(command: &mut Command) -> &mut Command {
    let prepare = || {
        SigSet::from(Signal::SIGCHLD).thread_block()?;
        Ok(ptrace::traceme()?)
    };
    // SAFETY: it only makes system calls.
    unsafe { command.pre_exec(prepare) }
}

/// The address that a process which has stopped for `SIGSEGV` tried to use.
pub(crate) fn fault_address(pid: Pid) -> io::Result<u64> {
    let signal = ptrace::getsiginfo(pid)?;
    // SAFETY: the kernel has filled in all of it, and any bytes are an address.
    Ok(unsafe { signal.si_addr() }.addr() as u64)
}

/// Lets a process call `pidfd_getfd` on ours. Without Yama this fails, and is not needed.
pub(crate) fn lend_descriptors_to(pid: Pid) {
    // SAFETY: it takes no pointer.
    unsafe { libc::prctl(libc::PR_SET_PTRACER, libc::c_long::from(pid.as_raw())) };
}
