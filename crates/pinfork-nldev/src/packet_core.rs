//! Makes [`Message`] a payload for `netlink-packet-core`, and so for `netlink-sys` and `netlink-proto`.

use alloc::format;
use alloc::string::ToString;
use alloc::vec::Vec;

use netlink_packet_core::{
    DecodeError, EmitWriter, Emitable, EncodeError, NetlinkDeserializable, NetlinkHeader,
    NetlinkMessagePayload,
};

use crate::{Attributes, Command, Message, Writer};

impl NetlinkDeserializable for Message {
    fn deserialize(header: &NetlinkHeader, payload: &[u8]) -> Result<Self, DecodeError> {
        let message_type = header.message_type;
        let command = Command::from_message_type(message_type)
            .ok_or_else(|| format!("message type {message_type:#x} is not one of nldev's"))?;
        Ok(Self::from_parts(command, Attributes::new(payload)))
    }
}

impl Emitable for Message {
    fn emit_value(&self, out: &mut EmitWriter<'_>) -> Result<(), EncodeError> {
        let mut bytes = Vec::new();
        Writer::attributes(&mut bytes, |writer| self.encode(writer))
            .map_err(|error| EncodeError::too_large(error.to_string()))?;
        out.append(&bytes);
        Ok(())
    }
}

impl NetlinkMessagePayload for Message {
    fn message_type(&self) -> u16 {
        self.command().message_type()
    }
}
