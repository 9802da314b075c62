//! A host's file that one of the manager's begins as, and that is read only where it is touched.

use std::fs;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use crate::manager::PAGE_SIZE;
use crate::manager::address::{Pages, count};
use crate::manager::sys::Memory;

/// The most bytes that are read at a time.
const BUFFER: u64 = 256 << 10;

/// The bytes of a host's file from some offset on.
#[derive(Clone, Debug)]
pub(super) struct Original {
    file: Arc<fs::File>,
    /// The file's length when the manager got it. All bytes from here on are zeros.
    len: u64,
    offset: u64,
}

impl Original {
    pub(super) fn new(file: fs::File, len: u64) -> Self {
        let file = Arc::new(file);
        Self {
            file,
            len,
            offset: 0,
        }
    }

    /// The same, so many pages further on.
    pub(super) fn ahead(&self, pages: u64) -> Self {
        Self {
            offset: self.offset + pages * PAGE_SIZE,
            ..self.clone()
        }
    }

    /// Fills `bytes` from `skipped` bytes on, with zeros where the file has shrunk.
    pub(super) fn read(&self, skipped: u64, bytes: &mut [u8]) -> io::Result<()> {
        let offset = self.offset + skipped;
        let left = usize::try_from(self.len.saturating_sub(offset)).unwrap_or(usize::MAX);
        let (wanted, mut done) = (bytes.len().min(left), 0);
        while done < wanted {
            match self
                .file
                .read_at(&mut bytes[done..wanted], offset + done as u64)
            {
                Ok(0) => break,
                Ok(len) => done += len,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        bytes[done..].fill(0);
        Ok(())
    }

    pub(super) fn copy_to(&self, memory: &Memory, frames: &Pages) -> io::Result<()> {
        let (len, mut done, mut buffer) = (count(frames) * PAGE_SIZE, 0, Vec::new());
        while done < len {
            buffer.resize(
                usize::try_from(BUFFER.min(len - done)).map_err(io::Error::other)?,
                0,
            );
            self.read(done, &mut buffer)?;
            memory.write(frames.start * PAGE_SIZE + done, &buffer)?;
            done += buffer.len() as u64;
        }
        Ok(())
    }
}
