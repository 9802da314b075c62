//! The proxy's files: a device, the files of events that it makes, and `rdma_cm`.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::{Arc, OnceLock};

use pinfork_provider::syscall::{Call, Name};
use pinfork_provider::{CharDevice, Errno, GuestMemory};
use pinfork_uverbs::{Caller, CmFile, DeviceFile, EventFile};

use super::readiness::Readiness;
use super::{Kind, Progress};
use crate::{File, Guest, Kernel, Task};

/// The flags that `F_SETFL` can change, and that these files keep.
const STATUS_FLAGS: i32 = libc::O_NONBLOCK | libc::O_APPEND | libc::O_ASYNC | libc::O_NOATIME;
const FIONBIO: u32 = 0x5421;
const RDMA_CM: &str = "rdma_cm";

#[derive(Debug)]
pub(super) struct ProxiedFile {
    target: Target,
    /// `O_RDONLY`, `O_WRONLY` or `O_RDWR`.
    access_mode: i32,
    status_flags: AtomicI32,
}

#[derive(Debug)]
enum Target {
    Device {
        file: DeviceFile,
        node: CharDevice,
        /// A device is always ready, so nobody has reason to ask for this.
        always_ready: OnceLock<Readiness>,
    },
    Events(EventFile),
    Connections {
        file: CmFile,
        node: CharDevice,
    },
}

impl ProxiedFile {
    fn new(target: Target, flags: i32) -> Self {
        Self {
            target,
            access_mode: flags & libc::O_ACCMODE,
            status_flags: AtomicI32::new(flags & STATUS_FLAGS),
        }
    }

    pub(super) fn open<K: Kernel>(
        guest: &Guest<K>,
        node: CharDevice,
        flags: i32,
        task: &mut impl Task,
    ) -> Result<Self, Errno> {
        if node.name() == RDMA_CM {
            let file = guest.sandbox().rdma_cm().open(guest.credentials(task))?;
            return Ok(Self::new(Target::Connections { file, node }, flags));
        }
        let (proxy, inventory) = (guest.sandbox().proxy(), guest.sandbox().inventory());
        let mut devices = inventory.devices().iter();
        let listed = devices.find(|device| device.uverbs() == Some(&node));
        let device = Target::Device {
            file: proxy.open(listed.ok_or(Errno::ENOENT)?, &Calling::new(guest, task))?,
            node,
            always_ready: OnceLock::new(),
        };
        Ok(Self::new(device, flags))
    }

    pub(super) fn node(&self) -> Option<&CharDevice> {
        match &self.target {
            Target::Device { node, .. } | Target::Connections { node, .. } => Some(node),
            Target::Events(_) => None,
        }
    }

    pub(super) fn poll(&self) -> i16 {
        match &self.target {
            Target::Device { file, .. } => file.poll(),
            Target::Events(file) => file.poll().unwrap_or(libc::POLLERR),
            Target::Connections { file, .. } => file.poll(),
        }
    }

