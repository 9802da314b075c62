//! A forked child that loads and stores on request, and of which the embedder notices nothing.
//!
//! It comes from a raw `clone`, which copies the address space exactly as `fork` does, but:
//!
//! - runs no `pthread_atfork` handler, such as the one in which libfabric aborts;
//! - sends no signal when it exits, so it is not reaped by an ignored `SIGCHLD` or a plain `wait`;
//! - shares the descriptor table, so it keeps nothing open that another thread closes.
//!
//! Other threads may have held any lock at the fork, so the child makes only raw system calls.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};
use std::{io, ptr};

use libc::c_ulong;
use rustix::io::retry_on_intr;
use rustix::mm::{MapFlags, MsyncFlags, msync};
use rustix::param::page_size;
use rustix::process::{self, DumpableBehavior, Pid, Signal, WaitOptions};
use rustix::thread::futex;

use super::check;
use super::span::Span;
use crate::sys::Mapping;

/// How many bytes a child copies at a time.
const CAPACITY: usize = 256 << 10;
/// How long either side waits for the other. A child needs microseconds of CPU time to answer.
const PATIENCE: Duration = Duration::from_secs(60);
/// How often a waiting parent looks whether the child has died.
const DEATH_CHECK: Duration = Duration::from_millis(20);

/// The start of the memory that both sides share. The bytes to copy follow it.
#[repr(C)]
struct Mailbox {
    /// One of the constants below, and a futex.
    state: AtomicU32,
    address: AtomicUsize,
    len: AtomicUsize,
}

const IDLE: u32 = 0;
const UNMAPPED: u32 = 1;
const LOAD: u32 = 2;
const STORE: u32 = 3;
const EXIT: u32 = 4;

/// A living child. Dropping it ends and reaps it.
pub(in crate::host) struct Child {
    /// `None` once reaped.
    pid: Option<Pid>,
    shared: Mapping,
}

impl Child {
    pub(in crate::host) fn fork() -> io::Result<Self> {
        let mut child = Self {
            pid: None,
            shared: Mapping::anonymous(size_of::<Mailbox>() + CAPACITY, MapFlags::SHARED)?,
        };
        let (page, parent) = (page_size(), process::getpid());
        // The embedder's signal handlers must not run in the child.
        let mask = set_signal_mask(u64::MAX);
        let (flags, none) = (libc::CLONE_FILES as c_ulong, 0 as c_ulong);
        // s390x alone takes the stack before the flags.
        let (first, second) = if cfg!(target_arch = "s390x") {
            (none, flags)
        } else {
            (flags, none)
        };
        // SAFETY: the child gets a copy of this stack, and never returns from `serve`.
        let pid = check(unsafe { libc::syscall(libc::SYS_clone, first, second, none, none, none) });
        if let Ok(0) = pid {
            child.serve(page, parent);
        }
        set_signal_mask(mask);
        child.pid = pid?.try_into().ok().and_then(Pid::from_raw);
        Ok(child)
    }

    /// Has the child load from its copy of `span`.
    pub(in crate::host) fn load(&mut self, span: &Span, bytes: &mut [u8]) -> io::Result<()> {
        for (part, bytes) in span.chunks(CAPACITY).zip(bytes.chunks_mut(CAPACITY)) {
            self.describe(&part, bytes.len())?;
            self.ask(LOAD)?;
            // SAFETY: `describe` checked the length, and the child is idle.
            unsafe { ptr::copy_nonoverlapping(self.data(), bytes.as_mut_ptr(), bytes.len()) };
        }
        Ok(())
    }

