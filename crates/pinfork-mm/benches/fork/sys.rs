//! Real memory for both contestants: anonymous pages for Linux, and a window that the manager fills.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, Weak};
use std::{io, mem, ptr};

use io_uring::IoUring;
use libc::{c_int, c_void};
use pinfork_mm::manager::{Address, AddressSpace, Fault, PAGE_SIZE, Platform, Protection};
use rustix::mm::{self, Advice, MapFlags, MprotectFlags, ProtFlags};
use rustix::process::{self, Pid, Signal, WaitOptions};
use rustix::thread::disable_transparent_huge_pages;

/// Where every guest has the memory that its arena shows.
pub(crate) const GUEST_START: Address = Address::new(1 << 40);
const HUGE_PAGE: u64 = 2 << 20;
const NOTHING: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);

fn size(bytes: u64) -> usize {
    usize::try_from(bytes).expect("a 64-bit host")
}

fn span(range: Range<u64>) -> (*mut c_void, usize) {
    let start = ptr::with_exposed_provenance_mut(size(range.start));
    (start, size(range.end - range.start))
}

/// Does `work` as if the host had no huge pages.
pub(crate) fn without_huge_pages<T>(work: impl FnOnce() -> T) -> T {
    let refuse = |refused| disable_transparent_huge_pages(refused).expect("Linux 3.15");
    refuse(true);
    let result = work();
    refuse(false);
    result
}

/// Gives the heap's free pages back, so that using them again shows.
pub(crate) fn trim_heap() {
    // SAFETY: this takes no pointer.
    #[cfg(target_env = "gnu")]
    let _ = unsafe { libc::malloc_trim(0) };
}

/// One of Linux's own mappings.
pub(crate) struct Mapped(Range<u64>);

impl Mapped {
    pub(crate) fn new(len: u64, protection: Protection) -> io::Result<Self> {
        let protection = ProtFlags::from_bits_retain(protection.bits());
        // SAFETY: the kernel picks addresses that nothing uses.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), size(len), protection, NOTHING) }?;
        let start = start.expose_provenance() as u64;
        Ok(Self(start..start + len))
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        let (start, len) = span(self.0.clone());
        // SAFETY: the range is ours, and any window on it is gone by now.
        let _ = unsafe { mm::munmap(start, len) };
    }
}

/// Addresses of this process that no Rust value lives at, from the start of a huge page.
pub(crate) struct Arena {
    range: Range<u64>,
    _mapped: Mapped,
}

impl Arena {
    /// Addresses with nothing at them, for a [`Window`].
    pub(crate) fn reserved(len: u64) -> io::Result<Self> {
        let mapped = Mapped::new(len + HUGE_PAGE, Protection::NONE)?;
        let start = mapped.0.start.next_multiple_of(HUGE_PAGE);
        Ok(Self {
            range: start..start + len,
            _mapped: mapped,
        })
    }

    /// Linux's own private memory.
    pub(crate) fn anonymous(len: u64, huge: bool) -> io::Result<Self> {
        let arena = Self::reserved(len)?;
        let (start, len) = span(arena.range.clone());
        // SAFETY: the range is the arena's.
        unsafe { mm::mprotect(start, len, MprotectFlags::READ | MprotectFlags::WRITE) }?;
        let advice = match huge {
            true => Advice::LinuxHugepage,
            false => Advice::LinuxNoHugepage,
        };
        // SAFETY: as above.
        let advised = unsafe { mm::madvise(start, len, advice) };
        // A kernel without huge pages has none to avoid.
        advised.or_else(|error| if huge { Err(error) } else { Ok(()) })?;
        Ok(arena)
    }

