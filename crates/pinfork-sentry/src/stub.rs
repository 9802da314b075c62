//! The platform: an empty host process for each guest process, into which frames are mapped.
//!
//! A stub has one page of code, with a `syscall` instruction that the sentry points it at to change
//! its mappings. The guest's own system calls only ever stop it. The sentry runs one stub at a time,
//! so each is stopped whenever the manager calls.

use std::fs::File;
use std::io::{self, IoSlice, Write};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::Arc;

use nix::sys::signal::Signal;
use pinfork_mm::manager::{
    Address, DeviceMapping, DevicePlatform, Manager, PAGE_SIZE, Platform, Protection,
};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::net::{self, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags};

use crate::tracee::{Event, Registers, Tracee};

/// Where the stub's code is. Linux puts a new process's stack and vDSO above it.
const BASE: u64 = 0x1000_0000_0000;
const HOST_TOP: u64 = 0x7fff_ffff_f000;
pub(crate) const GUEST_ADDRESSES: Range<Address> = Address::new(0x1_0000)..Address::new(BASE);

// The parts of that page, after its ELF headers.
const CODE: u64 = BASE + 120;
const TIMER: u64 = CODE + 8;
const FILTER: u64 = TIMER + 32;
/// A writable page for `recvmsg`. The guest can write to it too, so it is filled before each use.
const SCRATCH: u64 = BASE + PAGE_SIZE;

// The stub's descriptors.
const FRAMES: u64 = 0;
const SOCKET: u64 = 1;

/// How much CPU time a guest that makes no system call gets before the others have their turn.
const TIME_SLICE_MICROSECONDS: u64 = 10_000;
/// The same after a fork, which itself takes some of the parent's.
const FIRST_SLICE_MICROSECONDS: u64 = 100_000;

/// What the sentry has stubs do. seccomp refuses all else, which stops the vsyscall page: ptrace
/// does not see its calls.
const HOST_CALLS: [i64; 8] = [
    libc::SYS_mmap,
    libc::SYS_munmap,
    libc::SYS_mprotect,
    libc::SYS_mremap,
    libc::SYS_clone,
    libc::SYS_setitimer,
    libc::SYS_recvmsg,
    libc::SYS_close,
];

/// The stub's executable.
fn image() -> Vec<u8> {
    let bpf = |code: u64, if_true: u64, operand: u64| code | if_true << 16 | operand << 32;
    let mut filter = vec![bpf(0x20, 0, 0)];
    for (call, to_allow) in HOST_CALLS.iter().zip((1..=HOST_CALLS.len() as u64).rev()) {
        filter.push(bpf(0x15, to_allow, call.cast_unsigned()));
    }
    let refuse = libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32;
    filter.extend([refuse, libc::SECCOMP_RET_ALLOW].map(|action| bpf(0x06, 0, action.into())));
    let len = FILTER + 16 + 8 * filter.len() as u64 - BASE;
    #[rustfmt::skip]
    let words = [
        // The ELF header: 64 bits, little-endian, ET_EXEC, x86-64, one program header.
        0x0001_0102_464c_457f, 0, 0x0001_003e_0002, CODE, 64, 0, 0x0038_0040_0000_0000, 1,
        // PT_LOAD, readable and executable.
        0x0005_0000_0001, 0, BASE, BASE, len, len, PAGE_SIZE,
        // CODE: syscall; int3.
        0xcc_050f,
        // TIMER: an itimerval.
        0, TIME_SLICE_MICROSECONDS, 0, FIRST_SLICE_MICROSECONDS,
        // FILTER: a sock_fprog, which its instructions follow.
        filter.len() as u64, FILTER + 16,
    ];
    let words = words.into_iter().chain(filter);
    words.flat_map(u64::to_le_bytes).collect()
}

