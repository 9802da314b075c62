//! A non-blocking pipe, which stands for the wire behind a device.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use rustix::pipe::{PIPE_BUF, PipeFlags, SpliceFlags, fcntl_getpipe_size, pipe_with, tee};

use super::check;
use super::span::Span;

pub(in crate::host) struct Pipe {
    reader: File,
    writer: File,
    capacity: usize,
}

impl Pipe {
    pub(in crate::host) fn new() -> io::Result<Self> {
        // io_uring hands a file that might block to a worker thread, and we start no threads.
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        Ok(Self {
            capacity: fcntl_getpipe_size(&writer).unwrap_or(PIPE_BUF),
            reader: reader.into(),
            writer: writer.into(),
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
        // rustix would want a slice, which must not cover a span.
        // SAFETY: the span is readable, and the pipe only ever reads it.
        let result = unsafe { libc::vmsplice(writer, &span.iovec(), 1, flags) };
        whole(check(result)?.cast_unsigned(), span.len())
    }

    /// Another pipe that refers to the same first `len` bytes.
    #[doc(alias = "tee")]
    pub(in crate::host) fn duplicate(&self, len: usize) -> io::Result<Self> {
        let other = Self::new()?;
        whole(
            tee(&self.reader, &other.writer, len, SpliceFlags::NONBLOCK)?,
            len,
        )?;
        Ok(other)
    }
}

fn whole(moved: usize, len: usize) -> io::Result<()> {
    match moved == len {
        true => Ok(()),
        false => Err(io::Error::from_raw_os_error(libc::EMSGSIZE)),
    }
}