    pub(super) fn readiness(&self) -> io::Result<BorrowedFd<'_>> {
        match &self.target {
            Target::Device { always_ready, .. } => {
                if let Some(readiness) = always_ready.get() {
                    return Ok(readiness.as_fd());
                }
                let made = Readiness::new(None)?;
                made.raise();
                Ok(always_ready.get_or_init(|| made).as_fd())
            }
            Target::Events(file) => Ok(file.as_fd()),
            Target::Connections { file, .. } => Ok(file.as_fd()),
        }
    }

    pub(super) fn mmap(
        &self,
        flags: i32,
        offset: u64,
    ) -> Result<Arc<dyn AsFd + Send + Sync>, Errno> {
        match &self.target {
            // A queue is shared, and the guest could make any mapping of it writable.
            Target::Device { .. } if self.access_mode != libc::O_RDWR => Err(Errno::EACCES),
            Target::Device { file, .. } => file.mmap(flags, offset),
            Target::Events(_) | Target::Connections { .. } => Err(Errno::ENODEV),
        }
    }

    pub(super) fn call<K: Kernel>(
        &self,
        guest: &Guest<K>,
        call: &Call,
        task: &mut impl Task,
    ) -> Progress {
        let [_, second, third, ..] = call.arguments();
        let caller = &mut Calling::new(guest, task);
        let result = match call.name() {
            Name::Read => self.read(guest, second, third),
            Name::Write => self.write(guest, caller, second, third),
            Name::Ioctl => self.ioctl(guest, caller, low_half(second), third),
            Name::Fcntl => Ok(self.fcntl(low_half(second), low_half(third))),
            Name::LSeek | Name::PRead | Name::PWrite | Name::PReadV | Name::PWriteV => {
                Err(Errno::ESPIPE)
            }
            // Departure: Linux reads and writes a vector's buffers one by one. No client asks it to.
            Name::ReadV | Name::WriteV | Name::PReadV2 | Name::PWriteV2 => Err(Errno::EINVAL),
            Name::FSync | Name::FDataSync | Name::FTruncate => Err(Errno::EINVAL),
            _ => Err(Errno::ENOTSOCK),
        };
        // A device's own `EAGAIN` is its driver's answer, and no event will change that.
        let waits_for_events = !matches!(self.target, Target::Device { .. });
        if result == Err(Errno::EAGAIN) && waits_for_events && !self.is_nonblocking() {
            return Progress::Blocked { timeout: None };
        }
        Progress::Done(result)
    }

    fn read(&self, memory: &impl GuestMemory, address: u64, len: u64) -> Result<u64, Errno> {
        self.require_access(libc::O_RDONLY)?;
        match &self.target {
            Target::Device { file, .. } => Err(file.read()),
            Target::Events(file) => file.read(memory, address, len),
            Target::Connections { .. } => Err(Errno::EINVAL),
        }
    }

    fn write<K: Kernel>(
        &self,
        guest: &Guest<K>,
        caller: &mut Calling<impl Task>,
        address: u64,
        len: u64,
    ) -> Result<u64, Errno> {
        self.require_access(libc::O_WRONLY)?;
        match &self.target {
            Target::Device { file, .. } => file.write(guest, caller, address, len),
            Target::Events(_) => Err(Errno::EINVAL),
            Target::Connections { file, .. } => {
                let file_at = |descriptor| cm_file(caller.task.file(descriptor));
                file.write(guest, caller.credentials, file_at, address, len)
            }
        }
    }

    fn ioctl<K: Kernel>(
        &self,
        guest: &Guest<K>,
        caller: &mut impl Caller,
        request: u32,
        argument: u64,
    ) -> Result<u64, Errno> {
        match &self.target {
            _ if request == FIONBIO => {
                let mut wanted = [0; size_of::<i32>()];
                guest.read(argument, &mut wanted)?;
                self.set_nonblocking(i32::from_ne_bytes(wanted) != 0);
            }
            Target::Device { file, .. } => file.ioctl(guest, caller, request, argument)?,
            Target::Events(_) | Target::Connections { .. } => return Err(Errno::ENOTTY),
        }
        Ok(0)
    }

    /// Only `F_GETFL` and `F_SETFL` come here.
    fn fcntl(&self, command: u32, flags: u32) -> u64 {
        if command.cast_signed() == libc::F_GETFL {
            let flags = self.access_mode | self.status_flags.load(Ordering::Relaxed);
            return flags.cast_unsigned().into();
        }
        let flags = flags.cast_signed() & STATUS_FLAGS;
        self.status_flags.store(flags, Ordering::Relaxed);
        0
    }

    fn is_nonblocking(&self) -> bool {
        self.status_flags.load(Ordering::Relaxed) & libc::O_NONBLOCK != 0
    }

    fn set_nonblocking(&self, is_nonblocking: bool) {
        let flags = &self.status_flags;
        if is_nonblocking {
            flags.fetch_or(libc::O_NONBLOCK, Ordering::Relaxed);
        } else {
            flags.fetch_and(!libc::O_NONBLOCK, Ordering::Relaxed);
        }
    }

    /// Fails unless it was opened with `mode`, or for both reading and writing.
    fn require_access(&self, mode: i32) -> Result<(), Errno> {
        if self.access_mode == mode || self.access_mode == libc::O_RDWR {
            Ok(())
        } else {
            Err(Errno::EBADF)
        }
    }
}

/// The `rdma_cm` that an id is to leave. Departure: Linux gives `EINVAL` for a file of yours too.
fn cm_file(file: Option<File>) -> Result<CmFile, Errno> {
    if let Kind::Proxied(file) = file.ok_or(Errno::ENOENT)?.0
        && let Target::Connections { file, .. } = &file.target
    {
        return Ok(file.clone());
    }
    Err(Errno::EINVAL)
}

/// An `int` argument, of whose register Linux reads only so much.
#[expect(clippy::cast_possible_truncation, reason = "that is the point")]
fn low_half(register: u64) -> u32 {
    register as u32
}

/// A task, as the proxy sees it.
struct Calling<'a, T> {
    credentials: u64,
    task: &'a mut T,
}

impl<'a, T: Task> Calling<'a, T> {
    fn new<K: Kernel>(guest: &Guest<K>, task: &'a mut T) -> Self {
        let credentials = guest.credentials(task);
        Self { credentials, task }
    }
}

impl<T: Task> Caller for Calling<'_, T> {
    fn id(&self) -> u64 {
        self.credentials
    }

    fn install(&mut self, file: EventFile) -> Result<i32, Errno> {
        let file = ProxiedFile::new(Target::Events(file), libc::O_RDONLY);
        self.task.install(file.into(), true)
    }

    fn event_file(&self, descriptor: i32) -> Option<EventFile> {
        match self.task.file(descriptor)?.0 {
            Kind::Proxied(file) => match &file.target {
                Target::Events(file) => Some(file.clone()),
                Target::Device { .. } | Target::Connections { .. } => None,
            },
            Kind::Socket(_) => None,
        }
    }

    fn dma_buf(&self, descriptor: i32) -> Option<OwnedFd> {
        self.task.dma_buf(descriptor)
    }

    fn close(&mut self, descriptor: i32) {
        self.task.close(descriptor);
    }
}