/// A handle to a stub. The task has one to run it, and the manager one to map memory in it.
#[derive(Clone, Debug)]
pub(crate) struct Stub {
    pub(crate) tracee: Arc<Tracee>,
    /// As Linux starts a process.
    pub(crate) initial: Registers,
    /// The sentry's end and the stubs' end of the socket that takes descriptors to them.
    socket: Arc<(UnixDatagram, UnixDatagram)>,
}

impl Stub {
    pub(crate) fn new(manager: &Manager) -> anyhow::Result<Self> {
        let mut program = File::from(memfd_create("stub", MemfdFlags::CLOEXEC)?);
        program.write_all(&image())?;
        let socket = UnixDatagram::pair()?;
        let tracee = Tracee::spawn(
            Command::new(format!("/proc/self/fd/{}", program.as_raw_fd()))
                .env_clear()
                .process_group(0)
                .stdin(manager.frames()?.try_clone_to_owned()?)
                .stdout(OwnedFd::from(socket.1.try_clone()?))
                .stderr(Stdio::null()),
        )?;
        let stub = Self {
            initial: tracee.registers()?,
            tracee: Arc::new(tracee),
            socket: Arc::new(socket),
        };
        stub.call(libc::SYS_munmap, [SCRATCH, HOST_TOP - SCRATCH])?;
        let private = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED) as u64;
        let writable = Protection::READ_WRITE.bits().into();
        stub.call(libc::SYS_mmap, [SCRATCH, PAGE_SIZE, writable, private])?;
        stub.call(libc::SYS_prctl, [libc::PR_SET_NO_NEW_PRIVS as u64, 1])?;
        let set_filter = libc::SECCOMP_SET_MODE_FILTER.into();
        stub.call(libc::SYS_seccomp, [set_filter, 0, FILTER])?;
        Ok(stub)
    }

    /// Forks the stub on the host, which is the only way to a second mapping of a driver's queue.
    ///
    /// The child also has this one's frames, until the manager calls `inherit` on it.
    pub(crate) fn fork(&self) -> io::Result<Self> {
        let flags = (libc::CLONE_PARENT | libc::CLONE_PTRACE | libc::SIGCHLD) as u64;
        let pid = self.call(libc::SYS_clone, [flags])?;
        let tracee = Arc::new(Tracee::adopt(pid.try_into().map_err(io::Error::other)?)?);
        let child = Self {
            tracee,
            ..self.clone()
        };
        // Until its first fork, a process has nobody to take turns with.
        for stub in [self, &child] {
            stub.call(libc::SYS_setitimer, [libc::ITIMER_PROF as u64, TIMER])?;
        }
        Ok(child)
    }

    /// Has the stub make a system call on the host.
    fn call<const N: usize>(&self, number: i64, arguments: [u64; N]) -> io::Result<u64> {
        let [rdi, rsi, rdx, r10, r8, r9] =
            std::array::from_fn(|index| *arguments.get(index).unwrap_or(&0));
        #[rustfmt::skip]
        let mut registers = Registers {
            rip: CODE, orig_rax: u64::MAX, rax: number.cast_unsigned(), rdi, rsi, rdx, r10, r8, r9,
            ..self.initial
        };
        // The end of a time slice may stop it on the way.
        while self.tracee.run_on_host(&mut registers)? != Event::Signal(Signal::SIGTRAP) {}
        match i32::try_from(registers.rax.wrapping_neg()) {
            Ok(errno @ 1..4096) => Err(io::Error::from_raw_os_error(errno)),
            _ => Ok(registers.rax),
        }
    }

    fn map_file(
        &self,
        range: &Range<Address>,
        protection: Protection,
        fd: u64,
        offset: u64,
    ) -> io::Result<()> {
        let ([start, len], flags) = (span(range), (libc::MAP_SHARED | libc::MAP_FIXED) as u64);
        let arguments = [start, len, protection.bits().into(), flags, fd, offset];
        self.call(libc::SYS_mmap, arguments).map(drop)
    }

    /// Gives the stub a copy of `file`, and returns its number there.
    fn pass(&self, file: BorrowedFd<'_>) -> io::Result<u64> {
        // A msghdr with no name and no data, and room for one descriptor after it.
        let (control_at, control_len) = (SCRATCH + 56, 20);
        let header = [0, 0, 0, 0, control_at, control_len, 0].map(u64::to_ne_bytes);
        self.tracee.write(SCRATCH, header.as_flattened())?;
        self.tracee.write(control_at + 16, &[0xff; 4])?;

        let (files, mut space) = (
            [file],
            [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))],
        );
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        net::sendmsg(
            &self.socket.0,
            &[IoSlice::new(&[])],
            &mut control,
            SendFlags::empty(),
        )?;
        if let Err(error) = self.call(libc::SYS_recvmsg, [SOCKET, SCRATCH]) {
            // All stubs share the socket, and the next one must not get this descriptor.
            let _ = net::recv(&self.socket.1, &mut [0; 0], RecvFlags::DONTWAIT);
            return Err(error);
        }
        let mut number = [0; 4];
        self.tracee.read(control_at + 16, &mut number)?;
        Ok(u32::from_ne_bytes(number).into())
    }
}

