//! From the file's fields to an inventory, with the defaults for what it leaves out.

use alloc::collections::BTreeSet;
use alloc::sync::Arc;
use alloc::vec::Vec;
use alloc::{format, vec};

use super::format::{DeviceEntry, File, NodeEntry, PortEntry};
use super::scalars::{Bits, Guid, Number, Scalar, Switch, Text, Word};
use super::shapes::{List, Nullable, Object, Table};
use super::words::SubType;
use super::{objects, protocol};
use crate::inventory::port::Subnet;
use crate::inventory::{Counter, System};
use crate::{
    CharDevice, Device, Errno, Inventory, InventoryError, NodeType, PhysState, Port, PortState,
    Protocol,
};

const INFINIBAND_MAJOR: u32 = 231;
const UMAD_ABI: u64 = 5;
const FIRST_ISSM_MINOR: u32 = 64;
/// Interface 1 is the loopback.
const FIRST_NETDEV_INDEX: u32 = 2;

/// What is taken as it stands, but may not be what was meant, is added to `doubts`.
pub(super) fn inventory(
    file: File,
    doubts: &mut Vec<InventoryError>,
) -> Result<Inventory, InventoryError> {
    let List(entries) = file.devices;
    let taken: BTreeSet<u32> = entries
        .iter()
        .filter_map(|entry| Some(entry.index?.0))
        .collect();
    let mut free = (0..).filter(|index| !taken.contains(index));
    let mut devices = Vec::new();
    let mut ports_before = 0;
    for (at, entry) in entries.into_iter().enumerate() {
        let index = entry
            .index
            .map(|index| index.0)
            .or_else(|| free.next())
            .unwrap_or(0);
        let place = |error: InventoryError| error.within(format_args!("devices[{at}]"));
        doubts.extend(pasted_name(&entry).map(place));
        let (device, doubt) = device(index, entry, &mut ports_before).map_err(place)?;
        doubts.extend(doubt.map(place));
        devices.push(device);
    }

    let Object(system) = file.system.unwrap_or_default();
    let is_on = |switch: Option<Switch>, usual| switch.map_or(usual, |switch| switch.0);
    let system = System {
        shared_netns: is_on(system.netns_mode.map(|mode| mode.0), true),
        privileged_qkey: is_on(system.privileged_qkey_mode, false),
        monitor_mode: is_on(system.monitor_mode, true),
        ..System::default()
    };
    let rdma_cm = nullable_node(file.rdma_cm, Some(CharDevice::new("rdma_cm", 10, 58, 4)));
    let rdma_cm = without_driver_id("rdma_cm", rdma_cm)?;
    Inventory {
        system: Arc::new(system),
        ..Inventory::new(devices)?
    }
    .with_rdma_cm(rdma_cm)
}

/// The first of a device's names that seems to have been copied with more than the name.
fn pasted_name(entry: &DeviceEntry) -> Option<InventoryError> {
    let of_netdev = |(at, port): (usize, &PortEntry)| {
        let doubt = pasted("netdev_name", port.netdev_name.as_ref()?)?;
        Some(doubt.within(format_args!("ports[{at}]")))
    };
    let ports = entry.ports.iter().flat_map(|ports| &ports.0);
    pasted("name", &entry.name)
        .or_else(|| pasted("parent", entry.parent.as_ref()?))
        .or_else(|| ports.enumerate().find_map(of_netdev))
}

/// Linux allows nearly any name, but neither a driver nor udev gives one of these.
fn pasted(field: &str, Text(name): &Text) -> Option<InventoryError> {
    let ends_in_port = |(_, port): (&str, &str)| port.parse::<u32>().is_ok();
    let is_usual = |c: char| c.is_ascii_alphanumeric() || "_-.".contains(c);
    let what = if name.rsplit_once('/').is_some_and(ends_in_port) {
        "the port that `rdma link` prints after a name"
    } else if !name.chars().all(is_usual) {
        "spaces, punctuation or other marks that were copied with it"
    } else {
        return None;
    };
    let name = Scalar::Text(name.clone());
    let cause = format!("{name} is taken whole, though it seems to include {what}");
    Some(InventoryError::new(field, cause))
}

