//! A host process under ptrace, as a guest's CPU. Nothing here is about RDMA.

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::process::{self, Command};

use nix::sys::ptrace::{self, Options};
use nix::sys::signal::{Signal, kill};
use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use nix::sys::wait::{WaitStatus, wait, waitpid};
use nix::unistd::Pid;
use pinfork_sandbox::Errno;

use crate::manager::Change;
use crate::sys;

/// The length of the `syscall` instruction.
const SYSCALL_LEN: u64 = 2;
const NO_CALL: u64 = u64::MAX;
/// What the C library's `fork` passes to `clone`. We ignore the two flags for thread ids.
const FORK_FLAGS: i32 = libc::SIGCHLD | libc::CLONE_CHILD_SETTID | libc::CLONE_CHILD_CLEARTID;

/// Dropping it kills the process.
pub(crate) struct Tracee {
    pub(crate) pid: Pid,
    /// Whether it has begun a call that has not returned.
    is_in_call: bool,
    has_ended: bool,
    /// Where its code has a `syscall` instruction.
    syscall_address: u64,
}

/// Why a process has stopped.
pub(crate) enum Stop {
    Fork,
    Call { number: u64, arguments: [u64; 6] },
    Return,
    Fault { address: u64 },
    Exit { status: i32 },
}

pub(crate) fn wait_for_any() -> io::Result<(Pid, WaitStatus)> {
    let status = wait()?;
    Ok((status.pid().ok_or(io::ErrorKind::NotFound)?, status))
}

impl Tracee {
    /// Starts a program, stopped before its first instruction.
    pub(crate) fn start(mut command: Command) -> io::Result<Self> {
        let pid = sys::traced(&mut command).spawn()?.id();
        let tracee = Self::adopt(Pid::from_raw(pid.cast_signed()), 0)?;
        let options = Options::PTRACE_O_TRACESYSGOOD
            | Options::PTRACE_O_TRACEFORK
            | Options::PTRACE_O_EXITKILL;
        ptrace::setoptions(tracee.pid, options)?;
        Ok(tracee)
    }

    fn adopt(pid: Pid, syscall_address: u64) -> io::Result<Self> {
        waitpid(pid, None)?;
        Ok(Self {
            pid,
            is_in_call: false,
            has_ended: false,
            syscall_address,
        })
    }

    pub(crate) fn resume(&self) -> io::Result<()> {
        Ok(ptrace::syscall(self.pid, None)?)
    }

    pub(crate) fn stopped(&mut self, status: WaitStatus) -> io::Result<Stop> {
        match status {
            WaitStatus::PtraceSyscall(_) if self.is_in_call => {
                self.is_in_call = false;
                Ok(Stop::Return)
            }
            WaitStatus::PtraceSyscall(_) => self.begin_call(),
            WaitStatus::Stopped(_, Signal::SIGSEGV) => {
                let address = sys::fault_address(self.pid)?;
                Ok(Stop::Fault { address })
            }
            WaitStatus::Exited(_, status) => {
                self.has_ended = true;
                Ok(Stop::Exit { status })
            }
            _ => {
                self.has_ended = matches!(status, WaitStatus::Signaled(..));
                Err(io::Error::other(format!(
                    "a guest got a signal: {status:?}"
                )))
            }
        }
    }

    fn begin_call(&mut self) -> io::Result<Stop> {
        let r = ptrace::getregs(self.pid)?;
        self.is_in_call = true;
        self.syscall_address = r.rip - SYSCALL_LEN;
        Ok(match r.orig_rax.cast_signed() {
            libc::SYS_fork => Stop::Fork,
            libc::SYS_clone if r.rdi & !word(FORK_FLAGS) == 0 => Stop::Fork,
            _ => Stop::Call {
                number: r.orig_rax,
                arguments: [r.rdi, r.rsi, r.rdx, r.r10, r.r8, r.r9],
            },
        })
    }

    /// Ends the call that it has begun, without the host's running it.
    pub(crate) fn answer(&mut self, result: Result<u64, Errno>) -> io::Result<()> {
        self.take_back_call()?;
        let mut registers = ptrace::getregs(self.pid)?;
        registers.rip += SYSCALL_LEN;
        registers.rax = result.unwrap_or_else(|errno| word(-errno.raw()));
        Ok(ptrace::setregs(self.pid, registers)?)
    }

    /// Answers its `fork`, and returns the child, which is stopped too.
    pub(crate) fn fork(&mut self) -> io::Result<Self> {
        let result = self.host_call(libc::SYS_fork, &[])?;
        let pid = Pid::from_raw(result.try_into().map_err(io::Error::other)?);
        let mut child = Self::adopt(pid, self.syscall_address)?;
        ptrace::setregs(pid, ptrace::getregs(self.pid)?)?;
        child.answer(Ok(0))?;
        self.answer(Ok(result))?;
        Ok(child)
    }

