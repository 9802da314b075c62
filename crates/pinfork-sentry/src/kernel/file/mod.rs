//! Open files, and the calls that all of them take.

mod buffers;
mod calls;
mod descriptors;
mod epoll;
mod host;
mod locks;
mod poll;
mod transfer;

use std::any::Any;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use pinfork_mm::manager::MemoryFile;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::Timestamps;

use super::Task;
use super::abi::Status;
use super::errno::{Errno, Result};
use super::memory::MapRequest;
pub(super) use buffers::Buffers;
pub(crate) use descriptors::Descriptors;
pub(super) use descriptors::MAX_DESCRIPTORS;
pub(crate) use host::HostFile;
pub(super) use host::reopen;
pub(super) use locks::Locks;
pub(super) use transfer::{CHUNK_LEN, Patience};

/// The flags of `open` that `F_SETFL` can change.
const CHANGEABLE_FLAGS: i32 = libc::O_APPEND | libc::O_NONBLOCK;

/// What a mapping of a file shows.
pub(crate) enum Mappable {
    Zeros,
    Frames(Arc<MemoryFile>),
    HugeFrames(Arc<MemoryFile>),
    /// A regular file of the host's, and whether guests can write it.
    Host {
        fd: Arc<OwnedFd>,
        can_change: bool,
    },
    /// A driver's memory.
    Device(Arc<dyn AsFd + Send + Sync>),
}

/// A change to a file that is not a write.
pub(crate) enum Change {
    Mode(u32),
    Times(Timestamps),
    Size(u64),
    /// `fallocate`, with its mode.
    Allocate {
        mode: u32,
        offset: u64,
        len: u64,
    },
}

/// A kind of file. No method waits for a guest or a peer: it gives `EAGAIN`, and is called again.
pub(crate) trait File: Any + Send + Sync {
    fn status(&self) -> Result<Status>;

    /// Reads at `offset`, or else at the file's own position.
    fn read(&self, _buffer: &mut [u8], _offset: Option<u64>) -> Result<usize> {
        Err(Errno::EINVAL)
    }

    fn write(&self, _bytes: &[u8], _offset: Option<u64>) -> Result<usize> {
        Err(Errno::EINVAL)
    }

    /// Whether it has contents that stay, so that a long read can be made in parts.
    fn is_regular(&self) -> bool {
        false
    }

    fn seek(&self, _offset: i64, _whence: i32) -> Result {
        Err(Errno::ESPIPE)
    }

    fn set_append(&self, _is_on: bool) -> Result<()> {
        Ok(())
    }

    fn change(&self, _change: Change) -> Result<()> {
        Err(Errno::EINVAL)
    }

    fn sync(&self) -> Result<()> {
        Err(Errno::EINVAL)
    }

    fn ioctl(&self, _task: &Task, _request: u32, _argument: u64) -> Result {
        Err(Errno::ENOTTY)
    }

    fn mappable(&self, _request: &MapRequest) -> Result<Mappable> {
        Err(Errno::ENODEV)
    }

    /// A new open file with the same contents, for `/proc/PID/fd`. `None` shares this one.
    fn reopen(&self, _flags: i32) -> Result<Option<Arc<dyn File>>> {
        Ok(None)
    }

    /// The host's file that it is, if it is one.
    fn host(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// A host's file on which its locks are taken.
    fn lockable(&self) -> Result<BorrowedFd<'_>> {
        self.host()
            .filter(|_| self.is_regular())
            .ok_or(Errno::EINVAL)
    }

    /// Which of `events` it has now, and any error or hang-up.
    fn poll(&self, events: PollFlags) -> PollFlags {
        match self.host() {
            Some(fd) => poll_host(fd, events),
            None => {
                events & (PollFlags::IN | PollFlags::OUT | PollFlags::RDNORM | PollFlags::WRNORM)
            }
        }
    }

    /// What to sleep on until it may have one of `events`.
    fn readiness(&self, events: PollFlags) -> Result<Option<(BorrowedFd<'_>, PollFlags)>> {
        Ok(self.host().map(|fd| (fd, events)))
    }

