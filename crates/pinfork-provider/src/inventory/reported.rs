//! From a real kernel's replies to an inventory, for the client in `pinfork-devices`.
//!
//! Linux allows more than a description may have, such as names that are not UTF-8, so these check
//! less than [`Inventory::new`] does. What is missing from a reply is 0 or nothing.

use alloc::collections::BTreeMap;
use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec::Vec;

use pinfork_nldev::{AttributeId as Id, Attributes, Command, Writer};

use crate::Errno;
use crate::inventory::name::Name;
use crate::inventory::numbers::Named;
use crate::inventory::port::Subnet;
use crate::inventory::{
    CharDevice, Counter, Device, Inventory, InventoryError, NodeType, PhysState, Port, PortState,
    Protocol, Resource, ResourceKind, System, check,
};

/// What Linux shows only to a process with `CAP_NET_ADMIN`, which no guest is taken to be.
const PRIVILEGED: [Id; 5] = [
    Id::RES_RKEY,
    Id::RES_LKEY,
    Id::RES_IOVA,
    Id::RES_LOCAL_DMA_LKEY,
    Id::RES_UNSAFE_GLOBAL_RKEY,
];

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

    fn string(&self, id: Id) -> Option<&'a [u8]> {
        self.0.get(id)?.payload().split(|&byte| byte == 0).next()
    }

    fn name(&self, id: Id) -> Option<Name> {
        self.string(id).map(Name::from_bytes)
    }

    fn text(&self, id: Id) -> Option<String> {
        Some(String::from_utf8_lossy(self.string(id)?).into())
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

/// An inventory with no devices, and the settings in a reply to `SYS_GET`.
pub fn settings(reply: Attributes<'_>) -> Inventory {
    let fields = Fields(reply);
    let system = System {
        shared_netns: fields.maybe_u8(Id::SYS_NETNS_MODE) != Some(0),
        privileged_qkey: fields.u8(Id::SYS_PRIVILEGED_QKEY_MODE) != 0,
        monitor_mode: fields.u8(Id::SYS_MONITOR_MODE) != 0,
        ..System::default()
    };
    Inventory {
        system: Arc::new(system),
        devices: Arc::default(),
    }
}

/// Those `settings`, with the devices by their indices and the node of `rdma_cm`.
pub fn inventory(
    mut settings: Inventory,
    mut devices: Vec<Device>,
    rdma_cm: Option<CharDevice>,
) -> Inventory {
    devices.sort_by_key(Device::index);
    devices.dedup_by_key(|device| device.index);
    Arc::make_mut(&mut settings.system).rdma_cm = rdma_cm;
    settings.devices = devices.into();
    settings
}

/// The device in a reply to `GET`, with no node and no ports yet, and the number of its last port.
pub fn device(reply: Attributes<'_>) -> (Device, u32) {
    let fields = Fields(reply);
    let device = Device {
        index: fields.u32(Id::DEV_INDEX),
        name: Name::from_bytes(fields.string(Id::DEV_NAME).unwrap_or_default()),
        cap_flags: fields.u64(Id::CAP_FLAGS),
        fw_version: fields.text(Id::FW_VERSION).unwrap_or_default(),
        node_guid: fields.u64(Id::NODE_GUID),
        sys_image_guid: fields.u64(Id::SYS_IMAGE_GUID),
        node_type: NodeType::new(fields.u8(Id::DEV_NODE_TYPE)),
        dim: fields.u8(Id::DEV_DIM) != 0,
        sub_type: fields.u8(Id::DEV_TYPE),
        parent: fields.name(Id::PARENT_NAME),
        name_assign_type: fields.u8(Id::NAME_ASSIGN_TYPE),
        protocol: fields
            .text(Id::DEV_PROTOCOL)
            .and_then(|name| Protocol::named(&name)),
        uverbs: None,
        ports: Vec::new(),
        resources: Default::default(),
    };
    (device, fields.u32(Id::PORT_INDEX))
}

/// Fails if not even Linux could have a device of this name, with so many ports.
pub fn check(device: &Device, last_port: u32) -> Result<(), InventoryError> {
    check::reported(device, last_port)
}

/// Whether the ports of `device` have `umad` nodes, or `None` if only asking can tell.
pub fn has_umad_nodes(device: &Device) -> Option<bool> {
    match device.protocol {
        Some(protocol) => Some(protocol.has_subnet() || protocol == Protocol::Roce),
        None if device.node_type == NodeType::UNSPECIFIED => Some(false),
        None => None,
    }
}

/// A port whose query fails with `errno`.
pub fn failing_port(number: u32, errno: Errno) -> Port {
    Port::failing(number, errno)
}

/// The port in a reply to `PORT_GET`.
pub fn port(reply: Attributes<'_>) -> Port {
    let fields = Fields(reply);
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
            .zip(fields.name(Id::NDEV_NAME)),
        ..Port::new(fields.u32(Id::PORT_INDEX))
    }
}

