//! A forked child that shows what it has at an address, and never calls CUDA.

use std::ffi::c_void;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::ptr;

use super::Memory;
use crate::{PinError, Result};

pub(crate) struct Child {
    pid: libc::pid_t,
    socket: UnixStream,
}

impl Child {
    /// Forks a child that waits to be asked for its view of `memory`.
    pub(crate) fn fork(memory: &Memory) -> Result<Self> {
        let start = memory.locate(0, memory.size())?;
        let (socket, theirs) =
            UnixStream::pair().map_err(|e| PinError::failed("socketpair", &e))?;
        // SAFETY: the child makes only system calls, and ends in `_exit`.
        match unsafe { libc::fork() } {
            -1 => Err(PinError::failed("fork", &io::Error::last_os_error())),
            0 => {
                drop(socket);
                show(theirs.as_raw_fd(), start, memory.size())
            }
            pid => Ok(Self { pid, socket }),
        }
    }

    /// The child's bytes, up to the first that it cannot read.
    pub(crate) fn read_memory(mut self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let asked = self.socket.write_all(&[0]);
        let answered = asked.and_then(|()| self.socket.read_to_end(&mut bytes));
        answered.map_err(|error| PinError::failed("asking the child", &error))?;
        Ok(bytes)
    }
}

/// The kernel does the reading, so that a missing page is `EFAULT` and not a crash.
fn show(socket: RawFd, start: *const c_void, len: usize) -> ! {
    let interrupted = |result: isize| {
        result < 0 && io::Error::last_os_error().kind() == io::ErrorKind::Interrupted
    };
    // SAFETY: the byte is valid for writing.
    while interrupted(unsafe { libc::read(socket, [0u8].as_mut_ptr().cast(), 1) }) {}
    let mut done = 0;
    while done < len {
        // SAFETY: the kernel checks the address, and only reads.
        match unsafe { libc::write(socket, start.wrapping_byte_add(done), len - done) } {
            sent @ 1.. => done += sent.cast_unsigned(),
            result if interrupted(result) => {}
            _ => break,
        }
    }
    // SAFETY: neither touches memory. Another thread's child may hold this end of the socket too.
    unsafe {
        libc::shutdown(socket, libc::SHUT_WR);
        libc::_exit(0)
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        // That ends the child's read or write, if it was never asked.
        let _ = self.socket.shutdown(std::net::Shutdown::Both);
        // SAFETY: the status may be null.
        while unsafe { libc::waitpid(self.pid, ptr::null_mut(), 0) } < 0
            && io::Error::last_os_error().kind() == io::ErrorKind::Interrupted
        {}
    }
}
