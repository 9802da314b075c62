//! The header of a netlink message.

use crate::Command;

/// A netlink header without its length, which follows from the message.
#[doc(alias = "nlmsghdr")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    message_type: u16,
    flags: u16,
    sequence: u32,
    port: u32,
}

impl Header {
    /// Its size on the wire.
    #[doc(alias = "NLMSG_HDRLEN")]
    pub const LEN: usize = 16;

    /// The message type of an error, or of an acknowledgement when the error is 0.
    pub const NLMSG_ERROR: u16 = 2;
    /// The message type that ends a dump.
    pub const NLMSG_DONE: u16 = 3;

    /// The flag of every request.
    pub const NLM_F_REQUEST: u16 = 0x1;
    /// The flag of every part of a dump.
    pub const NLM_F_MULTI: u16 = 0x2;
    /// The flag that asks for an acknowledgement.
    pub const NLM_F_ACK: u16 = 0x4;
    /// The two flags that ask for a dump. For nldev, either one does.
    pub const NLM_F_DUMP: u16 = 0x300;

    /// A header from its fields, in their order on the wire.
    #[inline]
    pub const fn new(message_type: u16, flags: u16, sequence: u32, port: u32) -> Self {
        Self {
            message_type,
            flags,
            sequence,
            port,
        }
    }

    /// The header of a request, with `flags` besides [`NLM_F_REQUEST`](Self::NLM_F_REQUEST).
    #[inline]
    pub const fn request(command: Command, flags: u16, sequence: u32) -> Self {
        Self::new(
            command.message_type(),
            Self::NLM_F_REQUEST | flags,
            sequence,
            0,
        )
    }

    /// `nlmsg_type`.
    #[inline]
    pub const fn message_type(self) -> u16 {
        self.message_type
    }

    /// The command, if this is an nldev message.
    #[inline]
    pub const fn command(self) -> Option<Command> {
        Command::from_message_type(self.message_type)
    }

    /// `nlmsg_flags`.
    #[inline]
    pub const fn flags(self) -> u16 {
        self.flags
    }

    /// `nlmsg_seq`, which a reply repeats.
    #[inline]
    pub const fn sequence(self) -> u32 {
        self.sequence
    }

    /// `nlmsg_pid`: in a reply, the port of the socket that asked.
    #[inline]
    pub const fn port(self) -> u32 {
        self.port
    }

    /// The header, and the length that it claims for its message.
    #[inline]
    pub(crate) fn decode(bytes: &[u8; Self::LEN]) -> (Self, u32) {
        let half = |at: usize| u16::from_ne_bytes([bytes[at], bytes[at + 1]]);
        let word = |at: usize| {
            u32::from_ne_bytes([bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]])
        };
        (Self::new(half(4), half(6), word(8), word(12)), word(0))
    }

    /// The header with a length of 0.
    #[inline]
    pub(crate) fn encode(self) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        bytes[4..6].copy_from_slice(&self.message_type.to_ne_bytes());
        bytes[6..8].copy_from_slice(&self.flags.to_ne_bytes());
        bytes[8..12].copy_from_slice(&self.sequence.to_ne_bytes());
        bytes[12..].copy_from_slice(&self.port.to_ne_bytes());
        bytes
    }
}
