//! Taking an inventory from a real kernel, by asking it over netlink.

use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec;
use alloc::vec::Vec;
use core::fmt;

use pinfork_nldev::{AttributeId as Id, Attributes, Command, Header, Messages, Writer};

use super::check::MAX_PORTS;
use super::numbers::Named;
use super::port::Subnet;
use super::{
    CharDevice, Counter, Device, Inventory, InventoryError, NodeType, PhysState, Port, PortState,
    Protocol, Resource, ResourceKind, System,
};

/// No datagram of Linux's is longer.
const RECEIVE_BUFFER: usize = 32 << 10;
/// Of each kind on one device. Any more are counted and not listed.
const MAX_RESOURCES: usize = 1 << 18;

/// What Linux shows only to a process with `CAP_NET_ADMIN`, which no guest is taken to be.
const PRIVILEGED: [Id; 5] = [
    Id::RES_RKEY,
    Id::RES_LKEY,
    Id::RES_IOVA,
    Id::RES_LOCAL_DMA_LKEY,
    Id::RES_UNSAFE_GLOBAL_RKEY,
];

/// A `NETLINK_RDMA` socket of the kernel to be mirrored, with nothing queued on it.
pub trait Transport {
    /// What its calls fail with.
    type Error;

    /// Sends one datagram to the kernel.
    fn send(&mut self, datagram: &[u8]) -> Result<(), Self::Error>;

    /// Waits for the kernel's next datagram, and returns its length.
    fn receive(&mut self, buffer: &mut [u8]) -> Result<usize, Self::Error>;
}

/// How much [`Inventory::mirror`] asks for. Each level includes those before it.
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

/// Why [`Inventory::mirror`] failed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MirrorError<E> {
    /// The [`Transport`] failed.
    Transport(E),
    /// The kernel refused to list its devices, with this errno.
    Refused(i32),
    /// The kernel's answers make no inventory.
    Invalid(InventoryError),
}

impl Inventory {
    /// The inventory of the kernel behind `transport`, as an unprivileged process sees it.
    ///
    /// What an older kernel cannot tell is left out. Its `COPY_ON_FORK` is ignored.
    pub fn mirror<T: Transport>(
        transport: &mut T,
        detail: Detail,
    ) -> Result<Self, MirrorError<T::Error>> {
        let buffer = vec![0; RECEIVE_BUFFER];
        let mut client = Client {
            transport,
            detail,
            buffer,
            request: Vec::new(),
            sequence: 0,
        };
        let mut system = client.system()?;
        let mut devices = Vec::new();
        if detail >= Detail::Devices {
            devices = client.devices()?;
            system.rdma_cm = client.char_device("rdma_cm", &[])?;
        }
        let inventory = Self::new(devices).map_err(MirrorError::Invalid)?;
        let rdma_cm = system.rdma_cm.take();
        Self {
            system: Arc::new(system),
            ..inventory
        }
        .with_rdma_cm(rdma_cm)
        .map_err(MirrorError::Invalid)
    }
}

/// A reply's attributes, with 0 or nothing for one that is missing.
struct Fields<'a>(Attributes<'a>);

impl<'a> Fields<'a> {
    fn maybe_u8(&self, id: Id) -> Option<u8> {
        self.0.get(id)?.as_u8()
    }

    fn maybe_u32(&self, id: Id) -> Option<u32> {
        self.0.get(id)?.as_u32()
    }

    fn u8(&self, id: Id) -> u8 {
        self.maybe_u8(id).unwrap_or(0)
    }

    fn u32(&self, id: Id) -> u32 {
        self.maybe_u32(id).unwrap_or(0)
    }

    fn u64(&self, id: Id) -> u64 {
        self.0.get(id).and_then(|value| value.as_u64()).unwrap_or(0)
    }

    /// Linux allows names that are not UTF-8. Such a byte becomes `?`, which keeps the length.
    fn text(&self, id: Id) -> Option<String> {
        let bytes = self.0.get(id)?.payload().split(|&byte| byte == 0).next()?;
        let pieces = bytes.utf8_chunks().flat_map(|chunk| {
            chunk
                .valid()
                .chars()
                .chain(chunk.invalid().iter().map(|_| '?'))
        });
        Some(pieces.collect())
    }

    fn entries(&self, table: Id) -> impl Iterator<Item = Fields<'a>> + use<'a> {
        let entries = self
            .0
            .get(table)
            .into_iter()
            .flat_map(|table| table.nested());
        (entries.filter(|entry| entry.id().number() != 0)).map(|entry| Fields(entry.nested()))
    }
}