    /// Changes its page tables. It has inherited the file of `frames`.
    pub(crate) fn apply(&mut self, change: &Change, frames: RawFd) -> io::Result<u64> {
        let Change { address, len, .. } = *change;
        let Some(offset) = change.offset else {
            return self.host_call(libc::SYS_munmap, &[address, len]);
        };
        let write = if change.is_writable {
            libc::PROT_WRITE
        } else {
            libc::PROT_NONE
        };
        let protection = word(libc::PROT_READ | write);
        let flags = word(libc::MAP_SHARED | libc::MAP_FIXED);
        let arguments = [address, len, protection, flags, word(frames), offset];
        self.host_call(libc::SYS_mmap, &arguments)
    }

    /// Maps a file of ours shared, wherever the host likes. The process borrows our descriptor.
    pub(crate) fn map_file(
        &mut self,
        file: BorrowedFd<'_>,
        len: u64,
        protection: i32,
        offset: u64,
    ) -> io::Result<u64> {
        sys::lend_descriptors_to(self.pid);
        let lender = self.host_call(libc::SYS_pidfd_open, &[process::id().into()])?;
        let borrowed = self.host_call(libc::SYS_pidfd_getfd, &[lender, word(file.as_raw_fd())]);
        self.host_call(libc::SYS_close, &[lender])?;
        let borrowed = borrowed?;
        let flags = word(libc::MAP_SHARED);
        let arguments = [0, len, word(protection), flags, borrowed, offset];
        let mapped = self.host_call(libc::SYS_mmap, &arguments);
        self.host_call(libc::SYS_close, &[borrowed])?;
        mapped
    }

    /// Has it make a system call of ours.
    fn host_call(&mut self, number: i64, given: &[u64]) -> io::Result<u64> {
        self.take_back_call()?;
        let saved = ptrace::getregs(self.pid)?;
        let mut arguments = [0; 6];
        arguments[..given.len()].copy_from_slice(given);
        let mut r = saved;
        [r.rdi, r.rsi, r.rdx, r.r10, r.r8, r.r9] = arguments;
        r.rax = number.cast_unsigned();
        r.rip = self.syscall_address;
        ptrace::setregs(self.pid, r)?;
        // Once to the start of the call, and once to its end.
        self.advance()?;
        self.advance()?;
        let result = ptrace::getregs(self.pid)?.rax;
        ptrace::setregs(self.pid, saved)?;
        match i32::try_from(result.cast_signed()) {
            Ok(errno @ ..0) => Err(Errno::from_raw(errno).into()),
            _ => Ok(result),
        }
    }

    /// If it has begun a call, puts it back before that, so that it makes the call again.
    fn take_back_call(&mut self) -> io::Result<()> {
        if !self.is_in_call {
            return Ok(());
        }
        let mut registers = ptrace::getregs(self.pid)?;
        let number = registers.orig_rax;
        registers.orig_rax = NO_CALL;
        ptrace::setregs(self.pid, registers)?;
        self.advance()?;
        self.is_in_call = false;
        registers.rax = number;
        registers.rip -= SYSCALL_LEN;
        Ok(ptrace::setregs(self.pid, registers)?)
    }

    /// Runs it to the next start or end of a call.
    fn advance(&self) -> io::Result<()> {
        loop {
            self.resume()?;
            if matches!(waitpid(self.pid, None)?, WaitStatus::PtraceSyscall(_)) {
                return Ok(());
            }
        }
    }
}

impl Drop for Tracee {
    fn drop(&mut self) {
        if !self.has_ended && kill(self.pid, Signal::SIGKILL).is_ok() {
            let _ = waitpid(self.pid, None);
        }
    }
}

pub(crate) fn read(pid: Pid, address: u64, bytes: &mut [u8]) -> Result<(), Errno> {
    let remote = remote(address, bytes.len())?;
    match process_vm_readv(pid, &mut [IoSliceMut::new(bytes)], &[remote]) {
        Ok(len) if len == remote.len => Ok(()),
        _ => Err(Errno::EFAULT),
    }
}

pub(crate) fn write(pid: Pid, address: u64, bytes: &[u8]) -> Result<(), Errno> {
    let remote = remote(address, bytes.len())?;
    match process_vm_writev(pid, &[IoSlice::new(bytes)], &[remote]) {
        Ok(len) if len == remote.len => Ok(()),
        _ => Err(Errno::EFAULT),
    }
}

fn remote(address: u64, len: usize) -> Result<RemoteIoVec, Errno> {
    let base = usize::try_from(address).or(Err(Errno::EFAULT))?;
    Ok(RemoteIoVec { base, len })
}

/// An `int`, in a register.
fn word(value: i32) -> u64 {
    i64::from(value).cast_unsigned()
}
