//! Keeping each id on the guest's devices and addresses.
//!
//! An id gets its device when it binds or resolves. The proxy first finds out which one that would
//! be, so that nothing is sent through a hidden device, and afterwards checks what it really got.
//! To the guest, an address on a hidden device is one on an interface that has no RDMA.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use pinfork_provider::{Errno, Protocol};
use zerocopy::FromZeros;

use super::abi::{self, command, port_space, qp_type};
use super::host::HostId;
use super::state::Channel;
use crate::Limit;

/// Each failed resolution leaves an event in the host's kernel, and lets the id try again.
/// librdmacm reads each before it starts the next.
const MAX_UNREAD_RESOLUTIONS: u8 = 4;

/// The wildcard address of `address`'s family, with no port.
pub(super) fn wildcard_like(address: SocketAddr) -> SocketAddr {
    match address {
        SocketAddr::V4(_) => (Ipv4Addr::UNSPECIFIED, 0).into(),
        SocketAddr::V6(_) => (Ipv6Addr::UNSPECIFIED, 0).into(),
    }
}

/// Whether Linux would take `address` for this host, on no device in particular.
#[doc(alias = "cma_any_addr")]
fn names_no_device(address: SocketAddr) -> bool {
    address.ip().is_unspecified() || address.ip().is_loopback()
}

fn with_port(mut address: SocketAddr, port: u16) -> SocketAddr {
    address.set_port(port);
    address
}

fn denied(what: &str, address: SocketAddr) -> Errno {
    tracing::debug!(%address, "refused a guest's {what}: the address is not among those allowed");
    Errno::EACCES
}

