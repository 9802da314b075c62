//! Calls on an open file that move no data.

use super::{Change, Task};
use crate::kernel::abi::{int, uint};
use crate::kernel::errno::{Errno, Result, require};

/// glibc defines `O_LARGEFILE` as 0 here, but Linux reports it.
const O_LARGEFILE: i32 = 0o100_000;

impl Task {
    pub(in crate::kernel) fn fcntl(&self, fd: i32, command: i32, argument: u64) -> Result {
        let open = self.file(fd)?;
        match command {
            libc::F_DUPFD => self.duplicate_from(fd, uint(argument), false),
            libc::F_DUPFD_CLOEXEC => self.duplicate_from(fd, uint(argument), true),
            libc::F_GETFD => self.set_close_on_exec(fd, None).map(u64::from),
            libc::F_SETFD => {
                let closes = int(argument) & libc::FD_CLOEXEC != 0;
                self.set_close_on_exec(fd, Some(closes)).map(|_| 0)
            }
            libc::F_GETFL => {
                let large = if open.path.is_some() { O_LARGEFILE } else { 0 };
                Ok((open.flags() | large).unsigned_abs().into())
            }
            libc::F_SETFL => open.set_flags(int(argument)),
            libc::F_GETPIPE_SZ | libc::F_SETPIPE_SZ => {
                let pipe = open.file.host().ok_or(Errno::EBADF)?;
                if command == libc::F_SETPIPE_SZ {
                    rustix::pipe::fcntl_setpipe_size(pipe, uint(argument) as usize)?;
                }
                Ok(rustix::pipe::fcntl_getpipe_size(pipe)? as u64)
            }
            libc::F_GETLK
            | libc::F_SETLK
            | libc::F_SETLKW
            | libc::F_OFD_GETLK
            | libc::F_OFD_SETLK
            | libc::F_OFD_SETLKW => self.lock_range(&open, command, argument),
            _ => Err(Errno::EINVAL),
        }
    }

    pub(in crate::kernel) fn ioctl(&self, fd: i32, request: u32, argument: u64) -> Result {
        let open = self.file(fd)?;
        match (u64::from(request), open.file.host()) {
            (libc::FIOCLEX, _) => self.set_close_on_exec(fd, Some(true)).map(|_| 0),
            (libc::FIONCLEX, _) => self.set_close_on_exec(fd, Some(false)).map(|_| 0),
            (libc::FIONBIO, _) => match self.read::<i32>(argument)? {
                0 => open.set_flags(open.flags() & !libc::O_NONBLOCK),
                _ => open.set_flags(open.flags() | libc::O_NONBLOCK),
            },
            (libc::FIONREAD, Some(host)) => {
                self.write(argument, &int(rustix::io::ioctl_fionread(host)?))
            }
            _ => open.file.ioctl(self, request, argument),
        }
    }

    pub(in crate::kernel) fn ftruncate(&self, fd: i32, len: u64) -> Result {
        let open = self.file(fd)?;
        require(open.can_write() && len.cast_signed() >= 0, Errno::EINVAL)?;
        open.file.change(Change::Size(len)).map(|()| 0)
    }

    pub(in crate::kernel) fn fallocate(&self, fd: i32, mode: u32, offset: u64, len: u64) -> Result {
        let open = self.file(fd)?;
        require(
            offset.cast_signed() >= 0 && len.cast_signed() > 0,
            Errno::EINVAL,
        )?;
        require(open.can_write(), Errno::EBADF)?;
        open.file
            .change(Change::Allocate { mode, offset, len })
            .map(|()| 0)
    }
}
