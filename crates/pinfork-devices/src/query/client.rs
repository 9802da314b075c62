//! What to ask a kernel, and in which order.

use std::collections::{BTreeMap, BTreeSet};

use pinfork_nldev::{AttributeId as Id, Attributes, Command, Writer};
use pinfork_provider::reported::{self, ResourceList};
use pinfork_provider::{CharDevice, Device, Errno, Inventory, Port};

use super::exchange::{About, Connection, QueryError, Transport, put};

/// Far more than Linux can have. They bound a dump, and a kernel that passes them is an error.
const MAX_HOST_DEVICES: usize = 1 << 20;
const MAX_RESOURCES: usize = 1 << 24;

/// How much a [`query`](crate::query) asks for. Each level includes those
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
    /// The process that owns each resource. For guests in the asker's own pid namespace.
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

    pub(super) fn settings(&mut self) -> Result<Inventory, QueryError> {
        let settings = self.kernel.ask(Command::SYS_GET, &[], reported::settings)?;
        Ok(settings.unwrap_or_else(|_| Inventory::no_devices()))
    }

    /// In the order of their indices.
    pub(super) fn devices(
        &mut self,
        mut by_name: impl FnMut(&Device) -> bool,
        mut by_node: impl FnMut(&Device) -> bool,
    ) -> Result<Vec<Device>, QueryError> {
        let (mut seen, mut named) = (BTreeSet::new(), BTreeMap::new());
        let errno = self.kernel.dump(Command::GET, &[], |fields| {
            let (device, last_port) = reported::device(fields);
            // A dump repeats a device if another appears before it meanwhile.
            let is_new = seen.len() <= MAX_HOST_DEVICES && seen.insert(device.index());
            if is_new && by_name(&device) {
                named.insert(device.index(), (device, last_port));
            }
            is_new
        })?;
        if errno != 0 {
            return Err(QueryError::Refused(errno));
        } else if seen.len() > MAX_HOST_DEVICES {
            return Err(QueryError::Unfinished);
        }
        let mut devices = Vec::new();
        for (device, last_port) in named.into_values() {
            reported::check(&device, last_port).map_err(QueryError::Invalid)?;
            let uverbs = self.char_device("uverbs", &[(Id::DEV_INDEX, device.index())])?;
            let device = device.with_uverbs(uverbs);
            if by_node(&device) {
                let ports = self.ports(device.index(), last_port)?;
                devices.push(self.complete(device, ports)?);
            }
        }
        Ok(devices)
    }

    fn ports(&mut self, index: u32, last: u32) -> Result<Vec<Port>, QueryError> {
        let (device, numbers) = ((Id::DEV_INDEX, index), last.min(1)..=last);
        let mut dumped = BTreeMap::new();
        self.kernel.dump(Command::PORT_GET, &[device], |fields| {
            let port = reported::port(fields);
            numbers.contains(&port.number()) && dumped.insert(port.number(), port).is_none()
        })?;
        // Linux ends the dump at a port whose query fails, and still answers for those after it.
        let mut ask_singly = |number| {
            let about = [device, (Id::PORT_INDEX, number)];
            let asked = self.kernel.ask(Command::PORT_GET, &about, reported::port)?;
            Ok(match asked {
                Ok(port) if port.number() == number => port,
                other => {
                    let errno = other.err().filter(|errno| *errno != 0);
                    reported::failing_port(number, errno.map_or(Errno::EIO, Errno::from_raw))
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

    /// Adds what `detail` asks for to a device that is wanted, and to its `ports`.
    fn complete(&mut self, device: Device, ports: Vec<Port>) -> Result<Device, QueryError> {
        // Linux runs modprobe when asked for a node that a device lacks.
        let mut has_umad = reported::has_umad_nodes(&device);
        let mut completed = Vec::new();
        for mut port in ports {
            let about = [
                (Id::DEV_INDEX, device.index()),
                (Id::PORT_INDEX, port.number()),
            ];
            if has_umad != Some(false) {
                match self.char_device("umad", &about)? {
                    Some(umad) => {
                        port = port.with_umad(umad);
                        if let Some(issm) = self.char_device("issm", &about)? {
                            port = port.with_issm(issm);
                        }
                    }
                    None => has_umad = has_umad.or(Some(false)),
                }
            }
            if self.detail >= Detail::Resources {
                self.add_counters(&mut port, &about)?;
            }
            completed.push(port);
        }
        let mut device = device.with_ports(completed);
        if self.detail >= Detail::Resources {
            self.add_resources(&mut device)?;
        }
        Ok(device)
    }

    pub(super) fn char_device(
        &mut self,
        kind: &str,
        about: About<'_>,
    ) -> Result<Option<CharDevice>, QueryError> {
        let fill = |writer: &mut Writer<'_>| {
            put(writer, about);
            writer.string(Id::CHARDEV_TYPE, kind);
        };
        let node = (self.kernel).ask_with(Command::GET_CHARDEV, fill, reported::char_device)?;
        Ok(node.ok().flatten())
    }

    /// A driver that has no counters refuses both requests, and an older kernel the second.
    fn add_counters(&mut self, port: &mut Port, about: About<'_>) -> Result<(), QueryError> {
        let set = |reply: Attributes<'_>| reported::set_counters(port, Some(reply));
        if self.kernel.ask(Command::STAT_GET, about, set)?.is_err() {
            reported::set_counters(port, None);
        }
        let add = |reply: Attributes<'_>| reported::add_idle_counters(port, reply);
        let _ = self.kernel.ask(Command::STAT_GET_STATUS, about, add)?;
        Ok(())
    }

    fn add_resources(&mut self, device: &mut Device) -> Result<(), QueryError> {
        let about = [(Id::DEV_INDEX, device.index())];
        let set_counts = |reply: Attributes<'_>| reported::set_resource_counts(device, reply);
        // A kernel before 4.16 counts none.
        let _ = self.kernel.ask(Command::RES_GET, &about, set_counts)?;
        for mut list in ResourceList::of_each_kind(self.detail >= Detail::Owners) {
            let mut count = 0;
            self.kernel.dump(list.command(), &about, |part| {
                let before = count;
                if before <= MAX_RESOURCES {
                    count = list.add(part);
                }
                count > before
            })?;
            if count > MAX_RESOURCES {
                return Err(QueryError::Unfinished);
            }
            list.give_to(device);
        }
        Ok(())
    }
}
