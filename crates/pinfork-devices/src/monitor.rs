//! The host's monitor events.

use std::io;
use std::io::ErrorKind::{Interrupted, WouldBlock};
use std::os::fd::{AsFd, BorrowedFd};

use bytes::BytesMut;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use pinfork_nldev::Messages;
use pinfork_provider::Event;

use crate::netlink::Netlink;

/// Taken in one call. The descriptor stays readable if there are more.
const MAX_BATCH: usize = 4096;
/// `NLMSG_GOODSIZE` is less.
const MAX_EVENT: usize = 8192;

/// A socket that has joined the group, once the host has one to give.
pub(crate) struct Monitor {
    /// Readable when `socket` is. It exists from the start, so that callers need only one.
    epoll: Epoll,
    socket: Option<Netlink>,
}

/// The events that were waiting.
#[derive(Default)]
pub(crate) struct Batch {
    pub(crate) events: Vec<Event>,
    /// Whether the kernel dropped some.
    pub(crate) has_gap: bool,
}

impl Monitor {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self {
            epoll: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?,
            socket: None,
        })
    }

    pub(crate) fn is_listening(&self) -> bool {
        self.socket.is_some()
    }

    pub(crate) fn listen(&mut self, mut socket: Netlink) -> io::Result<()> {
        socket.join_events()?;
        (self.epoll).add(&socket, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
        self.socket = Some(socket);
        Ok(())
    }

    pub(crate) fn take(&mut self) -> Batch {
        let mut batch = Batch::default();
        let Some(socket) = &self.socket else {
            return batch;
        };
        let mut datagram = BytesMut::with_capacity(MAX_EVENT);
        for _ in 0..MAX_BATCH {
            match socket.try_receive(&mut datagram) {
                Ok(()) => {
                    let messages = Messages::new(&datagram);
                    let events = messages.filter_map(|message| Event::from_message(&message));
                    batch.events.extend(events);
                }
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => batch.has_gap = true,
                Err(error) if matches!(error.kind(), WouldBlock | Interrupted) => break,
                // It would stay readable. The next read of the devices opens another.
                Err(_) => {
                    // Closing would not take it out while a forked process holds a copy.
                    let _ = self.epoll.delete(socket);
                    (self.socket, batch.has_gap) = (None, true);
                    break;
                }
            }
        }
        batch
    }
}

impl AsFd for Monitor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.0.as_fd()
    }
}
