//! A non-blocking pipe, which stands for the wire behind a device.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd};

use super::check;
use super::span::Span;

pub(in crate::host) struct Pipe {
    reader: File,
    writer: File,
    capacity: usize,
}

impl Pipe {
    pub(in crate::host) fn new() -> io::Result<Self> {
        let mut ends = [0; 2];
        // io_uring hands a file that might block to a worker thread, and we start no threads.
        // SAFETY: `ends` has room for two descriptors.
        check(unsafe { libc::pipe2(ends.as_mut_ptr(), libc::O_CLOEXEC | libc::O_NONBLOCK) })?;
        // SAFETY: both are new, so nothing else owns them.
        let [reader, writer] = ends.map(|end| unsafe { File::from_raw_fd(end) });
        // SAFETY: the call takes no pointer.
        let capacity = unsafe { libc::fcntl(writer.as_raw_fd(), libc::F_GETPIPE_SZ) };
        Ok(Self {
            reader,
            writer,
            capacity: usize::try_from(capacity).unwrap_or(libc::PIPE_BUF),
        })
    }

    /// How many bytes fit when it is empty.
    pub(in crate::host) fn capacity(&self) -> usize {
        self.capacity
    }

    pub(in crate::host) fn reader(&self) -> BorrowedFd<'_> {
        self.reader.as_fd()
    }

    pub(in crate::host) fn writer(&self) -> BorrowedFd<'_> {
        self.writer.as_fd()
    }

    pub(in crate::host) fn put(&self, bytes: &[u8]) -> io::Result<()> {
        (&self.writer).write_all(bytes)
    }

    pub(in crate::host) fn take(&self, bytes: &mut [u8]) -> io::Result<()> {
        (&self.reader).read_exact(bytes)
    }

    pub(in crate::host) fn drain(&self) {
        // It ends with EAGAIN, once the pipe is empty.
        let _ = io::copy(&mut &self.reader, &mut io::sink());
    }

    /// Queues the span's pages themselves, not a copy of them.
    #[doc(alias = "vmsplice")]
    pub(in crate::host) fn refer_to(&self, span: &Span) -> io::Result<()> {
        let (writer, flags) = (self.writer.as_raw_fd(), libc::SPLICE_F_NONBLOCK);
        // SAFETY: the span is readable, and the pipe only ever reads it.
        let result = unsafe { libc::vmsplice(writer, &span.iovec(), 1, flags) };
        whole(result, span.len())
    }

    /// Another pipe that refers to the same first `len` bytes.
    #[doc(alias = "tee")]
    pub(in crate::host) fn duplicate(&self, len: usize) -> io::Result<Self> {
        let other = Self::new()?;
        let (from, to) = (self.reader.as_raw_fd(), other.writer.as_raw_fd());
        // SAFETY: the call takes no pointer.
        let result = unsafe { libc::tee(from, to, len, libc::SPLICE_F_NONBLOCK) };
        whole(result, len)?;
        Ok(other)
    }
}

fn whole(result: isize, len: usize) -> io::Result<()> {
    match check(result)?.cast_unsigned() == len {
        true => Ok(()),
        false => Err(io::Error::from_raw_os_error(libc::EMSGSIZE)),
    }
}
