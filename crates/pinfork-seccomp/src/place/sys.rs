//! ptrace(2) and waitid(2). nix's wrappers cannot carry a real-time signal, or a signal mask.
#![allow(unsafe_code)]

use std::mem;

use nix::errno::Errno;
use nix::unistd::Pid;

/// Makes a request whose arguments are plain numbers.
fn request(request: libc::c_uint, thread: Pid, data: libc::c_int) -> nix::Result<()> {
    let (request, data) = (libc::c_long::from(request), libc::c_long::from(data));
    let thread = libc::c_long::from(thread.as_raw());
    // SAFETY: the requests that this module passes here touch none of our memory.
    Errno::result(unsafe { libc::syscall(libc::SYS_ptrace, request, thread, 0_usize, data) })
        .map(drop)
}

/// Makes a request that reads or writes `data`.
///
/// # Safety
///
/// With this `address`, the request must touch only `data`, and what that lends it.
unsafe fn transfer<T>(
    request: libc::c_uint,
    thread: Pid,
    address: usize,
    data: &mut T,
) -> nix::Result<()> {
    let (request, data) = (libc::c_long::from(request), std::ptr::from_mut(data));
    let thread = libc::c_long::from(thread.as_raw());
    // SAFETY: the caller has promised that.
    Errno::result(unsafe { libc::syscall(libc::SYS_ptrace, request, thread, address, data) })
        .map(drop)
}

// The libc crate gives these another type for each C library.
const PTRACE_DETACH: libc::c_uint = 17;
const PTRACE_SYSCALL: libc::c_uint = 24;
const PTRACE_GETREGSET: libc::c_uint = 0x4204;
const PTRACE_SETREGSET: libc::c_uint = 0x4205;
const PTRACE_SEIZE: libc::c_uint = 0x4206;
const PTRACE_INTERRUPT: libc::c_uint = 0x4207;
const PTRACE_GETSIGMASK: libc::c_uint = 0x420a;
const PTRACE_SETSIGMASK: libc::c_uint = 0x420b;
const NT_PRSTATUS: usize = 1;

pub(super) fn seize(thread: Pid) -> nix::Result<()> {
    let options = libc::PTRACE_O_TRACESYSGOOD | libc::PTRACE_O_EXITKILL;
    request(PTRACE_SEIZE, thread, options)
}

pub(super) fn interrupt(thread: Pid) -> nix::Result<()> {
    request(PTRACE_INTERRUPT, thread, 0)
}

/// `signal` is the one that it stopped at, or 0.
pub(super) fn run_to_next_stop(thread: Pid, signal: i32) -> nix::Result<()> {
    request(PTRACE_SYSCALL, thread, signal)
}

/// `signal` is the one that it stopped at, or 0.
pub(super) fn detach(thread: Pid, signal: i32) -> nix::Result<()> {
    request(PTRACE_DETACH, thread, signal)
}

pub(super) fn signal_mask(thread: Pid) -> nix::Result<u64> {
    let mut mask = 0_u64;
    // SAFETY: it writes as many bytes as the address says.
    unsafe { transfer(PTRACE_GETSIGMASK, thread, size_of::<u64>(), &mut mask) }?;
    Ok(mask)
}

pub(super) fn set_signal_mask(thread: Pid, mut mask: u64) -> nix::Result<()> {
    // SAFETY: it reads as many bytes as the address says.
    unsafe { transfer(PTRACE_SETSIGMASK, thread, size_of::<u64>(), &mut mask) }
}

/// What has become of a thread that we trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Change {
    /// It has stopped on its way into a call, or out of one.
    AtSystemCall,
    /// It has stopped as it was about to take this signal.
    AtSignal(i32),
    /// It has stopped because we asked, or with its whole process.
    Paused,
    Ended,
}

/// Waits for a change of `thread`, which is all that we trace. It stays to be [reaped](reap).
pub(super) fn next_change(thread: Pid) -> nix::Result<Change> {
    const SYSTEM_CALL_STOP: i32 = libc::SIGTRAP | 0x80;
    // If another thread calls `exec`, a leader vanishes and that thread takes its id. Linux then wakes
    // only those who wait for any id.
    let (changed, code, status) = match wait(libc::P_ALL, thread, libc::WNOWAIT)? {
        ours if ours.0 == thread => ours,
        _ => wait(libc::P_PID, thread, libc::WNOWAIT)?,
    };
    debug_assert_eq!(changed, thread);
    Ok(match (code, status) {
        (libc::CLD_TRAPPED, SYSTEM_CALL_STOP) => Change::AtSystemCall,
        (libc::CLD_TRAPPED, _) if status >> 8 == libc::PTRACE_EVENT_STOP => Change::Paused,
        (libc::CLD_TRAPPED, signal) => Change::AtSignal(signal),
        _ => Change::Ended,
    })
}

