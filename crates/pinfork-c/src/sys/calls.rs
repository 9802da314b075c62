//! The functions on a guest's system calls and on sockets.

use alloc::boxed::Box;
use alloc::format;
use alloc::string::String;
use core::ffi::{c_char, c_int, c_void};
use core::mem::{self, MaybeUninit};
use core::time::Duration;

use pinfork_provider::syscall::{self, Arch, Outcome};
use pinfork_provider::{Errno, GuestMemory};

use super::pointers::{boundary, exclusive, free, output, shared, structure};
use crate::failure::{Failure, Result};
use crate::{Provider, Socket};

/// A guest on x86-64.
pub const PINFORK_ARCH_X86_64: u32 = 1;
/// A guest on 64-bit Arm.
pub const PINFORK_ARCH_AARCH64: u32 = 2;

/// The call is none of pinfork's business.
pub const PINFORK_NOT_OURS: c_int = 0;
/// The call asks for a new socket: give it to `pinfork_socket_open`.
pub const PINFORK_OPENS: c_int = 1;
/// If the call's `descriptor` is one of pinfork's sockets, give it to `pinfork_socket_call`.
pub const PINFORK_USES: c_int = 2;

/// The call is over, and has its `result`.
pub const PINFORK_DONE: c_int = 0;
/// The call blocks. Sleep until the socket is woken or `timeout_ns` has passed, set `waited_ns`,
/// and make it again. If a signal comes first, return `result`.
pub const PINFORK_WAIT: c_int = 1;

/// One system call of a guest. Set the fields up to `arguments`, and give it to `pinfork_decode`.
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
    /// After `PINFORK_USES`: the descriptor that it is made on.
    pub descriptor: i32,
    /// After `PINFORK_OPENS`: 1 if the new descriptor is to be closed on exec.
    pub close_on_exec: i32,
    /// What the guest gets, which is a negative errno if the call fails.
    pub result: i64,
    /// Unless it is 0, wake those who poll the socket for these events, and calls that wait on it.
    pub wake: i32,
    /// After `PINFORK_WAIT`: how long to sleep at most, or -1 for no limit.
    pub timeout_ns: i64,
    /// Before making it again: how long you slept.
    pub waited_ns: u64,
    /// pinfork's. It needs no freeing, and may be copied.
    pub state: [MaybeUninit<u64>; 24],
    /// pinfork's.
    pub state_tag: u64,
}

/// What [`Call::state_tag`] holds while [`Call::state`] holds a decoded call.
const DECODED: u64 = u64::from_be_bytes(*b"pinfork1");

const _: () = assert!(size_of::<syscall::Call>() <= size_of::<[u64; 24]>());
const _: () = assert!(align_of::<syscall::Call>() <= align_of::<u64>());
const _: () = assert!(!mem::needs_drop::<syscall::Call>());

impl Call {
    /// # Safety
    ///
    /// As for [`structure`] and [`exclusive`].
    unsafe fn from_pointer<'a>(call: *mut Self) -> Result<&'a mut Self> {
        // SAFETY: the caller's promise.
        unsafe { structure(call, "call").and_then(|_| exclusive(call, "call")) }
    }

    /// The decoded call, if it is of the kind that `opens` says.
    fn decoded(&mut self, opens: bool) -> Result<&mut syscall::Call> {
        // SAFETY: with this tag, `pinfork_decode` put one there, and the embedder leaves it alone.
        let decoded = (self.state_tag == DECODED)
            .then(|| unsafe { &mut *self.state.as_mut_ptr().cast::<syscall::Call>() });
        let wanted = if opens {
            "PINFORK_OPENS"
        } else {
            "PINFORK_USES"
        };
        let wrong = || Failure::invalid(format!("pinfork_decode did not return {wanted} for call"));
        decoded
            .filter(|call| call.descriptor().is_none() == opens)
            .ok_or_else(wrong)
    }

    fn finish(&mut self, result: core::result::Result<u64, Errno>, wake: i16) {
        self.result = result.map_or_else(|errno| (-errno.raw()).into(), u64::cast_signed);
        self.wake = wake.into();
    }
}

/// The process that makes a call.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Guest {
    /// Of this structure.
    pub size: usize,
    /// Its process id, as it knows that.
    pub pid: u32,
    /// Copies all `len` bytes out of its memory and returns 0, or fails. The address is unchecked.
    pub read: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            address: u64,
            bytes: *mut c_void,
            len: usize,
        ) -> c_int,
    >,
    /// The same into its memory, as its own stores would: a read-only page is a failure.
    pub write: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            address: u64,
            bytes: *const c_void,
            len: usize,
        ) -> c_int,
    >,
    /// For those two.
    pub context: *mut c_void,
}

struct Memory {
    read: unsafe extern "C" fn(*mut c_void, u64, *mut c_void, usize) -> c_int,
    write: unsafe extern "C" fn(*mut c_void, u64, *const c_void, usize) -> c_int,
    context: *mut c_void,
}

impl GuestMemory for Memory {
    fn read(&self, address: u64, bytes: &mut [u8]) -> core::result::Result<(), Errno> {
        // SAFETY: the embedder gave the callback with this context, and the buffer is as long as said.
        let status = unsafe {
            (self.read)(
                self.context,
                address,
                bytes.as_mut_ptr().cast(),
                bytes.len(),
            )
        };
        (status == 0).then_some(()).ok_or(Errno::EFAULT)
    }