    /// Whether only a guest can make it ready.
    fn is_internal(&self) -> bool {
        false
    }

    /// How long a call waits for `events` at most.
    fn timeout(&self, _events: PollFlags) -> Option<Duration> {
        None
    }
}

pub(super) fn poll_host(fd: BorrowedFd<'_>, events: PollFlags) -> PollFlags {
    let mut descriptor = [PollFd::from_borrowed_fd(fd, events)];
    let _ = poll(&mut descriptor, Some(&Timespec::default()));
    descriptor[0].revents()
}

/// The position that `lseek` asks for, in a file with no holes.
pub(super) fn seek_position(position: u64, size: u64, offset: i64, whence: i32) -> Result {
    let start = match whence {
        libc::SEEK_DATA | libc::SEEK_HOLE if offset.cast_unsigned() >= size => {
            return Err(Errno::ENXIO);
        }
        libc::SEEK_HOLE => return Ok(size),
        libc::SEEK_SET | libc::SEEK_DATA => 0,
        libc::SEEK_CUR => position,
        libc::SEEK_END => size,
        _ => return Err(Errno::EINVAL),
    };
    let position = start.checked_add_signed(offset);
    position
        .filter(|position| position.cast_signed() >= 0)
        .ok_or(Errno::EINVAL)
}

/// What `open` makes, and `dup` and `fork` share.
pub(crate) struct OpenFile {
    pub(crate) file: Arc<dyn File>,
    /// Its access mode and status flags.
    flags: AtomicI32,
    /// Where it was when it was opened.
    pub(super) path: Option<PathBuf>,
    /// They go when it is closed, as on Linux.
    registrations: Mutex<Vec<Arc<epoll::Registration>>>,
}

impl OpenFile {
    pub(crate) fn new(file: impl File, flags: i32) -> Arc<Self> {
        Self::at(None, Arc::new(file), flags)
    }

    pub(crate) fn at(path: Option<PathBuf>, file: Arc<dyn File>, flags: i32) -> Arc<Self> {
        let kept = libc::O_ACCMODE | libc::O_PATH | libc::O_DIRECTORY | CHANGEABLE_FLAGS;
        Arc::new(Self {
            file,
            flags: AtomicI32::new(flags & kept),
            path,
            registrations: Mutex::default(),
        })
    }

    /// The file, if it is of this kind.
    pub(crate) fn as_a<T: File>(&self) -> Option<&T> {
        (&*self.file as &dyn Any).downcast_ref()
    }

    fn flags(&self) -> i32 {
        self.flags.load(Relaxed)
    }

    fn set_flags(&self, flags: i32) -> Result {
        if (flags ^ self.flags()) & libc::O_APPEND != 0 {
            self.file.set_append(flags & libc::O_APPEND != 0)?;
        }
        self.flags.store(
            self.flags() & !CHANGEABLE_FLAGS | flags & CHANGEABLE_FLAGS,
            Relaxed,
        );
        Ok(0)
    }

    pub(super) fn is_nonblocking(&self) -> bool {
        self.flags() & libc::O_NONBLOCK != 0
    }

    pub(super) fn can_read(&self) -> bool {
        [libc::O_RDONLY, libc::O_RDWR].contains(&(self.flags() & (libc::O_ACCMODE | libc::O_PATH)))
    }

    pub(super) fn can_write(&self) -> bool {
        [libc::O_WRONLY, libc::O_RDWR].contains(&(self.flags() & (libc::O_ACCMODE | libc::O_PATH)))
    }

    /// What `/proc` calls it.
    pub(super) fn name(&self) -> PathBuf {
        self.path.clone().unwrap_or_else(|| {
            let status = self.file.status().unwrap_or_default();
            let kind = match status.kind() {
                libc::S_IFIFO => "pipe",
                libc::S_IFSOCK => "socket",
                _ => "anon_inode",
            };
            format!("{kind}:[{}]", status.inode).into()
        })
    }
}
