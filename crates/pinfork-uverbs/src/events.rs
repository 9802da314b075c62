//! Completion channels and the file of asynchronous events.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use pinfork_provider::{Errno, GuestMemory};
use rustix::event::{PollFd, PollFlags, Timespec};

use crate::limits::Charge;
use crate::sys::errno;

/// `ib_uverbs_async_event_desc`. A completion's event is half of that, and a read takes one event.
const LARGEST_EVENT: usize = 16;

/// A completion channel, or a device's file of asynchronous events. A clone is a `dup`.
///
/// It is open for reading only, and keeps no pin. Once its device is closed, it reads `EIO`.
/// [`as_fd`](AsFd::as_fd) is for your `poll` or `epoll`: leave it non-blocking, and keep the
/// guest's own `O_NONBLOCK` yourself.
#[derive(Clone, Debug)]
pub struct EventFile(Arc<(OwnedFd, Charge)>);

impl EventFile {
    pub(crate) fn new(file: OwnedFd, charge: Charge) -> Result<Self, Errno> {
        rustix::io::ioctl_fionbio(&file, true).map_err(errno)?;
        Ok(Self(Arc::new((file, charge))))
    }

    /// The guest's `read`, which returns the size of one event.
    ///
    /// It never blocks. On `EAGAIN`, a guest that wants to block waits until
    /// [`as_fd`](AsFd::as_fd) polls as readable or in error, and then reads again.
    pub fn read(&self, memory: &impl GuestMemory, address: u64, len: u64) -> Result<u64, Errno> {
        let mut event = [0; LARGEST_EVENT];
        let room = usize::try_from(len).map_or(LARGEST_EVENT, |len| len.min(LARGEST_EVENT));
        let size = rustix::io::read(self, &mut event[..room]).map_err(errno)?;
        // As on Linux, an event that cannot be stored is lost.
        memory.write(address, &event[..size])?;
        Ok(size as u64)
    }

    /// The events that the guest's `poll` finds at this moment.
    pub fn poll(&self) -> Result<i16, Errno> {
        let mut polled = [PollFd::new(self, PollFlags::IN | PollFlags::RDNORM)];
        rustix::event::poll(&mut polled, Some(&Timespec::default())).map_err(errno)?;
        Ok(polled[0].revents().bits().cast_signed())
    }
}

impl AsFd for EventFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.0.as_fd()
    }
}
