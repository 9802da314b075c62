//! The protocol of a device and of each of its ports, from what the file says and what it implies.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::format::{DeviceEntry, PortEntry};
use super::scalars::{Number, Scalar, Text, Word, by_name};
use super::shapes::Nullable;
use crate::inventory::drivers::Driver;
use crate::inventory::numbers::same_name;
use crate::{InventoryError, NodeType, PhysState, PortState, Protocol};

const TRAP_SUP: u64 = 1 << 3;
const SL_MAP_SUP: u64 = 1 << 6;
const SYS_IMAGE_GUID_SUP: u64 = 1 << 11;
const CM_SUP: u64 = 1 << 16;
const SNMP_TUNNEL_SUP: u64 = 1 << 17;
const REINIT_SUP: u64 = 1 << 18;
const DEVICE_MGMT_SUP: u64 = 1 << 19;
const VENDOR_CLASS_SUP: u64 = 1 << 20;
const BOOT_MGMT_SUP: u64 = 1 << 23;
const CLIENT_REG_SUP: u64 = 1 << 25;
const IP_BASED_GIDS: u64 = 1 << 26;

/// The capabilities of a port that concern a subnet manager.
const SUBNET_CAPABILITIES: u64 = TRAP_SUP | SL_MAP_SUP | SYS_IMAGE_GUID_SUP | CLIENT_REG_SUP;
/// Those that Ethernet drivers set.
const ETHERNET_CAPABILITIES: u64 = CM_SUP
    | SNMP_TUNNEL_SUP
    | REINIT_SUP
    | DEVICE_MGMT_SUP
    | VENDOR_CLASS_SUP
    | BOOT_MGMT_SUP
    | IP_BASED_GIDS;

/// The value of a `protocol` field. Only `rdma` prints a protocol: the other tools print a link
/// layer or a transport, each of which covers several.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ProtocolWord {
    Exactly(Protocol),
    /// InfiniBand or Omni-Path.
    InfiniBandLink,
    /// RoCE, iWARP or usNIC.
    EthernetLink,
    /// InfiniBand, Omni-Path or RoCE.
    InfiniBandTransport,
    /// None, as on EFA.
    Unspecified,
}

const OTHER_TOOLS_WORDS: [(&str, ProtocolWord); 10] = [
    ("InfiniBand", ProtocolWord::InfiniBandLink),
    ("Ethernet", ProtocolWord::EthernetLink),
    ("Unspecified", ProtocolWord::Unspecified),
    ("Unknown", ProtocolWord::Unspecified),
    ("InfiniBand (0)", ProtocolWord::InfiniBandTransport),
    ("iWARP (1)", ProtocolWord::Exactly(Protocol::Iwarp)),
    ("usNIC (2)", ProtocolWord::Exactly(Protocol::Usnic)),
    ("usNIC UDP", ProtocolWord::Exactly(Protocol::Usnic)),
    ("usNIC UDP (3)", ProtocolWord::Exactly(Protocol::Usnic)),
    ("unspecified (4)", ProtocolWord::Unspecified),
];

impl<'de> Deserialize<'de> for ProtocolWord {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Text(name) = Text::deserialize(deserializer)?;
        let mut words = OTHER_TOOLS_WORDS.into_iter();
        if let Some((_, word)) = words.find(|(known, _)| same_name(known, &name)) {
            return Ok(word);
        }
        by_name(&name, &Scalar::Text(name.clone()))
            .map(Self::Exactly)
            .map_err(Error::custom)
    }
}

impl Serialize for ProtocolWord {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Exactly(protocol) => serializer.serialize_str(protocol.name()),
            _ => Err(serde::ser::Error::custom("only a protocol is written")),
        }
    }
}

pub(super) struct Protocols {
    pub(super) of_device: Option<Protocol>,
    pub(super) of_ports: Vec<Option<Protocol>>,
    /// About the first port whose protocol had to be guessed in spite of something.
    pub(super) doubt: Option<InventoryError>,
}

