//! What a receive tells the guest besides the bytes.

use super::address::{ADDRESS_LEN, Address};
use super::options::{NETLINK_PKTINFO, Options, SOL_NETLINK, SOL_SOCKET};

const MSG_CTRUNC: i32 = 0x8;
const MSG_TRUNC: i32 = 0x20;
const MSG_CMSG_CLOEXEC: i32 = 0x4000_0000;
const SCM_CREDENTIALS: i32 = 2;

/// `struct cmsghdr` begins with a `size_t`, and is aligned to one.
const WORD: usize = size_of::<usize>();
const CONTROL_HEADER_LEN: usize = WORD + 8;

/// The outcome of [`Socket::receive`](crate::Socket::receive).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Received {
    copied: usize,
    full_len: usize,
    returns_full_len: bool,
    flags: i32,
    packet_info: bool,
    credentials: bool,
}

impl Received {
    #[inline]
    pub(super) fn new(copied: usize, full_len: usize, flags: i32, options: &Options) -> Self {
        Self {
            copied,
            full_len,
            returns_full_len: flags & MSG_TRUNC != 0,
            flags: flags & MSG_CMSG_CLOEXEC | if copied < full_len { MSG_TRUNC } else { 0 },
            packet_info: options.is_on(NETLINK_PKTINFO),
            credentials: options.passes_credentials(),
        }
    }

    /// How many bytes of the buffer were filled.
    pub const fn copied(&self) -> usize {
        self.copied
    }

    /// The length of the whole datagram.
    pub const fn full_len(&self) -> usize {
        self.full_len
    }

    /// What the system call returns: the full length if the guest passed `MSG_TRUNC`, and
    /// otherwise what was copied.
    pub const fn return_value(&self) -> usize {
        if self.returns_full_len {
            self.full_len
        } else {
            self.copied
        }
    }

    /// `msg_flags`. For `recvmsg`, read it after [`write_control`](Self::write_control).
    pub const fn flags(&self) -> i32 {
        self.flags
    }

    /// `msg_name`: the kernel's `sockaddr_nl`. Clients check it, and its length.
    pub fn source(&self) -> [u8; ADDRESS_LEN] {
        Address::KERNEL.encode()
    }

    /// Whether a `NETLINK_PKTINFO` control message is due.
    pub const fn has_packet_info(&self) -> bool {
        self.packet_info
    }

    /// Whether an `SCM_CREDENTIALS` control message is due.
    pub const fn has_credentials(&self) -> bool {
        self.credentials
    }

    /// Writes the control messages that are due, for a guest of our own word size, and returns
    /// `msg_controllen`. If they are cut short, [`flags`](Self::flags) gains `MSG_CTRUNC`.
    pub fn write_control(&mut self, control: &mut [u8]) -> usize {
        // Both hold only zeros: no multicast group, and the kernel's process, user and group.
        let messages = [
            (self.packet_info, SOL_NETLINK, NETLINK_PKTINFO, 4),
            (self.credentials, SOL_SOCKET, SCM_CREDENTIALS, 12),
        ];
        let mut used = 0;
        for (_, level, kind, payload_len) in messages.into_iter().filter(|message| message.0) {
            let room = &mut control[used..];
            let full_len = CONTROL_HEADER_LEN + payload_len;
            if room.len() < full_len {
                self.flags |= MSG_CTRUNC;
            }
            if room.len() >= CONTROL_HEADER_LEN {
                let len = full_len.min(room.len());
                let space = full_len.next_multiple_of(WORD).min(room.len());
                room[..space].fill(0);
                room[..WORD].copy_from_slice(&len.to_ne_bytes());
                room[WORD..WORD + 4].copy_from_slice(&level.to_ne_bytes());
                room[WORD + 4..WORD + 8].copy_from_slice(&kind.to_ne_bytes());
                used += space;
            }
        }
        used
    }
}
