//! Where guests run: an empty host process for each address space, into which frames are mapped.
//!
//! A stub has one page of code, with a `syscall` instruction that the sentry points a thread at to
//! change the stub's mappings. A guest's own system calls only ever stop its thread.
//!
//! Each guest thread is a thread of its stub, a [`Cpu`], and is traced by a thread of the sentry.
//! ptrace lets no other thread use it. So each stub also has a first thread that runs no guest code,
//! and one [`Keeper`] traces all those for whoever has no `Cpu` in the stub that it must change.

mod cpu;
mod image;
mod keeper;
mod pairs;
mod sys;
mod tracee;

use std::fs::{self, File};
use std::io::{self, IoSlice, Write};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::waitpid;
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;
use parking_lot::Mutex;
use pinfork_mm::manager::{Address, PAGE_SIZE, Protection};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::net::{self, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags};

pub(crate) use cpu::{Cpu, HostThread, NewCpu};
use image::{BASE, FILTER, SCRATCH, VDSO_AREA};
use keeper::Keeper;
use pairs::Pairs;
pub(crate) use tracee::{Event, Registers};
use tracee::{HostCall, Tracee};

const HOST_TOP: u64 = 0x7fff_ffff_f000;
pub(crate) const GUEST_ADDRESSES: Range<Address> = Address::new(0x1_0000)..Address::new(BASE);

// The stub's descriptors.
const FRAMES: u64 = 0;
const SOCKET: u64 = 1;
/// The lowest number that is free, which is the one that a passed descriptor gets.
const PASSED: u64 = 3;

/// What all the stubs of a sentry share.
struct Common {
    keeper: Keeper,
    pairs: Arc<Pairs>,
    /// As Linux starts a process.
    initial: Registers,
    initial_vector_state: Vec<u8>,
    /// The sentry's end and the stubs' end of the socket that takes descriptors to them.
    socket: Mutex<(UnixDatagram, UnixDatagram)>,
}

/// A stub's process. Killed on drop.
struct Process(Pid);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = kill(self.0, Signal::SIGKILL);
        let _ = waitpid(self.0, None);
    }
}

/// A handle to a stub. Its tasks have one to run in it, and the manager one to map memory in it.
#[derive(Clone)]
pub(crate) struct Stub {
    process: Arc<Process>,
    common: Arc<Common>,
    /// Where the host's vDSO is, through which a guest reads clocks without a stop.
    pub(crate) vdso: Option<u64>,
}