impl Channel<'_> {
    pub(super) fn bind(&mut self, key: usize, address: SocketAddr) -> Result<(), Errno> {
        let on_host = self.on_host(key)?;
        if self.state.ids[key].bound.is_some() {
            return Err(Errno::EINVAL);
        }
        if !self.shared.addresses.allows_binding(address) {
            return Err(denied("bind", address));
        }
        if !names_no_device(address) && !self.is_on_visible_device(address)? {
            return Err(Errno::ENODEV);
        }
        self.host.bind(on_host, address)?;
        self.state.ids[key].bound = Some(address);
        self.locate(key).map(drop)
    }

    pub(super) fn listen(&mut self, key: usize, backlog: u32) -> Result<(), Errno> {
        // Linux refuses it too, but only after it has filled the backlog up again.
        if self.state.ids[key].backlog.is_some() {
            return Err(Errno::EINVAL);
        }
        if self.state.ids[key].bound.is_none() {
            self.bind(key, (Ipv4Addr::UNSPECIFIED, 0).into())?;
        }
        // The kernel may have chosen the port.
        let address = self.locate(key)?.local.parse()?;
        if !self.shared.addresses.allows_binding(address) {
            return Err(denied("listen", address));
        }
        let backlog = match backlog {
            1..abi::MAX_BACKLOG => backlog,
            _ => abi::MAX_BACKLOG,
        };
        let charge = self.shared.budget.charge(Limit::Backlog, backlog.into())?;
        let id = self.on_host(key)?.0;
        self.host
            .send(command::LISTEN, abi::Listen { id, backlog })?;
        self.state.ids[key].backlog = Some(charge);
        Ok(())
    }

    #[doc(alias = "rdma_resolve_addr")]
    pub(super) fn resolve(
        &mut self,
        key: usize,
        source: Option<SocketAddr>,
        peer: SocketAddr,
        timeout_ms: u32,
    ) -> Result<(), Errno> {
        // As on Linux, an id that is bound already keeps its address.
        let source = self.state.ids[key].bound.or(source);
        let mut source = source.unwrap_or(wildcard_like(peer));
        if self.state.ids[key].backlog.is_some() || source.is_ipv4() != peer.is_ipv4() {
            return Err(Errno::EINVAL);
        }
        if !self.shared.addresses.allows_peer(peer) {
            return Err(denied("connection", peer));
        }
        // An earlier resolution may have ended on a hidden device, with its event still unread.
        self.locate(key)?;
        self.check_unread_resolutions(key)?;

        if names_no_device(source) && !names_no_device(peer) {
            let routed = with_port(self.host.source_for(peer)?, source.port());
            if !self.shared.addresses.allows_local(routed) {
                return Err(denied("source", routed));
            }
            if !self.is_on_visible_device(routed)? {
                self.state.ids[key].unread_resolutions += 1;
                self.fail_resolution(key);
                return Ok(());
            }
            // Bound to that, it sends ARP through no other interface, whatever the routes become.
            if source.ip().is_unspecified() {
                source = routed;
            }
        }
        if self.state.ids[key].bound.is_none() {
            self.bind(key, source)?;
        }

        let body = abi::ResolveIp {
            source: FromZeros::new_zeroed(),
            peer: peer.into(),
            id: self.on_host(key)?.0,
            timeout_ms,
        };
        self.host.send(command::RESOLVE_IP, body)?;
        self.state.ids[key].unread_resolutions += 1;
        // A loopback address has just taken the first active device. If that is hidden, the guest
        // learns of the failure from an event.
        let _ = self.locate(key);
        Ok(())
    }

    pub(super) fn check_unread_resolutions(&self, key: usize) -> Result<(), Errno> {
        if self.state.ids[key].unread_resolutions >= MAX_UNREAD_RESOLUTIONS {
            return Err(Errno::ENOBUFS);
        }
        Ok(())
    }

    pub(super) fn check_group(&self, group: SocketAddr) -> Result<(), Errno> {
        if !self.shared.addresses.knows_peer(group.ip()) {
            return Err(denied("join", group));
        }
        Ok(())
    }

    /// The host's id for a command that needs a device.
    ///
    /// One that has none is refused here, since a resolution could give it any device before the
    /// host sees the command.
    #[doc(alias = "ucma_get_ctx_dev")]
    pub(super) fn on_device(&mut self, key: usize) -> Result<HostId, Errno> {
        if !self.state.ids[key].is_on_visible_device && !self.locate(key)?.has_device() {
            return Err(Errno::EINVAL);
        }
        self.on_host(key)
    }

    /// Asks where an id is. If the guest may not be there, the host's id is destroyed, and all that
    /// is left for the guest to do is to destroy its own.
    pub(super) fn locate(&mut self, key: usize) -> Result<abi::Route, Errno> {
        let on_host = self.on_host(key)?;
        let route = self.host.route(on_host);
        let id = &self.state.ids[key];
        if id.is_on_visible_device {
            return route;
        }
        // The question fails if a device was found and has been removed since.
        if let Ok(route) = route {
            if !route.has_device() {
                return Ok(route);
            }
            let port = id.bound.map_or(0, |bound| bound.port());
            let is_allowed = |local| self.shared.addresses.allows_binding(with_port(local, port));
            if self.is_visible(&route) && route.local.parse().is_ok_and(is_allowed) {
                self.state.ids[key].is_on_visible_device = true;
                return Ok(route);
            }
        }
        self.host.destroy(on_host)?;
        self.state.ids[key].on_host = None;
        if self.state.ids[key].unread_resolutions > 0 {
            self.fail_resolution(key);
        }
        Err(Errno::ENODEV)
    }

    /// The local address of the request that made the host's id `request`, if the guest may hear it.
    pub(super) fn judge_request(&self, request: HostId) -> Option<SocketAddr> {
        let route = self.host.route(request).ok()?;
        let local = route.local.parse().ok()?;
        let peer = route.peer.parse().ok()?;
        let addresses = &self.shared.addresses;
        let is_allowed = addresses.allows_local(local) && addresses.knows_peer(peer.ip());
        (is_allowed && self.is_visible(&route)).then_some(local)
    }

    /// Whether binding the local `address` would give a visible device. It tries with a spare id.
    fn is_on_visible_device(&self, address: SocketAddr) -> Result<bool, Errno> {
        let spare = self.host.create(0, port_space::TCP, qp_type::RC)?;
        let bound = self.host.bind(spare, with_port(address, 0));
        let route = bound.and_then(|()| self.host.route(spare));
        self.host.destroy(spare)?;
        match route {
            Ok(route) => Ok(self.is_visible(&route)),
            Err(Errno::ENODEV) => Ok(false),
            Err(other) => Err(other),
        }
    }

    fn is_visible(&self, route: &abi::Route) -> bool {
        let inventory = (self.shared.visible)();
        let guid = u64::from_be_bytes(route.node_guid);
        let mut devices = inventory.devices().iter();
        let found = devices.find(|device| {
            // Where only sysfs lists the devices, their indices are not the host's.
            let has_index = if inventory.is_listed() {
                device.index() == route.device_index
            } else {
                guid != 0
            };
            has_index && device.node_guid() == guid
        });
        // On iWARP the kernel connects the queue pair whose number it is given, whoever owns it.
        route.has_device() && found.is_some_and(|device| device.protocol() != Some(Protocol::Iwarp))
    }
}