/// The node in a reply to `GET_CHARDEV`.
pub fn char_device(reply: Attributes<'_>) -> Option<CharDevice> {
    let fields = Fields(reply);
    let name = fields.text(Id::CHARDEV_NAME)?;
    let (major, minor) = CharDevice::decode_number(fields.u64(Id::CHARDEV));
    Some(CharDevice {
        driver_id: fields.maybe_u32(Id::UVERBS_DRIVER_ID),
        ..CharDevice::new(name, major, minor, fields.u64(Id::CHARDEV_ABI))
    })
}

/// Gives `port` the counters in a reply to `STAT_GET`, which has those that are on, with values.
/// With no reply, the port will refuse that request too.
pub fn set_counters(port: &mut Port, reply: Option<Attributes<'_>>) {
    port.counters = reply.map(|reply| counters(Fields(reply)));
}

/// Then adds those in a reply to `STAT_GET_STATUS`, which has every counter in the same order, and
/// no values.
pub fn add_idle_counters(port: &mut Port, reply: Attributes<'_>) {
    let mut all = counters(Fields(reply));
    let mut with_values = port.counters.as_deref().unwrap_or_default();
    for counter in &mut all {
        if let Some(at) = with_values.iter().position(|it| it.name == counter.name) {
            counter.value = with_values[at].value;
            with_values = &with_values[at + 1..];
        }
    }
    port.counters = Some(all);
}

/// Gives `device` the counts of resources in a reply to `RES_GET`.
pub fn set_resource_counts(device: &mut Device, reply: Attributes<'_>) {
    for entry in Fields(reply).entries(Id::RES_SUMMARY) {
        let name = entry.text(Id::RES_SUMMARY_ENTRY_NAME);
        let is_named = |kind: &ResourceKind| name.as_deref() == Some(kind.layout().name);
        if let Some(kind) = ResourceKind::COUNTED.into_iter().find(is_named) {
            device.resources[kind as usize].count = entry.u64(Id::RES_SUMMARY_ENTRY_CURR);
        }
    }
}

/// A device's resources of one kind, as the parts of a dump come in.
#[derive(Debug)]
pub struct ResourceList {
    kind: ResourceKind,
    with_owners: bool,
    by_id: BTreeMap<u32, Resource>,
}

impl ResourceList {
    /// An empty list of each kind. Keys are never kept, and owners only if they are asked for.
    pub fn of_each_kind(with_owners: bool) -> impl Iterator<Item = Self> {
        ResourceKind::COUNTED.into_iter().map(move |kind| Self {
            kind,
            with_owners,
            by_id: BTreeMap::new(),
        })
    }

    /// The command that dumps them.
    pub fn command(&self) -> Command {
        self.kind.layout().command
    }

    /// Adds those in one part of that dump, and returns how many different ones it now has.
    pub fn add(&mut self, part: Attributes<'_>) -> usize {
        for entry in Fields(part).entries(self.kind.layout().table) {
            if let Some(resource) = resource(self.kind, entry, self.with_owners) {
                self.by_id.insert(resource.id, resource);
            }
        }
        self.by_id.len()
    }

    /// Makes them the resources of `device`.
    pub fn give_to(self, device: &mut Device) {
        device.resources[self.kind as usize].listed = self.by_id.into_values().collect();
    }
}

fn counters(fields: Fields<'_>) -> Vec<Counter> {
    let counter = |entry: Fields<'_>| {
        Some(Counter {
            name: entry.text(Id::STAT_HWCOUNTER_ENTRY_NAME)?,
            value: entry.u64(Id::STAT_HWCOUNTER_ENTRY_VALUE),
            enabled: entry.maybe_u8(Id::STAT_HWCOUNTER_DYNAMIC).map(|on| on != 0),
        })
    };
    fields
        .entries(Id::STAT_HWCOUNTERS)
        .filter_map(counter)
        .collect()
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