/// Judges each port by itself, since a ConnectX-3 can have one of each kind. A port that shows
/// nothing is like the first that does.
pub(super) fn settle(device: &DeviceEntry, ports: &[PortEntry]) -> Protocols {
    let card = Card::of(device);
    let mut doubt = None;
    let mut shown = Vec::new();
    for (at, port) in ports.iter().enumerate() {
        let hints = card.hints(port);
        shown.push(hints.first().map(|hint| hint.protocol));
        if doubt.is_none() {
            doubt = disagreement(&hints)
                .map(|cause| InventoryError::new(format!("ports[{at}]"), cause));
        }
    }
    let first_shown = shown.iter().copied().flatten().next();
    let mut words = ports
        .iter()
        .map(|port| port.protocol)
        .chain([device.protocol.given()]);
    let otherwise = match first_shown {
        Some(protocol) => protocol,
        None if words.any(|word| word == Some(ProtocolWord::InfiniBandTransport)) => {
            let cause = "it is taken to be InfiniBand, though ibv_devinfo prints that transport for \
                         RoCE too. Give the port's link_layer instead";
            doubt = Some(InventoryError::new("protocol", cause));
            card.infiniband()
        }
        None => card.usual,
    };
    let of_ports: Vec<_> = shown
        .iter()
        .map(|shown| shown.unwrap_or(otherwise))
        .collect();
    let of_first_port = of_ports.first().copied().unwrap_or(otherwise);
    Protocols {
        of_device: card.declared.unwrap_or(of_first_port),
        of_ports,
        doubt,
    }
}

/// Something that speaks for a protocol.
struct Hint {
    protocol: Option<Protocol>,
    because: &'static str,
}

/// What to say if a weaker hint contradicts the strongest.
fn disagreement(hints: &[Hint]) -> Option<String> {
    let has_subnet = |hint: &Hint| hint.protocol.is_some_and(Protocol::has_subnet);
    let strongest = hints.first()?;
    let other = hints
        .iter()
        .find(|hint| has_subnet(hint) != has_subnet(strongest))?;
    Some(format!(
        "its protocol is taken to be {} because of {}, in spite of {}. Give the port a \"protocol\"",
        strongest.protocol.map_or("none", Protocol::name),
        strongest.because,
        other.because,
    ))
}

/// What a device's own fields say about all its ports.
struct Card {
    /// What the file says outright, which may be "none".
    declared: Option<Option<Protocol>>,
    by_node_type: Option<Option<Protocol>>,
    /// Absent for a driver whose ports can be InfiniBand or Ethernet.
    by_name: Option<Option<Protocol>>,
    /// The best guess, if nothing shows in any port.
    usual: Option<Protocol>,
}

impl Card {
    fn of(device: &DeviceEntry) -> Self {
        let name = &device.name.0;
        let driver = Driver::suggested_by(name);
        let by_node_type = device
            .node_type
            .and_then(|Word(node_type)| match node_type {
                NodeType::SWITCH | NodeType::ROUTER => Some(with_subnet(driver.protocol)),
                NodeType::RNIC => Some(Some(Protocol::Iwarp)),
                NodeType::USNIC | NodeType::USNIC_UDP => Some(Some(Protocol::Usnic)),
                NodeType::UNSPECIFIED => Some(None),
                _ => None,
            });
        let is_mlx5 = driver == Driver::USUAL && !name.starts_with("roce");
        let may_be_either = is_mlx5 || name.starts_with("mlx4");
        let mut card = Self {
            declared: None,
            by_node_type,
            by_name: (!may_be_either).then_some(driver.protocol),
            usual: by_node_type.unwrap_or(driver.protocol),
        };
        card.declared = match device.protocol {
            Nullable::Given(None) => Some(None),
            Nullable::Given(Some(word)) => card.meaning(word),
            Nullable::Usual => None,
        };
        card
    }

    fn infiniband(&self) -> Option<Protocol> {
        with_subnet(self.usual)
    }

    fn ethernet(&self) -> Option<Protocol> {
        let usual = self.usual.filter(|protocol| !protocol.has_subnet());
        usual.or(Some(Protocol::Roce))
    }

    /// `None` if `word` leaves the question open.
    fn meaning(&self, word: ProtocolWord) -> Option<Option<Protocol>> {
        match word {
            ProtocolWord::Exactly(protocol) => Some(Some(protocol)),
            ProtocolWord::InfiniBandLink => Some(self.infiniband()),
            ProtocolWord::EthernetLink => Some(self.ethernet()),
            ProtocolWord::Unspecified => Some(None),
            ProtocolWord::InfiniBandTransport => None,
        }
    }

