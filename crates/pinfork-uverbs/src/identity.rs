//! Which device is behind a node that was just opened.
//!
//! An open uverbs file cannot say: two devices may have the same GUID. But a device keeps its node
//! for life, and Linux does not give its index to the next one. So if the device that was listed has
//! the node after the `open`, it had it during the `open` too.

use pinfork_nldev::{AttributeId, Command, Header, Messages, Writer};
use pinfork_provider::{CharDevice, Errno};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

use crate::sys::errno;

/// Far more than the four attributes of the reply take.
const REPLY_BYTES: usize = 1024;

/// Fails with `ENODEV` unless the host says that its device `index` has `node`.
pub(crate) fn confirm(index: u32, node: &CharDevice) -> Result<(), Errno> {
    match number_of_uverbs(index) {
        Ok(Some(number)) if number == (node.major(), node.minor()) => Ok(()),
        Ok(_) => {
            tracing::debug!(index, node = ?node.name(), "the listed device has gone from its node");
            Err(Errno::ENODEV)
        }
        Err(errno) => {
            tracing::debug!(%errno, "cannot ask NETLINK_RDMA which device was opened");
            Err(errno)
        }
    }
}

/// The major and minor number of the device's uverbs node, or `None` if there is no such device.
fn number_of_uverbs(index: u32) -> Result<Option<(u32, u32)>, Errno> {
    let mut request = Vec::new();
    let header = Header::request(Command::GET_CHARDEV, 0, 0);
    let written = Writer::message(&mut request, header, |writer| {
        writer.u32(AttributeId::DEV_INDEX, index);
        writer.string(AttributeId::CHARDEV_TYPE, "uverbs");
    });
    written.or(Err(Errno::EMSGSIZE))?;

    let (family, flags) = (AddressFamily::NETLINK, SocketFlags::CLOEXEC);
    let socket = net::socket_with(family, SocketType::RAW, flags, Some(netlink::RDMA));
    let socket = socket.map_err(errno)?;
    let kernel = netlink::SocketAddrNetlink::new(0, 0);
    net::sendto(&socket, &request, SendFlags::empty(), &kernel).map_err(errno)?;
    let mut reply = [0; REPLY_BYTES];
    let receive = || net::recv(&socket, &mut reply, RecvFlags::empty());
    let (len, _) = rustix::io::retry_on_intr(receive).map_err(errno)?;

    let number = Messages::new(&reply[..len])
        .find(|message| message.header().command() == Some(Command::GET_CHARDEV))
        .and_then(|message| message.attributes().get(AttributeId::CHARDEV)?.as_u64());
    Ok(number.map(decode_device_number))
}

/// Linux's `huge_encode_dev` agrees with `dev_t` for every number that a kernel has.
fn decode_device_number(number: u64) -> (u32, u32) {
    (rustix::fs::major(number), rustix::fs::minor(number))
}
