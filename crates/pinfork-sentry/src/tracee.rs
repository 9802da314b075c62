//! A host process under ptrace.

use std::io::{self, IoSlice, IoSliceMut};
use std::process::Command;

use nix::sys::ptrace::{self, Options};
use nix::sys::signal::{Signal, kill};
use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid, waitpid};
use nix::unistd::Pid;

use crate::sys;

pub(crate) type Registers = libc::user_regs_struct;

const AUDIT_ARCH_X86_64: u32 = 0xc000_003e;

/// Why a tracee stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Event {
    /// It asks for an x86-64 system call, which has not been made.
    Call,
    /// It asks for a 32-bit one.
    ForeignCall,
    /// It was sent this signal, which it never gets.
    Signal(Signal),
}

/// A child process that is stopped, except while a method runs it. Killed on drop.
///
/// ptrace ties it to the thread that made it.
#[derive(Debug)]
pub(crate) struct Tracee(Pid);

impl Tracee {
    /// Starts `command`, and stops it at its first instruction.
    pub(crate) fn spawn(command: &mut Command) -> io::Result<Self> {
        let tracee = Self::adopt(sys::trace(command).spawn()?.id().cast_signed())?;
        let options = Options::PTRACE_O_EXITKILL | Options::PTRACE_O_TRACESYSGOOD;
        ptrace::setoptions(tracee.0, options)?;
        Ok(tracee)
    }

    /// Takes a new child that is traced already, once it has stopped.
    pub(crate) fn adopt(pid: i32) -> io::Result<Self> {
        let tracee = Self(Pid::from_raw(pid));
        tracee.wait()?;
        Ok(tracee)
    }

    /// Runs it from `registers` up to its next signal or system call.
    pub(crate) fn run_guest(&self, registers: &mut Registers) -> io::Result<Event> {
        self.run(registers, |pid| ptrace::sysemu(pid, None))
    }

    /// Runs it from `registers` up to its next signal. The host makes its system calls.
    pub(crate) fn run_on_host(&self, registers: &mut Registers) -> io::Result<Event> {
        self.run(registers, |pid| ptrace::cont(pid, None))
    }

    pub(crate) fn registers(&self) -> io::Result<Registers> {
        Ok(ptrace::getregs(self.0)?)
    }

    /// The `si_code` and `si_addr` of the signal that stopped it.
    pub(crate) fn fault(&self) -> io::Result<(i32, u64)> {
        sys::fault(self.0)
    }

    pub(crate) fn read(&self, address: u64, bytes: &mut [u8]) -> io::Result<()> {
        let (remote, len) = (remote(address, bytes), bytes.len());
        let moved = process_vm_readv(self.0, &mut [IoSliceMut::new(bytes)], &remote)?;
        whole(moved, len)
    }

    pub(crate) fn write(&self, address: u64, bytes: &[u8]) -> io::Result<()> {
        let moved = process_vm_writev(self.0, &[IoSlice::new(bytes)], &remote(address, bytes))?;
        whole(moved, bytes.len())
    }

    pub(crate) fn kill(&self) {
        let _ = kill(self.0, Signal::SIGKILL);
    }

    fn run(
        &self,
        registers: &mut Registers,
        resume: fn(Pid) -> nix::Result<()>,
    ) -> io::Result<Event> {
        ptrace::setregs(self.0, *registers)?;
        resume(self.0)?;
        let event = self.wait()?;
        *registers = self.registers()?;
        Ok(event)
    }

    fn wait(&self) -> io::Result<Event> {
        // Only `drop` reaps it, so that its id cannot become another process's.
        let flags = WaitPidFlag::WEXITED | WaitPidFlag::WSTOPPED | WaitPidFlag::WNOWAIT;
        match waitid(Id::Pid(self.0), flags)? {
            WaitStatus::PtraceSyscall(_) => Ok(match sys::call_architecture(self.0)? {
                AUDIT_ARCH_X86_64 => Event::Call,
                _ => Event::ForeignCall,
            }),
            WaitStatus::PtraceEvent(_, signal, _) => Ok(Event::Signal(signal)),
            _ => Err(io::Error::other("its host process was killed from outside")),
        }
    }
}

impl Drop for Tracee {
    fn drop(&mut self) {
        self.kill();
        let _ = waitpid(self.0, None);
    }
}

fn remote(address: u64, bytes: &[u8]) -> [RemoteIoVec; 1] {
    let (base, len) = (address.try_into().unwrap_or(usize::MAX), bytes.len());
    [RemoteIoVec { base, len }]
}

fn whole(moved: usize, len: usize) -> io::Result<()> {
    if moved < len {
        return Err(io::Error::from_raw_os_error(libc::EFAULT));
    }
    Ok(())
}