    fn write(&self, address: u64, bytes: &[u8]) -> core::result::Result<(), Errno> {
        // SAFETY: as above.
        let status =
            unsafe { (self.write)(self.context, address, bytes.as_ptr().cast(), bytes.len()) };
        (status == 0).then_some(()).ok_or(Errno::EFAULT)
    }
}

/// Returns `PINFORK_NOT_OURS`, `PINFORK_OPENS` or `PINFORK_USES`.
///
/// `close`, `dup`, `poll`, `fstat` and whatever else all sockets do alike are not pinfork's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfork_decode(call: *mut Call, message: *mut c_char) -> c_int {
    let body = |_: &mut String| {
        // SAFETY: the embedder's pointers are as the header says.
        let call = unsafe { Call::from_pointer(call) }?;
        (call.state_tag, call.waited_ns) = (0, 0);
        let arch = match call.arch {
            PINFORK_ARCH_X86_64 => Arch::X86_64,
            PINFORK_ARCH_AARCH64 => Arch::Aarch64,
            other => {
                let message = format!("call->arch is {other}; set it to one of PINFORK_ARCH_*");
                return Err(Failure::invalid(message));
            }
        };
        let Some(decoded) = syscall::Call::decode(arch, call.number, call.arguments) else {
            return Ok(PINFORK_NOT_OURS);
        };
        let descriptor = decoded.descriptor();
        call.descriptor = descriptor.unwrap_or(-1);
        call.close_on_exec = decoded.closes_on_exec().into();
        // SAFETY: it fits and is aligned, as asserted above.
        unsafe {
            call.state
                .as_mut_ptr()
                .cast::<syscall::Call>()
                .write(decoded)
        };
        call.state_tag = DECODED;
        Ok(descriptor.map_or(PINFORK_OPENS, |_| PINFORK_USES))
    };
    // SAFETY: as above.
    unsafe { boundary(message, body) }
}

/// Runs a call that asks for a new socket, and returns `PINFORK_DONE`.
///
/// Give the socket a descriptor. If it is null, the guest gets the call's `result` instead.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfork_socket_open(
    provider: *const Provider,
    call: *mut Call,
    socket: *mut *mut Socket,
    message: *mut c_char,
) -> c_int {
    let body = |_: &mut String| {
        // SAFETY: the embedder's pointers are as the header says.
        let (socket, provider, call) = unsafe {
            (
                output(socket, "socket")?,
                shared(provider, "provider")?,
                Call::from_pointer(call)?,
            )
        };
        let opened = provider.open(call.decoded(true)?);
        let stored = opened.map(|opened| *socket = Box::into_raw(Box::new(opened)));
        call.finish(stored.map(|()| 0), 0);
        Ok(PINFORK_DONE)
    };
    // SAFETY: as above.
    unsafe { boundary(message, body) }
}

/// Runs any other call on its socket. Returns `PINFORK_DONE` or `PINFORK_WAIT`.
///
/// It never waits for a datagram, but a send may first read the devices of `PINFORK_DEVICES_HOST`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfork_socket_call(
    socket: *mut Socket,
    call: *mut Call,
    guest: *const Guest,
    message: *mut c_char,
) -> c_int {
    let body = |_: &mut String| {
        // SAFETY: the embedder's pointers are as the header says.
        let (socket, call, guest) = unsafe {
            (
                exclusive(socket, "socket")?,
                Call::from_pointer(call)?,
                structure(guest, "guest")?,
            )
        };
        let memory = Memory {
            read: guest.read.ok_or_else(|| Failure::null("guest->read"))?,
            write: guest.write.ok_or_else(|| Failure::null("guest->write"))?,
            context: guest.context,
        };
        let waited = Duration::from_nanos(mem::take(&mut call.waited_ns));
        let decoded = call.decoded(false)?;
        decoded.waited(waited);
        match socket.call(decoded, guest.pid, &memory) {
            Outcome::Done { result, wake, .. } => {
                call.finish(result, wake);
                Ok(PINFORK_DONE)
            }
            Outcome::Wait { timeout, .. } => {
                let after_signal = decoded.interrupted();
                call.finish(after_signal, 0);
                let nanoseconds = |time: Duration| time.as_nanos().try_into().unwrap_or(i64::MAX);
                call.timeout_ns = timeout.map_or(-1, nanoseconds);
                Ok(PINFORK_WAIT)
            }
        }
    };
    // SAFETY: as above.
    unsafe { boundary(message, body) }
}

/// Returns the `revents` that `poll` would report if asked for everything.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfork_socket_poll(socket: *const Socket, message: *mut c_char) -> c_int {
    // SAFETY: the embedder's pointers are as the header says.
    unsafe { boundary(message, |_| Ok(shared(socket, "socket")?.poll().into())) }
}

/// Frees a socket, unless it is null. Call it when its last descriptor is closed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfork_socket_close(socket: *mut Socket) {
    // SAFETY: it came from `pinfork_socket_open`, and the embedder is done with it.
    unsafe { free(socket) }
}
