//! The protocol of a device whose entry names none.

use super::format::PortEntry;
use super::scalars::{Number, Word};
use crate::inventory::drivers::Driver;
use crate::{NodeType, PhysState, PortState, Protocol};

/// What the other fields say counts for more than what the name suggests.
pub(super) fn implied(
    name: &str,
    node_type: Option<NodeType>,
    ports: &[PortEntry],
) -> Option<Protocol> {
    let driver = Driver::suggested_by(name);
    let infiniband = (driver.protocol)
        .filter(|protocol| protocol.has_subnet())
        .or(Some(Protocol::InfiniBand));
    if let Some(first) = ports.first() {
        if let Some(named) = first.protocol {
            return Some(named.0);
        }
        let shows_subnet = |port: &PortEntry| {
            port.protocol.is_none()
                && (port.needs_subnet() || driver == Driver::USUAL && port.awaits_subnet())
        };
        if first.has_subnet_fields() && ports.iter().any(shows_subnet) {
            return infiniband;
        }
    }
    match node_type {
        Some(NodeType::SWITCH | NodeType::ROUTER) => infiniband,
        Some(NodeType::RNIC) => Some(Protocol::Iwarp),
        Some(NodeType::USNIC | NodeType::USNIC_UDP) => Some(Protocol::Usnic),
        Some(NodeType::UNSPECIFIED) => None,
        _ => driver.protocol,
    }
}

impl PortEntry {
    fn has_subnet_fields(&self) -> bool {
        self.cap_flags.is_some()
            || self.subnet_prefix.is_some()
            || self.lid.is_some()
            || self.sm_lid.is_some()
            || self.lmc.is_some()
    }

    /// Whether it has values that only an InfiniBand port can have.
    ///
    /// `ibv_devinfo`, `ibstat` and sysfs show LIDs of 0 for every other port, beside an LMC and
    /// capability bits that mean nothing.
    pub(super) fn needs_subnet(&self) -> bool {
        let lids = [self.lid, self.sm_lid].map(|lid| lid.map(|Number(lid)| lid));
        self.subnet_prefix.is_some()
            || match lids {
                [None, None] => self.cap_flags.is_some() || self.lmc.is_some_and(|lmc| lmc.0 != 0),
                _ => lids.into_iter().flatten().any(|lid| lid != 0),
            }
    }

    /// Whether it is in a state in which an InfiniBand port has no LID yet, and mlx5 has no other.
    fn awaits_subnet(&self) -> bool {
        matches!(self.state, Some(Word(PortState::INIT | PortState::ARMED)))
            || matches!(self.phys_state, Some(Word(PhysState::POLLING)))
    }
}
