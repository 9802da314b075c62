//! Linux's numbers for states and types, with their names.

use core::fmt;

/// What `rdma` prints for a number that it has no word for.
#[cfg(feature = "json")]
pub(super) const UNKNOWN: &str = "UNKNOWN";

/// Whether two names are the same but for case and for the marks between words.
pub(super) fn same_name(a: &str, b: &str) -> bool {
    fn letters(name: &str) -> impl Iterator<Item = u8> {
        (name.bytes().filter(|byte| !b" _-".contains(byte))).map(|byte| byte.to_ascii_lowercase())
    }
    letters(a).eq(letters(b))
}

macro_rules! numbers {
    (
        $(#[$type_doc:meta])+ $type:ident {
            $($(#[$doc:meta])+ $number:literal $name:ident $($alias:literal)*;)+
        }
    ) => {
        $(#[$type_doc])+
        #[derive(Clone, Copy, PartialEq, Eq, Hash)]
        pub struct $type(u8);

        impl $type {
            $($(#[$doc])+ pub const $name: Self = Self($number);)+

            /// From Linux's number.
            pub const fn new(number: u8) -> Self {
                Self(number)
            }

            /// Linux's number.
            pub const fn number(self) -> u8 {
                self.0
            }
        }

        impl From<$type> for u8 {
            fn from(value: $type) -> Self {
                value.0
            }
        }

        impl From<u8> for $type {
            fn from(number: u8) -> Self {
                Self(number)
            }
        }

        impl Named for $type {
            const NAMES: &[(Self, &[&str])] = &[$((Self::$name, &[stringify!($name) $(, $alias)*])),+];
        }

        /// Its name as the `rdma` tool prints it, or else its number.
        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match Self::NAMES.iter().find(|entry| entry.0 == *self) {
                    Some((_, [name, ..])) => f.pad(name),
                    _ => self.0.fmt(f),
                }
            }
        }

        impl fmt::Debug for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }
    };
}

/// A value that people write by name.
pub(crate) trait Named: Copy + 'static {
    /// Each value with its usual name, and then those that other tools print for it.
    const NAMES: &[(Self, &[&str])];

    fn named(name: &str) -> Option<Self> {
        let is_it = |names: &[&str]| names.iter().any(|known| same_name(known, name));
        Self::NAMES
            .iter()
            .find(|entry| is_it(entry.1))
            .map(|entry| entry.0)
    }
}

numbers! {
    /// A port's logical state.
    #[doc(alias = "ib_port_state")]
    PortState {
        /// No state.
        0 NOP "PORT_NOP" "no state change (NOP)";
        /// The link is down.
        1 DOWN "PORT_DOWN";
        /// The link is up, and no subnet manager has set the port up.
        2 INIT "PORT_INIT" "Initializing";
        /// The port is set up, and does not yet carry data.
        3 ARMED "PORT_ARMED";
        /// The port carries data.
        4 ACTIVE "PORT_ACTIVE";
        /// The link is recovering from an error.
        5 ACTIVE_DEFER "PORT_ACTIVE_DEFER";
    }
}

numbers! {
    /// A port's physical state.
    #[doc(alias = "ib_port_phys_state")]
    PhysState {
        /// No state.
        0 NOP "No state change";
        /// The port sleeps.
        1 SLEEP;
        /// The port looks for a peer.
        2 POLLING;
        /// The port is switched off.
        3 DISABLED;
        /// The port trains the link.
        4 TRAINING "PortConfigurationTraining" "PORT_CONFIGURATION TRAINNING" "ARMED";
        /// The link is up.
        5 LINK_UP;
        /// The link is recovering from an error.
        6 LINK_ERROR_RECOVERY "LINK_ERROR_RECOVER";
        /// The port is under test.
        7 PHY_TEST;
        /// An Omni-Path port does not look for a peer.
        9 OPA_OFFLINE "Offline";
        /// An Omni-Path port is under test.
        11 OPA_TEST;
    }
}

numbers! {
    /// What kind of node a device is.
    #[doc(alias = "rdma_node_type")]
    NodeType {
        /// A channel adapter: most InfiniBand and RoCE cards.
        1 CA "channel adapter" "InfiniBand channel adapter";
        /// An InfiniBand switch, whose only port has the number 0.
        2 SWITCH "InfiniBand switch";
        /// An InfiniBand router.
        3 ROUTER "InfiniBand router";
        /// An iWARP card.
        4 RNIC "iWARP RNIC" "iWARP NIC";
        /// A Cisco usNIC.
        5 USNIC;
        /// A Cisco usNIC over UDP.
        6 USNIC_UDP;
        /// None of these, such as Amazon's EFA.
        7 UNSPECIFIED;
    }
}

impl NodeType {
    pub(crate) fn usual_for(protocol: Option<Protocol>) -> Self {
        match protocol {
            Some(Protocol::Iwarp) => Self::RNIC,
            Some(Protocol::Usnic) => Self::USNIC_UDP,
            Some(_) => Self::CA,
            None => Self::UNSPECIFIED,
        }
    }
}

/// The protocol of a device's first port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Protocol {
    /// InfiniBand.
    InfiniBand,
    /// Omni-Path.
    OmniPath,
    /// iWARP.
    Iwarp,
    /// RDMA over Converged Ethernet.
    Roce,
    /// Cisco's usNIC.
    Usnic,
}

impl Protocol {
    /// Linux's name: `ib`, `opa`, `iw`, `roce` or `usnic`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::InfiniBand => "ib",
            Self::OmniPath => "opa",
            Self::Iwarp => "iw",
            Self::Roce => "roce",
            Self::Usnic => "usnic",
        }
    }

    /// Whether its ports have a LID and a subnet prefix.
    pub(crate) fn has_subnet(self) -> bool {
        matches!(self, Self::InfiniBand | Self::OmniPath)
    }
}

impl Named for Protocol {
    const NAMES: &[(Self, &[&str])] = &[
        (Self::InfiniBand, &[Self::InfiniBand.name(), "InfiniBand"]),
        (Self::OmniPath, &[Self::OmniPath.name(), "Omni-Path"]),
        (Self::Iwarp, &[Self::Iwarp.name(), "iWARP"]),
        (Self::Roce, &[Self::Roce.name(), "RoCEv1", "RoCEv2"]),
        (Self::Usnic, &[Self::Usnic.name()]),
    ];
}
