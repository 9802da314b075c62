//! From a kernel's replies to devices, ports and resources.

use alloc::string::String;
use alloc::vec::Vec;

use pinfork_nldev::{AttributeId as Id, Attributes, Writer};

use crate::inventory::check::MAX_PORTS;
use crate::inventory::numbers::Named;
use crate::inventory::port::Subnet;
use crate::inventory::{
    Device, NodeType, PhysState, Port, PortState, Protocol, Resource, ResourceKind,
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
    pub(super) fn maybe_u8(&self, id: Id) -> Option<u8> {
        self.0.get(id)?.as_u8()
    }

    pub(super) fn maybe_u32(&self, id: Id) -> Option<u32> {
        self.0.get(id)?.as_u32()
    }

    pub(super) fn u8(&self, id: Id) -> u8 {
        self.maybe_u8(id).unwrap_or(0)
    }

    pub(super) fn u32(&self, id: Id) -> u32 {
        self.maybe_u32(id).unwrap_or(0)
    }

    pub(super) fn u64(&self, id: Id) -> u64 {
        self.0.get(id).and_then(|value| value.as_u64()).unwrap_or(0)
    }

    /// Linux allows names that are not UTF-8. Such a byte becomes `?`, which keeps the length.
    pub(super) fn text(&self, id: Id) -> Option<String> {
        let bytes = self.0.get(id)?.payload().split(|&byte| byte == 0).next()?;
        let pieces = bytes.utf8_chunks().flat_map(|chunk| {
            chunk
                .valid()
                .chars()
                .chain(chunk.invalid().iter().map(|_| '?'))
        });
        Some(pieces.collect())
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

/// A device whose ports count as down until the kernel has described them.
pub(super) fn device(fields: &Fields<'_>) -> Device {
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

pub(super) fn port(fields: &Fields<'_>) -> Port {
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