struct Client<'a, T> {
    transport: &'a mut T,
    detail: Detail,
    buffer: Vec<u8>,
    request: Vec<u8>,
    sequence: u32,
}

type Asked<V, T> = Result<V, MirrorError<<T as Transport>::Error>>;

impl<T: Transport> Client<'_, T> {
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

    fn system(&mut self) -> Asked<System, T> {
        let mut system = System::default();
        self.ask(Command::SYS_GET, &[], |fields| {
            system.shared_netns = fields.maybe_u8(Id::SYS_NETNS_MODE) != Some(0);
            system.privileged_qkey = fields.u8(Id::SYS_PRIVILEGED_QKEY_MODE) != 0;
            system.monitor_mode = fields.u8(Id::SYS_MONITOR_MODE) != 0;
        })?;
        Ok(system)
    }

    fn devices(&mut self) -> Asked<Vec<Device>, T> {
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

    fn char_device(&mut self, kind: &str, about: &[(Id, u32)]) -> Asked<Option<CharDevice>, T> {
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

/// A device whose ports count as down until the kernel has described them.
fn device(fields: &Fields<'_>) -> Device {
    let last_port = fields.u32(Id::PORT_INDEX);
    let ports = (last_port.min(1)..=last_port).take(MAX_PORTS);
    let down = |number| Port::new(number).with_state(PortState::DOWN, PhysState::DISABLED);
    Device {
        index: fields.u32(Id::DEV_INDEX),
        name: fields.text(Id::DEV_NAME).unwrap_or_default(),
        cap_flags: fields.u64(Id::CAP_FLAGS),
        fw_version: fields.text(Id::FW_VERSION).unwrap_or_default(),
        node_guid: fields.u64(Id::NODE_GUID),
        sys_image_guid: fields.u64(Id::SYS_IMAGE_GUID),
        node_type: NodeType::new(fields.u8(Id::DEV_NODE_TYPE)),
        dim: fields.u8(Id::DEV_DIM) != 0,
        sub_type: fields.u8(Id::DEV_TYPE),
        parent: fields.text(Id::PARENT_NAME),
        name_assign_type: fields.u8(Id::NAME_ASSIGN_TYPE),
        protocol: fields
            .text(Id::DEV_PROTOCOL)
            .and_then(|name| Protocol::named(&name)),
        uverbs: None,
        ports: ports.map(down).collect(),
        resources: Default::default(),
    }
}

fn port(fields: &Fields<'_>) -> Port {
    Port {
        state: PortState::new(fields.u8(Id::PORT_STATE)),
        phys_state: PhysState::new(fields.u8(Id::PORT_PHYS_STATE)),
        subnet: fields.maybe_u32(Id::LID).map(|lid| Subnet {
            cap_flags: fields.u64(Id::CAP_FLAGS),
            prefix: fields.u64(Id::SUBNET_PREFIX),
            lid,
            sm_lid: fields.u32(Id::SM_LID),
            lmc: fields.u8(Id::LMC),
        }),
        netdev: fields
            .maybe_u32(Id::NDEV_INDEX)
            .zip(fields.text(Id::NDEV_NAME)),
        ..Port::new(fields.u32(Id::PORT_INDEX))
    }
}

fn resource(kind: ResourceKind, entry: Fields<'_>, with_owner: bool) -> Option<Resource> {
    // Linux likewise leaves out an owner that the asker's pid namespace cannot see.
    let is_shown = |id| !PRIVILEGED.contains(&id) && (with_owner || id != Id::RES_PID);
    let mut attributes = Vec::new();
    let copy = |writer: &mut Writer<'_>| {
        for attribute in entry.0.filter(|attribute| is_shown(attribute.id())) {
            writer.copy(attribute);
        }
    };
    Writer::attributes(&mut attributes, copy).ok()?;
    Resource::new(kind, attributes)
}

impl<E: fmt::Display> fmt::Display for MirrorError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Transport(error) => write!(f, "cannot talk to NETLINK_RDMA: {error}"),
            Self::Refused(errno) => write!(f, "NETLINK_RDMA lists no devices: errno {errno}"),
            Self::Invalid(error) => write!(f, "NETLINK_RDMA describes impossible devices: {error}"),
        }
    }
}

impl<E: fmt::Debug + fmt::Display> core::error::Error for MirrorError<E> {}
