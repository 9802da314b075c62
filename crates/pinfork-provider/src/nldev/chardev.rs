//! `GET_CHARDEV`, by which libibverbs and librdmacm find their device nodes.

use pinfork_nldev::{AttributeId as Id, Command};

use super::reply::ReplyWriter;
use super::request::{CharDeviceKind, Request};
use crate::{CharDevice, Device, Errno, Inventory, Port};

pub(super) fn answer(
    request: &Request,
    inventory: &Inventory,
    reply: &mut ReplyWriter<'_>,
) -> Result<(), Errno> {
    let kind = request.char_device.ok_or(Errno::EINVAL)?;
    let node = if request.device.is_some() || request.port.is_some() {
        let device = request.device(inventory)?;
        of_device(kind, device, request.port(device)?)?
    } else if let CharDeviceKind::RdmaCm = kind {
        inventory.system().rdma_cm.as_ref()
    } else {
        None
    };
    let node = node.ok_or(Errno::EOPNOTSUPP)?;
    reply.put(Command::GET_CHARDEV, |writer| {
        if let (CharDeviceKind::Uverbs, Some(driver_id)) = (kind, node.driver_id) {
            writer.u32(Id::UVERBS_DRIVER_ID, driver_id);
        }
        writer.u64(Id::CHARDEV, node.encode_number());
        writer.u64(Id::CHARDEV_ABI, node.abi);
        writer.string(Id::CHARDEV_NAME, &node.name);
    })
}

/// A driver that does not serve the device at all says so before it looks at the port.
fn of_device<'a>(
    kind: CharDeviceKind,
    device: &'a Device,
    port: Option<&'a Port>,
) -> Result<Option<&'a CharDevice>, Errno> {
    let node_of: fn(&Port) -> Option<&CharDevice> = match kind {
        CharDeviceKind::Uverbs if device.uverbs.is_some() && port.is_some() => {
            return Err(Errno::EINVAL);
        }
        CharDeviceKind::Uverbs => return Ok(device.uverbs.as_ref()),
        CharDeviceKind::Umad => |port| port.umad.as_ref(),
        CharDeviceKind::Issm => |port| port.issm.as_ref(),
        CharDeviceKind::RdmaCm | CharDeviceKind::Unknown => return Ok(None),
    };
    match port {
        Some(port) => Ok(node_of(port)),
        None if device.ports.iter().any(|port| node_of(port).is_some()) => Err(Errno::EINVAL),
        None => Ok(None),
    }
}
