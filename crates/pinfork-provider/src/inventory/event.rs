//! Monitor events, after `rdma_nl_notify_event`.

use alloc::borrow::Cow;
use alloc::string::String;
use alloc::vec::Vec;

use pinfork_nldev::{
    AttributeId as Id, AttributeView, Command, Header, MessageView, Messages, Writer,
};

use super::{Device, Inventory, Port};

/// What an [`Event`] tells of. Linux may add kinds.
#[doc(alias = "rdma_nl_notify_event_type")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EventKind(u8);

impl EventKind {
    /// A device has come.
    pub const REGISTER: Self = Self(0);
    /// A device has gone.
    pub const UNREGISTER: Self = Self(1);
    /// A port has a new network interface.
    pub const NETDEV_ATTACH: Self = Self(2);
    /// A port has lost its network interface.
    pub const NETDEV_DETACH: Self = Self(3);
    /// A device has a new name. Linux tells of this from 6.13.
    pub const RENAME: Self = Self(4);
    /// A network interface has a new name. Linux tells of this from 6.13.
    pub const NETDEV_RENAME: Self = Self(5);
}

/// What Linux multicasts when a device or its network interface comes, goes or is renamed.
///
/// It is kept as its message, so that guests hear all that a newer kernel says.
#[doc(alias = "RDMA_NLDEV_CMD_MONITOR")]
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event(Vec<u8>);

impl Event {
    /// The event that a kernel sent as `message`, if it is one.
    pub fn from_message(message: &MessageView<'_>) -> Option<Self> {
        let is_event = message.header().command() == Some(Command::MONITOR);
        is_event.then(|| Self(message.bytes().into()))
    }

    /// What has happened.
    pub fn kind(&self) -> Option<EventKind> {
        self.attribute(Id::EVENT_TYPE)?.as_u8().map(EventKind)
    }

    /// The index and the name of its device. The rename of a network interface has none.
    pub fn device(&self) -> Option<(u32, Cow<'_, str>)> {
        let index = self.attribute(Id::DEV_INDEX)?.as_u32()?;
        let payload = self.attribute(Id::DEV_NAME)?.payload();
        let name = payload.split(|&byte| byte == 0).next()?;
        Some((index, String::from_utf8_lossy(name)))
    }

    /// The number of its port.
    pub fn port(&self) -> Option<u32> {
        self.attribute(Id::PORT_INDEX)?.as_u32()
    }

    /// The index of its network interface.
    pub fn netdev_index(&self) -> Option<u32> {
        self.attribute(Id::NDEV_INDEX)?.as_u32()
    }

    fn attribute(&self, id: Id) -> Option<AttributeView<'_>> {
        Messages::new(&self.0).next()?.attributes().get(id)
    }

    /// The events that Linux would send if its devices changed from `old` to `new`.
    ///
    /// Devices are matched by index. Those that go come first, since another may take the name.
    pub fn between(old: &Inventory, new: &Inventory) -> Vec<Self> {
        let mut events = Vec::new();
        for device in old.listed() {
            if new.device(device.index).is_none() {
                events.push(Self::of_device(EventKind::UNREGISTER, device));
            }
        }
        for device in new.listed() {
            let before = old.device(device.index);
            match before {
                None => events.push(Self::of_device(EventKind::REGISTER, device)),
                Some(before) if before.name != device.name => {
                    events.push(Self::of_device(EventKind::RENAME, device));
                }
                Some(_) => {}
            }
            for port in &device.ports {
                let netdev_before = before.and_then(|d| d.port(port.number)?.netdev.as_ref());
                events.extend(match (netdev_before, &port.netdev) {
                    (before, after) if before == after.as_ref() => None,
                    (Some(before), Some(after)) if before.0 == after.0 => {
                        Some(Self::new(EventKind::NETDEV_RENAME, |w| {
                            port.write_netdev(w)
                        }))
                    }
                    // As `ib_device_set_netdev`, which sends no detach for a replaced interface.
                    (_, Some(_)) => Some(Self::of_port(EventKind::NETDEV_ATTACH, device, port)),
                    (_, None) => Some(Self::of_port(EventKind::NETDEV_DETACH, device, port)),
                });
            }
        }
        events
    }

    pub(crate) fn datagram(&self) -> &[u8] {
        &self.0
    }

    fn of_device(kind: EventKind, device: &Device) -> Self {
        Self::new(kind, |writer| device.identify(writer))
    }

    fn of_port(kind: EventKind, device: &Device, port: &Port) -> Self {
        Self::new(kind, |writer| {
            device.identify(writer);
            writer.u32(Id::PORT_INDEX, port.number);
            port.write_netdev(writer);
        })
    }

    fn new(kind: EventKind, fill: impl FnOnce(&mut Writer<'_>)) -> Self {
        let mut datagram = Vec::new();
        let header = Header::new(Command::MONITOR.message_type(), 0, 0, 0);
        // It holds a few short attributes, so it is never too long.
        let _ = Writer::message(&mut datagram, header, |writer| {
            fill(writer);
            writer.u8(Id::EVENT_TYPE, kind.0);
        });
        Self(datagram)
    }
}