/// With the doubt about its protocols, if there is one.
fn device(
    index: u32,
    mut entry: DeviceEntry,
    ports_before: &mut u32,
) -> Result<(Device, Option<InventoryError>), InventoryError> {
    let mut port_entries =
        (entry.ports.take()).map_or_else(|| vec![PortEntry::default()], |ports| ports.0);
    if matches!(entry.sub_type, Some(SubType(SubType::SMI))) {
        default_as_smi(&mut entry, &mut port_entries);
    }
    let protocols = protocol::settle(&entry, &port_entries);
    let protocol = protocols.of_device;
    let node_type = entry.node_type.map(|Word(node_type)| node_type);
    let usual = Device::new(index, entry.name.0);

    let first_port = u32::from(node_type != Some(NodeType::SWITCH) || port_entries.len() > 1);
    let mut ports = Vec::new();
    for ((at, entry), number) in port_entries.into_iter().enumerate().zip(first_port..) {
        let place = |error: InventoryError| error.within(format_args!("ports[{at}]"));
        ports.push(port(number, entry, protocols.of_ports[at], *ports_before).map_err(place)?);
        *ports_before += 1;
    }
    if ports
        .iter()
        .map(Port::number)
        .collect::<BTreeSet<_>>()
        .len()
        == ports.len()
    {
        ports.sort_by_key(Port::number);
    }

    let node_guid = entry
        .node_guid
        .map_or(usual.node_guid, |Guid(Bits(guid))| guid);
    let mut device = Device {
        cap_flags: entry.cap_flags.map_or(0, |flags| flags.bits.0),
        fw_version: entry.fw_version.map(|text| text.0).unwrap_or_default(),
        node_guid,
        sys_image_guid: entry
            .sys_image_guid
            .map_or(node_guid, |Guid(Bits(guid))| guid),
        node_type: node_type.unwrap_or(NodeType::usual_for(protocol)),
        dim: entry.dim.is_some_and(|dim| dim.0),
        sub_type: entry.sub_type.map_or(0, |number| number.0),
        parent: entry.parent.map(|text| text.0.into()),
        name_assign_type: entry.name_assign_type.map_or(0, |number| number.0),
        protocol,
        uverbs: nullable_node(entry.uverbs, usual.uverbs),
        ports,
        ..usual
    };
    if let Some(objects) = entry.kernel_objects {
        objects::read_objects(&mut device, objects).map_err(|e| e.within("kernel_objects"))?;
    }
    if let Some(counts) = entry.resource_counts {
        objects::read_counts(&mut device, counts).map_err(|e| e.within("resource_counts"))?;
    }
    Ok((device, protocols.doubt))
}

/// A sub-device that only carries management datagrams is a channel adapter with no protocol and no
/// uverbs node. `ibstat` shows LIDs for its ports, which netlink does not.
fn default_as_smi(entry: &mut DeviceEntry, ports: &mut [PortEntry]) {
    entry.node_type.get_or_insert(Word(NodeType::CA));
    if entry.uverbs.is_usual() {
        entry.uverbs = Nullable::Given(None);
    }
    if entry.protocol.is_usual() {
        entry.protocol = Nullable::Given(None);
        for port in ports {
            (port.protocol, port.cap_flags, port.subnet_prefix) = (None, None, None);
            (port.lid, port.sm_lid, port.lmc) = (None, None, None);
        }
    }
}

