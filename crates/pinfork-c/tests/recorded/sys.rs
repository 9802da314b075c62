//! The C functions, called as C calls them.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::Path;
use std::time::Duration;
use std::{mem, ptr, slice, thread};

use pinfork_c::*;
use pinfork_provider::{Errno, GuestMemory};
use pinfork_testkit_netlink::arena::Arena;
use pinfork_testkit_netlink::recorded::raw::SystemCalls;

/// The descriptor that the recorded calls are made on.
const SOCKET: c_int = 3;

/// A sandbox on the kernel of `toy.c`.
pub(crate) struct Library {
    sandbox: *mut Sandbox,
    _toy: Box<Toy>,
    _code: libloading::Library,
}

/// `struct toy`, which is sound if it is zeros.
type Toy = Cell<[c_int; 4]>;

/// `struct other_memory`.
#[repr(C)]
struct OtherMemory {
    read: unsafe extern "C" fn(*mut c_void, u64, *mut c_void, usize) -> c_int,
    write: unsafe extern "C" fn(*mut c_void, u64, *const c_void, usize) -> c_int,
    arena: Cell<*const Arena>,
}

/// A guest with one socket.
pub(crate) struct Open {
    guest: *mut Guest,
    memory: Box<OtherMemory>,
    file: Cell<*mut File>,
    closes_on_exec: Cell<bool>,
}

#[track_caller]
fn checked(function: impl FnOnce(*mut c_char) -> c_int) -> c_int {
    let mut message = [0; PINFORK_MESSAGE_SIZE];
    let status = function(message.as_mut_ptr().cast());
    assert_eq!(CStr::from_bytes_until_nul(&message), Ok(c""));
    status
}

impl Library {
    /// `code` is `toy.c`, built as a shared library.
    pub(crate) fn confirmed(inventory: &str, code: &Path) -> Self {
        let devices = DeviceSource {
            size: size_of::<DeviceSource>(),
            source: PINFORK_DEVICES_INVENTORY,
            inventory: inventory.as_ptr().cast(),
            inventory_len: inventory.len(),
            // SAFETY: it holds only numbers and pointers.
            ..unsafe { mem::zeroed() }
        };
        // SAFETY: loading it runs no code.
        let code = unsafe { libloading::Library::new(code) }.unwrap();
        // SAFETY: that is the function's type.
        let make = unsafe { code.get::<extern "C" fn(&Toy) -> Kernel>("toy_kernel_without_fork") };
        let toy = Box::default();
        let kernel = make.unwrap()(&toy);
        let mut sandbox = ptr::null_mut();
        // SAFETY: each pointer is what the header asks for.
        checked(|message| unsafe { pinfork_sandbox_new(&kernel, &devices, &mut sandbox, message) });
        Self {
            sandbox,
            _toy: toy,
            _code: code,
        }
    }
}

unsafe extern "C" fn read(
    arena: *mut c_void,
    address: u64,
    bytes: *mut c_void,
    len: usize,
) -> c_int {
    // SAFETY: the context is the arena.
    let arena = unsafe { &*arena.cast::<Arena>() };
    // SAFETY: the library gives a buffer of that length.
    let bytes = unsafe { slice::from_raw_parts_mut(bytes.cast(), len) };
    arena.read(address, bytes).is_err().into()
}

unsafe extern "C" fn write(
    arena: *mut c_void,
    address: u64,
    bytes: *const c_void,
    len: usize,
) -> c_int {
    // SAFETY: the context is the arena.
    let arena = unsafe { &*arena.cast::<Arena>() };
    // SAFETY: the library gives a buffer of that length.
    let bytes = unsafe { slice::from_raw_parts(bytes.cast(), len) };
    arena.write(address, bytes).is_err().into()
}

unsafe extern "C" fn install(open: *mut c_void, file: *mut File, close_on_exec: c_int) -> c_int {
    // SAFETY: that is the task's context.
    let open = unsafe { &*open.cast::<Open>() };
    open.file.set(file);
    open.closes_on_exec.set(close_on_exec == 1);
    SOCKET
}

unsafe extern "C" fn find_file(open: *mut c_void, _descriptor: c_int) -> *mut File {
    // SAFETY: that is the task's context, and it holds a reference to its file.
    unsafe { pinfork_file_dup((*open.cast::<Open>()).file.get()) }
}

extern "C" fn close(_open: *mut c_void, _descriptor: c_int) {
    unreachable!("only the proxy takes a descriptor back");
}

impl Open {
    fn run(&self, pid: u32, number: u64, arguments: [u64; 6]) -> Result<u64, Errno> {
        let mut call = Call {
            size: size_of::<Call>(),
            arch: if cfg!(target_arch = "x86_64") {
                PINFORK_ARCH_X86_64
            } else {
                PINFORK_ARCH_AARCH64
            },
            number,
            arguments,
            // SAFETY: it holds only numbers.
            ..unsafe { mem::zeroed() }
        };
        let task = Task {
            size: size_of::<Task>(),
            context: ptr::from_ref(self).cast_mut().cast(),
            pid,
            install: Some(install),
            file: Some(find_file),
            close: Some(close),
            dma_buf: None,
        };
        loop {
            // SAFETY: each pointer is what the header asks for.
            let run =
                |message| unsafe { pinfork_guest_syscall(self.guest, &mut call, &task, message) };
            match checked(run) {
                PINFORK_NOT_OURS => return Err(Errno::ENOTTY),
                PINFORK_WAIT => {
                    let timeout = call.timeout_ns.try_into().expect("a timeout");
                    thread::sleep(Duration::from_nanos(timeout));
                }
                _ => break,
            }
        }
        u64::try_from(call.result).map_err(|_| Errno::from_raw(call.result.try_into().unwrap()))
    }
}

impl SystemCalls for Library {
    type Socket = Open;

    fn open(&self, number: u64, arguments: [u64; 6]) -> Result<(Open, bool), Errno> {
        let memory = Box::new(OtherMemory {
            read,
            write,
            arena: Cell::new(ptr::null()),
        });
        let platform = ptr::from_ref(&*memory).expose_provenance();
        let mut guest = ptr::null_mut();
        // SAFETY: each pointer is what the header asks for.
        checked(|message| unsafe {
            pinfork_guest_spawn(self.sandbox, platform, &mut guest, message)
        });
        let open = Open {
            guest,
            memory,
            file: Cell::new(ptr::null_mut()),
            closes_on_exec: Cell::new(false),
        };
        open.run(1, number, arguments)?;
        let closes_on_exec = open.closes_on_exec.get();
        Ok((open, closes_on_exec))
    }

    fn poll(open: &Open) -> i16 {
        // SAFETY: each pointer is what the header asks for.
        let events = checked(|message| unsafe { pinfork_file_poll(open.file.get(), message) });
        events.try_into().unwrap()
    }

    fn call(
        open: &mut Open,
        pid: u32,
        number: u64,
        arguments: [u64; 6],
        memory: &Arena,
    ) -> Result<u64, Errno> {
        open.memory.arena.set(memory);
        open.run(pid, number, arguments)
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        // SAFETY: it is not used again.
        unsafe { pinfork_sandbox_free(self.sandbox) }
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        // SAFETY: it is not used again.
        unsafe { pinfork_file_close(self.file.get()) };
        // SAFETY: nor is this.
        unsafe { pinfork_guest_free(self.guest) };
    }
}
