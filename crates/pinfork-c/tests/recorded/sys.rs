//! The C functions, called as C calls them.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::Path;
use std::{mem, ptr, slice};

use pinfork_c::*;
use pinfork_provider::{Errno, GuestMemory};

use pinfork_testkit_netlink::arena::Arena;
use pinfork_testkit_netlink::recorded::raw::SystemCalls;

pub(crate) struct Library(*mut Provider);
pub(crate) struct Open(*mut Socket);

#[track_caller]
fn checked(function: impl FnOnce(*mut c_char) -> c_int) -> c_int {
    let mut message = [0; PINFORK_MESSAGE_SIZE];
    let status = function(message.as_mut_ptr().cast());
    assert_eq!(CStr::from_bytes_until_nul(&message), Ok(c""));
    status
}

impl Library {
    /// `toy` is `toy.c`, built as a shared library.
    pub(crate) fn confirmed(inventory: &str, toy: &Path) -> Self {
        let devices = DeviceSource {
            size: size_of::<DeviceSource>(),
            source: PINFORK_DEVICES_INVENTORY,
            inventory: inventory.as_ptr().cast(),
            inventory_len: inventory.len(),
            wake: None,
            context: ptr::null_mut(),
        };
        let mut provider = ptr::null_mut();
        // SAFETY: each pointer is what the header asks for.
        checked(|message| unsafe { pinfork_provider_new(&devices, &mut provider, message) });
        // SAFETY: loading it runs no code.
        let toy = unsafe { libloading::Library::new(toy) }.unwrap();
        // SAFETY: that is the function's type. A `struct toy` is one `int`.
        let make = unsafe { toy.get::<extern "C" fn(&c_int) -> Manager>("toy_manager") }.unwrap();
        let manager = make(&1);
        // SAFETY: each pointer is what the header asks for.
        checked(|message| unsafe { pinfork_provider_confirm_manager(provider, &manager, message) });
        Self(provider)
    }
}

fn decode(number: u64, arguments: [u64; 6]) -> Option<Call> {
    let is_x86_64 = cfg!(target_arch = "x86_64");
    let mut call = Call {
        size: size_of::<Call>(),
        arch: if is_x86_64 {
            PINFORK_ARCH_X86_64
        } else {
            PINFORK_ARCH_AARCH64
        },
        number,
        arguments,
        // SAFETY: it holds only numbers.
        ..unsafe { mem::zeroed() }
    };
    // SAFETY: each pointer is what the header asks for.
    let kind = checked(|message| unsafe { pinfork_decode(&mut call, message) });
    (kind != PINFORK_NOT_OURS).then_some(call)
}

fn result(call: &Call) -> Result<u64, Errno> {
    (call.result.try_into()).map_err(|_| Errno::from_raw(call.result.try_into().unwrap()))
}

unsafe extern "C" fn read(
    arena: *mut c_void,
    address: u64,
    bytes: *mut c_void,
    len: usize,
) -> c_int {
    // SAFETY: the context is the arena, and the library gives a buffer of that length.
    let (arena, bytes) = unsafe {
        (
            &*arena.cast::<Arena>(),
            slice::from_raw_parts_mut(bytes.cast(), len),
        )
    };
    arena.read(address, bytes).is_err().into()
}

unsafe extern "C" fn write(
    arena: *mut c_void,
    address: u64,
    bytes: *const c_void,
    len: usize,
) -> c_int {
    // SAFETY: as above.
    let (arena, bytes) = unsafe {
        (
            &*arena.cast::<Arena>(),
            slice::from_raw_parts(bytes.cast(), len),
        )
    };
    arena.write(address, bytes).is_err().into()
}

impl SystemCalls for Library {
    type Socket = Open;

    fn open(&self, number: u64, arguments: [u64; 6]) -> Result<(Open, bool), Errno> {
        let (mut call, mut socket) = (decode(number, arguments).unwrap(), ptr::null_mut());
        // SAFETY: each pointer is what the header asks for.
        checked(|message| unsafe { pinfork_socket_open(self.0, &mut call, &mut socket, message) });
        result(&call).map(|_| (Open(socket), call.close_on_exec == 1))
    }

    fn poll(socket: &Open) -> i16 {
        // SAFETY: each pointer is what the header asks for.
        let events = checked(|message| unsafe { pinfork_socket_poll(socket.0, message) });
        events.try_into().unwrap()
    }

    fn call(
        socket: &mut Open,
        pid: u32,
        number: u64,
        arguments: [u64; 6],
        memory: &Arena,
    ) -> Result<u64, Errno> {
        let mut call = decode(number, arguments).ok_or(Errno::ENOTTY)?;
        let guest = Guest {
            size: size_of::<Guest>(),
            pid,
            read: Some(read),
            write: Some(write),
            context: ptr::from_ref(memory).cast_mut().cast(),
        };
        // SAFETY: each pointer is what the header asks for.
        while checked(|message| unsafe {
            pinfork_socket_call(socket.0, &mut call, &guest, message)
        }) == PINFORK_WAIT
        {
            call.waited_ns = call.timeout_ns.try_into().expect("a timeout");
        }
        result(&call)
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        // SAFETY: it is not used again.
        unsafe { pinfork_provider_free(self.0) }
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        // SAFETY: it is not used again.
        unsafe { pinfork_socket_close(self.0) }
    }
}