    pub(crate) fn len(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// All of its offsets.
    pub(crate) fn all(&self) -> Range<u64> {
        0..self.len()
    }

    /// Stores a 1 at the start of every page, or finds one there.
    pub(crate) fn touch(&self, fault: Fault) {
        let ones = self.touch_part(self.all(), PAGE_SIZE, fault);
        assert_eq!(ones, self.len() / PAGE_SIZE);
    }

    /// Stores a 1, or loads a byte, at every `step` of these offsets. Returns the sum of them.
    pub(crate) fn touch_part(&self, offsets: Range<u64>, step: u64, fault: Fault) -> u64 {
        assert!(offsets.end <= self.len());
        TOUCHING.set(fault);
        let (start, len) = span(self.range.start + offsets.start..self.range.start + offsets.end);
        let touch = |offset| {
            let byte = start.cast::<u8>().wrapping_add(offset);
            if fault == Fault::Write {
                // SAFETY: the byte is the arena's. It is writable, or `on_fault` makes it so or aborts.
                unsafe { byte.write_volatile(1) };
                return 1;
            }
            // SAFETY: likewise.
            u64::from(unsafe { byte.read_volatile() })
        };
        (0..len).step_by(size(step)).map(touch).sum()
    }

    /// Sends the page faults in it to `space`, whose platform is a [`Window`] on it.
    pub(crate) fn send_faults_to(&self, space: &Arc<AddressSpace>) {
        let mut guests = GUESTS.lock().unwrap();
        guests.retain(|(_, space)| space.strong_count() > 0);
        guests.push((self.range.clone(), Arc::downgrade(space)));
    }
}

/// An io_uring, which pins the buffers that are registered with it.
pub(crate) struct Ring(IoUring);

impl Ring {
    pub(crate) const MAX_BUFFERS: usize = 1 << 14;
    const MAX_BUFFER: u64 = 1 << 30;

    pub(crate) fn new() -> io::Result<Self> {
        IoUring::new(1).map(Self)
    }

    /// Pins each range of offsets.
    pub(crate) fn pin(&self, arena: &Arena, ranges: &[Range<u64>]) -> io::Result<()> {
        self.pin_at(arena.range.start, ranges)
    }

    /// Pins each range of offsets from the address `start`.
    pub(crate) fn pin_at(&self, start: u64, ranges: &[Range<u64>]) -> io::Result<()> {
        let in_buffers = |range: &Range<u64>| {
            let (starts, end) = (range.clone().step_by(size(Self::MAX_BUFFER)), range.end);
            starts.map(move |first| first..end.min(first + Self::MAX_BUFFER))
        };
        let buffer = |range: Range<u64>| {
            let (iov_base, iov_len) = span(start + range.start..start + range.end);
            libc::iovec { iov_base, iov_len }
        };
        let buffers: Vec<_> = ranges.iter().flat_map(in_buffers).map(buffer).collect();
        if buffers.is_empty() {
            return Ok(());
        }
        // SAFETY: no request is ever submitted, so the kernel never touches the buffers.
        unsafe { self.0.submitter().register_buffers(&buffers) }
    }

    pub(crate) fn unpin(&self) {
        let _ = self.0.submitter().unregister_buffers();
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // Closing the ring would unpin in the background, during the next measurement.
        self.unpin();
    }
}

/// A platform whose guest is a thread of this process, and runs in an arena.
pub(crate) struct Window {
    arena: Range<u64>,
    frames: OwnedFd,
}

impl Window {
    /// The arena must outlive the window's address space.
    pub(crate) fn new(arena: &Arena, frames: OwnedFd) -> Self {
        let arena = arena.range.clone();
        Self { arena, frames }
    }

    fn span(&self, range: &Range<Address>) -> (*mut c_void, usize) {
        let host = |address: Address| self.arena.start + (address.get() - GUEST_START.get());
        assert!(GUEST_START <= range.start && host(range.end) <= self.arena.end);
        span(host(range.start)..host(range.end))
    }
}

impl Platform for Window {
    fn map(
        &mut self,
        range: Range<Address>,
        offset: u64,
        protection: Protection,
    ) -> io::Result<()> {
        let ((start, len), flags) = (self.span(&range), MapFlags::SHARED | MapFlags::FIXED);
        let protection = ProtFlags::from_bits_retain(protection.bits());
        // SAFETY: the range is the arena's.
        unsafe { mm::mmap(start, len, protection, flags, &self.frames, offset) }?;
        // One call in place of a fault for each page. It is only a head start, so it may fail.
        // SAFETY: populating changes no byte.
        let _ = unsafe { mm::madvise(start, len, Advice::LinuxPopulateRead) };
        Ok(())
    }

