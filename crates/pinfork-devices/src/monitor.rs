//! The host's monitor events.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use pinfork_nldev::{AttributeId as Id, MessageView, Messages};
use pinfork_provider::Event;

use crate::netlink::Netlink;

/// Of Linux's `rdma_nl_notify_event_type`.
pub(crate) const REGISTER: u8 = 0;
pub(crate) const UNREGISTER: u8 = 1;
pub(crate) const RENAME: u8 = 4;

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
    pub(crate) events: Vec<HostEvent>,
    /// Whether the kernel dropped some.
    pub(crate) has_gap: bool,
}

pub(crate) struct HostEvent {
    pub(crate) event: Event,
    pub(crate) kind: Option<u8>,
    /// The rename of a network interface names no device.
    pub(crate) device: Option<(u32, String)>,
    pub(crate) port: Option<u32>,
    pub(crate) netdev: Option<u32>,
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

    pub(crate) fn listen(&mut self, socket: Netlink) -> io::Result<()> {
        socket.join_events()?;
        (self.epoll).add(socket.fd(), EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
        self.socket = Some(socket);
        Ok(())
    }

    pub(crate) fn take(&mut self) -> Batch {
        let mut batch = Batch::default();
        let Some(socket) = &self.socket else {
            return batch;
        };
        let mut buffer = [0; MAX_EVENT];
        for _ in 0..MAX_BATCH {
            match socket.try_receive(&mut buffer) {
                Ok(len @ 1..) => {
                    let messages = Messages::new(&buffer[..len]);
                    batch.events.extend(messages.filter_map(HostEvent::new));
                }
                Err(Errno::ENOBUFS) => batch.has_gap = true,
                Err(Errno::EAGAIN | Errno::EINTR) => break,
                // It would stay readable. The next read of the devices opens another.
                Ok(0) | Err(_) => {
                    // Closing would not take it out while a forked process holds a copy.
                    let _ = self.epoll.delete(socket.fd());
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

impl HostEvent {
    pub(crate) fn new(message: MessageView<'_>) -> Option<Self> {
        let get = |id| message.attributes().get(id);
        let name = get(Id::DEV_NAME).map(|name| {
            let text = String::from_utf8_lossy(name.payload());
            text.trim_end_matches('\0').to_owned()
        });
        Some(Self {
            event: Event::from_message(&message)?,
            kind: get(Id::EVENT_TYPE).and_then(|kind| kind.as_u8()),
            device: get(Id::DEV_INDEX).and_then(|i| i.as_u32()).zip(name),
            port: get(Id::PORT_INDEX).and_then(|number| number.as_u32()),
            netdev: get(Id::NDEV_INDEX).and_then(|index| index.as_u32()),
        })
    }
}
