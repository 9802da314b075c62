//! Monitor events, after `rdma_nl_notify_event`.

use alloc::vec::Vec;

use pinfork_nldev::{AttributeId as Id, Command, Header, MessageView, Writer};

use super::{Device, Inventory, Port};

/// Linux's `rdma_nl_notify_event_type`. It has the renames from 6.13.
#[derive(Clone, Copy)]
enum Kind {
    Register,
    Unregister,
    NetdevAttach,
    NetdevDetach,
    Rename,
    NetdevRename,
}

/// What Linux multicasts when a device or its network interface comes, goes or is renamed.
#[doc(alias = "RDMA_NLDEV_CMD_MONITOR")]
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event(Vec<u8>);

impl Event {
    /// The event that a kernel sent as `message`, if it is one.
    pub fn from_message(message: &MessageView<'_>) -> Option<Self> {
        let is_event = message.header().command() == Some(Command::MONITOR);
        is_event.then(|| Self(message.bytes().into()))
    }

    /// The events that Linux would send if its devices changed from `old` to `new`.
    ///
    /// Devices are matched by index. Those that go come first, since another may take the name.
    pub fn between(old: &Inventory, new: &Inventory) -> Vec<Self> {
        let mut events = Vec::new();
        for device in old.listed() {
            if new.device(device.index).is_none() {
                events.push(Self::of_device(Kind::Unregister, device));
            }
        }
        for device in new.listed() {
            let before = old.device(device.index);
            match before {
                None => events.push(Self::of_device(Kind::Register, device)),
                Some(before) if before.name != device.name => {
                    events.push(Self::of_device(Kind::Rename, device));
                }
                Some(_) => {}
            }
            for port in &device.ports {
                let netdev_before = before.and_then(|d| d.port(port.number)?.netdev.as_ref());
                events.extend(match (netdev_before, &port.netdev) {
                    (before, after) if before == after.as_ref() => None,
                    (Some(before), Some(after)) if before.0 == after.0 => {
                        Some(Self::new(Kind::NetdevRename, |w| port.write_netdev(w)))
                    }
                    // As `ib_device_set_netdev`, which sends no detach for a replaced interface.
                    (_, Some(_)) => Some(Self::of_port(Kind::NetdevAttach, device, port)),
                    (_, None) => Some(Self::of_port(Kind::NetdevDetach, device, port)),
                });
            }
        }
        events
    }

    pub(crate) fn datagram(&self) -> &[u8] {
        &self.0
    }

    fn of_device(kind: Kind, device: &Device) -> Self {
        Self::new(kind, |writer| device.identify(writer))
    }

    fn of_port(kind: Kind, device: &Device, port: &Port) -> Self {
        Self::new(kind, |writer| {
            device.identify(writer);
            writer.u32(Id::PORT_INDEX, port.number);
            port.write_netdev(writer);
        })
    }

    fn new(kind: Kind, fill: impl FnOnce(&mut Writer<'_>)) -> Self {
        let mut datagram = Vec::new();
        let header = Header::new(Command::MONITOR.message_type(), 0, 0, 0);
        // It holds a few short attributes, so it is never too long.
        let _ = Writer::message(&mut datagram, header, |writer| {
            fill(writer);
            writer.u8(Id::EVENT_TYPE, kind as u8);
        });
        Self(datagram)
    }
}
