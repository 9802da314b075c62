//! The standard streams, and pipes between guest processes.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::{self, IsTerminal, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;

use rustix::event::PollFlags;

use crate::file::{Descriptors, File, Status, host_events, status};
use crate::task::{CallError, CallResult, INVALID, NOT_READY, Task, int};

/// As on Linux.
const PIPE_CAPACITY: usize = 64 << 10;

/// One of the sentry's own standard streams.
///
/// Other programs share its flags, so it cannot be made non-blocking. It is polled first instead.
pub(crate) struct Standard(OwnedFd);

impl Standard {
    /// A table with all three.
    pub(crate) fn descriptors() -> CallResult<Descriptors> {
        let descriptors = Descriptors::default();
        for (stream, mode) in [
            (io::stdin().as_fd(), libc::O_RDONLY),
            (io::stdout().as_fd(), libc::O_WRONLY),
            (io::stderr().as_fd(), libc::O_WRONLY),
        ] {
            descriptors.open(Self(stream.try_clone_to_owned()?), mode)?;
        }
        Ok(descriptors)
    }

    fn check(&self, event: PollFlags) -> CallResult<()> {
        let ready = !host_events(self.0.as_fd(), event).is_empty();
        ready.then_some(()).ok_or(NOT_READY)
    }
}

impl File for Standard {
    fn read(&self, buffer: &mut [u8]) -> CallResult<usize> {
        self.check(PollFlags::IN)?;
        Ok(rustix::io::read(&self.0, buffer)?)
    }

    fn write(&self, bytes: &[u8]) -> CallResult<usize> {
        self.check(PollFlags::OUT)?;
        // A pipe that is ready has room for this much, and maybe no more.
        let fitting = &bytes[..bytes.len().min(libc::PIPE_BUF)];
        Ok(rustix::io::write(&self.0, fitting)?)
    }

    /// glibc flushes each line to what has a pseudo-terminal's major number.
    fn status(&self) -> CallResult<Status> {
        Ok(match self.0.is_terminal() {
            true => status(libc::S_IFCHR, libc::makedev(136, 0), 0),
            false => status(libc::S_IFIFO, 0, 0),
        })
    }

    fn host(&self) -> Option<BorrowedFd<'_>> {
        Some(self.0.as_fd())
    }
}

/// An end of a pipe that lives in the sentry.
pub(crate) struct PipeEnd {
    bytes: Rc<RefCell<VecDeque<u8>>>,
    writes: bool,
}

impl PipeEnd {
    /// The end to read from, and the end to write to.
    pub(crate) fn pair() -> [Self; 2] {
        let bytes = Rc::default();
        [false, true].map(|writes| Self {
            bytes: Rc::clone(&bytes),
            writes,
        })
    }

    fn is_alone(&self) -> bool {
        Rc::strong_count(&self.bytes) == 1
    }

    fn room(&self) -> usize {
        PIPE_CAPACITY - self.bytes.borrow().len()
    }
}

impl File for PipeEnd {
    fn read(&self, buffer: &mut [u8]) -> CallResult<usize> {
        let mut bytes = self.bytes.borrow_mut();
        if bytes.is_empty() && !self.is_alone() {
            return Err(NOT_READY);
        }
        let len = buffer.len().min(bytes.len());
        bytes.read_exact(&mut buffer[..len])?;
        Ok(len)
    }

    fn write(&self, bytes: &[u8]) -> CallResult<usize> {
        if self.is_alone() {
            return Err(CallError::Errno(libc::EPIPE));
        }
        // A write of up to PIPE_BUF is never split.
        if self.room() < bytes.len().min(libc::PIPE_BUF) {
            return Err(NOT_READY);
        }
        let len = bytes.len().min(self.room());
        self.bytes.borrow_mut().extend(&bytes[..len]);
        Ok(len)
    }

    fn events(&self) -> PollFlags {
        let mut events = PollFlags::empty();
        if self.writes {
            events.set(PollFlags::OUT, self.room() >= libc::PIPE_BUF);
            events.set(PollFlags::ERR, self.is_alone());
        } else {
            events.set(PollFlags::IN, self.room() < PIPE_CAPACITY);
            events.set(PollFlags::HUP, self.is_alone());
        }
        events
    }
}

impl Task {
    pub(crate) fn pipe(&self, numbers_at: u64, flags: i32) -> CallResult {
        if flags & !(libc::O_CLOEXEC | libc::O_NONBLOCK) != 0 {
            return Err(INVALID);
        }
        let [reader, writer] = PipeEnd::pair();
        let undo = |fd| drop(self.descriptors.close(int(fd)));
        let reader = self.descriptors.open(reader, flags | libc::O_RDONLY)?;
        let writer = self.descriptors.open(writer, flags | libc::O_WRONLY);
        let writer = writer.inspect_err(|_| undo(reader))?;
        self.write_words(numbers_at, [reader | writer << 32])
            .inspect_err(|_| [reader, writer].into_iter().for_each(undo))
    }
}
