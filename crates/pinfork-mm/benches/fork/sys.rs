//! Real memory for both contestants: anonymous pages for Linux, and a window that the manager fills.

#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Mutex;
use std::sync::Weak;
use std::{io, mem, ptr};

use io_uring::IoUring;
use libc::{c_int, c_void};
use pinfork_mm::manager::{Address, AddressSpace, Fault, PAGE_SIZE, Platform, Protection};

const NOTHING: c_int = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;

fn size(bytes: u64) -> usize {
    usize::try_from(bytes).expect("a 64-bit host")
}

fn check(succeeded: bool) -> io::Result<()> {
    if succeeded {
        Ok(())
    } else {
        Err(io::Error::last_os_error())
    }
}

/// Addresses of this process that no Rust value lives at.
pub(crate) struct Arena(Range<Address>);

impl Arena {
    /// Addresses with nothing at them, for a [`Window`].
    pub(crate) fn reserved(len: u64) -> io::Result<Self> {
        // SAFETY: the kernel picks addresses that nothing uses.
        let start =
            unsafe { libc::mmap(ptr::null_mut(), size(len), libc::PROT_NONE, NOTHING, -1, 0) };
        check(start != libc::MAP_FAILED)?;
        let start = Address::new(start.expose_provenance() as u64);
        Ok(Self(start..start + len))
    }

    /// Linux's own private memory.
    pub(crate) fn anonymous(len: u64, huge: bool) -> io::Result<Self> {
        let arena = Self::reserved(len)?;
        let (start, len) = span(&arena.0);
        // SAFETY: the range is the arena's.
        check(unsafe { libc::mprotect(start, len, libc::PROT_READ | libc::PROT_WRITE) } == 0)?;
        let advice = if huge {
            libc::MADV_HUGEPAGE
        } else {
            libc::MADV_NOHUGEPAGE
        };
        // SAFETY: as above. This fails on a kernel without huge pages, which then has none to avoid.
        check(unsafe { libc::madvise(start, len, advice) } == 0 || !huge)?;
        Ok(arena)
    }

    pub(crate) fn start(&self) -> Address {
        self.0.start
    }

    /// Stores `byte` at the start of every page.
    pub(crate) fn touch(&self, byte: u8) {
        let (start, len) = span(&self.0);
        for offset in (0..len).step_by(size(PAGE_SIZE)) {
            // SAFETY: the byte is the arena's. It is writable, or `on_fault` makes it so or aborts.
            unsafe { start.cast::<u8>().add(offset).write_volatile(byte) };
        }
    }

    /// Registers each range of offsets with io_uring, which pins it until the ring is dropped.
    pub(crate) fn pin(&self, ranges: &[Range<u64>]) -> io::Result<Pins> {
        let ring = IoUring::new(1)?;
        let buffer = |range: &Range<u64>| {
            let (iov_base, iov_len) = span(&(self.start() + range.start..self.start() + range.end));
            libc::iovec { iov_base, iov_len }
        };
        let buffers: Vec<_> = ranges.iter().map(buffer).collect();
        if !buffers.is_empty() {
            // SAFETY: no request is ever submitted, so the kernel never touches the buffers.
            unsafe { ring.submitter().register_buffers(&buffers) }?;
        }
        Ok(Pins(ring))
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        let (start, len) = span(&self.0);
        // SAFETY: the range is the arena's, and its window is gone by now.
        unsafe { libc::munmap(start, len) };
    }
}

fn span(range: &Range<Address>) -> (*mut c_void, usize) {
    (
        ptr::with_exposed_provenance_mut(size(range.start.get())),
        size(range.end.get() - range.start.get()),
    )
}

pub(crate) struct Pins(IoUring);

impl Drop for Pins {
    fn drop(&mut self) {
        // Closing the ring would unpin in the background, during the next measurement.
        let _ = self.0.submitter().unregister_buffers();
    }
}

/// A platform whose guest is this process: guest addresses are those of an arena.
pub(crate) struct Window {
    range: Range<Address>,
    frames: OwnedFd,
}

