//! `setsockopt` and `getsockopt`.

use std::os::fd::AsFd;
use std::time::Duration;

use parking_lot::Mutex;
use zerocopy::IntoBytes;

use super::sys::PlainOption;
use super::{Socket, socket_of};
use crate::kernel::Task;
use crate::kernel::abi::{Timeval, int};
use crate::kernel::errno::{Errno, Result, require};

/// More than the longest value, which is a `tcp_info`.
const MAX_VALUE_LEN: usize = 1024;

impl Socket {
    /// The sentry does the waiting, so it keeps the timeouts.
    fn timeout_option(&self, level: i32, name: i32) -> Option<&Mutex<Option<Duration>>> {
        match (level, name) {
            (libc::SOL_SOCKET, libc::SO_RCVTIMEO) => Some(&self.receive_timeout),
            (libc::SOL_SOCKET, libc::SO_SNDTIMEO) => Some(&self.send_timeout),
            _ => None,
        }
    }
}

impl Task {
    pub(in crate::kernel) fn setsockopt(
        &self,
        [fd, level, name, value_at, len, _]: [u64; 6],
    ) -> Result {
        let open = self.file(int(fd))?;
        let (socket, level, name) = (socket_of(&open)?, int(level), int(name));
        let len = usize::try_from(int(len))
            .map_err(|_| Errno::EINVAL)?
            .min(MAX_VALUE_LEN);
        if let Some(timeout) = socket.timeout_option(level, name) {
            require(len >= size_of::<Timeval>(), Errno::EINVAL)?;
            let duration = self
                .read::<Timeval>(value_at)?
                .duration()
                .map_err(|_| Errno(libc::EDOM))?;
            *timeout.lock() = Some(duration).filter(|duration| !duration.is_zero());
        } else {
            PlainOption::new(level, name)?
                .set(socket.fd.as_fd(), &self.read_bytes(value_at, len)?)?;
        }
        Ok(0)
    }

    pub(in crate::kernel) fn getsockopt(
        &self,
        [fd, level, name, value_at, len_at, _]: [u64; 6],
    ) -> Result {
        let open = self.file(int(fd))?;
        let (socket, level, name) = (socket_of(&open)?, int(level), int(name));
        let room = usize::try_from(self.read::<i32>(len_at)?)
            .map_err(|_| Errno::EINVAL)?
            .min(MAX_VALUE_LEN);
        let mut value = match socket.timeout_option(level, name) {
            Some(timeout) => Timeval::from(timeout.lock().unwrap_or_default())
                .as_bytes()
                .into(),
            None => PlainOption::new(level, name)?.get(socket.fd.as_fd(), room)?,
        };
        value.truncate(room);
        if (level, name) == (libc::SOL_SOCKET, libc::SO_PEERCRED) {
            // The host names the sentry. Linux says 0 for a process that the caller cannot name.
            value
                .iter_mut()
                .take(size_of::<libc::pid_t>())
                .for_each(|byte| *byte = 0);
        }
        self.write(value_at, &value[..])?;
        self.write(len_at, &int(value.len() as u64))
    }
}
