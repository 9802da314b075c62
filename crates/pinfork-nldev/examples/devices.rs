//! Lists the kernel's RDMA devices and says whether fork copies pinned pages.

use std::error::Error;

use netlink_packet_core::{Emitable, NetlinkMessage, NetlinkPayload};
use netlink_sys::Socket;
use pinfork_nldev::{AttributeId, Command, Header, Message, Messages, NETLINK_RDMA, Value};

/// Sends a request and collects the replies, up to its acknowledgement or the end of its dump.
fn ask(socket: &Socket, request: Message, flags: u16) -> Result<Vec<Message>, Box<dyn Error>> {
    let mut packet = NetlinkMessage::from(request);
    packet.header.flags = Header::NLM_F_REQUEST | Header::NLM_F_ACK | flags;
    let mut bytes = Vec::new();
    packet.emit(&mut bytes)?;
    socket.send(&bytes, 0)?;

    let mut replies = Vec::new();
    loop {
        let (datagram, _) = socket.recv_from_full()?;
        for message in Messages::new(&datagram) {
            match NetlinkMessage::deserialize(message.bytes())?.payload {
                NetlinkPayload::InnerMessage(reply) => replies.push(reply),
                NetlinkPayload::Error(error) if !error.is_ack() => return Err(error.into()),
                _ => return Ok(replies),
            }
        }
    }
}

pub(crate) fn main() -> Result<(), Box<dyn Error>> {
    let socket = Socket::new(NETLINK_RDMA.try_into()?)?;
    for system in ask(&socket, Message::new(Command::SYS_GET), 0)? {
        let answer = system.get(AttributeId::SYS_COPY_ON_FORK);
        println!(
            "copy-on-fork {}",
            answer.and_then(Value::as_u64).unwrap_or(0)
        );
    }
    for device in ask(&socket, Message::new(Command::GET), Header::NLM_F_DUMP)? {
        let name = device.get(AttributeId::DEV_NAME).and_then(Value::as_str);
        let guid = device.get(AttributeId::NODE_GUID).and_then(Value::as_u64);
        println!(
            "{} {:016x}",
            name.unwrap_or("?").escape_debug(),
            guid.unwrap_or(0)
        );
    }
    Ok(())
}
