//! A guest process, and what its system calls have in common.

use std::ops::Range;
use std::rc::Rc;
use std::time::Instant;

use pinfork_mm::manager::{self, Address, PAGE_SIZE};
use pinfork_sandbox::Call;
use rustix::event::PollFlags;

use crate::file::{Descriptors, OpenFile};
use crate::netlink::Space;
use crate::stub::Stub;
use crate::tracee::Registers;

/// The most bytes that one system call moves.
pub(crate) const MAX_TRANSFER: usize = 16 << 20;

pub(crate) struct Task {
    pub(crate) pid: u32,
    pub(crate) space: Space,
    pub(crate) stub: Stub,
    pub(crate) registers: Registers,
    pub(crate) descriptors: Descriptors,
    /// From the end of the program to the break.
    pub(crate) heap: Range<u64>,
    /// Bit `n - 1` is set if signal `n` is ignored.
    pub(crate) ignored_signals: u64,
    /// Whether its system call has to be tried again.
    pub(crate) blocked: bool,
    pub(crate) wait: Wait,
    /// The instruction and the address, if its last stop was a protection fault.
    pub(crate) last_violation: Option<(u64, u64)>,
}

/// What a blocked system call keeps from one try to the next.
#[derive(Default)]
pub(crate) struct Wait {
    /// The events that could end it. Each try names them anew.
    pub(crate) files: Vec<(Rc<OpenFile>, PollFlags)>,
    pub(crate) deadline: Option<Instant>,
    /// The bytes that it has moved so far.
    pub(crate) moved: u64,
    /// A call of pinfork's.
    pub(crate) netlink: Option<Call>,
}

/// Why a system call does not return a value.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum CallError {
    Errno(i32),
    /// It has to wait, and will be tried again.
    Blocked,
    /// The process ends, with this status for `wait4`.
    Exit(i32),
}

pub(crate) type CallResult<T = u64> = Result<T, CallError>;

pub(crate) const INVALID: CallError = CallError::Errno(libc::EINVAL);
pub(crate) const NOT_READY: CallError = CallError::Errno(libc::EAGAIN);
pub(crate) const NOT_SERVED: CallError = CallError::Errno(libc::ENOSYS);

/// For the calls that the sentry makes on its own behalf.
impl From<CallError> for anyhow::Error {
    fn from(error: CallError) -> Self {
        match error {
            CallError::Errno(errno) => std::io::Error::from_raw_os_error(errno).into(),
            other => anyhow::anyhow!("{other:?}"),
        }
    }
}

impl From<manager::Error> for CallError {
    fn from(error: manager::Error) -> Self {
        Self::Errno(error.errno())
    }
}

impl From<pinfork_sandbox::Errno> for CallError {
    fn from(errno: pinfork_sandbox::Errno) -> Self {
        Self::Errno(errno.raw())
    }
}

impl From<rustix::io::Errno> for CallError {
    fn from(errno: rustix::io::Errno) -> Self {
        Self::Errno(errno.raw_os_error())
    }
}

impl From<std::io::Error> for CallError {
    fn from(error: std::io::Error) -> Self {
        pinfork_sandbox::Errno::from(error).into()
    }
}

/// An `int` argument, of whose register Linux reads the low half.
#[allow(clippy::cast_possible_truncation, reason = "that is the point")]
pub(crate) fn int(register: u64) -> i32 {
    register as i32
}

/// `len`, cut to what one call moves.
pub(crate) fn capped(len: u64) -> usize {
    usize::try_from(len).map_or(MAX_TRANSFER, |len| len.min(MAX_TRANSFER))
}

impl Task {
    pub(crate) fn new(pid: u32, space: Space, stub: Stub, descriptors: Descriptors) -> Self {
        Self {
            pid,
            space,
            registers: stub.initial,
            stub,
            descriptors,
            heap: 0..0,
            ignored_signals: 0,
            blocked: false,
            wait: Wait::default(),
            last_violation: None,
        }
    }

    /// Gives its system call a result. Returns its status if that has ended it.
    pub(crate) fn finish_call(&mut self, result: CallResult) -> Option<i32> {
        self.blocked = result == Err(CallError::Blocked);
        self.registers.rax = match result {
            Ok(value) => value,
            Err(CallError::Errno(errno)) => i64::from(-errno).cast_unsigned(),
            Err(CallError::Blocked) => return None,
            Err(CallError::Exit(status)) => return Some(status),
        };
        self.wait = Wait::default();
        // It is in no system call now, so the host has none to make or to restart.
        self.registers.orig_rax = u64::MAX;
        None
    }

    /// Reads `len` bytes, or [`MAX_TRANSFER`] if that is less.
    pub(crate) fn read(&self, address: u64, len: u64) -> CallResult<Vec<u8>> {
        let mut bytes = vec![0; capped(len)];
        self.space.read(Address::new(address), &mut bytes)?;
        Ok(bytes)
    }

    /// Reads a structure of `N` 64-bit fields.
    pub(crate) fn read_words<const N: usize>(&self, address: u64) -> CallResult<[u64; N]> {
        let mut words = [[0; 8]; N];
        self.space
            .read(Address::new(address), words.as_flattened_mut())?;
        Ok(words.map(u64::from_ne_bytes))
    }

    pub(crate) fn read_int(&self, address: u64) -> CallResult<i32> {
        let mut bytes = [0; 4];
        self.space.read(Address::new(address), &mut bytes)?;
        Ok(i32::from_ne_bytes(bytes))
    }

    /// Reads a C string, without its terminator.
    pub(crate) fn read_path(&self, mut address: u64) -> CallResult<Vec<u8>> {
        let mut path = Vec::new();
        while path.len() < libc::PATH_MAX as usize {
            // A page at a time, since the string may end just before an unmapped one.
            let part = self.read(address, PAGE_SIZE - address % PAGE_SIZE)?;
            if let Some(end) = part.iter().position(|&byte| byte == 0) {
                path.extend(&part[..end]);
                return Ok(path);
            }
            address += part.len() as u64;
            path.extend(part);
        }
        Err(CallError::Errno(libc::ENAMETOOLONG))
    }

    /// Returns 0, as most calls do once they have filled in their answer.
    pub(crate) fn write(&self, address: u64, bytes: &[u8]) -> CallResult {
        self.space.write(Address::new(address), bytes)?;
        Ok(0)
    }

    pub(crate) fn write_words<const N: usize>(&self, address: u64, words: [u64; N]) -> CallResult {
        self.write(address, words.map(u64::to_ne_bytes).as_flattened())
    }

    /// For an answer that the guest declines with a null pointer.
    pub(crate) fn write_words_if_asked<const N: usize>(
        &self,
        address: u64,
        words: [u64; N],
    ) -> CallResult {
        match address {
            0 => Ok(0),
            _ => self.write_words(address, words),
        }
    }
}
