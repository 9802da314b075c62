//! `struct sockaddr_nl`.

use crate::Errno;

pub(crate) const ADDRESS_LEN: usize = 12;
pub(super) const AF_UNSPEC: u16 = 0;
pub(crate) const AF_NETLINK: u16 = 16;

/// The size of `struct sockaddr_storage`.
pub(crate) const MAX_ADDRESS_LEN: usize = 128;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Address {
    pub(super) port: u32,
    pub(super) groups: u32,
}

/// As `move_addr_to_kernel`, which comes before any check of netlink's.
#[inline]
pub(super) fn check_len(address: &[u8]) -> Result<(), Errno> {
    if address.len() > MAX_ADDRESS_LEN {
        return Err(Errno::EINVAL);
    }
    Ok(())
}

pub(super) fn family(address: &[u8]) -> Result<u16, Errno> {
    check_len(address)?;
    let family = address.first_chunk().ok_or(Errno::EINVAL)?;
    Ok(u16::from_ne_bytes(*family))
}

/// The bit of a multicast group in `nl_groups`. Group 0 is none.
pub(super) fn group_mask(group: u32) -> u32 {
    1u32.checked_shl(group.wrapping_sub(1)).unwrap_or(0)
}

impl Address {
    pub(super) const KERNEL: Self = Self { port: 0, groups: 0 };

    /// The sender of a datagram that went to this multicast group.
    pub(super) fn source(group: u32) -> Self {
        Self {
            port: 0,
            groups: group_mask(group),
        }
    }

    pub(super) fn decode(bytes: &[u8]) -> Result<Self, Errno> {
        match (family(bytes)?, bytes.as_chunks().0) {
            (AF_NETLINK, [_, port, groups, ..]) => Ok(Self {
                port: u32::from_ne_bytes(*port),
                groups: u32::from_ne_bytes(*groups),
            }),
            _ => Err(Errno::EINVAL),
        }
    }

    pub(super) fn encode(self) -> [u8; ADDRESS_LEN] {
        let mut bytes = [0; ADDRESS_LEN];
        bytes[..2].copy_from_slice(&AF_NETLINK.to_ne_bytes());
        bytes[4..8].copy_from_slice(&self.port.to_ne_bytes());
        bytes[8..].copy_from_slice(&self.groups.to_ne_bytes());
        bytes
    }

    /// Sending to another socket or to a group needs `CAP_NET_ADMIN`.
    pub(super) fn require_kernel(self) -> Result<(), Errno> {
        if self == Self::KERNEL {
            Ok(())
        } else {
            Err(Errno::EPERM)
        }
    }
}
