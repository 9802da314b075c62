//! The open files that pinfork gives a guest.

mod proxied;
mod readiness;
mod socket;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::time::TimeSpec;
use pinfork_provider::{CharDevice, Errno, syscall};

use self::proxied::ProxiedFile;
use self::socket::SocketFile;
use crate::responder::Responder;
use crate::{Guest, Kernel, Outcome, Task};

/// An open `NETLINK_RDMA` socket, device or file of events, for your descriptor table.
///
/// [`Guest::syscall`] runs the calls that are particular to it. These are left to you:
///
/// | The guest's | What to do |
/// |---|---|
/// | `dup`, `fork`, `SCM_RIGHTS` | Clone it. |
/// | `close` | Drop it. That can release pins, so hold no lock that their release takes. |
/// | `poll`, `select`, `epoll` | Report [`poll`](Self::poll), and sleep on [`readiness`](Self::readiness). |
/// | `mmap` | Map what [`mmap`](Self::mmap) gives. |
/// | `fstat` | Report [`mode`](Self::mode), and a [`node`](Self::node)'s device number. |
#[derive(Clone, Debug)]
pub struct File(Kind);

#[derive(Clone, Debug)]
enum Kind {
    Socket(Arc<SocketFile>),
    Proxied(Arc<ProxiedFile>),
}

impl File {
    /// The events that the guest's `poll` finds at this moment, if it asks for all.
    pub fn poll(&self) -> i16 {
        match &self.0 {
            Kind::Socket(socket) => socket.poll(),
            Kind::Proxied(file) => file.poll(),
        }
    }

    /// A host descriptor to sleep on, for a call that waits or for the guest's `poll`.
    ///
    /// It polls as readable for as long as this file has input or an error, and when it may have.
    /// After a wake, make the call again or ask [`poll`](Self::poll). It is the same each time.
    pub fn readiness(&self) -> io::Result<BorrowedFd<'_>> {
        match &self.0 {
            Kind::Socket(socket) => socket.readiness(),
            Kind::Proxied(file) => file.readiness(),
        }
    }

    /// Sleeps on its [`readiness`](Self::readiness), for a kernel that has a thread to spare for
    /// each call that waits. It also returns once `timeout` has passed, and if a signal interrupts
    /// this thread it fails with [`io::ErrorKind::Interrupted`].
    pub fn wait(&self, timeout: Option<Duration>) -> io::Result<()> {
        let mut asked = [PollFd::new(self.readiness()?, PollFlags::POLLIN)];
        ppoll(&mut asked, timeout.map(TimeSpec::from), None)?;
        Ok(())
    }

    /// The host's file for the guest's `mmap` of a device's queue, with these `flags` at `offset`.
    ///
    /// Map it shared, where the guest runs, at that same offset, and keep the result while any
    /// page of it is mapped. `AddressSpace::map_device` does all of that.
    pub fn mmap(&self, flags: i32, offset: u64) -> Result<Arc<dyn AsFd + Send + Sync>, Errno> {
        match &self.0 {
            Kind::Socket(_) => Err(Errno::ENODEV),
            Kind::Proxied(file) => file.mmap(flags, offset),
        }
    }

    /// The `st_mode` that `fstat` reports.
    pub fn mode(&self) -> u32 {
        match &self.0 {
            Kind::Socket(_) => libc::S_IFSOCK | 0o777,
            Kind::Proxied(file) if file.node().is_some() => libc::S_IFCHR | 0o666,
            // An anonymous inode has no type.
            Kind::Proxied(_) => 0o600,
        }
    }

    /// The node in `/dev/infiniband` that it was opened from, if it is a device.
    pub fn node(&self) -> Option<&CharDevice> {
        match &self.0 {
            Kind::Socket(_) => None,
            Kind::Proxied(file) => file.node(),
        }
    }

    pub(crate) fn open_socket(
        responder: &Arc<Responder>,
        call: &syscall::Call,
    ) -> Result<Self, Errno> {
        let socket = SocketFile::open(responder, call)?;
        Ok(Self(Kind::Socket(Arc::new(socket))))
    }

    pub(crate) fn open_device<K: Kernel>(
        guest: &Guest<K>,
        node: CharDevice,
        flags: i32,
        task: &mut impl Task,
    ) -> Result<Self, Errno> {
        ProxiedFile::open(guest, node, flags, task).map(Self::from)
    }

    pub(crate) fn call<K: Kernel>(
        self,
        guest: &Guest<K>,
        call: &mut syscall::Call,
        task: &mut impl Task,
    ) -> Outcome {
        let progress = match &self.0 {
            Kind::Socket(socket) => socket.call(guest, call, task.pid()),
            Kind::Proxied(file) => file.call(guest, call, task),
        };
        match progress {
            Progress::Done(result) => Outcome::Done(result),
            Progress::Blocked { timeout } => Outcome::Wait {
                file: self,
                timeout,
            },
        }
    }
}

impl From<ProxiedFile> for File {
    fn from(file: ProxiedFile) -> Self {
        Self(Kind::Proxied(Arc::new(file)))
    }
}

/// How far a call on a file has come.
enum Progress {
    Done(Result<u64, Errno>),
    Blocked { timeout: Option<Duration> },
}