    /// Has the child store to its copy of `span`.
    pub(in crate::host) fn store(&mut self, span: &Span, bytes: &[u8]) -> io::Result<()> {
        for (part, bytes) in span.chunks(CAPACITY).zip(bytes.chunks(CAPACITY)) {
            self.describe(&part, bytes.len())?;
            // SAFETY: `describe` checked the length, and the child is idle.
            unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), self.data(), bytes.len()) };
            self.ask(STORE)?;
        }
        Ok(())
    }

    fn mailbox(&self) -> &Mailbox {
        // SAFETY: the mapping is aligned, large enough and zeroed, and every field is atomic.
        unsafe { self.shared.whole().cast().as_ref() }
    }

    fn data(&self) -> *mut u8 {
        let start = self.shared.whole().cast::<u8>().as_ptr();
        start.wrapping_add(size_of::<Mailbox>())
    }

    fn describe(&self, span: &Span, len: usize) -> io::Result<()> {
        if self.pid.is_none() {
            return Err(io::Error::other("the child is gone"));
        }
        if len > span.len().min(CAPACITY) {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let mailbox = self.mailbox();
        mailbox
            .address
            .store(span.as_ptr().expose_provenance(), Relaxed);
        mailbox.len.store(len, Relaxed);
        Ok(())
    }

    fn ask(&mut self, request: u32) -> io::Result<()> {
        let asked = Instant::now();
        post(&self.mailbox().state, request);
        loop {
            match self.mailbox().state.load(Acquire) {
                IDLE => return Ok(()),
                UNMAPPED => return Err(io::Error::other("the child did not inherit the memory")),
                _ if wait(&self.mailbox().state, request, DEATH_CHECK) => {}
                _ if self.reap(WaitOptions::NOHANG) => {
                    return Err(io::Error::other("the child died"));
                }
                _ if asked.elapsed() > PATIENCE => {
                    self.kill();
                    return Err(io::Error::other("the child did not answer"));
                }
                _ => {}
            }
        }
    }

    /// Whether the child is gone.
    fn reap(&mut self, options: WaitOptions) -> bool {
        // A child that sends no signal is found only with this.
        let options = options | WaitOptions::from_bits_retain(libc::__WALL.cast_unsigned());
        if self.pid.is_some() {
            match retry_on_intr(|| process::waitpid(self.pid, options)) {
                Ok(None) => return false,
                // ECHILD: a thread that waits with __WALL was quicker.
                Ok(Some(_)) | Err(_) => self.pid = None,
            }
        }
        true
    }

    fn kill(&mut self) {
        // The child is not reaped, so the id is still its own.
        if let (false, Some(pid)) = (self.reap(WaitOptions::NOHANG), self.pid) {
            let _ = process::kill_process(pid, Signal::KILL);
            self.reap(WaitOptions::empty());
        }
    }

    /// The whole life of the child.
    fn serve(&self, page: usize, parent: Pid) -> ! {
        let _ = process::set_parent_process_death_signal(Some(Signal::KILL));
        // An orphan would keep all of the caller's descriptors open.
        if process::getppid().is_some_and(|now| now != parent) {
            post(&self.mailbox().state, EXIT);
        }
        // A hugetlb pool that runs dry kills it with SIGBUS, which is not worth a core file.
        let _ = process::set_dumpable_behavior(DumpableBehavior::NotDumpable);
        let mailbox = self.mailbox();
        loop {
            match mailbox.state.load(Acquire) {
                request @ (LOAD | STORE) => post(&mailbox.state, self.copy(request, page)),
                // The time limit is for a parent that died unseen, in another PID namespace.
                idle @ (IDLE | UNMAPPED) if wait(&mailbox.state, idle, PATIENCE) => {}
                // SAFETY: `_exit` runs nothing of the embedder's.
                _ => unsafe { libc::_exit(0) },
            }
        }
    }

    /// Carries out a request in the child, and returns the state that answers it.
    fn copy(&self, request: u32, page: usize) -> u32 {
        let mailbox = self.mailbox();
        let (address, len) = (mailbox.address.load(Relaxed), mailbox.len.load(Relaxed));
        let memory = ptr::with_exposed_provenance_mut::<u8>(address);
        let first_page = memory.wrapping_sub(address % page).cast();
        // SAFETY: an asynchronous msync does nothing but fail where there is no mapping.
        if unsafe { msync(first_page, len + address % page, MsyncFlags::ASYNC) }.is_err() {
            return UNMAPPED;
        }
        let (from, to) = match request {
            LOAD => (memory, self.data()),
            _ => (self.data(), memory),
        };
        // SAFETY: `describe` took the address from a span and checked the length against both
        // sides, and the parent keeps off the mailbox until it is answered.
        unsafe { ptr::copy_nonoverlapping(from, to, len) };
        IDLE
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        // Where a filter forbids `kill`, the child still leaves when told to.
        post(&self.mailbox().state, EXIT);
        self.kill();
    }
}

/// Whether the next child would be the init of a new PID namespace, as after `unshare(CLONE_NEWPID)`.
/// Once that has ended, this process could never fork again.
pub(in crate::host) fn next_child_is_init() -> bool {
    const NS_GET_PID_FROM_PIDNS: libc::Ioctl = libc::_IOR::<libc::c_int>(0xb7, 6);
    let link = Path::new("/proc/thread-self/ns/pid_for_children");
    match File::open(link) {
        Ok(namespace) => {
            // SAFETY: the request takes a process id by value.
            let init = unsafe { libc::ioctl(namespace.as_raw_fd(), NS_GET_PID_FROM_PIDNS, 1) };
            check(init).is_err_and(|error| error.raw_os_error() == Some(libc::ESRCH))
        }
        // Older kernels let no such namespace be opened.
        Err(error) => error.kind() == io::ErrorKind::NotFound && link.is_symlink(),
    }
}

fn post(state: &AtomicU32, value: u32) {
    state.store(value, Release);
    let _ = futex::wake(state, futex::Flags::empty(), 1);
}

/// Sleeps while `state` holds `value`. Returns whether it no longer does, or may not.
fn wait(state: &AtomicU32, value: u32, limit: Duration) -> bool {
    let timeout = futex::Timespec::try_from(limit).ok();
    futex::wait(state, futex::Flags::empty(), value, timeout.as_ref()).is_ok()
        || state.load(Relaxed) != value
}

/// Sets this thread's signal mask and returns the old one. The C library's function would leave its
/// own two signals unblocked.
fn set_signal_mask(mask: u64) -> u64 {
    let (mut old, size) = (0_u64, size_of::<u64>());
    // SAFETY: both sets are as large as `size` says.
    unsafe {
        libc::syscall(
            libc::SYS_rt_sigprocmask,
            libc::SIG_SETMASK,
            &mask,
            &mut old,
            size,
        )
    };
    old
}