fn span(range: &Range<Address>) -> [u64; 2] {
    [range.start.get(), range.end.get() - range.start.get()]
}

impl Platform for Stub {
    fn map(
        &mut self,
        range: Range<Address>,
        offset: u64,
        protection: Protection,
    ) -> io::Result<()> {
        self.map_file(&range, protection, FRAMES, offset)
    }

    fn unmap(&mut self, range: Range<Address>) -> io::Result<()> {
        self.call(libc::SYS_munmap, span(&range)).map(drop)
    }

    fn clear(&mut self) {
        self.clear_range(GUEST_ADDRESSES);
    }

    fn protect(&mut self, range: Range<Address>, protection: Protection) -> io::Result<()> {
        let [start, len] = span(&range);
        self.call(libc::SYS_mprotect, [start, len, protection.bits().into()])
            .map(drop)
    }

    fn devices(&mut self) -> Option<&mut dyn DevicePlatform> {
        Some(self)
    }
}

impl DevicePlatform for Stub {
    fn map_device(&mut self, mapping: &DeviceMapping<'_>) -> io::Result<()> {
        let fd = self.pass(mapping.file())?;
        let mapped = self.map_file(&mapping.range(), mapping.protection(), fd, mapping.offset());
        self.call(libc::SYS_close, [fd])?;
        mapped
    }

    fn move_device(&mut self, from: Range<Address>, to: Address) -> io::Result<()> {
        let ([start, len], flags) = (span(&from), libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED);
        let arguments = [start, len, len, flags.cast_unsigned().into(), to.get()];
        self.call(libc::SYS_mremap, arguments).map(drop)
    }

    /// [`Stub::fork`] has given it all of its parent's mappings, so the others have to go.
    fn inherit(&mut self, mappings: &[DeviceMapping<'_>]) -> io::Result<()> {
        let end = GUEST_ADDRESSES.end..GUEST_ADDRESSES.end;
        let mut gap_start = GUEST_ADDRESSES.start;
        for kept in mappings.iter().map(DeviceMapping::range).chain([end]) {
            if gap_start < kept.start {
                self.unmap(gap_start..kept.start)?;
            }
            gap_start = kept.end;
        }
        Ok(())
    }

    fn clear_range(&mut self, range: Range<Address>) {
        if self.unmap(range).is_err() {
            self.tracee.kill();
        }
    }

    fn read_device(&mut self, address: Address, bytes: &mut [u8]) -> io::Result<()> {
        self.tracee.read(address.get(), bytes)
    }

    fn write_device(&mut self, address: Address, bytes: &[u8]) -> io::Result<()> {
        self.tracee.write(address.get(), bytes)
    }
}