    /// The strongest comes first.
    fn hints(&self, port: &PortEntry) -> Vec<Hint> {
        let mut hints = Vec::new();
        let mut add = |protocol: Option<Option<Protocol>>, because| {
            hints.extend(protocol.map(|protocol| Hint { protocol, because }));
        };
        let if_infiniband = |shows: bool| shows.then_some(self.infiniband());
        let if_ethernet = |shows: bool| shows.then_some(self.ethernet());

        let own = port.protocol.and_then(|word| self.meaning(word));
        if own.is_some() || self.declared.is_some() && port.needs_subnet() {
            add(own.or(self.declared), "what the file says");
            return hints;
        }
        // Linux reports the first port's protocol as the device's, so another's may still differ.
        add(self.declared, "the device's \"protocol\"");
        if self.declared.is_none() {
            add(
                if_infiniband(port.needs_subnet()),
                "values that only a subnet gives",
            );
            add(self.by_node_type, "the device's node_type");
            add(self.by_name, "the device's name");
        }
        add(
            if_ethernet(port.has_netdev(&["eth", "en"])),
            "an Ethernet interface's name",
        );
        if !port.needs_subnet() {
            add(
                if_ethernet(port.has_ethernet_capabilities()),
                "an Ethernet port's cap_flags",
            );
            add(
                if_ethernet(port.is_active_without_lid()),
                "its being active with no LID",
            );
        }
        // Other drivers show these on Ethernet.
        if self
            .declared
            .or(self.by_node_type)
            .or(self.by_name)
            .is_none()
        {
            add(
                if_infiniband(port.has_netdev(&["ib"])),
                "an IPoIB interface's name",
            );
            add(
                if_infiniband(port.awaits_subnet()),
                "a state that only InfiniBand has",
            );
            let is_intels = port.has_netdev(&["eth", "en"]) || port.has_ethernet_capabilities();
            add(
                if_infiniband(port.has_intels_lids() && !is_intels),
                "its LID",
            );
        }
        hints
    }
}

/// `protocol` if it has a subnet, and otherwise InfiniBand.
fn with_subnet(protocol: Option<Protocol>) -> Option<Protocol> {
    (protocol.filter(|protocol| protocol.has_subnet())).or(Some(Protocol::InfiniBand))
}

impl PortEntry {
    /// Whether it has values that only an InfiniBand port can have.
    ///
    /// `ibv_devinfo`, `ibstat` and sysfs show LIDs of 0 for most other ports, beside an LMC and
    /// capability bits that mean nothing.
    pub(super) fn needs_subnet(&self) -> bool {
        if self.subnet_prefix.is_some() || self.capabilities() & SUBNET_CAPABILITIES != 0 {
            return true;
        }
        match self.lids() {
            [None, None] => {
                let has_lmc = self.lmc.is_some_and(|lmc| lmc.0 != 0);
                has_lmc || self.capabilities() & !ETHERNET_CAPABILITIES != 0
            }
            lids => !self.has_intels_lids() && lids.into_iter().flatten().any(|lid| lid != 0),
        }
    }

    fn capabilities(&self) -> u64 {
        self.cap_flags.as_ref().map_or(0, |flags| flags.bits.0)
    }

    fn has_ethernet_capabilities(&self) -> bool {
        self.capabilities() != 0 && self.capabilities() & !ETHERNET_CAPABILITIES == 0
    }

    /// What irdma, i40iw and nes report for every port.
    fn has_intels_lids(&self) -> bool {
        self.lids() == [Some(1), Some(0)]
    }

    fn lids(&self) -> [Option<u32>; 2] {
        [self.lid, self.sm_lid].map(|lid| lid.map(|Number(lid)| lid))
    }

    /// A subnet manager gives a port its LID before it makes it active.
    fn is_active_without_lid(&self) -> bool {
        matches!(
            (self.state, self.lid),
            (Some(Word(PortState::ACTIVE)), Some(Number(0)))
        )
    }

    fn has_netdev(&self, prefixes: &[&str]) -> bool {
        let name = self.netdev_name.as_ref().map_or("", |name| &name.0);
        prefixes.iter().any(|prefix| name.starts_with(prefix))
    }

    /// Whether it is in a state in which an InfiniBand port has no LID yet, and mlx5 has no other.
    /// Soft-RoCE polls too, under any name, but `rdma` then prints no LID.
    fn awaits_subnet(&self) -> bool {
        match (self.state, self.phys_state) {
            (Some(Word(PortState::INIT | PortState::ARMED)), _) => true,
            (_, Some(Word(PhysState::TRAINING))) => true,
            (_, Some(Word(PhysState::POLLING))) => self.lids() != [None, None],
            _ => false,
        }
    }
}
