//! The functions that run a guest's system calls.

use alloc::format;
use alloc::string::String;
use core::ffi::{c_char, c_int};
use core::mem::{self, MaybeUninit};
use core::time::Duration;

use pinfork_provider::Errno;
use pinfork_provider::syscall::Arch;

use super::pointers::{boundary, exclusive, shared, structure, text};
use super::task::{Descriptors, Task};
use crate::failure::{Failure, Result};
use crate::{Guest, backend};

/// A guest on x86-64.
pub const PINFORK_ARCH_X86_64: u32 = 1;
/// A guest on 64-bit Arm.
pub const PINFORK_ARCH_AARCH64: u32 = 2;

/// The call is not about RDMA, or is one that all files take alike, such as `close`. Run it yourself.
pub const PINFORK_NOT_OURS: c_int = 0;
/// The call blocks on the file of its first argument. Sleep on `pinfork_file_readiness` for up to
/// `timeout_ns`, and make the same call again. If a signal comes first, the guest gets `result`.
pub const PINFORK_WAIT: c_int = 1;
/// The call is over, and the guest gets its `result`.
pub const PINFORK_DONE: c_int = 2;

/// One system call of a guest. Set the fields up to `arguments`, and the rest to zero.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Call {
    /// Of this structure.
    pub size: usize,
    /// One of `PINFORK_ARCH_*`.
    pub arch: u32,
    /// The number of the system call.
    pub number: u64,
    /// Its registers.
    pub arguments: [u64; 6],
    /// What the guest gets, which is a negative errno if the call fails.
    pub result: i64,
    /// After `PINFORK_WAIT`: how long to sleep at most, or -1 for no limit.
    pub timeout_ns: i64,
    /// Without std, a file has no descriptor to sleep on. Unless this is 0, wake those who poll the
    /// call's file for these events, and the calls that wait on it.
    pub wake: i32,
    /// pinfork's, for a call that waits.
    pub state_tag: u64,
    /// pinfork's. It needs no freeing, and may be copied.
    pub state: [MaybeUninit<u64>; 32],
}

/// How far a call has come.
pub(crate) enum Progress {
    NotOurs,
    Wait {
        timeout: Option<Duration>,
    },
    Done {
        result: core::result::Result<u64, Errno>,
        wake: i16,
    },
}

/// What [`Call::state`] holds while [`Call::state_tag`] is [`WAITING`].
struct Waiting {
    number: u64,
    arguments: [u64; 6],
    call: backend::Call,
}

const WAITING: u64 = u64::from_be_bytes(*b"pinfork2");

const _: () = assert!(size_of::<Waiting>() <= size_of::<[u64; 32]>());
const _: () = assert!(align_of::<Waiting>() <= align_of::<u64>());
const _: () = assert!(!mem::needs_drop::<Waiting>());

impl Call {
    /// # Safety
    ///
    /// As for [`structure`] and [`exclusive`].
    unsafe fn from_pointer<'a>(call: *mut Self) -> Result<&'a mut Self> {
        // SAFETY: the caller's promise.
        unsafe { structure(call, "call").and_then(|_| exclusive(call, "call")) }
    }

    /// The call from its start, or from where it began to wait.
    fn resume(&mut self) -> Result<backend::Call> {
        if mem::take(&mut self.state_tag) == WAITING {
            // SAFETY: with this tag, `suspend` put one there, and the embedder leaves it alone.
            let waiting = unsafe { self.state.as_ptr().cast::<Waiting>().read() };
            if (waiting.number, waiting.arguments) != (self.number, self.arguments) {
                let message = "call was changed while it waited; start a new call from zeros";
                return Err(Failure::invalid(message));
            }
            return Ok(waiting.call);
        }
        let arch = match self.arch {
            PINFORK_ARCH_X86_64 => Arch::X86_64,
            PINFORK_ARCH_AARCH64 => Arch::Aarch64,
            other => {
                let message = format!("call->arch is {other}; set it to one of PINFORK_ARCH_*");
                return Err(Failure::invalid(message));
            }
        };
        Ok(backend::Call::new(arch, self.number, self.arguments))
    }

    fn suspend(&mut self, call: backend::Call, timeout: Option<Duration>) {
        self.set_result(call.interrupted(), 0);
        self.timeout_ns = match timeout {
            Some(timeout) => timeout.as_nanos().try_into().unwrap_or(i64::MAX),
            None => -1,
        };
        let waiting = Waiting {
            number: self.number,
            arguments: self.arguments,
            call,
        };
        // SAFETY: it fits and is aligned, as asserted above.
        unsafe { self.state.as_mut_ptr().cast::<Waiting>().write(waiting) };
        self.state_tag = WAITING;
    }

    fn set_result(&mut self, result: core::result::Result<u64, Errno>, wake: i16) {
        self.result = match result {
            Ok(value) => value.cast_signed(),
            Err(errno) => (-errno.raw()).into(),
        };
        self.wake = wake.into();
    }
}

/// Runs a call if it asks for a NETLINK_RDMA socket, or is made on one of pinfork's files.
///
/// Give it every system call. It returns `PINFORK_NOT_OURS`, `PINFORK_WAIT` or `PINFORK_DONE`, even
/// if the guest's call fails. It never waits for a guest or an event, though it may for a driver.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfork_guest_syscall(
    guest: *const Guest,
    call: *mut Call,
    task: *const Task,
    message: *mut c_char,
) -> c_int {
    let body = |_: &mut String| {
        // SAFETY: the embedder's pointers are as the header says.
        let (guest, call, mut task) = unsafe {
            (
                shared(guest, "guest")?,
                Call::from_pointer(call)?,
                Descriptors::from_pointer(task)?,
            )
        };
        let mut running = call.resume()?;
        match guest.syscall(&mut running, &mut task)? {
            Progress::NotOurs => Ok(PINFORK_NOT_OURS),
            Progress::Wait { timeout } => {
                call.suspend(running, timeout);
                Ok(PINFORK_WAIT)
            }
            Progress::Done { result, wake } => {
                call.set_result(result, wake);
                Ok(PINFORK_DONE)
            }
        }
    };
    // SAFETY: as above.
    unsafe { boundary(message, body) }
}

/// The guest's `open` of `name` in /dev/infiniband. Returns the descriptor that `task` gave the
/// file, or the guest's negative errno.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfork_guest_open_device(
    guest: *const Guest,
    name: *const c_char,
    flags: c_int,
    task: *const Task,
    message: *mut c_char,
) -> c_int {
    let body = |_: &mut String| {
        // SAFETY: the embedder's pointers are as the header says.
        let (guest, name, mut task) = unsafe {
            (
                shared(guest, "guest")?,
                text(name, "name")?,
                Descriptors::from_pointer(task)?,
            )
        };
        Ok(guest.open_device(&name, flags, &mut task)?)
    };
    // SAFETY: as above.
    unsafe { boundary(message, body) }
}
