//! From an inventory to the file's fields.

use alloc::collections::BTreeSet;
use alloc::vec::Vec;

use super::format::{DeviceEntry, File, NodeEntry, PortEntry, SystemEntry, VERSION};
use super::objects;
use super::protocol::ProtocolWord;
use super::scalars::{Bits, Guid, NetnsMode, Number, Switch, Text, Word};
use super::shapes::{List, Nullable, Object, Table};
use super::words::{Capabilities, SubType};
use crate::{CharDevice, Device, Inventory, Port, Protocol};

pub(super) fn file(inventory: &Inventory) -> File {
    let system = inventory.system();
    File {
        version: VERSION,
        system: Some(Object(SystemEntry {
            netns_mode: Some(NetnsMode(Switch(system.shared_netns))),
            privileged_qkey_mode: Some(Switch(system.privileged_qkey)),
            monitor_mode: Some(Switch(system.monitor_mode)),
        })),
        rdma_cm: Nullable::Given(system.rdma_cm.as_ref().map(node)),
        devices: List(inventory.devices().iter().map(device).collect()),
    }
}

fn device(device: &Device) -> DeviceEntry {
    let uverbs = device.uverbs.as_ref().map(|uverbs| {
        let driver_id = Nullable::Given(uverbs.driver_id.map(Number));
        Object(NodeEntry {
            driver_id,
            ..node(uverbs).0
        })
    });
    DeviceEntry {
        index: Some(Number(device.index)),
        name: Text(device.name.for_file()),
        cap_flags: Some(Capabilities::new(device.cap_flags)),
        fw_version: (!device.fw_version.is_empty()).then(|| Text(device.fw_version.clone())),
        node_guid: Some(Guid(Bits(device.node_guid))),
        sys_image_guid: Some(Guid(Bits(device.sys_image_guid))),
        node_type: Some(Word(device.node_type)),
        dim: Some(Switch(device.dim)),
        sub_type: (device.sub_type != 0).then_some(SubType(device.sub_type)),
        parent: device.parent.as_ref().map(|name| Text(name.for_file())),
        name_assign_type: Some(Number(device.name_assign_type)),
        protocol: Nullable::Given(device.protocol.map(ProtocolWord::Exactly)),
        uverbs: Nullable::Given(uverbs),
        ports: Some(List(
            device.ports.iter().map(|each| port(device, each)).collect(),
        )),
        resource_counts: Some(objects::write_counts(device)),
        kernel_objects: Some(objects::write_objects(device)),
    }
}

fn port(device: &Device, port: &Port) -> PortEntry {
    let subnet = port.subnet.as_ref();
    let protocol = match (device.protocol.is_some_and(Protocol::has_subnet), subnet) {
        (true, None) if port.query_error.is_none() => Some(Protocol::Roce),
        (false, Some(_)) => Some(Protocol::InfiniBand),
        _ => None,
    };
    // A driver can give two counters one name, and an object cannot. The first is kept.
    let mut names = BTreeSet::new();
    let counters = port.counters.iter().flatten();
    let counters: Vec<_> = counters.filter(|each| names.insert(&each.name)).collect();
    let values = counters
        .iter()
        .map(|each| (each.name.clone(), Number(each.value)));
    let values = port.counters.is_some().then(|| Table(values.collect()));
    let optional: Vec<_> = (counters.iter())
        .filter_map(|each| Some((each.name.clone(), Switch(each.enabled?))))
        .collect();
    PortEntry {
        port: Some(Number(port.number)),
        query_error: (port.query_error).and_then(|errno| errno.raw().try_into().ok().map(Number)),
        protocol: protocol.map(ProtocolWord::Exactly),
        cap_flags: subnet.map(|subnet| Capabilities::new(subnet.cap_flags)),
        subnet_prefix: subnet.map(|subnet| Guid(Bits(subnet.prefix))),
        lid: subnet.map(|subnet| Number(subnet.lid)),
        sm_lid: subnet.map(|subnet| Number(subnet.sm_lid)),
        lmc: subnet.map(|subnet| Number(subnet.lmc)),
        state: Some(Word(port.state)),
        phys_state: Some(Word(port.phys_state)),
        netdev_index: port.netdev_index().map(Number),
        netdev_name: port.netdev.as_ref().map(|(_, name)| Text(name.for_file())),
        umad: port.umad.as_ref().map(node),
        issm: port.issm.as_ref().map(node),
        counters: Nullable::Given(values),
        optional_counters: (!optional.is_empty()).then_some(Table(optional)),
    }
}

fn node(node: &CharDevice) -> Object<NodeEntry> {
    Object(NodeEntry {
        driver_id: Nullable::Usual,
        abi: Some(Number(node.abi)),
        name: Some(Text(node.name.clone())),
        major: Some(Number(node.major)),
        minor: Some(Number(node.minor)),
    })
}