impl Window {
    /// The arena must outlive the window's address space.
    pub(crate) fn new(arena: &Arena, frames: OwnedFd) -> Self {
        Self {
            range: arena.0.clone(),
            frames,
        }
    }

    fn span(&self, range: &Range<Address>) -> (*mut c_void, usize) {
        assert!(self.range.start <= range.start && range.end <= self.range.end);
        span(range)
    }
}

impl Platform for Window {
    fn map(
        &mut self,
        range: Range<Address>,
        offset: u64,
        protection: Protection,
    ) -> io::Result<()> {
        let ((start, len), protection) = (self.span(&range), protection.bits().cast_signed());
        let (flags, fd) = (libc::MAP_SHARED | libc::MAP_FIXED, self.frames.as_raw_fd());
        // SAFETY: the range is the arena's.
        let mapped = unsafe { libc::mmap(start, len, protection, flags, fd, offset.cast_signed()) };
        check(mapped == start)?;
        // One call in place of a fault for each page. It is only a head start, so it may fail.
        // SAFETY: populating changes no byte.
        unsafe { libc::madvise(start, len, libc::MADV_POPULATE_READ) };
        Ok(())
    }

    fn unmap(&mut self, range: Range<Address>) -> io::Result<()> {
        let (start, len) = self.span(&range);
        // SAFETY: the range is the arena's.
        check(
            unsafe {
                libc::mmap(
                    start,
                    len,
                    libc::PROT_NONE,
                    NOTHING | libc::MAP_FIXED,
                    -1,
                    0,
                )
            } == start,
        )
    }

    fn clear(&mut self) {
        self.unmap(self.range.clone())
            .expect("replacing whole mappings needs no new one");
    }

    fn protect(&mut self, range: Range<Address>, protection: Protection) -> io::Result<()> {
        let (start, len) = self.span(&range);
        // SAFETY: the range is the arena's.
        check(unsafe { libc::mprotect(start, len, protection.bits().cast_signed()) } == 0)
    }
}

static FAULTING: Mutex<Weak<AddressSpace>> = Mutex::new(Weak::new());

/// Sends this process's page faults to `space`, as stores.
pub(crate) fn send_faults_to(space: Weak<AddressSpace>) -> io::Result<()> {
    // Only `Arena::touch` faults, holding no lock, so the handler is free to lock and allocate.
    extern "C" fn on_fault(_: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
        // SAFETY: the kernel passes a SIGSEGV's details.
        let address = Address::new(unsafe { (*info).si_addr() }.addr() as u64);
        let space = FAULTING
            .lock()
            .unwrap()
            .upgrade()
            .expect("a fault in the window");
        space
            .fault(address, Fault::Write)
            .expect("a fault in the window");
    }
    *FAULTING.lock().unwrap() = space;
    // SAFETY: all zeros is a valid sigaction.
    let mut action: libc::sigaction = unsafe { mem::zeroed() };
    (action.sa_sigaction, action.sa_flags) = (on_fault as *const () as usize, libc::SA_SIGINFO);
    // SAFETY: the handler has the signature that SA_SIGINFO asks for.
    check(unsafe { libc::sigaction(libc::SIGSEGV, &raw const action, ptr::null_mut()) } == 0)
}

/// A forked process that does nothing until it is dropped.
pub(crate) struct Child(libc::pid_t);

impl Child {
    pub(crate) fn fork() -> io::Result<Self> {
        // SAFETY: the child only makes system calls.
        let pid = unsafe { libc::fork() };
        if pid == 0 {
            // SAFETY: this takes no pointer.
            unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) };
            loop {
                // SAFETY: nor does this.
                unsafe { libc::pause() };
            }
        }
        check(pid > 0).map(|()| Self(pid))
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        // SAFETY: the process is our own child, not yet reaped.
        unsafe { libc::kill(self.0, libc::SIGKILL) };
        // SAFETY: a null status is allowed.
        unsafe { libc::waitpid(self.0, ptr::null_mut(), 0) };
    }
}
