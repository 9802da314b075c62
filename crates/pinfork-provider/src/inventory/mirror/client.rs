//! What to ask a kernel, and in which order.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::vec::Vec;

use pinfork_nldev::{AttributeId as Id, Command, Writer};

use super::exchange::{About, Connection, MirrorError, MirrorResult, Transport, put};
use super::replies::{self, Fields};
use crate::Errno;
use crate::inventory::{
    CharDevice, Counter, Device, NodeType, Port, Protocol, ResourceKind, System, check,
};

/// Far more than Linux can have. They bound a dump, and a kernel that passes them is an error.
const MAX_HOST_DEVICES: usize = 1 << 20;
const MAX_RESOURCES: usize = 1 << 24;

/// How much [`Inventory::mirror`](crate::Inventory::mirror) asks for. Each level includes those
/// before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Detail {
    /// The settings of the subsystem, and no devices. This is one request.
    Settings,
    /// Devices, ports and character devices: all that libibverbs asks about.
    Devices,
    /// Hardware counters and resources, which can cost a firmware call each.
    Resources,
    /// The process that owns each resource. For guests in the mirror's own pid namespace.
    Owners,
}

pub(super) struct Client<'a, T> {
    kernel: Connection<'a, T>,
    detail: Detail,
}

impl<'a, T: Transport> Client<'a, T> {
    pub(super) fn new(transport: &'a mut T, detail: Detail) -> Self {
        Self {
            kernel: Connection::new(transport),
            detail,
        }
    }

    pub(super) fn system(&mut self) -> MirrorResult<System, T> {
        let system = self.kernel.ask(Command::SYS_GET, &[], replies::system)?;
        Ok(system.unwrap_or_default())
    }

    /// In the order of their indices.
    pub(super) fn devices(
        &mut self,
        mut by_name: impl FnMut(&Device) -> bool,
        mut by_node: impl FnMut(&Device) -> bool,
    ) -> MirrorResult<Vec<Device>, T> {
        let (mut seen, mut named) = (BTreeSet::new(), BTreeMap::new());
        let errno = self.kernel.dump(Command::GET, &[], |fields| {
            let device = replies::device(&fields);
            // A dump repeats a device if another appears before it meanwhile.
            let is_new = seen.len() <= MAX_HOST_DEVICES && seen.insert(device.index);
            if is_new && by_name(&device) {
                named.insert(device.index, (device, fields.u32(Id::PORT_INDEX)));
            }
            is_new
        })?;
        if errno != 0 {
            return Err(MirrorError::Refused(errno));
        } else if seen.len() > MAX_HOST_DEVICES {
            return Err(MirrorError::Unfinished);
        }
        let mut devices = Vec::new();
        for (mut device, last_port) in named.into_values() {
            check::reported(&device, last_port).map_err(MirrorError::Invalid)?;
            device.uverbs = self.char_device("uverbs", &[(Id::DEV_INDEX, device.index)])?;
            if by_node(&device) {
                device.ports = self.ports(device.index, last_port)?;
                self.complete(&mut device)?;
                devices.push(device);
            }
        }
        Ok(devices)
    }

    fn ports(&mut self, index: u32, last: u32) -> MirrorResult<Vec<Port>, T> {
        let (device, numbers) = ((Id::DEV_INDEX, index), last.min(1)..=last);
        let mut dumped = BTreeMap::new();
        self.kernel.dump(Command::PORT_GET, &[device], |fields| {
            let port = replies::port(fields);
            numbers.contains(&port.number) && dumped.insert(port.number, port).is_none()
        })?;
        // Linux ends the dump at a port whose query fails, and still answers for those after it.
        let mut ask_singly = |number| {
            let about = [device, (Id::PORT_INDEX, number)];
            let asked = self.kernel.ask(Command::PORT_GET, &about, replies::port)?;
            Ok(match asked {
                Ok(port) if port.number == number => port,
                other => {
                    let errno = other.err().filter(|errno| *errno != 0);
                    Port::failing(number, errno.map_or(Errno::EIO, Errno::from_raw))
                }
            })
        };
        numbers
            .map(|number| {
                dumped
                    .remove(&number)
                    .map_or_else(|| ask_singly(number), Ok)
            })
            .collect()
    }

