//! `GET` and `PORT_GET`.

use pinfork_nldev::{AttributeId as Id, Command};

use super::reply::ReplyWriter;
use crate::{Device, Errno, Port};

/// As `fill_dev_info`.
pub(super) fn describe(device: &Device, reply: &mut ReplyWriter<'_>) -> Result<(), Errno> {
    reply.put(Command::GET, |writer| {
        device.identify(writer);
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
            parent.write(writer, Id::PARENT_NAME);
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
    reply: &mut ReplyWriter<'_>,
) -> Result<(), Errno> {
    if let Some(errno) = port.query_error {
        return Err(errno);
    }
    reply.put(label, |writer| {
        device.identify(writer);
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
        port.write_netdev(writer);
    })
}
