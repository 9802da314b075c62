//! The platform: an empty host process for each guest process, into which frames are mapped.
//!
//! A stub has one page of its own, with a `syscall` instruction that the sentry points it at to
//! change its mappings. The guest's own system calls only ever stop it.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use pinfork_mm::manager::{Address, Manager, PAGE_SIZE, Platform, Protection};

use crate::sys::{Registers, Tracee};

/// Where the stub's page is. Linux puts a new process's stack and vDSO above it.
const BASE: u64 = 0x1000_0000_0000;
const HOST_TOP: u64 = 0x7fff_ffff_f000;
pub(crate) const GUEST_ADDRESSES: Range<Address> = Address::new(0x1_0000)..Address::new(BASE);

// The parts of that page, after its ELF headers.
const CODE: u64 = BASE + 120;
const TIME_SLICE: u64 = CODE + 8;
const FILTER: u64 = TIME_SLICE + 32;

/// The stub's executable, as 64-bit words.
fn image() -> Vec<u8> {
    let bpf = |code: u64, if_true: u64, operand: u64| code | if_true << 16 | operand << 32;
    let allow = |call: i64, skip| bpf(0x15, skip, call.cast_unsigned());
    #[rustfmt::skip]
    let words = [
        // The ELF header: 64 bits, little-endian, ET_EXEC, x86-64, one program header.
        0x0001_0102_464c_457f, 0, 0x0001_003e_0002, CODE, 64, 0, 0x0038_0040_0000_0000, 1,
        // PT_LOAD, readable and executable.
        0x0005_0000_0001, 0, BASE, BASE, FILTER + 64 - BASE, FILTER + 64 - BASE, PAGE_SIZE,
        // CODE: syscall; int3.
        0xcc_050f,
        // TIME_SLICE: an itimerval of 10 ms, so that a guest that spins lets the others run.
        0, 10_000, 0, 10_000,
        // FILTER: seccomp allows the platform's three calls. That stops the vsyscall page, whose
        // calls ptrace does not see.
        6, FILTER + 16,
        bpf(0x20, 0, 0), allow(libc::SYS_mmap, 3), allow(libc::SYS_munmap, 2), allow(libc::SYS_mprotect, 1),
        bpf(0x06, 0, (libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32).into()),
        bpf(0x06, 0, libc::SECCOMP_RET_ALLOW.into()),
    ];
    words.into_iter().flat_map(u64::to_le_bytes).collect()
}

/// A handle to a stub. The task has one to run it, and the manager one to map memory in it.
#[derive(Clone, Debug)]
pub(crate) struct Stub {
    pub(crate) tracee: Arc<Tracee>,
    /// As Linux starts a process.
    pub(crate) initial: Registers,
}

impl Stub {
    pub(crate) fn new(manager: &Manager) -> anyhow::Result<Self> {
        let tracee = Tracee::spawn(&image(), manager.frames()?.try_clone_to_owned()?)?;
        let stub = Self {
            initial: tracee.registers()?,
            tracee: Arc::new(tracee),
        };
        let above = BASE + PAGE_SIZE;
        stub.call(libc::SYS_munmap, [above, HOST_TOP - above])?;
        stub.call(libc::SYS_setitimer, [libc::ITIMER_PROF as u64, TIME_SLICE])?;
        stub.call(libc::SYS_prctl, [libc::PR_SET_NO_NEW_PRIVS as u64, 1])?;
        stub.call(
            libc::SYS_seccomp,
            [libc::SECCOMP_SET_MODE_FILTER.into(), 0, FILTER],
        )?;
        Ok(stub)
    }

    /// Has the stub make a system call on the host.
    fn call<const N: usize>(&self, number: i64, arguments: [u64; N]) -> io::Result<()> {
        let [rdi, rsi, rdx, r10, r8, r9] =
            std::array::from_fn(|index| *arguments.get(index).unwrap_or(&0));
        let rax = number.cast_unsigned();
        let mut registers = Registers {
            rip: CODE,
            orig_rax: u64::MAX,
            rax,
            rdi,
            rsi,
            rdx,
            r10,
            r8,
            r9,
            ..self.initial
        };
        // The end of a time slice may stop it on the way.
        while self.tracee.resume(&mut registers, true)? != libc::SIGTRAP {}
        match i32::try_from(registers.rax.wrapping_neg()) {
            Ok(errno @ 1..4096) => Err(io::Error::from_raw_os_error(errno)),
            _ => Ok(()),
        }
    }
}

fn span(range: &Range<Address>) -> [u64; 2] {
    [range.start.get(), range.end.get() - range.start.get()]
}

/// The sentry runs one stub at a time, so each is stopped whenever the manager calls.
impl Platform for Stub {
    fn map(
        &mut self,
        range: Range<Address>,
        offset: u64,
        protection: Protection,
    ) -> io::Result<()> {
        let ([start, len], flags, frames) =
            (span(&range), (libc::MAP_SHARED | libc::MAP_FIXED) as u64, 0);
        self.call(
            libc::SYS_mmap,
            [start, len, protection.bits().into(), flags, frames, offset],
        )
    }

    fn unmap(&mut self, range: Range<Address>) -> io::Result<()> {
        self.call(libc::SYS_munmap, span(&range))
    }

    fn clear(&mut self) {
        if self.unmap(GUEST_ADDRESSES).is_err() {
            self.tracee.kill();
        }
    }

    fn protect(&mut self, range: Range<Address>, protection: Protection) -> io::Result<()> {
        let [start, len] = span(&range);
        self.call(libc::SYS_mprotect, [start, len, protection.bits().into()])
    }
}
