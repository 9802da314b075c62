//! A socket's options, and those of level `SOL_NETLINK`.

use core::time::Duration;

use super::Socket;
use super::address::group_mask;
use super::sol_socket::{self, Kept};
use crate::Errno;

pub(crate) const SOL_SOCKET: i32 = 1;
pub(super) const SOL_NETLINK: i32 = 270;

const NETLINK_ADD_MEMBERSHIP: i32 = 1;
const NETLINK_DROP_MEMBERSHIP: i32 = 2;
pub(super) const NETLINK_PKTINFO: i32 = 3;
const NETLINK_BROADCAST_ERROR: i32 = 4;
const NETLINK_NO_ENOBUFS: i32 = 5;
const NETLINK_LISTEN_ALL_NSID: i32 = 8;
const NETLINK_LIST_MEMBERSHIPS: i32 = 9;
pub(super) const NETLINK_CAP_ACK: i32 = 10;
pub(super) const NETLINK_EXT_ACK: i32 = 11;
const NETLINK_GET_STRICT_CHK: i32 = 12;

/// Linux's default for `net.core.rmem_default`, `rmem_max` and their twins for sending.
pub(super) const DEFAULT_BUFFER: u32 = 212_992;
/// Linux doubles the size that a process asks for.
pub(super) const MAX_BUFFER: u32 = 2 * DEFAULT_BUFFER;

/// No option's value is longer.
pub(crate) const MAX_OPTION_LEN: usize = 64;

pub(crate) fn check_option_level(level: i32) -> Result<(), Errno> {
    match level {
        SOL_SOCKET | SOL_NETLINK => Ok(()),
        _ => Err(Errno::ENOPROTOOPT),
    }
}

/// How many of the `len` bytes that a guest gives `setsockopt` Linux reads.
pub(crate) fn option_bytes_read(level: i32, name: i32, len: usize) -> usize {
    match level {
        SOL_SOCKET => sol_socket::bytes_read(name, len),
        SOL_NETLINK if len >= size_of::<i32>() => size_of::<i32>(),
        _ => 0,
    }
}

#[derive(Debug)]
pub(super) struct Options {
    pub(super) socket_type: i32,
    /// The `SOL_NETLINK` switches, each at the bit of its option's number.
    netlink: u16,
    /// The multicast groups joined, once the guest has named any.
    pub(super) groups: Option<u32>,
    pub(super) send_buffer: u32,
    pub(super) receive_timeout: Option<Duration>,
    pub(super) kept: Kept,
}

impl Options {
    pub(super) fn new(socket_type: i32) -> Self {
        Self {
            socket_type,
            netlink: 0,
            groups: None,
            send_buffer: DEFAULT_BUFFER,
            receive_timeout: None,
            kept: Kept::new(),
        }
    }

    #[inline]
    pub(super) fn is_on(&self, netlink_switch: i32) -> bool {
        self.netlink >> netlink_switch & 1 != 0
    }
}

fn is_switch(name: i32) -> bool {
    matches!(
        name,
        NETLINK_PKTINFO
            | NETLINK_BROADCAST_ERROR
            | NETLINK_NO_ENOBUFS
            | NETLINK_LISTEN_ALL_NSID
            | NETLINK_CAP_ACK
            | NETLINK_EXT_ACK
            | NETLINK_GET_STRICT_CHK
    )
}

impl Socket {
    /// `setsockopt`. Options read at most 16 bytes, so longer values may be cut to 17.
    pub(crate) fn set_option(&mut self, level: i32, name: i32, value: &[u8]) -> Result<(), Errno> {
        self.deliver_events();
        match level {
            SOL_SOCKET => self.set_socket_option(name, value),
            SOL_NETLINK => self.set_netlink_option(name, value),
            _ => Err(Errno::ENOPROTOOPT),
        }
    }

    /// `getsockopt`. It fills the start of `value` and returns `optlen`.
    ///
    /// `NETLINK_LIST_MEMBERSHIPS` returns the length that it needs, which may exceed `value`.
    pub(crate) fn get_option(
        &mut self,
        level: i32,
        name: i32,
        value: &mut [u8],
    ) -> Result<usize, Errno> {
        self.deliver_events();
        match level {
            SOL_SOCKET => self.get_socket_option(name, value),
            SOL_NETLINK => self.get_netlink_option(name, value),
            _ => Err(Errno::ENOPROTOOPT),
        }
    }

    fn set_netlink_option(&mut self, name: i32, value: &[u8]) -> Result<(), Errno> {
        // Linux takes a value that is too short for 0.
        let value = value.first_chunk().copied().map_or(0, u32::from_ne_bytes);
        match name {
            NETLINK_ADD_MEMBERSHIP | NETLINK_DROP_MEMBERSHIP => {
                let groups = self.options.groups.get_or_insert(0);
                let group = group_mask(value);
                if group == 0 {
                    return Err(Errno::EINVAL);
                }
                *groups &= !group;
                if name == NETLINK_ADD_MEMBERSHIP {
                    *groups |= group;
                }
                self.update_membership()?;
            }
            NETLINK_LISTEN_ALL_NSID => return Err(Errno::EPERM),
            _ if is_switch(name) => {
                let on = value != 0;
                self.options.netlink &= !(1 << name);
                self.options.netlink |= u16::from(on) << name;
                if name == NETLINK_NO_ENOBUFS {
                    self.queue.hides_overruns = on;
                    self.queue.congested &= !on;
                }
            }
            _ => return Err(Errno::ENOPROTOOPT),
        }
        Ok(())
    }

    fn get_netlink_option(&self, name: i32, value: &mut [u8]) -> Result<usize, Errno> {
        let word = value.first_chunk_mut();
        if name == NETLINK_LIST_MEMBERSHIPS {
            let Some(groups) = self.options.groups else {
                return Ok(0);
            };
            if let Some(word) = word {
                *word = groups.to_ne_bytes();
            }
        } else if is_switch(name) {
            *word.ok_or(Errno::EINVAL)? = u32::from(self.options.is_on(name)).to_ne_bytes();
        } else {
            return Err(Errno::ENOPROTOOPT);
        }
        Ok(size_of::<u32>())
    }
}
