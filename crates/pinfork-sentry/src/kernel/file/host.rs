//! Files that are the host's own: regular ones, the standard streams, pipes, eventfds and timerfds.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::event::{EventfdFlags, PollFlags, eventfd};
use rustix::fs::{self, AtFlags, CWD, FallocateFlags, Mode, OFlags, SeekFrom};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};

use super::{Change, File, Mappable, OpenFile, poll_host};
use crate::kernel::abi::{Status, Timespec};
use crate::kernel::errno::{Errno, Result, require};
use crate::kernel::memory::MapRequest;
use crate::kernel::{Task, sys};

/// The flags that most calls which make a descriptor take.
const DESCRIPTOR_FLAGS: i32 = libc::O_CLOEXEC | libc::O_NONBLOCK;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    /// A file with a name, and whether it is in a folder that guests may change.
    Named { can_change: bool },
    /// The same, for an `O_PATH` descriptor of what guests may not open.
    Unopenable { can_change: bool },
    /// One of the sentry's own standard streams. Other programs share its flags, so it cannot be
    /// made non-blocking, and is polled first instead.
    Standard { is_regular: bool },
    /// What only guests have an end of.
    Internal,
    /// What the sentry or the clock has the other end of.
    External,
}

pub(crate) struct HostFile {
    fd: Arc<OwnedFd>,
    kind: Kind,
}

fn link_to(fd: BorrowedFd<'_>) -> String {
    format!("/proc/self/fd/{}", fd.as_raw_fd())
}

/// Opens the file of `fd` once more, with a position and locks of its own.
pub(in crate::kernel) fn reopen(fd: BorrowedFd<'_>, flags: OFlags) -> Result<OwnedFd> {
    Ok(fs::open(
        link_to(fd),
        flags | OFlags::CLOEXEC | OFlags::NOCTTY,
        Mode::empty(),
    )?)
}

impl HostFile {
    fn new(fd: OwnedFd, kind: Kind) -> Self {
        Self {
            fd: Arc::new(fd),
            kind,
        }
    }

    pub(crate) fn named(fd: OwnedFd, can_change: bool) -> Self {
        Self::new(fd, Kind::Named { can_change })
    }

    pub(in crate::kernel) fn unopenable(fd: OwnedFd, can_change: bool) -> Self {
        Self::new(fd, Kind::Unopenable { can_change })
    }

    /// The sentry's standard input, output and error.
    pub(crate) fn standard_streams() -> io::Result<Vec<Arc<OpenFile>>> {
        let open = |stream: BorrowedFd<'_>| {
            let is_regular = Status::from(fs::fstat(stream)?).kind() == libc::S_IFREG;
            let flags = fs::fcntl_getfl(stream)? - OFlags::NONBLOCK;
            let file = Self::new(stream.try_clone_to_owned()?, Kind::Standard { is_regular });
            Ok(OpenFile::new(file, flags.bits().cast_signed()))
        };
        [
            io::stdin().as_fd(),
            io::stdout().as_fd(),
            io::stderr().as_fd(),
        ]
        .into_iter()
        .map(open)
        .collect()
    }

    /// The guest's end of a non-blocking pipe whose other end the sentry keeps.
    pub(crate) fn pipe_end(fd: OwnedFd, access_mode: i32) -> Arc<OpenFile> {
        OpenFile::new(Self::new(fd, Kind::Internal), access_mode)
    }

    pub(in crate::kernel) fn can_change(&self) -> bool {
        matches!(
            self.kind,
            Kind::Named { can_change: true } | Kind::Unopenable { can_change: true }
        )
    }

    fn check_ready(&self, events: PollFlags) -> Result<()> {
        let may_block = self.kind == Kind::Standard { is_regular: false };
        require(
            !may_block || !poll_host(self.fd.as_fd(), events).is_empty(),
            Errno::EAGAIN,
        )
    }
}

impl File for HostFile {
    fn status(&self) -> Result<Status> {
        Ok(fs::fstat(&self.fd)?.into())
    }

    fn read(&self, buffer: &mut [u8], offset: Option<u64>) -> Result<usize> {
        Ok(match offset {
            Some(offset) => rustix::io::pread(&self.fd, buffer, offset)?,
            None => {
                self.check_ready(PollFlags::IN)?;
                rustix::io::read(&self.fd, buffer)?
            }
        })
    }

    fn write(&self, mut bytes: &[u8], offset: Option<u64>) -> Result<usize> {
        if let Some(offset) = offset {
            return Ok(rustix::io::pwrite(&self.fd, bytes, offset)?);
        }
        self.check_ready(PollFlags::OUT)?;
        if self.kind == (Kind::Standard { is_regular: false }) {
            // A pipe that is ready has room for this much, and maybe no more.
            bytes = &bytes[..bytes.len().min(libc::PIPE_BUF)];
        }
        Ok(rustix::io::write(&self.fd, bytes)?)
    }

    fn is_regular(&self) -> bool {
        matches!(
            self.kind,
            Kind::Named { .. } | Kind::Standard { is_regular: true }
        )
    }

    fn seek(&self, offset: i64, whence: i32) -> Result {
        let from = match whence {
            libc::SEEK_SET => SeekFrom::Start(offset.cast_unsigned()),
            libc::SEEK_CUR => SeekFrom::Current(offset),
            libc::SEEK_END => SeekFrom::End(offset),
            libc::SEEK_DATA => SeekFrom::Data(offset.cast_unsigned()),
            libc::SEEK_HOLE => SeekFrom::Hole(offset.cast_unsigned()),
            _ => return Err(Errno::EINVAL),
        };
        Ok(fs::seek(&self.fd, from)?)
    }

