//! A host thread under ptrace.

use std::io::{self, IoSlice, IoSliceMut};
use std::process::Command;

use nix::sys::ptrace::{self, Options};
use nix::sys::signal::Signal;
use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::Pid;

use super::cpu::INTERRUPT;
use super::{image, sys};

pub(crate) type Registers = libc::user_regs_struct;

const AUDIT_ARCH_X86_64: u32 = 0xc000_003e;
const OPTIONS: Options = Options::PTRACE_O_EXITKILL.union(Options::PTRACE_O_TRACESYSGOOD);
/// A system call fails by returning an errno up to this, negated.
const MAX_ERRNO: i32 = 4095;

/// Why a tracee stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Event {
    /// It asks for an x86-64 system call, which has not been made.
    Call,
    /// It asks for a 32-bit one.
    ForeignCall,
    /// Another thread of the sentry has stopped it.
    Interrupted,
    /// It was sent this signal, which it never gets.
    Signal(Signal),
}

/// The registers with which a stub makes a system call on the host.
pub(super) struct HostCall(Registers);

impl HostCall {
    pub(super) fn new<const N: usize>(
        initial: &Registers,
        number: i64,
        arguments: [u64; N],
    ) -> Self {
        let [rdi, rsi, rdx, r10, r8, r9] =
            std::array::from_fn(|index| *arguments.get(index).unwrap_or(&0));
        #[rustfmt::skip]
        let registers = Registers {
            rip: image::CALL, orig_rax: u64::MAX, rax: number.cast_unsigned(),
            rdi, rsi, rdx, r10, r8, r9,
            ..*initial
        };
        Self(registers)
    }

    /// Makes it with the code at `rip`.
    pub(super) fn at(self, rip: u64) -> Self {
        Self(Registers { rip, ..self.0 })
    }
}

/// Only the thread that traces it can run it. Only its owner reaps it, so its id stays its own.
#[derive(Clone, Copy)]
pub(super) struct Tracee(Pid);

impl Tracee {
    pub(super) fn new(id: Pid) -> Self {
        Self(id)
    }

    pub(super) fn id(self) -> Pid {
        self.0
    }

    pub(super) fn spawn(command: &mut Command) -> io::Result<Self> {
        let id = sys::trace(command).spawn()?.id();
        Ok(Self(Pid::from_raw(id.cast_signed())))
    }

    /// Waits until what [`spawn`](Self::spawn) started is at its first instruction.
    pub(super) fn wait_for_exec(self) -> io::Result<()> {
        self.wait()?;
        Ok(ptrace::setoptions(self.0, OPTIONS)?)
    }

    /// Starts to trace a running thread, and stops it.
    pub(super) fn seize(id: Pid) -> io::Result<Self> {
        ptrace::seize(id, OPTIONS)?;
        ptrace::interrupt(id)?;
        Self(id).wait()?;
        Ok(Self(id))
    }

    /// Runs it from `registers` up to its next signal or system call.
    pub(super) fn run_guest(self, registers: &mut Registers) -> io::Result<Event> {
        ptrace::setregs(self.0, *registers)?;
        ptrace::sysemu(self.0, None)?;
        let event = self.wait()?;
        *registers = self.registers()?;
        // `syscall` leaves its return address in `rcx`, which spares asking the host about it.
        let is_foreign = event == Event::Call
            && registers.rcx != registers.rip
            && sys::call_architecture(self.0)? != AUDIT_ARCH_X86_64;
        Ok(if is_foreign {
            Event::ForeignCall
        } else {
            event
        })
    }

    /// Has the host make a system call.
    pub(super) fn call(self, call: &HostCall) -> io::Result<u64> {
        ptrace::setregs(self.0, call.0)?;
        loop {
            ptrace::cont(self.0, None)?;
            // An interrupt may stop it on the way. Its task looks for the cause before it runs on.
            if self.wait()? == Event::Signal(Signal::SIGTRAP) {
                break;
            }
        }
        let result = self.registers()?.rax;
        match i32::try_from(result.wrapping_neg()) {
            Ok(errno @ 1..=MAX_ERRNO) => Err(io::Error::from_raw_os_error(errno)),
            _ => Ok(result),
        }
    }

    pub(super) fn registers(self) -> io::Result<Registers> {
        Ok(ptrace::getregs(self.0)?)
    }

    pub(super) fn vector_state(self) -> io::Result<Vec<u8>> {
        sys::vector_state(self.0)
    }

    pub(super) fn read(self, address: u64, bytes: &mut [u8]) -> io::Result<()> {
        let (remote, len) = (remote(address, bytes), bytes.len());
        let moved = process_vm_readv(self.0, &mut [IoSliceMut::new(bytes)], &remote)?;
        whole(moved, len)
    }

    pub(super) fn write(self, address: u64, bytes: &[u8]) -> io::Result<()> {
        let moved = process_vm_writev(self.0, &[IoSlice::new(bytes)], &remote(address, bytes))?;
        whole(moved, bytes.len())
    }

    pub(super) fn wait(self) -> io::Result<Event> {
        let flags = WaitPidFlag::WEXITED
            | WaitPidFlag::WSTOPPED
            | WaitPidFlag::WNOWAIT
            | WaitPidFlag::__WALL;
        match waitid(Id::Pid(self.0), flags)? {
            WaitStatus::PtraceSyscall(_) => Ok(Event::Call),
            WaitStatus::PtraceEvent(_, INTERRUPT, _)
            | WaitStatus::PtraceEvent(_, _, libc::PTRACE_EVENT_STOP) => Ok(Event::Interrupted),
            WaitStatus::PtraceEvent(_, signal, _) => Ok(Event::Signal(signal)),
            _ => Err(io::Error::other("its host process was killed from outside")),
        }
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