impl Stub {
    /// Starts a stub that can map `frames`. All others are forks of it.
    pub(crate) fn first(frames: BorrowedFd<'_>) -> io::Result<Self> {
        let mut program = File::from(memfd_create("stub", MemfdFlags::CLOEXEC)?);
        program.write_all(&image::program())?;
        let socket = UnixDatagram::pair()?;
        let mut command = Command::new(format!("/proc/self/fd/{}", program.as_raw_fd()));
        command
            .env_clear()
            .process_group(0)
            .stdin(frames.try_clone_to_owned()?)
            .stdout(OwnedFd::from(socket.1.try_clone()?))
            .stderr(Stdio::null());

        let keeper = Keeper::start()?;
        let (process, initial, initial_vector_state) = keeper.run(move || {
            let tracee = Tracee::spawn(&mut command)?;
            let process = Process(tracee.id());
            tracee.wait_for_exec()?;
            Ok((process, tracee.registers()?, tracee.vector_state()?))
        })?;
        let mut stub = Self {
            process: Arc::new(process),
            common: Arc::new(Common {
                keeper,
                pairs: Pairs::start()?,
                initial,
                initial_vector_state,
                socket: Mutex::new(socket),
            }),
            vdso: None,
        };
        stub.vdso = stub.keep_only_the_vdso()?;

        let private = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED) as u64;
        let writable = Protection::READ_WRITE.bits().into();
        stub.call(libc::SYS_mmap, [SCRATCH, PAGE_SIZE, writable, private])?;
        // Whoever started the sentry may have left descriptors open in it.
        for entry in fs::read_dir(format!("/proc/{}/fd", stub.process.0))? {
            let number = entry?.file_name().to_string_lossy().parse();
            if let Ok(number @ PASSED..) = number {
                stub.call(libc::SYS_close, [number])?;
            }
        }
        let set_filter = libc::SECCOMP_SET_MODE_FILTER.into();
        stub.call(libc::SYS_seccomp, [set_filter, 0, FILTER])?;
        Ok(stub)
    }

    /// Moves the vDSO and its data above the stub's code, and unmaps the rest of what `exec` made.
    fn keep_only_the_vdso(&self) -> io::Result<Option<u64>> {
        let maps = fs::read_to_string(format!("/proc/{}/maps", self.process.0))?;
        let parts = maps.lines().filter_map(|line| {
            let (start, rest) = line.split_once('-')?;
            let (end, _) = rest.split_once(' ')?;
            let name = line.rsplit(' ').next()?;
            let parse = |address| u64::from_str_radix(address, 16).ok();
            let is_kept = name == "[vdso]" || name.starts_with("[vvar");
            is_kept.then_some((parse(start)?..parse(end)?, name))
        });
        let (mut vdso, mut first, mut end) = (None, None, VDSO_AREA);
        for (range, name) in parts {
            // The code finds its data by their distance.
            let to = VDSO_AREA + (range.start - *first.get_or_insert(range.start));
            let len = range.end - range.start;
            self.move_mapping(range.start, len, to)?;
            end = to + len;
            if name == "[vdso]" {
                vdso = Some(to);
            }
        }
        self.call(libc::SYS_munmap, [0, BASE])?;
        self.call(libc::SYS_munmap, [end, HOST_TOP - end])?;
        Ok(vdso)
    }

    /// Forks the stub on the host, which is the only way to a second mapping of a driver's queue.
    ///
    /// The child has all of this one's mappings, and no `Cpu`.
    pub(crate) fn fork(&self) -> io::Result<Self> {
        let flags = (libc::CLONE_PARENT | libc::CLONE_PTRACE | libc::SIGCHLD) as u64;
        let call = self.prepare(libc::SYS_clone, [flags]);
        let parent = Tracee::new(self.process.0);
        let process = self.common.keeper.run(move || {
            let pid = i32::try_from(parent.call(&call)?).map_err(io::Error::other)?;
            let process = Process(Pid::from_raw(pid));
            Tracee::new(process.0).wait()?;
            Ok(process)
        })?;
        Ok(Self {
            process: Arc::new(process),
            ..self.clone()
        })
    }

    /// The registers with which a program starts.
    pub(crate) fn initial_registers(&self) -> Registers {
        self.common.initial
    }

    /// The floating-point and vector registers with which a program or a signal handler starts.
    pub(crate) fn initial_vector_state(&self) -> &[u8] {
        &self.common.initial_vector_state
    }

    /// How long its threads have run.
    pub(crate) fn cpu_time(&self) -> io::Result<Duration> {
        Ok(clock_getcpuclockid(self.process.0)?.now()?.into())
    }

    /// The host's `/proc/PID/status` of a guest thread, with the affinity that it has asked for.
    pub(crate) fn status_of(&self, thread: HostThread) -> io::Result<String> {
        let read = || fs::read_to_string(format!("/proc/{}/status", thread.id()));
        self.common.pairs.apart(thread.id(), read)
    }

    pub(crate) fn kill(&self) {
        let _ = kill(self.process.0, Signal::SIGKILL);
    }

    fn prepare<const N: usize>(&self, number: i64, arguments: [u64; N]) -> HostCall {
        HostCall::new(&self.common.initial, number, arguments)
    }

    /// Has the stub make a system call on the host. Any thread may ask.
    fn call<const N: usize>(&self, number: i64, arguments: [u64; N]) -> io::Result<u64> {
        let call = self.prepare(number, arguments);
        match cpu::own_tracee_in(self.process.0) {
            Some(tracee) => tracee.call(&call),
            None => self.call_through_keeper(call),
        }
    }

    fn call_through_keeper(&self, call: HostCall) -> io::Result<u64> {
        let first_thread = Tracee::new(self.process.0);
        self.common.keeper.run(move || first_thread.call(&call))
    }

    fn map(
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

    pub(crate) fn map_frames(
        &self,
        range: &Range<Address>,
        protection: Protection,
        offset: u64,
    ) -> io::Result<()> {
        self.map(range, protection, FRAMES, offset)
    }

    /// Maps a file of the sentry's, shared.
    pub(crate) fn map_file(
        &self,
        range: &Range<Address>,
        protection: Protection,
        file: BorrowedFd<'_>,
        offset: u64,
    ) -> io::Result<()> {
        let socket = self.common.socket.lock();
        let mapped =
            (self.pass(&socket, file)).and_then(|()| self.map(range, protection, PASSED, offset));
        // Even after an error, since a guest can make `recvmsg` fail once it has the descriptor.
        let _ = self.call(libc::SYS_close, [PASSED]);
        mapped
    }

    /// Gives the stub a copy of `file`, as [`PASSED`].
    fn pass(&self, socket: &(UnixDatagram, UnixDatagram), file: BorrowedFd<'_>) -> io::Result<()> {
        // A msghdr with no name and no data, and room for one descriptor after it.
        let control_at = SCRATCH + size_of::<libc::msghdr>() as u64;
        let control_len = (size_of::<libc::cmsghdr>() + size_of::<i32>()) as u64;
        let header = [0, 0, 0, 0, control_at, control_len, 0].map(u64::to_ne_bytes);
        self.write(SCRATCH, header.as_flattened())?;

        let files = [file];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        let nothing = [IoSlice::new(&[])];
        net::sendmsg(&socket.0, &nothing, &mut control, SendFlags::empty())?;
        let received = self.call(libc::SYS_recvmsg, [SOCKET, SCRATCH]);
        if received.is_err() {
            // All stubs share the socket, and the next one must not get this descriptor.
            let _ = net::recv(&socket.1, &mut [0; 0], RecvFlags::DONTWAIT);
        }
        received.map(drop)
    }

    pub(crate) fn unmap(&self, range: &Range<Address>) -> io::Result<()> {
        self.call(libc::SYS_munmap, span(range)).map(drop)
    }

    pub(crate) fn protect(&self, range: &Range<Address>, protection: Protection) -> io::Result<()> {
        let [start, len] = span(range);
        let arguments = [start, len, protection.bits().into()];
        self.call(libc::SYS_mprotect, arguments).map(drop)
    }

    pub(crate) fn move_mapping(&self, from: u64, len: u64, to: u64) -> io::Result<()> {
        let flags = (libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED) as u64;
        let arguments = [from, len, len, flags, to];
        self.call(libc::SYS_mremap, arguments).map(drop)
    }

    /// Reads what the stub has mapped.
    pub(crate) fn read(&self, address: u64, bytes: &mut [u8]) -> io::Result<()> {
        Tracee::new(self.process.0).read(address, bytes)
    }

    pub(crate) fn write(&self, address: u64, bytes: &[u8]) -> io::Result<()> {
        Tracee::new(self.process.0).write(address, bytes)
    }
}

/// The start and the length of `range`.
pub(crate) fn span(range: &Range<Address>) -> [u64; 2] {
    [range.start.get(), range.end.get() - range.start.get()]
}
