//! The fields of the file, in the order in which they are written.

use alloc::format;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};

use super::protocol::ProtocolWord;
use super::scalars::{Guid, NetnsMode, Number, Scalar, Switch, Text, Word};
use super::shapes::{Item, List, Nullable, Object, Table};
use super::words::{Capabilities, SubType};
use crate::inventory::check::MAX_PORTS;
use crate::{Device, Inventory, NodeType, PhysState, Port, PortState};

pub(super) const VERSION: u32 = 1;
/// Of each kind on one device.
pub(super) const MAX_OBJECTS: usize = 1 << 16;

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(super) struct File {
    #[serde(default = "this_version", deserialize_with = "version")]
    pub(super) version: u32,
    pub(super) system: Option<Object<SystemEntry>>,
    #[serde(default)]
    pub(super) rdma_cm: Nullable<Object<NodeEntry>>,
    pub(super) devices: List<DeviceEntry, { Inventory::MAX_DEVICES }>,
}

fn this_version() -> u32 {
    VERSION
}

fn version<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u32, D::Error> {
    match Option::deserialize(deserializer)? {
        None | Some(Number(VERSION)) => Ok(VERSION),
        Some(Number(other)) => Err(Error::custom(format!(
            "this is format version {other}, and this pinfork reads version {VERSION}"
        ))),
    }
}

#[derive(Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(super) struct SystemEntry {
    pub(super) netns_mode: Option<NetnsMode>,
    pub(super) privileged_qkey_mode: Option<Switch>,
    pub(super) monitor_mode: Option<Switch>,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(super) struct NodeEntry {
    #[serde(default, skip_serializing_if = "Nullable::is_usual")]
    pub(super) driver_id: Nullable<Number<u32>>,
    pub(super) abi: Option<Number<u64>>,
    pub(super) name: Option<Text>,
    pub(super) major: Option<Number<u32>>,
    pub(super) minor: Option<Number<u32>>,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(super) struct DeviceEntry {
    pub(super) index: Option<Number<u32>>,
    pub(super) name: Text,
    pub(super) cap_flags: Option<Capabilities<Device>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) fw_version: Option<Text>,
    pub(super) node_guid: Option<Guid>,
    pub(super) sys_image_guid: Option<Guid>,
    pub(super) node_type: Option<Word<NodeType>>,
    pub(super) dim: Option<Switch>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) sub_type: Option<SubType>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) parent: Option<Text>,
    pub(super) name_assign_type: Option<Number<u8>>,
    #[serde(default)]
    pub(super) protocol: Nullable<ProtocolWord>,
    #[serde(default)]
    pub(super) uverbs: Nullable<Object<NodeEntry>>,
    pub(super) ports: Option<List<PortEntry, MAX_PORTS>>,
    pub(super) resource_counts: Option<Table<Number<u64>>>,
    pub(super) kernel_objects: Option<Table<List<Table<Scalar>, MAX_OBJECTS>>>,
}

impl Item for DeviceEntry {
    fn ports(&self) -> usize {
        self.ports.as_ref().map_or(1, |ports| ports.0.len())
    }
}

impl Item for PortEntry {}

#[derive(Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(super) struct PortEntry {
    pub(super) port: Option<Number<u32>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) query_error: Option<Number<u16>>,
    /// Only for a port that is not like its device, as on a dual-protocol mlx4.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) protocol: Option<ProtocolWord>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) cap_flags: Option<Capabilities<Port>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) subnet_prefix: Option<Guid>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) lid: Option<Number<u32>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) sm_lid: Option<Number<u32>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) lmc: Option<Number<u8>>,
    pub(super) state: Option<Word<PortState>>,
    pub(super) phys_state: Option<Word<PhysState>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) netdev_index: Option<Number<u32>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) netdev_name: Option<Text>,
    pub(super) umad: Option<Object<NodeEntry>>,
    pub(super) issm: Option<Object<NodeEntry>>,
    #[serde(default)]
    pub(super) counters: Nullable<Table<Number<u64>>>,
    /// The counters that can be switched, and whether each is on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) optional_counters: Option<Table<Switch>>,
}
