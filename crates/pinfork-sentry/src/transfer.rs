//! `read`, `write` and `ioctl` on any file.

use std::rc::Rc;

use rustix::event::PollFlags;

use crate::file::OpenFile;
use crate::task::{CallError, CallResult, INVALID, MAX_TRANSFER, NOT_READY, Task, capped};

/// A write is copied from the guest in parts of this size, so that trying it again costs little.
const PART: u64 = 64 << 10;

/// The address and the length of a guest's buffer.
pub(crate) type Vector = [u64; 2];

fn total(vectors: &[Vector]) -> u64 {
    let lens = vectors.iter().map(|&[_, len]| len);
    lens.fold(0, u64::saturating_add).min(MAX_TRANSFER as u64)
}

impl Task {
    /// Reads an array of `iovec`.
    pub(crate) fn read_vectors(&self, address: u64, count: u64) -> CallResult<Vec<Vector>> {
        if count > libc::UIO_MAXIOV as u64 {
            return Err(INVALID);
        }
        (0..count)
            .map(|index| self.read_words(address.wrapping_add(16 * index)))
            .collect()
    }

    pub(crate) fn read_file(&mut self, fd: i32, vectors: &[Vector], flags: i32) -> CallResult {
        let open = self.descriptors.get(fd)?;
        open.allows(libc::O_RDONLY)?;
        let mut buffer = vec![0; capped(total(vectors))];
        if buffer.is_empty() {
            return Ok(0);
        }
        // What a file gives cannot be put back.
        if let Some(&[address, _]) = vectors.iter().find(|&&[_, len]| len > 0) {
            self.write(address, &self.read(address, 1)?)?;
        }
        let len = match open.file.read(&mut buffer) {
            Err(NOT_READY) => return Err(self.not_ready(open, PollFlags::IN, flags)),
            result => result?,
        };
        let mut left = &buffer[..len];
        for &[address, room] in vectors {
            let (part, rest) = left.split_at(left.len().min(capped(room)));
            self.write(address, part)?;
            left = rest;
        }
        Ok(len as u64)
    }

    /// Writes everything, over as many tries as that takes, unless it may not wait.
    pub(crate) fn write_file(&mut self, fd: i32, vectors: &[Vector], flags: i32) -> CallResult {
        let open = self.descriptors.get(fd)?;
        open.allows(libc::O_WRONLY)?;
        while self.wait.moved < total(vectors) {
            let part = self.gather(vectors, self.wait.moved);
            let error = match part.and_then(|part| open.file.write(&part)) {
                Ok(len) => {
                    self.wait.moved += len as u64;
                    continue;
                }
                Err(NOT_READY) => self.not_ready(open, PollFlags::OUT, flags),
                Err(error @ CallError::Errno(libc::EPIPE)) if flags & libc::MSG_NOSIGNAL == 0 => {
                    self.raise(libc::SIGPIPE)?;
                    error
                }
                Err(error) => error,
            };
            if error == CallError::Blocked || self.wait.moved == 0 {
                return Err(error);
            }
            break;
        }
        Ok(self.wait.moved)
    }

    pub(crate) fn ioctl(&self, fd: i32, request: u32, argument: u64) -> CallResult {
        let open = self.descriptors.get(fd)?;
        match request.into() {
            libc::FIONBIO => {
                open.set_blocks(self.read_int(argument)? == 0);
                Ok(0)
            }
            libc::FIOCLEX => self.descriptors.fcntl(fd, libc::F_SETFD, 1),
            libc::FIONCLEX => self.descriptors.fcntl(fd, libc::F_SETFD, 0),
            _ => open.file.ioctl(self, request, argument),
        }
    }

    /// Blocks the call until `events`, unless the file or the `MSG_*` flags say not to wait.
    pub(crate) fn not_ready(
        &mut self,
        open: Rc<OpenFile>,
        events: PollFlags,
        flags: i32,
    ) -> CallError {
        if !open.blocks() || flags & libc::MSG_DONTWAIT != 0 {
            return NOT_READY;
        }
        self.wait.files.push((open, events));
        CallError::Blocked
    }

    /// Reads the next [`PART`] of what `vectors` point to, after the first `skip` bytes.
    fn gather(&self, vectors: &[Vector], mut skip: u64) -> CallResult<Vec<u8>> {
        let mut bytes = Vec::new();
        for &[address, len] in vectors {
            let skipped = skip.min(len);
            skip -= skipped;
            let wanted = (len - skipped).min(PART - bytes.len() as u64);
            bytes.extend(self.read(address.wrapping_add(skipped), wanted)?);
        }
        Ok(bytes)
    }
}