    fn complete(&mut self, device: &mut Device) -> MirrorResult<(), T> {
        // Linux runs modprobe when asked for a node that a device lacks.
        let mut may_have_mad = match device.protocol {
            Some(protocol) => protocol.has_subnet() || protocol == Protocol::Roce,
            None => device.node_type != NodeType::UNSPECIFIED,
        };
        for port in &mut device.ports {
            let about = [(Id::DEV_INDEX, device.index), (Id::PORT_INDEX, port.number)];
            if may_have_mad {
                port.umad = self.char_device("umad", &about)?;
                may_have_mad = device.protocol.is_some() || port.umad.is_some();
            }
            if port.umad.is_some() {
                port.issm = self.char_device("issm", &about)?;
            }
            if self.detail >= Detail::Resources {
                port.counters = self.counters(&about)?;
            }
        }
        if self.detail >= Detail::Resources {
            self.resources(device)?;
        }
        Ok(())
    }

    pub(super) fn char_device(
        &mut self,
        kind: &str,
        about: About<'_>,
    ) -> MirrorResult<Option<CharDevice>, T> {
        let fill = |writer: &mut Writer<'_>| {
            put(writer, about);
            writer.string(Id::CHARDEV_TYPE, kind);
        };
        let node = (self.kernel).ask_with(Command::GET_CHARDEV, fill, replies::char_device)?;
        Ok(node.ok().flatten())
    }

    fn counters(&mut self, about: About<'_>) -> MirrorResult<Option<Vec<Counter>>, T> {
        // STAT_GET has the values of the counters that are on. STAT_GET_STATUS has every counter,
        // in the same order, and no values.
        let mut ask = |command| self.kernel.ask(command, about, replies::counters);
        let values = ask(Command::STAT_GET)?.ok();
        let Ok(mut all) = ask(Command::STAT_GET_STATUS)? else {
            return Ok(values);
        };
        let mut rest = values.as_deref().unwrap_or_default();
        for counter in &mut all {
            if let Some(at) = rest.iter().position(|read| read.name == counter.name) {
                counter.value = rest[at].value;
                rest = &rest[at + 1..];
            }
        }
        Ok(Some(all))
    }

    fn resources(&mut self, device: &mut Device) -> MirrorResult<(), T> {
        let about = [(Id::DEV_INDEX, device.index)];
        let read_counts = |fields: Fields<'_>| {
            for entry in fields.entries(Id::RES_SUMMARY) {
                let name = entry.text(Id::RES_SUMMARY_ENTRY_NAME);
                let is_named = |kind: &ResourceKind| name.as_deref() == Some(kind.layout().name);
                if let Some(kind) = ResourceKind::COUNTED.into_iter().find(is_named) {
                    device.resources[kind as usize].count = entry.u64(Id::RES_SUMMARY_ENTRY_CURR);
                }
            }
        };
        // A kernel before 4.16 counts none.
        let _ = self.kernel.ask(Command::RES_GET, &about, read_counts)?;
        let with_owners = self.detail >= Detail::Owners;
        for kind in ResourceKind::COUNTED {
            let mut listed = BTreeMap::new();
            self.kernel.dump(kind.layout().command, &about, |fields| {
                let before = listed.len();
                if before <= MAX_RESOURCES {
                    let entries = fields.entries(kind.layout().table);
                    let found = entries.filter_map(|e| replies::resource(kind, e, with_owners));
                    listed.extend(found.map(|resource| (resource.id, resource)));
                }
                listed.len() > before
            })?;
            if listed.len() > MAX_RESOURCES {
                return Err(MirrorError::Unfinished);
            }
            device.resources[kind as usize].listed = listed.into_values().collect();
        }
        Ok(())
    }
}
