//! `GET` and `PORT_GET`.

use pinfork_nldev::{AttributeId as Id, Command, Writer};

use super::Reply;
use crate::{Device, Errno, Port};

/// The two attributes with which every reply about a device begins.
pub(super) fn identify(writer: &mut Writer<'_>, device: &Device) {
    writer.u32(Id::DEV_INDEX, device.index);
    writer.string(Id::DEV_NAME, &device.name);
}

/// As `fill_dev_info`.
pub(super) fn describe(device: &Device, reply: &mut Reply<'_>) -> Result<(), Errno> {
    reply.put(Command::GET, |writer| {
        identify(writer, device);
        writer.u32(
            Id::PORT_INDEX,
            device.ports.last().map_or(0, |port| port.number),
        );
        writer.u64(Id::CAP_FLAGS, device.cap_flags);
        if !device.fw_version.is_empty() {
            writer.string(Id::FW_VERSION, &device.fw_version);
        }
        writer.u64(Id::NODE_GUID, device.node_guid);
        writer.u64(Id::SYS_IMAGE_GUID, device.sys_image_guid);
        writer.u8(Id::DEV_NODE_TYPE, device.node_type.number());
        writer.u8(Id::DEV_DIM, device.dim.into());
        if device.sub_type != 0 {
            writer.u8(Id::DEV_TYPE, device.sub_type);
        }
        if let Some(parent) = &device.parent {
            writer.string(Id::PARENT_NAME, parent);
        }
        writer.u8(Id::NAME_ASSIGN_TYPE, device.name_assign_type);
        if let Some(protocol) = device.protocol {
            writer.string(Id::DEV_PROTOCOL, protocol.name());
        }
    })
}

/// As `fill_port_info`.
pub(super) fn describe_port(
    label: Command,
    device: &Device,
    port: &Port,
    reply: &mut Reply<'_>,
) -> Result<(), Errno> {
    reply.put(label, |writer| {
        identify(writer, device);
        writer.u32(Id::PORT_INDEX, port.number);
        if let Some(subnet) = &port.subnet {
            writer.u64(Id::CAP_FLAGS, subnet.cap_flags);
            writer.u64(Id::SUBNET_PREFIX, subnet.prefix);
            writer.u32(Id::LID, subnet.lid);
            writer.u32(Id::SM_LID, subnet.sm_lid);
            writer.u8(Id::LMC, subnet.lmc);
        }
        writer.u8(Id::PORT_STATE, port.state.number());
        writer.u8(Id::PORT_PHYS_STATE, port.phys_state.number());
        if let Some((index, name)) = &port.netdev {
            writer.u32(Id::NDEV_INDEX, *index);
            writer.string(Id::NDEV_NAME, name);
        }
    })
}
