//! What a receive tells the guest besides the bytes.

use super::address::{ADDRESS_LEN, Address};
use super::options::{NETLINK_PKTINFO, Options, SOL_NETLINK, SOL_SOCKET};

const MSG_CTRUNC: i32 = 0x8;
const MSG_TRUNC: i32 = 0x20;
const MSG_CMSG_CLOEXEC: i32 = 0x4000_0000;
pub(crate) const SCM_CREDENTIALS: i32 = 2;

/// `struct cmsghdr` begins with a `size_t`, and is aligned to one.
const WORD: usize = size_of::<usize>();
pub(crate) const CONTROL_HEADER_LEN: usize = WORD + 8;
/// Of `struct ucred`, the longest that we send.
const CREDENTIALS_LEN: usize = 12;

/// The outcome of [`Socket::receive`](crate::Socket::receive).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Received {
    copied: usize,
    full_len: usize,
    returns_full_len: bool,
    flags: i32,
    group: u32,
    packet_info: bool,
    credentials: bool,
}

impl Received {
    #[inline]
    pub(super) fn new(
        copied: usize,
        full_len: usize,
        flags: i32,
        group: u32,
        options: &Options,
    ) -> Self {
        Self {
            copied,
            full_len,
            returns_full_len: flags & MSG_TRUNC != 0,
            flags: flags & MSG_CMSG_CLOEXEC | if copied < full_len { MSG_TRUNC } else { 0 },
            group,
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
    pub(crate) const fn return_value(&self) -> usize {
        if self.returns_full_len {
            self.full_len
        } else {
            self.copied
        }
    }

    /// `msg_flags`. For `recvmsg`, read it after [`put_control`](Self::put_control).
    pub(crate) const fn flags(&self) -> i32 {
        self.flags
    }

    /// `msg_name`: the kernel's `sockaddr_nl`, with the group of a monitor event. Clients check it,
    /// and its length.
    pub(crate) fn source(&self) -> [u8; ADDRESS_LEN] {
        Address::source(self.group).encode()
    }

    /// Gives `put` each control message that is due and its offset, as far as there is `room`.
    /// `put` says whether it stored the message. Returns `msg_controllen`.
    #[doc(alias = "put_cmsg")]
    #[inline]
    pub(crate) fn put_control(
        &mut self,
        room: usize,
        mut put: impl FnMut(usize, &[u8]) -> bool,
    ) -> usize {
        // The credentials are all zeros: the kernel's process, user and group.
        let messages = [
            (
                self.packet_info,
                SOL_NETLINK,
                NETLINK_PKTINFO,
                self.group,
                4,
            ),
            (
                self.credentials,
                SOL_SOCKET,
                SCM_CREDENTIALS,
                0,
                CREDENTIALS_LEN,
            ),
        ];
        let mut used = 0;
        for (_, level, kind, first, payload_len) in messages.into_iter().filter(|each| each.0) {
            let (left, full_len) = (room - used, CONTROL_HEADER_LEN + payload_len);
            if left < full_len {
                self.flags |= MSG_CTRUNC;
            }
            let len = full_len.min(left);
            let mut message = [0; CONTROL_HEADER_LEN + CREDENTIALS_LEN];
            let fields = [level, kind, first.cast_signed()].map(i32::to_ne_bytes);
            message[..WORD].copy_from_slice(&len.to_ne_bytes());
            message[WORD..][..size_of_val(&fields)].copy_from_slice(fields.as_flattened());
            if len >= CONTROL_HEADER_LEN && put(used, &message[..len]) {
                used += full_len.next_multiple_of(WORD).min(left);
            }
        }
        used
    }
}
