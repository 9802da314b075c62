//! ptrace, and a memfd to execute.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::{mem, ptr};

use libc::{c_int, c_uint, c_void};

pub(crate) type Registers = libc::user_regs_struct;

const NT_X86_XSTATE: usize = 0x202;
/// More than the largest XSAVE area, which is AMX's 11 KiB.
const MAX_XSTATE: usize = 16 << 10;

/// A child process that is stopped, except during [`resume`](Self::resume). Killed on drop.
#[derive(Debug)]
pub(crate) struct Tracee(libc::pid_t);

impl Tracee {
    /// Executes `image`, with `input` as descriptor 0, and stops it at its first instruction.
    pub(crate) fn spawn(image: &[u8], input: OwnedFd) -> io::Result<Self> {
        // SAFETY: the name is a C string.
        let fd = check(unsafe { libc::memfd_create(c"stub".as_ptr(), libc::MFD_CLOEXEC) })?;
        // SAFETY: the descriptor is new, so nobody else owns it.
        let mut file = unsafe { File::from_raw_fd(fd) };
        file.write_all(image)?;
        let mut command = Command::new(format!("/proc/self/fd/{}", file.as_raw_fd()));
        command
            .env_clear()
            .process_group(0)
            .stdin(input)
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        // SAFETY: this request ignores its other arguments.
        let trace_me =
            || check(unsafe { libc::ptrace(libc::PTRACE_TRACEME, 0, 0usize, 0usize) }).map(drop);
        // SAFETY: the closure makes one system call, which is allowed between fork and exec.
        unsafe { command.pre_exec(trace_me) };
        let tracee = Self(command.spawn()?.id().cast_signed());
        tracee.wait()?;
        let options = (libc::PTRACE_O_EXITKILL | libc::PTRACE_O_TRACESYSGOOD) as usize;
        // SAFETY: this request takes its data as an integer.
        unsafe {
            tracee.request(
                libc::PTRACE_SETOPTIONS,
                0,
                ptr::without_provenance_mut(options),
            )
        }?;
        Ok(tracee)
    }

    /// Runs it from `registers` until it stops, and returns the signal, which it never gets.
    /// Unless `native`, a system call stops it with `SIGTRAP | 0x80` instead of being made.
    pub(crate) fn resume(&self, registers: &mut Registers, native: bool) -> io::Result<c_int> {
        // SAFETY: this request reads a `user_regs_struct`.
        unsafe { self.request(libc::PTRACE_SETREGS, 0, ptr::from_mut(registers).cast()) }?;
        let how = if native {
            libc::PTRACE_CONT
        } else {
            libc::PTRACE_SYSEMU
        };
        // SAFETY: these requests take their data as a signal number.
        unsafe { self.request(how, 0, ptr::null_mut()) }?;
        let signal = self.wait()?;
        *registers = self.registers()?;
        Ok(signal)
    }

    pub(crate) fn registers(&self) -> io::Result<Registers> {
        // SAFETY: this request writes a `user_regs_struct`, which is all integers.
        unsafe { self.fetch(libc::PTRACE_GETREGS, 0) }
    }

    /// The `si_code` and `si_addr` of the signal that stopped it.
    pub(crate) fn fault(&self) -> io::Result<(c_int, u64)> {
        // SAFETY: this request writes a `siginfo_t`, which is all integers.
        let info: libc::siginfo_t = unsafe { self.fetch(libc::PTRACE_GETSIGINFO, 0) }?;
        // SAFETY: every byte of the union is initialised, and the pointer is never followed.
        Ok((info.si_code, unsafe { info.si_addr() }.addr() as u64))
    }

    /// The `AUDIT_ARCH_*` of the system call that stopped it.
    pub(crate) fn call_architecture(&self) -> io::Result<u32> {
        // SAFETY: this request writes no more bytes of its structure than it is told to.
        let [_, architecture]: [u32; 2] = unsafe { self.fetch(libc::PTRACE_GET_SYSCALL_INFO, 8) }?;
        Ok(architecture)
    }

    /// Gives `other` this one's floating-point and vector registers.
    pub(crate) fn copy_xstate_to(&self, other: &Self) -> io::Result<()> {
        let mut area = vec![0u8; MAX_XSTATE];
        let mut buffer = libc::iovec {
            iov_base: area.as_mut_ptr().cast(),
            iov_len: area.len(),
        };
        // SAFETY: this request writes within the buffer, and shortens the iovec to what it wrote.
        unsafe {
            self.request(
                libc::PTRACE_GETREGSET,
                NT_X86_XSTATE,
                (&raw mut buffer).cast(),
            )
        }?;
        // SAFETY: this request reads within the buffer.
        unsafe {
            other.request(
                libc::PTRACE_SETREGSET,
                NT_X86_XSTATE,
                (&raw mut buffer).cast(),
            )
        }
    }

    pub(crate) fn kill(&self) {
        // SAFETY: this takes no pointer. The id is our child's until `drop` reaps it.
        unsafe { libc::kill(self.0, libc::SIGKILL) };
    }

    fn wait(&self) -> io::Result<c_int> {
        // SAFETY: all zeros is a valid `siginfo_t`.
        let mut info: libc::siginfo_t = unsafe { mem::zeroed() };
        let flags = libc::WEXITED | libc::WSTOPPED | libc::WNOWAIT;
        // SAFETY: `info` is a valid place for the answer.
        check(unsafe { libc::waitid(libc::P_PID, self.0.cast_unsigned(), &raw mut info, flags) })?;
        match info.si_code {
            // SAFETY: waitid has filled in the status.
            libc::CLD_TRAPPED => Ok(unsafe { info.si_status() }),
            _ => Err(io::Error::other(
                "a guest's host process was killed from outside",
            )),
        }
    }

    /// # Safety
    ///
    /// All zeros must be a valid `T`, and `request` must write nothing but a valid `T`.
    unsafe fn fetch<T>(&self, request: c_uint, address: usize) -> io::Result<T> {
        // SAFETY: the caller says so.
        let mut value: T = unsafe { mem::zeroed() };
        // SAFETY: likewise.
        unsafe { self.request(request, address, (&raw mut value).cast()) }?;
        Ok(value)
    }

    /// # Safety
    ///
    /// `data` must be what `request` expects.
    unsafe fn request(&self, request: c_uint, address: usize, data: *mut c_void) -> io::Result<()> {
        // SAFETY: the caller says so.
        check(unsafe { libc::ptrace(request, self.0, address, data) }).map(drop)
    }
}

impl Drop for Tracee {
    fn drop(&mut self) {
        self.kill();
        // SAFETY: a null status is allowed.
        unsafe { libc::waitpid(self.0, ptr::null_mut(), 0) };
    }
}

fn check<T: Copy + Into<i64>>(result: T) -> io::Result<T> {
    if result.into() < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(result)
    }
}
