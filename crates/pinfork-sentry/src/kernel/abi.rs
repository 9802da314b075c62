//! The values and structures of Linux's x86-64 ABI that several calls share.

use std::time::{Duration, UNIX_EPOCH};

use pinfork_mm::manager::PAGE_SIZE;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::errno::{Errno, Result};

/// An `int` argument, of whose register Linux reads the low half.
#[allow(clippy::cast_possible_truncation, reason = "that is the point")]
pub(crate) fn int(register: u64) -> i32 {
    register as i32
}

/// The same for an `unsigned int`.
pub(crate) fn uint(register: u64) -> u32 {
    int(register).cast_unsigned()
}

/// A length or an index. The sentry runs only where those have 64 bits.
#[allow(clippy::cast_possible_truncation, reason = "nothing is cut off")]
pub(crate) const fn size(register: u64) -> usize {
    register as usize
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Timespec {
    pub(crate) seconds: i64,
    pub(crate) nanoseconds: i64,
}

impl Timespec {
    pub(crate) fn now() -> Self {
        UNIX_EPOCH.elapsed().unwrap_or_default().into()
    }

    pub(crate) fn duration(self) -> Result<Duration> {
        match (self.seconds.try_into(), self.nanoseconds.try_into()) {
            (Ok(seconds), Ok(nanoseconds @ ..1_000_000_000)) => {
                Ok(Duration::new(seconds, nanoseconds))
            }
            _ => Err(Errno::EINVAL),
        }
    }
}

impl From<Duration> for Timespec {
    fn from(duration: Duration) -> Self {
        Self {
            seconds: duration.as_secs().try_into().unwrap_or(i64::MAX),
            nanoseconds: duration.subsec_nanos().into(),
        }
    }
}

impl From<Timespec> for rustix::time::Timespec {
    fn from(time: Timespec) -> Self {
        Self {
            tv_sec: time.seconds,
            tv_nsec: time.nanoseconds,
        }
    }
}

impl From<rustix::time::Timespec> for Timespec {
    fn from(time: rustix::time::Timespec) -> Self {
        Self {
            seconds: time.tv_sec,
            nanoseconds: time.tv_nsec,
        }
    }
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Timeval {
    seconds: i64,
    microseconds: i64,
}

impl Timeval {
    pub(crate) fn duration(self) -> Result<Duration> {
        let time = Timespec {
            seconds: self.seconds,
            nanoseconds: self.microseconds.saturating_mul(1000),
        };
        time.duration()
    }
}

impl From<Duration> for Timeval {
    fn from(duration: Duration) -> Self {
        Self {
            seconds: Timespec::from(duration).seconds,
            microseconds: duration.subsec_micros().into(),
        }
    }
}

/// `struct stat`.
#[derive(Clone, Copy, Default, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Status {
    pub(crate) device: u64,
    pub(crate) inode: u64,
    pub(crate) links: u64,
    pub(crate) mode: u32,
    pub(crate) user: u32,
    pub(crate) group: u32,
    padding: u32,
    pub(crate) special_device: u64,
    pub(crate) size: u64,
    block_size: u64,
    pub(crate) blocks: u64,
    pub(crate) accessed: Timespec,
    pub(crate) modified: Timespec,
    pub(crate) changed: Timespec,
    unused: [u64; 3],
}

impl Status {
    /// Of something that the sentry has made, and that its user owns.
    pub(crate) fn new(mode: u32) -> Self {
        Self {
            links: 1,
            mode,
            user: rustix::process::geteuid().as_raw(),
            group: rustix::process::getegid().as_raw(),
            block_size: PAGE_SIZE,
            ..Self::default()
        }
    }

    /// Of a character device that everybody may use.
    pub(crate) fn of_device(major: u32, minor: u32) -> Self {
        let number = libc::makedev(major, minor);
        Self {
            special_device: number,
            inode: number,
            ..Self::new(libc::S_IFCHR | 0o666)
        }
    }

    /// An `S_IF*`.
    pub(crate) fn kind(&self) -> u32 {
        self.mode & libc::S_IFMT
    }

    /// What tells a file from all others.
    pub(crate) fn identity(&self) -> (u64, u64) {
        (self.device, self.inode)
    }
}

impl From<rustix::fs::Stat> for Status {
    fn from(host: rustix::fs::Stat) -> Self {
        let time = |seconds, nanoseconds: u64| Timespec {
            seconds,
            nanoseconds: nanoseconds.cast_signed(),
        };
        Self {
            device: host.st_dev,
            inode: host.st_ino,
            links: host.st_nlink,
            mode: host.st_mode,
            user: host.st_uid,
            group: host.st_gid,
            special_device: host.st_rdev,
            size: host.st_size.cast_unsigned(),
            // stdio would read `/proc/kallsyms`, as libfabric 1.17 does, with a call for each KiB.
            block_size: match host.st_blksize.cast_unsigned() {
                ..PAGE_SIZE => libc::BUFSIZ.into(),
                size => size,
            },
            blocks: host.st_blocks.cast_unsigned(),
            accessed: time(host.st_atime, host.st_atime_nsec),
            modified: time(host.st_mtime, host.st_mtime_nsec),
            changed: time(host.st_ctime, host.st_ctime_nsec),
            ..Self::default()
        }
    }
}

/// `struct rusage`, of which the sentry keeps the first field.
#[derive(Clone, Copy, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Usage {
    user_time: Timeval,
    system_time: Timeval,
    counters: [u64; 14],
}

impl From<Duration> for Usage {
    fn from(cpu_time: Duration) -> Self {
        Self {
            user_time: cpu_time.into(),
            system_time: Timeval::default(),
            counters: [0; 14],
        }
    }
}
