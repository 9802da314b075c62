//! From a kernel's replies to devices, ports and resources.

use alloc::string::String;
use alloc::vec::Vec;

use pinfork_nldev::{AttributeId as Id, Attributes, Writer};

use crate::inventory::name::Name;
use crate::inventory::numbers::Named;
use crate::inventory::port::Subnet;
use crate::inventory::{
    CharDevice, Counter, Device, NodeType, PhysState, Port, PortState, Protocol, Resource,
    ResourceKind, System,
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
pub(super) struct Fields<'a>(pub(super) Attributes<'a>);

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

    pub(super) fn u32(&self, id: Id) -> u32 {
        self.maybe_u32(id).unwrap_or(0)
    }

    pub(super) fn u64(&self, id: Id) -> u64 {
        self.0.get(id).and_then(|value| value.as_u64()).unwrap_or(0)
    }

    fn string(&self, id: Id) -> Option<&'a [u8]> {
        self.0.get(id)?.payload().split(|&byte| byte == 0).next()
    }

    fn name(&self, id: Id) -> Option<Name> {
        self.string(id).map(Name::from_bytes)
    }

    pub(super) fn text(&self, id: Id) -> Option<String> {
        Some(String::from_utf8_lossy(self.string(id)?).into())
    }

    pub(super) fn entries(&self, table: Id) -> impl Iterator<Item = Fields<'a>> + use<'a> {
        let entries = self
            .0
            .get(table)
            .into_iter()
            .flat_map(|table| table.nested());
        (entries.filter(|entry| entry.id().number() != 0)).map(|entry| Fields(entry.nested()))
    }
}

pub(super) fn system(fields: Fields<'_>) -> System {
    System {
        shared_netns: fields.maybe_u8(Id::SYS_NETNS_MODE) != Some(0),
        privileged_qkey: fields.u8(Id::SYS_PRIVILEGED_QKEY_MODE) != 0,
        monitor_mode: fields.u8(Id::SYS_MONITOR_MODE) != 0,
        ..System::default()
    }
}

/// With no node and no ports yet.
pub(super) fn device(fields: &Fields<'_>) -> Device {
    Device {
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
    }
}

pub(super) fn port(fields: Fields<'_>) -> Port {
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

pub(super) fn char_device(fields: Fields<'_>) -> Option<CharDevice> {
    let name = fields.text(Id::CHARDEV_NAME)?;
    let (major, minor) = CharDevice::decode_number(fields.u64(Id::CHARDEV));
    Some(CharDevice {
        driver_id: fields.maybe_u32(Id::UVERBS_DRIVER_ID),
        ..CharDevice::new(name, major, minor, fields.u64(Id::CHARDEV_ABI))
    })
}

pub(super) fn counters(fields: Fields<'_>) -> Vec<Counter> {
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

pub(super) fn resource(
    kind: ResourceKind,
    entry: Fields<'_>,
    with_owner: bool,
) -> Option<Resource> {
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
