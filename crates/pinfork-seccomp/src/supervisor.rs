//! The loop that serves listeners.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use pinfork_provider::Provider;

use crate::notification::Notification;
use crate::sockets::Sockets;
use crate::{Error, filter, sys};

/// Serves the guests of any number of seccomp listeners from one [`Provider`], on one thread.
///
/// The guests share the provider's ports and devices, and one that stalls the supervisor, for
/// example with memory that never faults in, stalls them all. Give guests that do not trust each
/// other a supervisor each. It is not `Send`: make it on the thread that is to serve.
///
/// It holds a guest's thread with ptrace for a moment, if that opens a socket beside other threads.
/// So no other thread of this process may wait for any child at all, as `waitpid(-1)` does.
pub struct Supervisor {
    listeners: Vec<OwnedFd>,
    sockets: Sockets,
}

/// Why [`Supervisor::serve_until`] returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stop {
    /// No listener has a guest left.
    HungUp,
    /// The caller's descriptor is readable.
    Readable,
}

impl Supervisor {
    /// A supervisor with no listener yet.
    ///
    /// The host kernel forks these guests, so they hear 1 only if the provider's subject is
    /// `Identity::HOST`, and it has the evidence of `pinfork_mm::host::confirm`.
    pub fn new(provider: Provider) -> Result<Self, Error> {
        // First, since what lacks listeners tends to lack the rest too, and that is not the cause.
        // A refusal by an outer filter is no obstacle to serving the listeners of others.
        if let Err(Error::Unsupported) = sys::check_notifications().map_err(filter::refusal) {
            return Err(Error::Unsupported);
        }
        Ok(Self {
            listeners: Vec::new(),
            sockets: Sockets::new(provider)?,
        })
    }

    /// Calls `hook` with each datagram that a guest sends, before the provider sees it. That is
    /// the moment to bring the inventory up to date.
    pub fn before_request(&mut self, hook: impl FnMut(&Provider, &[u8]) + 'static) {
        self.sockets.responder.request_hook = Box::new(hook);
    }

    /// Calls `hook` whenever `source` is readable, so it must read what is there. That is the way
    /// to follow devices that come and go: the monitor events of a new inventory reach the guests
    /// that listen.
    pub fn watch(
        &mut self,
        source: OwnedFd,
        hook: impl FnMut(&Provider) + 'static,
    ) -> Result<(), Error> {
        (self.sockets.watch(source, Box::new(hook))).map_err(Error::doing("watch a descriptor"))
    }

    /// Leaves the NETLINK_RDMA sockets that guests open from now on to the kernel.
    pub fn step_aside(&mut self) {
        self.sockets.steps_aside = true;
    }

    /// Takes a listener from [`install`](crate::install) or from a container runtime. Nothing else
    /// may receive from it.
    pub fn add_listener(&mut self, listener: OwnedFd) {
        // Only a speed-up, which kernels before 6.6 refuse.
        let _ = sys::wake_synchronously(listener.as_fd());
        self.listeners.push(listener);
    }

    /// Serves until the last guest of the last listener is gone.
    ///
    /// Before Linux 6.11, a guest that has exited counts until its parent has waited for it.
    pub fn serve(&mut self) -> Result<(), Error> {
        self.run(None).map(drop)
    }

    /// As [`serve`](Self::serve), but also returns once `wake` is readable or has hung up.
    pub fn serve_until(&mut self, wake: BorrowedFd<'_>) -> Result<Stop, Error> {
        self.run(Some(wake))
    }

    fn run(&mut self, wake: Option<BorrowedFd<'_>>) -> Result<Stop, Error> {
        while !self.listeners.is_empty() {
            let events = self.wait(wake)?;
            let (listeners, others) = events.split_at(self.listeners.len());
            let mut notifications = Vec::new();
            let mut ended = Vec::new();
            // Before any other work, since a signal can make a call fail until it has been received.
            for (index, (listener, events)) in self.listeners.iter().zip(listeners).enumerate() {
                match take_call(listener.as_fd(), *events) {
                    Ok(notification) => notifications.extend(notification),
                    Err(Ended) => ended.push(index),
                }
            }
            // A call must find done what its thread did before: a send, or a close that frees a port.
            if !others[0].is_empty() {
                self.sockets.catch_up();
            }
            for notification in notifications {
                self.sockets.serve(&notification);
            }
            for index in ended.into_iter().rev() {
                self.listeners.swap_remove(index);
            }
            if others.get(1).is_some_and(|events| !events.is_empty()) {
                return Ok(Stop::Readable);
            }
        }
        Ok(Stop::HungUp)
    }

    /// The events of each listener, then of the sockets, then of `wake`.
    ///
    /// Listeners are polled directly, and not through epoll or an async runtime: that keeps the
    /// kernel's hand-over of the guest's CPU, and tells exactly when a receive would not block.
    fn wait(&self, wake: Option<BorrowedFd<'_>>) -> Result<Vec<PollFlags>, Error> {
        let listeners = self.listeners.iter().map(AsFd::as_fd);
        let fds = listeners.chain([self.sockets.as_fd()]).chain(wake);
        let mut fds: Vec<PollFd<'_>> = fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        match poll(&mut fds, PollTimeout::NONE) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(errno) => return Err(Error::doing("wait for guests")(errno)),
        }
        let events = fds
            .iter()
            .map(|fd| fd.revents().unwrap_or(PollFlags::POLLERR));
        Ok(events.collect())
    }
}

/// The listener is of no further use.
struct Ended;

fn take_call(
    listener: BorrowedFd<'_>,
    events: PollFlags,
) -> Result<Option<Notification<'_>>, Ended> {
    // POLLERR alone means that a signal interrupted the kernel's look at the listener.
    if events.is_empty() || events == PollFlags::POLLERR {
        return Ok(None);
    }
    if !events.contains(PollFlags::POLLIN) {
        return Err(Ended);
    }
    match Notification::receive(listener) {
        Ok(notification) => Ok(Some(notification)),
        Err(Errno::ENOENT | Errno::EINTR) => Ok(None),
        Err(errno) => {
            tracing::warn!("dropped a descriptor that does not act as a listener: {errno}");
            Err(Ended)
        }
    }
}

impl fmt::Debug for Supervisor {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Supervisor")
            .field("listeners", &self.listeners)
            .finish_non_exhaustive()
    }
}