    fn unmap(&mut self, range: Range<Address>) -> io::Result<()> {
        let (start, len) = self.span(&range);
        // SAFETY: the range is the arena's.
        unsafe { mm::mmap_anonymous(start, len, ProtFlags::empty(), NOTHING | MapFlags::FIXED) }?;
        Ok(())
    }

    fn clear(&mut self) {
        self.unmap(GUEST_START..GUEST_START + (self.arena.end - self.arena.start))
            .expect("replacing whole mappings needs no new one");
    }

    fn protect(&mut self, range: Range<Address>, protection: Protection) -> io::Result<()> {
        let (start, len) = self.span(&range);
        // SAFETY: the range is the arena's.
        Ok(unsafe {
            mm::mprotect(
                start,
                len,
                MprotectFlags::from_bits_retain(protection.bits()),
            )
        }?)
    }
}

/// Each window's arena, and its address space.
static GUESTS: Mutex<Vec<(Range<u64>, Weak<AddressSpace>)>> = Mutex::new(Vec::new());

thread_local! {
    /// What [`Arena::touch`] is doing on this thread.
    static TOUCHING: Cell<Fault> = const { Cell::new(Fault::Read) };
}

/// Has this process's page faults handled by the address spaces of their arenas.
pub(crate) fn catch_faults() -> io::Result<()> {
    // Only `Arena::touch` faults, holding no lock, so the handler is free to lock and allocate.
    extern "C" fn on_fault(_: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
        // SAFETY: the kernel passes a SIGSEGV's details.
        let address = unsafe { (*info).si_addr() }.addr() as u64;
        let guests = GUESTS.lock().unwrap();
        let (offset, space) = (guests.iter().filter(|(arena, _)| arena.contains(&address)))
            .find_map(|(arena, space)| Some((address - arena.start, space.upgrade()?)))
            .expect("a fault in a window");
        drop(guests);
        (space.fault(GUEST_START + offset, TOUCHING.get())).expect("memory for the fault");
    }
    // SAFETY: all zeros is a valid sigaction.
    let mut action: libc::sigaction = unsafe { mem::zeroed() };
    (action.sa_sigaction, action.sa_flags) = (on_fault as *const () as usize, libc::SA_SIGINFO);
    // SAFETY: the handler has the signature that SA_SIGINFO asks for.
    match unsafe { libc::sigaction(libc::SIGSEGV, &raw const action, ptr::null_mut()) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// A forked process, which is killed when this is dropped.
pub(crate) struct Child(Pid);

impl Child {
    /// The child reads every page of `reading` and exits. With nothing to read, it waits.
    pub(crate) fn fork(reading: Option<&Arena>) -> io::Result<Self> {
        // SAFETY: the child only loads and makes system calls.
        let pid = unsafe { libc::fork() };
        if pid != 0 {
            let pid = Pid::from_raw(pid.max(0));
            return pid.map(Self).ok_or_else(io::Error::last_os_error);
        }
        let _ = process::set_parent_process_death_signal(Some(Signal::KILL));
        match reading {
            Some(arena) => arena.touch(Fault::Read),
            // SAFETY: this takes no pointer.
            None => drop(unsafe { libc::pause() }),
        }
        // SAFETY: the child must not return into the benchmark.
        unsafe { libc::_exit(0) }
    }

    pub(crate) fn id(&self) -> i32 {
        self.0.as_raw_pid()
    }

    pub(crate) fn wait(self) -> io::Result<()> {
        process::waitpid(Some(self.0), WaitOptions::empty())?;
        mem::forget(self);
        Ok(())
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = process::kill_process(self.0, Signal::KILL);
        let _ = process::waitpid(Some(self.0), WaitOptions::empty());
    }
}
