//! `read`, `write` and their relatives.

use std::sync::Arc;
use std::time::Instant;

use pinfork_mm::manager::Protection;
use rustix::event::PollFlags;

use super::{Buffers, OpenFile};
use crate::kernel::Task;
use crate::kernel::abi::int;
use crate::kernel::errno::{Errno, Result, require};
use crate::kernel::wait::{Watch, deadline};

/// The most bytes that the sentry holds for a call at one time. A longer call is made in parts.
pub(in crate::kernel) const CHUNK_LEN: usize = 256 << 10;

/// How a call on a file waits for it.
pub(in crate::kernel) struct Patience {
    watch: [Watch; 1],
    pub(in crate::kernel) waits: bool,
    deadline: Option<Instant>,
}

impl Patience {
    pub(in crate::kernel) fn new(open: &Arc<OpenFile>, events: PollFlags) -> Self {
        Self {
            watch: [(Arc::clone(open), events)],
            waits: !open.is_nonblocking(),
            deadline: deadline(open.file.timeout(events)),
        }
    }

    pub(in crate::kernel) fn try_until_ready<T>(
        &self,
        task: &Task,
        mut attempt: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        if !self.waits {
            return attempt();
        }
        match task.wait_for(&self.watch, self.deadline, attempt) {
            Err(errno) if self.deadline.is_some() => Err(errno.never_restarted()),
            result => result,
        }
    }
}

/// What a call returns that has moved `done` bytes and then fails.
fn cut_short(done: usize, errno: Errno) -> Result {
    if done > 0 {
        Ok(done as u64)
    } else {
        Err(errno)
    }
}

fn check_offset(offset: Option<u64>) -> Result<()> {
    require(
        offset.is_none_or(|offset| offset.cast_signed() >= 0),
        Errno::EINVAL,
    )
}

impl Task {
    /// How much of `buffers` a read of `open` may fill, so that no data is lost to a bad address.
    ///
    /// Like Linux, a pipe or a socket rather fails than hand over a part of what it has.
    pub(in crate::kernel) fn room_for(&self, open: &OpenFile, buffers: &Buffers) -> Result<usize> {
        let room = buffers.accessible_len(&self.resources.memory, Protection::WRITE);
        if room < buffers.len() {
            let stream = open.file.host().filter(|_| !open.file.is_regular());
            let queued = stream.and_then(|fd| rustix::io::ioctl_fionread(fd).ok());
            require(
                room > 0 && queued.unwrap_or(0) <= room as u64,
                Errno::EFAULT,
            )?;
        }
        Ok(room)
    }

    pub(in crate::kernel) fn read_file(
        &self,
        fd: i32,
        buffers: &Buffers,
        offset: Option<u64>,
    ) -> Result {
        let open = self.file(fd)?;
        require(open.can_read(), Errno::EBADF)?;
        check_offset(offset)?;
        let patience = Patience::new(&open, PollFlags::IN);
        let room = self.room_for(&open, buffers)?;
        let (mut chunk, mut done) = (vec![0; room.min(CHUNK_LEN)], 0);
        loop {
            let chunk = &mut chunk[..(room - done).min(CHUNK_LEN)];
            let at = offset.map(|offset| offset + done as u64);
            let read = patience
                .try_until_ready(self, || open.file.read(chunk, at))
                .and_then(|len| {
                    buffers.scatter(&self.resources.memory, done, &chunk[..len])?;
                    Ok(len)
                });
            let len = match read {
                Ok(len) => len,
                Err(errno) => return cut_short(done, errno),
            };
            done += len;
            if done == room || len == 0 || !open.file.is_regular() {
                return Ok(done as u64);
            }
        }
    }

    pub(in crate::kernel) fn write_file(
        &self,
        fd: i32,
        buffers: &Buffers,
        offset: Option<u64>,
    ) -> Result {
        let open = self.file(fd)?;
        require(open.can_write(), Errno::EBADF)?;
        check_offset(offset)?;
        let patience = Patience::new(&open, PollFlags::OUT);
        let write = |bytes: &[u8], done| {
            open.file
                .write(bytes, offset.map(|offset| offset + done as u64))
        };
        self.write_all(&patience, buffers, write)
            .inspect_err(|&errno| {
                if errno == Errno::EPIPE {
                    self.raise(libc::SIGPIPE);
                }
            })
    }

    /// Gives `write` the bytes that are left, and how many it has taken before, until it has all.
    pub(in crate::kernel) fn write_all(
        &self,
        patience: &Patience,
        buffers: &Buffers,
        mut write: impl FnMut(&[u8], usize) -> Result<usize>,
    ) -> Result {
        let memory = &self.resources.memory;
        let mut done = 0;
        loop {
            let gathered = buffers.gather(memory, done, CHUNK_LEN).or_else(|errno| {
                // Only a regular file takes the bytes that come before a bad address.
                let left = buffers
                    .accessible_len(memory, Protection::READ)
                    .saturating_sub(done);
                require(left > 0 && patience.watch[0].0.file.is_regular(), errno)?;
                buffers.gather(memory, done, left.min(CHUNK_LEN))
            });
            let chunk = match gathered {
                Ok(chunk) => chunk,
                Err(errno) => return cut_short(done, errno),
            };
            let mut rest = &chunk[..];
            loop {
                let len = match patience.try_until_ready(self, || write(rest, done)) {
                    Ok(len) => len,
                    Err(errno) => return cut_short(done, errno),
                };
                (done, rest) = (done + len, &rest[len..]);
                if len == 0 || done == buffers.len() {
                    return Ok(done as u64);
                }
                if rest.is_empty() {
                    break;
                }
            }
        }
    }

    /// `process_vm_readv` and `process_vm_writev`, between any two processes of the sandbox.
    pub(in crate::kernel) fn copy_between_processes(
        &self,
        arguments: [u64; 6],
        is_write: bool,
    ) -> Result {
        let [pid, own_at, own_count, other_at, other_count, flags] = arguments;
        require(flags == 0, Errno::EINVAL)?;
        let own = (
            self.read_vectors(own_at, own_count)?,
            Arc::clone(&self.resources.memory),
        );
        let resources = self
            .kernel
            .resources_of(int(pid).cast_unsigned())
            .ok_or(Errno::ESRCH)?;
        let other = (self.read_vectors(other_at, other_count)?, resources.memory);
        let (from, to) = if is_write { (own, other) } else { (other, own) };
        let len = (from.0.accessible_len(&from.1, Protection::READ))
            .min(to.0.accessible_len(&to.1, Protection::WRITE));
        require(len > 0 || from.0.len().min(to.0.len()) == 0, Errno::EFAULT)?;
        for done in (0..len).step_by(CHUNK_LEN) {
            let bytes = from.0.gather(&from.1, done, CHUNK_LEN.min(len - done));
            if let Err(errno) = bytes.and_then(|bytes| to.0.scatter(&to.1, done, &bytes)) {
                return cut_short(done, errno);
            }
        }
        Ok(len as u64)
    }
}
