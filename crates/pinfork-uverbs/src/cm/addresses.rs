//! The addresses and ports that a guest may use.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;

use ipnet::{IpNet, Ipv4Net, Ipv6Net};

/// Binding a lower port takes a capability, and it is the sandbox kernel's that Linux would check.
const FIRST_UNPRIVILEGED_PORT: u16 = 1024;

/// The port that asks for none in particular.
const ANY_PORT: u16 = 0;

/// The addresses and ports that a guest may use through `rdma_cm`. By default there are none.
///
/// RDMA connections bypass the host's IP filter, so this is what keeps a guest from the NVMe and
/// NFS targets on the fabric. A connection needs a local address and a peer, whichever end starts
/// it. What is not allowed gets `EACCES`.
///
/// ```
/// use pinfork_uverbs::Addresses;
///
/// let addresses = Addresses::none()
///     .with_local("10.1.0.7/32".parse()?, 7000..=7999)
///     .with_peers("10.1.0.0/16".parse()?, 7000..=7999);
/// # Ok::<(), std::boxed::Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Addresses {
    local: Vec<Rule>,
    peers: Vec<Rule>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Rule {
    network: IpNet,
    ports: RangeInclusive<u16>,
}

impl Rule {
    fn has_port(&self, port: u16) -> bool {
        self.ports.contains(&port) || port == ANY_PORT
    }

    fn covers(&self, address: SocketAddr) -> bool {
        self.network.contains(&meaning(address.ip())) && self.has_port(address.port())
    }
}

/// The address that packets for `ip` go to.
fn meaning(ip: IpAddr) -> IpAddr {
    match ip.to_canonical() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        other => other,
    }
}

impl Addresses {
    /// No address at all.
    pub fn none() -> Self {
        Self::default()
    }

    /// What an ordinary process of the host may use: every peer, and every local address with the
    /// ports from 1024 up.
    pub fn any() -> Self {
        let mut addresses = Self::none();
        for everywhere in [IpNet::V4(Ipv4Net::default()), Ipv6Net::default().into()] {
            addresses = addresses
                .with_local(everywhere, FIRST_UNPRIVILEGED_PORT..=u16::MAX)
                .with_peers(everywhere, ANY_PORT..=u16::MAX);
        }
        addresses
    }

    /// The guest may also bind and listen on these `ports` of the host's addresses in `network`.
    ///
    /// It may connect from those addresses on a port that the kernel chooses. A wildcard listener
    /// hears only what comes to them.
    #[must_use]
    pub fn with_local(mut self, network: IpNet, ports: RangeInclusive<u16>) -> Self {
        self.local.push(Rule { network, ports });
        self
    }

    /// The guest may also connect to these `ports` in `network`.
    ///
    /// It hears requests from any port there, and may join the multicast groups in it.
    #[must_use]
    pub fn with_peers(mut self, network: IpNet, ports: RangeInclusive<u16>) -> Self {
        self.peers.push(Rule { network, ports });
        self
    }

    /// Whether the guest may hold `address`, which may be the wildcard.
    pub(super) fn allows_binding(&self, address: SocketAddr) -> bool {
        if address.ip().is_unspecified() {
            return self.local.iter().any(|rule| rule.has_port(address.port()));
        }
        self.allows_local(address)
    }

    pub(super) fn allows_local(&self, address: SocketAddr) -> bool {
        self.local.iter().any(|rule| rule.covers(address))
    }

    pub(super) fn allows_peer(&self, address: SocketAddr) -> bool {
        self.peers.iter().any(|rule| rule.covers(address))
    }

    /// Whether some port of `ip` is an allowed peer.
    pub(super) fn knows_peer(&self, ip: IpAddr) -> bool {
        self.allows_peer(SocketAddr::new(ip, ANY_PORT))
    }
}