/// `ordinal` counts the ports of all devices, and numbers what each port has one of.
fn port(
    number: u32,
    entry: PortEntry,
    protocol: Option<Protocol>,
    ordinal: u32,
) -> Result<Port, InventoryError> {
    let has_subnet = protocol.is_some_and(Protocol::has_subnet);
    if !has_subnet && entry.needs_subnet() {
        let cause = "only an InfiniBand port has lid, sm_lid, lmc, subnet_prefix and cap_flags: \
                     remove them, or set \"protocol\": \"ib\"";
        return Err(InventoryError::new("", cause));
    }
    let subnet = has_subnet.then(|| Subnet {
        cap_flags: entry.cap_flags.map_or(0, |flags| flags.bits.0),
        prefix: entry
            .subnet_prefix
            .map_or(Subnet::default().prefix, |Guid(Bits(prefix))| prefix),
        lid: entry.lid.map_or(0, |lid| lid.0),
        sm_lid: entry.sm_lid.map_or(0, |lid| lid.0),
        lmc: entry.lmc.map_or(0, |lmc| lmc.0),
    });

    let (state, phys_state) = match (entry.state, entry.phys_state) {
        (Some(Word(state)), Some(Word(phys_state))) => (state, phys_state),
        (Some(Word(PortState::DOWN)), None) if has_subnet => (PortState::DOWN, PhysState::POLLING),
        (Some(Word(PortState::DOWN)), None) => (PortState::DOWN, PhysState::DISABLED),
        (Some(Word(state)), None) => (state, PhysState::LINK_UP),
        (None, None | Some(Word(PhysState::LINK_UP))) => (PortState::ACTIVE, PhysState::LINK_UP),
        (None, Some(Word(phys_state))) => (PortState::DOWN, phys_state),
    };

    let netdev = match (entry.netdev_index, entry.netdev_name) {
        (Some(_), None) => {
            return Err(InventoryError::new(
                "netdev_index",
                "it needs a netdev_name",
            ));
        }
        (index, name) => name.map(|name| {
            (
                index.map_or(FIRST_NETDEV_INDEX + ordinal, |index| index.0),
                name.0.into(),
            )
        }),
    };

    let mad_node = |kind, entry: Option<Object<NodeEntry>>, first_minor: u32| {
        let name = format!("{kind}{ordinal}");
        let usual = CharDevice::new(name, INFINIBAND_MAJOR, first_minor + ordinal, UMAD_ABI);
        without_driver_id(kind, entry.map(|Object(entry)| node(entry, usual)))
    };
    let number = entry.port.map_or(number, |number| number.0);
    let queried = match entry.query_error {
        Some(Number(errno @ 1..=4095)) => Port::failing(number, Errno::from_raw(errno.into())),
        Some(Number(other @ 1..)) => {
            let cause = format!("{other} is no errno, which is at most 4095");
            return Err(InventoryError::new("query_error", cause));
        }
        _ => Port {
            subnet,
            netdev,
            ..Port::new(number).with_state(state, phys_state)
        },
    };
    Ok(Port {
        umad: mad_node("umad", entry.umad, 0)?,
        issm: mad_node("issm", entry.issm, FIRST_ISSM_MINOR)?,
        counters: counters(entry.counters, entry.optional_counters),
        ..queried
    })
}

/// An optional counter that has no value is 0, and comes last.
fn counters(
    values: Nullable<Table<Number<u64>>>,
    optional: Option<Table<Switch>>,
) -> Option<Vec<Counter>> {
    let counter = |(name, Number(value))| Counter {
        name,
        value,
        enabled: None,
    };
    let values = values.or(Some(Table(Vec::new())));
    let mut counters: Option<Vec<_>> =
        values.map(|table| table.0.into_iter().map(counter).collect());
    for (name, Switch(on)) in optional.into_iter().flat_map(|table| table.0) {
        let counters = counters.get_or_insert_default();
        match counters.iter_mut().find(|counter| counter.name == name) {
            Some(counter) => counter.enabled = Some(on),
            None => counters.push(Counter {
                name,
                value: 0,
                enabled: Some(on),
            }),
        }
    }
    counters
}

fn node(entry: NodeEntry, usual: CharDevice) -> CharDevice {
    CharDevice {
        name: entry.name.map_or(usual.name, |name| name.0),
        major: entry.major.map_or(usual.major, |major| major.0),
        minor: entry.minor.map_or(usual.minor, |minor| minor.0),
        abi: entry.abi.map_or(usual.abi, |abi| abi.0),
        driver_id: entry
            .driver_id
            .or(usual.driver_id.map(Number))
            .map(|id| id.0),
    }
}

fn nullable_node(
    entry: Nullable<Object<NodeEntry>>,
    usual: Option<CharDevice>,
) -> Option<CharDevice> {
    match entry {
        Nullable::Usual => usual,
        Nullable::Given(entry) => Some(node(entry?.0, usual?)),
    }
}

fn without_driver_id(
    place: &str,
    node: Option<CharDevice>,
) -> Result<Option<CharDevice>, InventoryError> {
    if node.as_ref().is_some_and(|node| node.driver_id.is_some()) {
        return Err(InventoryError::new("driver_id", "only a uverbs node has one").within(place));
    }
    Ok(node)
}
