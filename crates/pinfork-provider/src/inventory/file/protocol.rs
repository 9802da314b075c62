//! The protocol of a device whose entry names none.

use super::format::PortEntry;
use super::scalars::{Number, Word};
use crate::inventory::drivers::Driver;
use crate::{NodeType, PhysState, PortState, Protocol};

/// `IB_PORT_TRAP_SUP`, `SL_MAP_SUP`, `SYS_IMAGE_GUID_SUP` and `CLIENT_REG_SUP`, which concern a subnet
/// manager. Ethernet drivers set several of the others.
const SUBNET_CAPABILITIES: u64 = 1 << 3 | 1 << 6 | 1 << 11 | 1 << 25;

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
        let may_be_either = driver == Driver::USUAL;
        let is_ethernet = name.starts_with("roce") || node_type == Some(NodeType::RNIC);
        let shows_subnet = |port: &PortEntry| {
            let hints = port.awaits_subnet() || port.has_intels_lids() && !is_ethernet;
            port.protocol.is_none() && (port.needs_subnet() || may_be_either && hints)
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
    /// `ibv_devinfo`, `ibstat` and sysfs show LIDs of 0 for most other ports, beside an LMC and
    /// capability bits that mean nothing.
    pub(super) fn needs_subnet(&self) -> bool {
        self.subnet_prefix.is_some()
            || (self.cap_flags.as_ref())
                .is_some_and(|flags| flags.bits.0 & SUBNET_CAPABILITIES != 0)
            || match self.lids() {
                [None, None] => self.cap_flags.is_some() || self.lmc.is_some_and(|lmc| lmc.0 != 0),
                lids => !self.has_intels_lids() && lids.into_iter().flatten().any(|lid| lid != 0),
            }
    }

    /// What irdma, i40iw and nes report for every port.
    fn has_intels_lids(&self) -> bool {
        self.lids() == [Some(1), Some(0)]
    }

    fn lids(&self) -> [Option<u32>; 2] {
        [self.lid, self.sm_lid].map(|lid| lid.map(|Number(lid)| lid))
    }

    /// Whether it is in a state in which an InfiniBand port has no LID yet, and mlx5 has no other.
    fn awaits_subnet(&self) -> bool {
        matches!(self.state, Some(Word(PortState::INIT | PortState::ARMED)))
            || matches!(self.phys_state, Some(Word(PhysState::POLLING)))
    }
}