pub(super) fn reap(thread: Pid) {
    let _ = wait(libc::P_PID, thread, 0);
}

/// Returns who has changed, and the `si_code` and `si_status` that say how.
fn wait(which: libc::idtype_t, thread: Pid, flags: i32) -> nix::Result<(Pid, i32, i32)> {
    // With __WCLONE, ordinary children count only if we trace them.
    let flags = flags | libc::WEXITED | libc::__WCLONE | libc::__WNOTHREAD;
    // SAFETY: all zeros is a valid `siginfo_t`.
    let mut info: libc::siginfo_t = unsafe { mem::zeroed() };
    let id = thread.as_raw().cast_unsigned();
    // SAFETY: it writes one `siginfo_t`.
    Errno::result(unsafe { libc::waitid(which, id, &mut info, flags) })?;
    // SAFETY: `waitid` fills in these members of the union.
    let (changed, status) = unsafe { (info.si_pid(), info.si_status()) };
    Ok((Pid::from_raw(changed), info.si_code, status))
}

/// Those of a stopped thread.
#[derive(Clone, Copy)]
pub(super) struct Registers(libc::user_regs_struct);

impl Registers {
    pub(super) fn zeroed() -> Self {
        // SAFETY: the structure is all integers.
        Self(unsafe { mem::zeroed() })
    }

    pub(super) fn of(thread: Pid) -> nix::Result<Self> {
        let mut registers = Self::zeroed();
        registers.exchange(PTRACE_GETREGSET, thread)?;
        Ok(registers)
    }

    pub(super) fn give_to(mut self, thread: Pid) -> nix::Result<()> {
        self.exchange(PTRACE_SETREGSET, thread)
    }

    fn exchange(&mut self, request: libc::c_uint, thread: Pid) -> nix::Result<()> {
        let mut buffer = libc::iovec {
            iov_base: (&raw mut self.0).cast(),
            iov_len: size_of_val(&self.0),
        };
        // SAFETY: it touches the `iovec`, and no more of the registers than that describes.
        unsafe { transfer(request, thread, NT_PRSTATUS, &mut buffer) }
    }
}

fn widen(value: impl Into<i64>) -> u64 {
    value.into().cast_unsigned()
}

#[cfg(target_arch = "x86_64")]
impl Registers {
    /// Just after the `syscall` instruction that ends at `address`, with no restart to come.
    pub(super) fn going_on_at(mut self, address: u64) -> Self {
        self.0.rip = address;
        self.0.orig_rax = u64::MAX;
        self
    }

    /// About to run that instruction again, for another call.
    pub(super) fn calling(mut self, number: libc::c_long, arguments: [i32; 3]) -> Self {
        const INSTRUCTION_LEN: u64 = 2;
        self.0.rip -= INSTRUCTION_LEN;
        self.0.rax = widen(number);
        [self.0.rdi, self.0.rsi, self.0.rdx] = arguments.map(widen);
        self
    }

    pub(super) fn returning(mut self, value: i32) -> Self {
        self.0.rax = widen(value);
        self
    }

    #[expect(clippy::cast_possible_truncation)] // Our calls return an `int`.
    pub(super) fn result(&self) -> i32 {
        self.0.rax as i32
    }
}

#[cfg(target_arch = "aarch64")]
impl Registers {
    /// Just after the `svc` instruction that ends at `address`. Linux prepares a restart before a
    /// thread stops, so this undoes any.
    pub(super) fn going_on_at(mut self, address: u64) -> Self {
        self.0.pc = address;
        self
    }

    /// About to run that instruction again, for another call.
    pub(super) fn calling(mut self, number: libc::c_long, arguments: [i32; 3]) -> Self {
        const INSTRUCTION_LEN: u64 = 4;
        self.0.pc -= INSTRUCTION_LEN;
        self.0.regs[8] = widen(number);
        self.0.regs[..3].copy_from_slice(&arguments.map(widen));
        self
    }

    pub(super) fn returning(mut self, value: i32) -> Self {
        self.0.regs[0] = widen(value);
        self
    }

    #[expect(clippy::cast_possible_truncation)] // Our calls return an `int`.
    pub(super) fn result(&self) -> i32 {
        self.0.regs[0] as i32
    }
}
