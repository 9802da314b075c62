//! A device's ports.

use alloc::string::String;
use alloc::vec::Vec;

use pinfork_nldev::{AttributeId as Id, Writer};

use super::name::Name;
use super::{CharDevice, PhysState, PortState};
use crate::Errno;

/// One port of a [`Device`](super::Device).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    pub(crate) number: u32,
    /// What a query of it fails with. Then it has no state, subnet or interface.
    pub(crate) query_error: Option<Errno>,
    pub(crate) state: PortState,
    pub(crate) phys_state: PhysState,
    pub(crate) subnet: Option<Subnet>,
    pub(crate) netdev: Option<(u32, Name)>,
    pub(crate) umad: Option<CharDevice>,
    pub(crate) issm: Option<CharDevice>,
    /// `None` if the driver has no hardware counters.
    pub(crate) counters: Option<Vec<Counter>>,
}

/// What only an InfiniBand or Omni-Path port has.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Subnet {
    pub(crate) cap_flags: u64,
    pub(crate) prefix: u64,
    pub(crate) lid: u32,
    pub(crate) sm_lid: u32,
    pub(crate) lmc: u8,
}

impl Default for Subnet {
    fn default() -> Self {
        Self {
            cap_flags: 0,
            prefix: 0xfe80 << 48,
            lid: 0,
            sm_lid: 0,
            lmc: 0,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Counter {
    pub(crate) name: String,
    pub(crate) value: u64,
    /// Whether it is on, if it can be switched.
    pub(crate) enabled: Option<bool>,
}

impl Port {
    /// An active port whose link is up. Numbers start at 1, but a switch has only port 0.
    pub fn new(number: u32) -> Self {
        Self {
            number,
            query_error: None,
            state: PortState::ACTIVE,
            phys_state: PhysState::LINK_UP,
            subnet: None,
            netdev: None,
            umad: None,
            issm: None,
            counters: Some(Vec::new()),
        }
    }

    pub(crate) fn failing(number: u32, errno: Errno) -> Self {
        Self {
            query_error: Some(errno),
            ..Self::new(number).with_state(PortState::NOP, PhysState::NOP)
        }
    }

    /// In another state.
    #[must_use]
    pub fn with_state(self, state: PortState, phys_state: PhysState) -> Self {
        Self {
            state,
            phys_state,
            ..self
        }
    }

    /// On a network interface, given as the guest knows it.
    #[must_use]
    pub fn with_netdev(self, index: u32, name: impl Into<String>) -> Self {
        Self {
            netdev: Some((index, name.into().into())),
            ..self
        }
    }

    /// As an InfiniBand port with this local identifier and LID mask count.
    #[must_use]
    pub fn with_lid(mut self, lid: u32, lmc: u8) -> Self {
        let subnet = self.subnet.get_or_insert_default();
        (subnet.lid, subnet.lmc) = (lid, lmc);
        self
    }

    /// As an InfiniBand port in this subnet, whose manager has the local identifier `sm_lid`.
    #[must_use]
    pub fn with_subnet(mut self, prefix: u64, sm_lid: u32) -> Self {
        let subnet = self.subnet.get_or_insert_default();
        (subnet.prefix, subnet.sm_lid) = (prefix, sm_lid);
        self
    }

    /// As an InfiniBand port with these capability bits.
    #[must_use]
    pub fn with_cap_flags(mut self, cap_flags: u64) -> Self {
        self.subnet.get_or_insert_default().cap_flags = cap_flags;
        self
    }

    /// With the node for management datagrams.
    #[must_use]
    pub fn with_umad(self, node: CharDevice) -> Self {
        Self {
            umad: Some(node),
            ..self
        }
    }

    /// With the node that a subnet manager holds open.
    #[must_use]
    pub fn with_issm(self, node: CharDevice) -> Self {
        Self {
            issm: Some(node),
            ..self
        }
    }

    /// With one more hardware counter.
    #[must_use]
    pub fn with_counter(mut self, name: impl Into<String>, value: u64) -> Self {
        let counter = Counter {
            name: name.into(),
            value,
            enabled: None,
        };
        self.counters.get_or_insert_default().push(counter);
        self
    }

    /// Its number.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// Its logical state: `NOP` if the kernel could not tell.
    pub fn state(&self) -> PortState {
        self.state
    }

    /// Its physical state.
    pub fn phys_state(&self) -> PhysState {
        self.phys_state
    }

    /// The name of its network interface.
    pub fn netdev_name(&self) -> Option<&str> {
        self.netdev.as_ref().map(|(_, name)| &**name)
    }

    /// The index of its network interface.
    pub fn netdev_index(&self) -> Option<u32> {
        self.netdev.as_ref().map(|(index, _)| *index)
    }

    /// Its local identifier, if it is an InfiniBand port.
    pub fn lid(&self) -> Option<u32> {
        self.subnet.as_ref().map(|subnet| subnet.lid)
    }

    pub(crate) fn write_netdev(&self, writer: &mut Writer<'_>) {
        if let Some((index, name)) = &self.netdev {
            writer.u32(Id::NDEV_INDEX, *index);
            name.write(writer, Id::NDEV_NAME);
        }
    }
}