    fn set_append(&self, is_on: bool) -> Result<()> {
        let mut flags = fs::fcntl_getfl(&self.fd)?;
        flags.set(OFlags::APPEND, is_on);
        Ok(fs::fcntl_setfl(&self.fd, flags)?)
    }

    fn change(&self, change: Change) -> Result<()> {
        // These two go by its link, which works for what was opened with `O_PATH` too.
        let link = || require(self.can_change(), Errno::EROFS).map(|()| link_to(self.fd.as_fd()));
        Ok(match change {
            Change::Mode(mode) => fs::chmod(link()?, Mode::from(mode) - Mode::SUID - Mode::SGID),
            Change::Times(times) => fs::utimensat(CWD, link()?, &times, AtFlags::empty()),
            Change::Size(len) => fs::ftruncate(&self.fd, len),
            Change::Allocate { mode, offset, len } => fs::fallocate(
                &self.fd,
                FallocateFlags::from_bits_retain(mode),
                offset,
                len,
            ),
        }?)
    }

    fn sync(&self) -> Result<()> {
        Ok(fs::fsync(&self.fd)?)
    }

    /// A guest can ask about the terminal that it was started on, and cannot change it.
    fn ioctl(&self, task: &Task, request: u32, argument: u64) -> Result {
        task.write(argument, &sys::ask_terminal(self.fd.as_fd(), request)?[..])
    }

    fn mappable(&self, _: &MapRequest) -> Result<Mappable> {
        let kind = fs::fstatfs(&self.fd)?.f_type;
        let has_pages = ![libc::PROC_SUPER_MAGIC, libc::SYSFS_MAGIC].contains(&kind);
        require(self.is_regular() && has_pages, Errno::ENODEV)?;
        Ok(Mappable::Host {
            fd: Arc::clone(&self.fd),
            can_change: self.kind != Kind::Named { can_change: false },
        })
    }

    fn reopen(&self, flags: i32) -> Result<Option<Arc<dyn File>>> {
        let can_change = match self.kind {
            Kind::Named { can_change } => can_change,
            Kind::Unopenable { .. } => return Err(Errno::EACCES),
            _ => return Ok(None),
        };
        let writing = flags & (libc::O_ACCMODE | libc::O_TRUNC);
        require(can_change || writing == 0, Errno::EROFS)?;
        let flags = OFlags::from_bits_retain((writing | flags & libc::O_APPEND).cast_unsigned());
        Ok(Some(Arc::new(Self::named(
            reopen(self.fd.as_fd(), flags)?,
            can_change,
        ))))
    }

    fn host(&self) -> Option<BorrowedFd<'_>> {
        Some(self.fd.as_fd())
    }

    fn is_internal(&self) -> bool {
        self.kind == Kind::Internal
    }
}

impl Task {
    pub(in crate::kernel) fn pipe(&self, numbers_at: u64, flags: i32) -> Result {
        require(flags & !DESCRIPTOR_FLAGS == 0, Errno::EINVAL)?;
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        let ends = [
            HostFile::pipe_end(reader, flags | libc::O_RDONLY),
            HostFile::pipe_end(writer, flags | libc::O_WRONLY),
        ];
        self.install_pair(ends, flags, numbers_at)
    }

    pub(in crate::kernel) fn eventfd(&self, count: u32, flags: i32) -> Result {
        let host_flags = EventfdFlags::from_bits_retain((flags | DESCRIPTOR_FLAGS).cast_unsigned());
        let file = HostFile::new(eventfd(count, host_flags)?, Kind::Internal);
        self.install(
            OpenFile::new(file, flags & DESCRIPTOR_FLAGS | libc::O_RDWR),
            flags,
        )
    }

    pub(in crate::kernel) fn timerfd_create(&self, clock: i32, flags: i32) -> Result {
        require(flags & !DESCRIPTOR_FLAGS == 0, Errno::EINVAL)?;
        let clock = match clock {
            libc::CLOCK_REALTIME => TimerfdClockId::Realtime,
            libc::CLOCK_MONOTONIC => TimerfdClockId::Monotonic,
            libc::CLOCK_BOOTTIME => TimerfdClockId::Boottime,
            _ => return Err(Errno::EINVAL),
        };
        let timer = time::timerfd_create(clock, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?;
        self.install(
            OpenFile::new(HostFile::new(timer, Kind::External), flags | libc::O_RDWR),
            flags,
        )
    }

    /// `timerfd_settime`, and with no `new_at` `timerfd_gettime`.
    pub(in crate::kernel) fn timerfd_settime(
        &self,
        fd: i32,
        flags: u32,
        new_at: u64,
        old_at: u64,
    ) -> Result {
        let open = self.file(fd)?;
        let timer = open.file.host().ok_or(Errno::EINVAL)?;
        let old = match self.read_if_given::<[Timespec; 2]>(new_at)? {
            Some([period, value]) => {
                let new = Itimerspec {
                    it_interval: period.into(),
                    it_value: value.into(),
                };
                time::timerfd_settime(timer, TimerfdTimerFlags::from_bits_retain(flags), &new)?
            }
            None => time::timerfd_gettime(timer)?,
        };
        self.write_if_asked(old_at, &[old.it_interval, old.it_value].map(Timespec::from))
    }
}
