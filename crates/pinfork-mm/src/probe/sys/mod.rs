//! The guest's code, which the compiler assembles as data.
//!
//! The guest has one loop. It reads an [`Order`] and any data into [`BUFFER`], and then:
//!
//! 1. writes a byte to the pipe `wake`, if there is one;
//! 2. makes the system call `number`, unless that is negative, and keeps its `result`;
//! 3. reads a byte from the pipe `sleep`, if there is one and the result is 0;
//! 4. copies `count` bytes `from` one address `to` another, with the CPU;
//! 5. writes `reply_len` bytes, from the result on, to its standard output.
//!
//! An order with a `helper` pipe is different. Its call is a `clone` that shares the memory, and
//! the caller skips steps 3 and 4. The new thread or process, which has the order in registers:
//!
//! 1. makes the copy;
//! 2. forks if there is a pipe `sleep`, and its child joins the loop at step 3;
//! 3. writes 8 bytes, which are the fork's result, to the pipe `helper`, and exits.
//!
//! The guest exits if one of its own reads or writes fails.

#![allow(unsafe_code)]

use core::mem::offset_of;
use core::slice;

#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
mod architecture;

pub(super) use architecture::{ELF_MACHINE, number};

pub(super) const BUFFER: u64 = 0x41_0000;
pub(super) const BUFFER_LEN: usize = 32 << 10;
/// Where a helper keeps its result, out of the way of the next order.
const HELPER_RESULT: u64 = BUFFER + BUFFER_LEN as u64;
/// All that the guest writes to, but for what it maps.
pub(super) const MEMORY_LEN: u64 = BUFFER_LEN as u64 + 16;
pub(super) const SIGCHLD: u64 = 17;
/// The address of the bytes that follow an order, and follow the result in a reply.
pub(super) const DATA: u64 = BUFFER + size_of::<Order>() as u64;
pub(super) const DATA_LEN: usize = BUFFER_LEN - size_of::<Order>();

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Order {
    /// With its data.
    pub(super) len: u64,
    pub(super) reply_len: u64,
    pub(super) wake: u64,
    pub(super) sleep: u64,
    pub(super) helper: u64,
    pub(super) number: i64,
    pub(super) arguments: [u64; 6],
    pub(super) to: u64,
    pub(super) from: u64,
    pub(super) count: u64,
    pub(super) result: i64,
}

impl Order {
    /// One that makes no system call.
    pub(super) fn idle() -> Self {
        Self {
            number: -1,
            ..Self::default()
        }
    }

    pub(super) fn as_bytes(&self) -> &[u8] {
        // SAFETY: it is all 64-bit integers, so it has no padding.
        unsafe { slice::from_raw_parts((&raw const *self).cast(), size_of::<Self>()) }
    }
}

/// Assembles `$code` between two symbols. They carry the version, as a program may link two.
macro_rules! assemble {
    ($code:literal) => {
        core::arch::global_asm!(
            ".pushsection .rodata.pinfork_probe, \"a\"",
            ".balign 4",
            concat!(".globl ", $crate::probe::sys::symbol!("start")),
            concat!(".globl ", $crate::probe::sys::symbol!("end")),
            concat!(".hidden ", $crate::probe::sys::symbol!("start")),
            concat!(".hidden ", $crate::probe::sys::symbol!("end")),
            concat!($crate::probe::sys::symbol!("start"), ":"),
            $code,
            concat!($crate::probe::sys::symbol!("end"), ":"),
            ".popsection",
            buffer = const super::BUFFER,
            buffer_len = const super::BUFFER_LEN,
            read = const number::READ,
            write = const number::WRITE,
            exit = const number::EXIT,
            exit_group = const number::EXIT_GROUP,
            clone = const number::CLONE,
            sigchld = const super::SIGCHLD,
            helper_result = const super::HELPER_RESULT - super::BUFFER,
            helper = const super::offset_of!(super::Order, helper),
            reply_len = const super::offset_of!(super::Order, reply_len),
            wake = const super::offset_of!(super::Order, wake),
            sleep = const super::offset_of!(super::Order, sleep),
            number = const super::offset_of!(super::Order, number),
            arguments = const super::offset_of!(super::Order, arguments),
            to = const super::offset_of!(super::Order, to),
            from = const super::offset_of!(super::Order, from),
            count = const super::offset_of!(super::Order, count),
            result = const super::offset_of!(super::Order, result),
        );
    };
}

macro_rules! symbol {
    ($name:literal) => {
        concat!(
            "pinfork_probe_",
            env!("CARGO_PKG_VERSION_MAJOR"),
            "_",
            env!("CARGO_PKG_VERSION_MINOR"),
            "_",
            $name
        )
    };
}

use {assemble, symbol};

unsafe extern "C" {
    #[link_name = symbol!("start")]
    static START: [u8; 0];
    #[link_name = symbol!("end")]
    static END: [u8; 0];
}

/// The instructions. They run at any address.
pub(super) fn code() -> &'static [u8] {
    let (start, end) = ((&raw const START).cast::<u8>(), (&raw const END).addr());
    // SAFETY: `assemble!` put constant bytes from one symbol to the other.
    unsafe { slice::from_raw_parts(start, end - start.addr()) }
}
