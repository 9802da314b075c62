//! The mock host's devices and routes, and what its guest is allowed.
//!
//! | Network | Local addresses | Device |
//! |---|---|---|
//! | 192.0.2.0/24 | .1, and .2, which is denied | Visible. Peers from .128 up are denied |
//! | 198.51.100.0/24 | .1 | Hidden, and the first, so loopback takes it |
//! | 203.0.113.0/24 | .1 | None |
//!
//! Both devices have the GUID 0, as virtual functions do. Only ports 7000 to 7999 are allowed.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use pinfork_provider::{Device, Errno, Inventory};
use pinfork_uverbs::Addresses;

pub const HIDDEN: u32 = 0;
pub const VISIBLE: u32 = 1;

const PORTS: std::ops::RangeInclusive<u16> = 7000..=7999;

pub fn inventory() -> Inventory {
    Inventory::new([Device::new(VISIBLE, "visible").with_guids(0, 0)]).unwrap()
}

pub fn addresses() -> Addresses {
    let mut addresses = Addresses::none();
    for local in ["192.0.2.1/32", "198.51.100.1/32", "203.0.113.1/32"] {
        addresses = addresses.with_local(local.parse().unwrap(), PORTS);
    }
    let networks = ["192.0.2.0/25", "198.51.100.0/24", "203.0.113.0/24"];
    for peers in networks.into_iter().chain(["127.0.0.0/8", "239.0.0.0/24"]) {
        addresses = addresses.with_peers(peers.parse().unwrap(), PORTS);
    }
    addresses
}

fn octets(ip: IpAddr) -> Option<[u8; 4]> {
    match ip.to_canonical() {
        IpAddr::V4(ip) => Some(ip.octets()),
        IpAddr::V6(_) => None,
    }
}

fn is_allowed_port(port: u16) -> bool {
    port == 0 || PORTS.contains(&port)
}

/// What [`addresses`] means, said again without the proxy's code.
pub(crate) fn is_allowed_local(address: SocketAddr) -> bool {
    let ip = octets(address.ip());
    let is_own = matches!(
        ip,
        Some([192, 0, 2, 1] | [198, 51, 100, 1] | [203, 0, 113, 1])
    );
    (is_own || address.ip().is_unspecified()) && is_allowed_port(address.port())
}

pub(crate) fn is_allowed_peer(address: SocketAddr) -> bool {
    let is_known = matches!(
        octets(address.ip()),
        Some([192, 0, 2, 0..128] | [198, 51, 100, _] | [203, 0, 113, _] | [239, 0, 0, _])
            | Some([127, ..] | [0, 0, 0, 0])
    );
    is_known && is_allowed_port(address.port())
}

pub(crate) fn names_no_device(ip: IpAddr) -> bool {
    ip.is_unspecified() || ip.is_loopback()
}

/// The device that has the local address `ip`.
pub(crate) fn device_of(ip: IpAddr) -> Result<u32, Errno> {
    match octets(ip).filter(|_| ip.is_ipv4()) {
        Some([192, 0, 2, 1 | 2]) => Ok(VISIBLE),
        Some([198, 51, 100, 1]) => Ok(HIDDEN),
        Some([203, 0, 113, 1]) => Err(Errno::ENODEV),
        _ => Err(Errno::EADDRNOTAVAIL),
    }
}

pub(crate) fn source_for(peer: IpAddr) -> Result<IpAddr, Errno> {
    match octets(peer).filter(|_| peer.is_ipv4()) {
        Some([192, 0, 2, _] | [239, ..]) => Ok(Ipv4Addr::new(192, 0, 2, 1).into()),
        Some([198, 51, 100, _]) => Ok(Ipv4Addr::new(198, 51, 100, 1).into()),
        Some([203, 0, 113, _]) => Ok(Ipv4Addr::new(203, 0, 113, 1).into()),
        _ => Err(ENETUNREACH),
    }
}

pub const ENETUNREACH: Errno = Errno::from_raw(101);
