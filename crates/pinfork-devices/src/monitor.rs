//! The host's monitor events, and which of them the guests may hear.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use pinfork_nldev::{AttributeId as Id, MessageView, Messages};
use pinfork_provider::{Device, Event, Inventory};
use rustix::event::epoll;
use rustix::io::Errno;

use crate::filter::Filter;
use crate::netlink::Netlink;

/// Of Linux's `rdma_nl_notify_event_type`.
const REGISTER: u8 = 0;
const UNREGISTER: u8 = 1;
const RENAME: u8 = 4;
/// Taken in one call. The descriptor stays readable if there are more.
const MAX_BATCH: usize = 4096;
/// `NLMSG_GOODSIZE` is less.
const MAX_EVENT: usize = 8192;

/// A socket that has joined the group, once the host has one to give.
pub(crate) struct Monitor {
    /// Readable when `socket` is. It exists from the start, so that callers need only one.
    epoll: OwnedFd,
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
    event: Event,
    kind: Option<u8>,
    /// The rename of a network interface names no device.
    device: Option<(u32, String)>,
    netdev: Option<u32>,
}

impl Monitor {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self {
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            socket: None,
        })
    }

    pub(crate) fn is_listening(&self) -> bool {
        self.socket.is_some()
    }

    pub(crate) fn listen(&mut self, socket: Netlink) -> io::Result<()> {
        socket.join_events()?;
        let (data, flags) = (epoll::EventData::new_u64(0), epoll::EventFlags::IN);
        epoll::add(&self.epoll, socket.fd(), data, flags)?;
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
                Err(Errno::NOBUFS) => batch.has_gap = true,
                Err(Errno::AGAIN | Errno::INTR) => break,
                // It would stay readable. The next read of the devices opens another.
                Ok(0) | Err(_) => {
                    // Closing would not take it out while a forked process holds a copy.
                    let _ = epoll::delete(&self.epoll, socket.fd());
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
        self.epoll.as_fd()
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
            netdev: get(Id::NDEV_INDEX).and_then(|index| index.as_u32()),
        })
    }
}

/// The devices that guests have been told of, until they are told that one is gone.
///
/// The inventory will not do: a device leaves the kernel's list before its event is sent.
#[derive(Default)]
pub(crate) struct Shown {
    devices: BTreeSet<u32>,
    /// The device of each network interface, by their indices.
    netdevs: BTreeMap<u32, u32>,
}

impl Shown {
    pub(crate) fn add(&mut self, inventory: &Inventory) {
        for device in inventory.devices() {
            self.devices.insert(device.index());
            let netdevs = device.ports().iter().filter_map(|port| port.netdev_index());
            self.netdevs.extend(netdevs.map(|n| (n, device.index())));
        }
    }

    /// False if `event` is surely about a hidden device.
    pub(crate) fn may_concern(&self, event: &HostEvent, filter: &Filter) -> bool {
        match &event.device {
            Some((index, name)) => self.devices.contains(index) || filter.allows_name(name),
            None => event.netdev.is_some_and(|n| self.netdevs.contains_key(&n)),
        }
    }

    /// What guests hear of `events`, after which their devices were read as `now`.
    pub(crate) fn select(
        &mut self,
        events: Vec<HostEvent>,
        now: &Inventory,
        filter: &Filter,
    ) -> Vec<Event> {
        let mut heard = Vec::new();
        for event in events {
            let Some((index, name)) = &event.device else {
                heard.extend(self.may_concern(&event, filter).then_some(event.event));
                continue;
            };
            let is_listed = now
                .devices()
                .binary_search_by_key(index, Device::index)
                .is_ok();
            let was_shown = event.kind != Some(REGISTER) && self.devices.contains(index);
            // Of a device that is already gone, only the name can be judged.
            let passes = is_listed || !filter.has_tests() && filter.allows_name(name);
            if was_shown || passes && event.kind != Some(RENAME) {
                heard.push(event.event);
            } else if is_listed {
                // It was renamed into view, so to the guests it is new.
                let only_it = now.filter(|device| device.index() == *index);
                heard.extend(Event::between(&Inventory::default(), &only_it));
            } else {
                self.remove(*index);
                continue;
            }
            if event.kind == Some(UNREGISTER) {
                self.remove(*index);
            } else {
                self.devices.insert(*index);
                self.netdevs.extend(event.netdev.map(|n| (n, *index)));
            }
        }
        heard
    }

    fn remove(&mut self, index: u32) {
        if self.devices.remove(&index) {
            self.netdevs.retain(|_, device| *device != index);
        }
    }
}
