//! What to ask a kernel, and in which order.

use alloc::vec;
use alloc::vec::Vec;

use pinfork_nldev::{AttributeId as Id, Command, Header, Messages, Writer};

use super::replies::{Fields, device, port, resource};
use super::{Detail, MirrorError, Transport};
use crate::inventory::{CharDevice, Counter, Device, Inventory, Protocol, ResourceKind, System};

/// No datagram of Linux's is longer.
const RECEIVE_BUFFER: usize = 32 << 10;
/// Of each kind on one device. Any more are counted and not listed.
const MAX_RESOURCES: usize = 1 << 18;

pub(super) struct Client<'a, T> {
    transport: &'a mut T,
    detail: Detail,
    buffer: Vec<u8>,
    request: Vec<u8>,
    sequence: u32,
}

type Asked<V, T> = Result<V, MirrorError<<T as Transport>::Error>>;

impl<'a, T: Transport> Client<'a, T> {
    pub(super) fn new(transport: &'a mut T, detail: Detail) -> Self {
        Self {
            transport,
            detail,
            buffer: vec![0; RECEIVE_BUFFER],
            request: Vec::new(),
            sequence: 0,
        }
    }

    /// Sends a request, hands over each reply, and returns the kernel's errno or 0.
    fn exchange(
        &mut self,
        (command, flags): (Command, u16),
        fill: impl FnOnce(&mut Writer<'_>),
        mut each: impl FnMut(Fields<'_>),
    ) -> Asked<i32, T> {
        self.sequence += 1;
        self.request.clear();
        let header = Header::request(command, flags, self.sequence);
        // A request holds a few short attributes, so it is never too long.
        let _ = Writer::message(&mut self.request, header, fill);
        self.transport
            .send(&self.request)
            .map_err(MirrorError::Transport)?;
        loop {
            let len = self
                .transport
                .receive(&mut self.buffer)
                .map_err(MirrorError::Transport)?;
            for message in Messages::new(&self.buffer[..len.min(RECEIVE_BUFFER)]) {
                let header = message.header();
                if header.sequence() != self.sequence {
                    continue;
                }
                if header.command().is_none() {
                    return Ok(message.status().unwrap_or(0));
                }
                each(Fields(message.attributes()));
                if flags == 0 && header.flags() & Header::NLM_F_MULTI == 0 {
                    return Ok(0);
                }
            }
        }
    }

    fn ask(
        &mut self,
        command: Command,
        about: &[(Id, u32)],
        each: impl FnMut(Fields<'_>),
    ) -> Asked<i32, T> {
        self.exchange((command, 0), |writer| name_subject(writer, about), each)
    }

    fn dump(
        &mut self,
        command: Command,
        about: &[(Id, u32)],
        each: impl FnMut(Fields<'_>),
    ) -> Asked<i32, T> {
        self.exchange(
            (command, Header::NLM_F_DUMP),
            |writer| name_subject(writer, about),
            each,
        )
    }

    pub(super) fn system(&mut self) -> Asked<System, T> {
        let mut system = System::default();
        self.ask(Command::SYS_GET, &[], |fields| {
            system.shared_netns = fields.maybe_u8(Id::SYS_NETNS_MODE) != Some(0);
            system.privileged_qkey = fields.u8(Id::SYS_PRIVILEGED_QKEY_MODE) != 0;
            system.monitor_mode = fields.u8(Id::SYS_MONITOR_MODE) != 0;
        })?;
        Ok(system)
    }

    pub(super) fn devices(&mut self) -> Asked<Vec<Device>, T> {
        let mut devices: Vec<Device> = Vec::new();
        let errno = self.dump(Command::GET, &[], |fields| {
            // A dump repeats a device if another appears before it meanwhile.
            let device = device(&fields);
            let is_new = devices.last().is_none_or(|last| last.index != device.index);
            if is_new && devices.len() <= Inventory::MAX_DEVICES {
                devices.push(device);
            }
        })?;
        if errno != 0 {
            return Err(MirrorError::Refused(errno));
        }
        for device in &mut devices {
            self.complete(device)?;
        }
        Ok(devices)
    }

    fn complete(&mut self, device: &mut Device) -> Asked<(), T> {
        let about = (Id::DEV_INDEX, device.index);
        device.uverbs = self.char_device("uverbs", &[about])?;
        self.dump(Command::PORT_GET, &[about], |fields| {
            let described = port(&fields);
            if let Some(port) = device
                .ports
                .iter_mut()
                .find(|p| p.number == described.number)
            {
                *port = described;
            }
        })?;
        // Linux runs modprobe when asked for a node that a device lacks.
        let may_have_mad = (device.protocol)
            .is_some_and(|protocol| protocol.has_subnet() || protocol == Protocol::Roce);
        for port in &mut device.ports {
            let about = [about, (Id::PORT_INDEX, port.number)];
            if may_have_mad {
                port.umad = self.char_device("umad", &about)?;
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
        about: &[(Id, u32)],
    ) -> Asked<Option<CharDevice>, T> {
        let mut node = None;
        let fill = |writer: &mut Writer<'_>| {
            name_subject(writer, about);
            writer.string(Id::CHARDEV_TYPE, kind);
        };
        self.exchange((Command::GET_CHARDEV, 0), fill, |fields| {
            let (major, minor) = CharDevice::decode_number(fields.u64(Id::CHARDEV));
            node = fields.text(Id::CHARDEV_NAME).map(|name| CharDevice {
                driver_id: fields.maybe_u32(Id::UVERBS_DRIVER_ID),
                ..CharDevice::new(name, major, minor, fields.u64(Id::CHARDEV_ABI))
            });
        })?;
        Ok(node)
    }

    fn counters(&mut self, about: &[(Id, u32)]) -> Asked<Option<Vec<Counter>>, T> {
        let table = |fields: Fields<'_>| -> Vec<Counter> {
            let counters = fields.entries(Id::STAT_HWCOUNTERS).filter_map(|entry| {
                Some(Counter {
                    name: entry.text(Id::STAT_HWCOUNTER_ENTRY_NAME)?,
                    value: entry.u64(Id::STAT_HWCOUNTER_ENTRY_VALUE),
                    enabled: entry.maybe_u8(Id::STAT_HWCOUNTER_DYNAMIC).map(|on| on != 0),
                })
            });
            let mut unique: Vec<Counter> = Vec::new();
            for counter in counters {
                if unique.iter().all(|other| other.name != counter.name) {
                    unique.push(counter);
                }
            }
            unique
        };
        // The one has the values, and the other also the counters that are switched off.
        let (mut values, mut all) = (None, None);
        self.ask(Command::STAT_GET, about, |fields| {
            values = Some(table(fields))
        })?;
        self.ask(Command::STAT_GET_STATUS, about, |fields| {
            all = Some(table(fields))
        })?;
        for counter in all.iter_mut().flatten() {
            let read = values
                .iter()
                .flatten()
                .find(|read| read.name == counter.name);
            counter.value = read.map_or(0, |read| read.value);
        }
        Ok(all.or(values))
    }

    fn resources(&mut self, device: &mut Device) -> Asked<(), T> {
        let about = [(Id::DEV_INDEX, device.index)];
        self.ask(Command::RES_GET, &about, |fields| {
            for entry in fields.entries(Id::RES_SUMMARY) {
                let name = entry.text(Id::RES_SUMMARY_ENTRY_NAME);
                let is_named = |kind: &ResourceKind| name.as_deref() == Some(kind.layout().name);
                if let Some(kind) = ResourceKind::COUNTED.into_iter().find(is_named) {
                    device.resources[kind as usize].count = entry.u64(Id::RES_SUMMARY_ENTRY_CURR);
                }
            }
        })?;
        let with_owners = self.detail >= Detail::Owners;
        for kind in ResourceKind::COUNTED {
            let listed = &mut device.resources[kind as usize].listed;
            self.dump(kind.layout().command, &about, |fields| {
                let entries = fields.entries(kind.layout().table);
                let resources = entries.filter_map(|entry| resource(kind, entry, with_owners));
                listed.extend(resources.take(MAX_RESOURCES - listed.len()));
            })?;
            listed.sort_by_key(|resource| resource.id);
            listed.dedup_by_key(|resource| resource.id);
        }
        Ok(())
    }
}

fn name_subject(writer: &mut Writer<'_>, about: &[(Id, u32)]) {
    for &(id, value) in about {
        writer.u32(id, value);
    }
}
