//! Open files, and a process's table of them.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::os::fd::BorrowedFd;
use std::rc::Rc;

use pinfork_mm::manager::{Address, Manager};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::memory::MapRequest;
use crate::task::{CallError, CallResult, INVALID, Task, int};

pub(crate) const MAX_DESCRIPTORS: i32 = 256;

const BAD_DESCRIPTOR: CallError = CallError::Errno(libc::EBADF);

/// A `struct stat`, as 64-bit words.
pub(crate) type Status = [u64; 18];

/// The status of a file that only the sentry has.
pub(crate) const fn status(kind: u32, device: u64, size: u64) -> Status {
    let mut words = [0; 18];
    // st_nlink and st_mode, then st_rdev, st_size and st_blksize.
    (words[2], words[3]) = (1, kind as u64 | 0o666);
    (words[5], words[6], words[7]) = (device, size, 4096);
    words
}

/// What a descriptor can stand for. No method waits: it returns `EAGAIN` instead.
pub(crate) trait File: Any {
    fn read(&self, _buffer: &mut [u8]) -> CallResult<usize> {
        Err(INVALID)
    }

    fn write(&self, _bytes: &[u8]) -> CallResult<usize> {
        Err(INVALID)
    }

    fn seek(&self, _offset: u64, _whence: i32) -> CallResult {
        Err(CallError::Errno(libc::ESPIPE))
    }

    fn ioctl(&self, _task: &Task, _request: u32, _argument: u64) -> CallResult {
        Err(CallError::Errno(libc::ENOTTY))
    }

    fn map(&self, _manager: &Manager, _task: &Task, _request: MapRequest) -> CallResult<Address> {
        Err(CallError::Errno(libc::ENODEV))
    }

    fn status(&self) -> CallResult<Status> {
        Ok(status(libc::S_IFIFO, 0, 0))
    }

    /// The host's descriptor, if it is the host that makes this file ready.
    fn host(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// What `poll` reports if it is asked for everything.
    fn events(&self) -> PollFlags {
        let both = PollFlags::IN | PollFlags::OUT;
        let all = both | PollFlags::PRI | PollFlags::RDHUP;
        self.host().map_or(both, |host| host_events(host, all))
    }
}

/// What the host's `poll` reports now.
pub(crate) fn host_events(fd: BorrowedFd<'_>, wanted: PollFlags) -> PollFlags {
    let mut asked = [PollFd::from_borrowed_fd(fd, wanted)];
    let polled = poll(&mut asked, Some(&Timespec::default()));
    polled.map_or(PollFlags::empty(), |_| asked[0].revents())
}

/// An open file description, which duplicates and children share.
pub(crate) struct OpenFile {
    pub(crate) file: Box<dyn File>,
    /// The access mode and `O_NONBLOCK`.
    flags: Cell<i32>,
}

impl OpenFile {
    pub(crate) fn as_a<T: File>(&self) -> Option<&T> {
        (&*self.file as &dyn Any).downcast_ref()
    }

    pub(crate) fn blocks(&self) -> bool {
        self.flags.get() & libc::O_NONBLOCK == 0
    }

    pub(crate) fn set_blocks(&self, blocks: bool) {
        let mode = self.flags.get() & libc::O_ACCMODE;
        self.flags.set(if blocks {
            mode
        } else {
            mode | libc::O_NONBLOCK
        });
    }

    /// Fails unless it was opened for `mode`, or for both reading and writing.
    pub(crate) fn allows(&self, mode: i32) -> CallResult<()> {
        let allowed = [mode, libc::O_RDWR].contains(&(self.flags.get() & libc::O_ACCMODE));
        allowed.then_some(()).ok_or(BAD_DESCRIPTOR)
    }
}

#[derive(Clone)]
struct Descriptor {
    open: Rc<OpenFile>,
    /// Only reported back, since there is no `exec`.
    close_on_exec: bool,
}

/// A table of descriptors. Clones share it, as `CLONE_FILES` does.
#[derive(Clone, Default)]
pub(crate) struct Descriptors(Rc<RefCell<BTreeMap<i32, Descriptor>>>);

impl Descriptors {
    /// The table that `fork` gives a child.
    pub(crate) fn copy(&self) -> Self {
        Self(Rc::new(RefCell::clone(&self.0)))
    }

    /// Gives `file` the lowest free number. `flags` are `open`'s.
    pub(crate) fn open(&self, file: impl File, flags: i32) -> CallResult {
        let open = Rc::new(OpenFile {
            file: Box::new(file),
            flags: Cell::new(flags & (libc::O_ACCMODE | libc::O_NONBLOCK)),
        });
        self.insert(self.lowest_free(0)?, open, flags & libc::O_CLOEXEC != 0)
    }

    pub(crate) fn get(&self, fd: i32) -> CallResult<Rc<OpenFile>> {
        Ok(self.descriptor(fd)?.open)
    }

    pub(crate) fn close(&self, fd: i32) -> CallResult {
        let closed = self.0.borrow_mut().remove(&fd);
        closed.map(|_| 0).ok_or(BAD_DESCRIPTOR)
    }

    /// `dup2`, and `dup3` with its flags.
    pub(crate) fn duplicate(&self, fd: i32, to: i32, flags: Option<i32>) -> CallResult {
        match flags {
            Some(flags) if fd == to || flags & !libc::O_CLOEXEC != 0 => Err(INVALID),
            None if fd == to => self.insert(to, self.get(fd)?, self.descriptor(fd)?.close_on_exec),
            _ => self.insert(to, self.get(fd)?, flags == Some(libc::O_CLOEXEC)),
        }
    }

    pub(crate) fn fcntl(&self, fd: i32, command: i32, argument: u64) -> CallResult {
        let Descriptor {
            open,
            close_on_exec,
        } = self.descriptor(fd)?;
        match (command, int(argument)) {
            (libc::F_DUPFD | libc::F_DUPFD_CLOEXEC, from @ 0..MAX_DESCRIPTORS) => {
                self.insert(self.lowest_free(from)?, open, command != libc::F_DUPFD)
            }
            (libc::F_GETFD, _) => Ok(close_on_exec.into()),
            (libc::F_SETFD, flags) => self
                .insert(fd, open, flags & libc::FD_CLOEXEC != 0)
                .and(Ok(0)),
            (libc::F_GETFL, _) => Ok(open.flags.get().cast_unsigned().into()),
            (libc::F_SETFL, flags) => {
                open.set_blocks(flags & libc::O_NONBLOCK == 0);
                Ok(0)
            }
            _ => Err(INVALID),
        }
    }

    fn descriptor(&self, fd: i32) -> CallResult<Descriptor> {
        self.0.borrow().get(&fd).cloned().ok_or(BAD_DESCRIPTOR)
    }

    fn lowest_free(&self, from: i32) -> CallResult<i32> {
        let table = self.0.borrow();
        let free = (from..MAX_DESCRIPTORS).find(|fd| !table.contains_key(fd));
        free.ok_or(CallError::Errno(libc::EMFILE))
    }

    fn insert(&self, fd: i32, open: Rc<OpenFile>, close_on_exec: bool) -> CallResult {
        if !(0..MAX_DESCRIPTORS).contains(&fd) {
            return Err(BAD_DESCRIPTOR);
        }
        let descriptor = Descriptor {
            open,
            close_on_exec,
        };
        self.0.borrow_mut().insert(fd, descriptor);
        Ok(fd.cast_unsigned().into())
    }
}
