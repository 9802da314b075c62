//! What a device's name says about its driver.

use super::Protocol::{self, InfiniBand, Iwarp, OmniPath, Roce, Usnic};

/// What libibverbs needs in order to pick a provider, and what kind of device the driver makes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Driver {
    /// From Linux's `enum rdma_driver_id`.
    pub(super) id: u32,
    pub(super) abi: u64,
    pub(super) protocol: Option<Protocol>,
}

const fn driver(id: u32, abi: u64, protocol: Protocol) -> Driver {
    Driver {
        id,
        abi,
        protocol: Some(protocol),
    }
}

const EFA: Driver = Driver {
    id: 17,
    abi: 1,
    protocol: None,
};

const BY_PREFIX: [(&str, Driver); 24] = [
    // The names that drivers give.
    ("mlx4", driver(2, 4, InfiniBand)),
    ("cxgb3", driver(3, 1, Iwarp)),
    ("cxgb4", driver(4, 3, Iwarp)),
    ("mthca", driver(5, 1, InfiniBand)),
    ("bnxt_re", driver(6, 1, Roce)),
    ("ocrdma", driver(7, 2, Roce)),
    ("i40iw", driver(9, 5, Iwarp)),
    ("irdma", driver(9, 5, Roce)),
    ("vmw_pvrdma", driver(10, 3, Roce)),
    ("qedr", driver(11, 8, Roce)),
    ("hns", driver(12, 1, Roce)),
    ("usnic", driver(13, 4, Usnic)),
    ("rxe", driver(14, 2, Roce)),
    ("hfi1", driver(15, 2, OmniPath)),
    ("qib", driver(16, 2, InfiniBand)),
    ("efa", EFA),
    ("siw", driver(18, 1, Iwarp)),
    ("erdma", driver(19, 1, Iwarp)),
    ("mana", driver(20, 1, Roce)),
    ("ionic", driver(21, 1, Roce)),
    // udev's `rdma_rename` begins a name with the protocol. Each gets its most common driver.
    ("ib", driver(1, 1, InfiniBand)),
    ("opa", driver(15, 2, OmniPath)),
    ("iw", driver(9, 5, Iwarp)),
    ("rdmap", EFA),
];

const NES: Driver = driver(8, 2, Iwarp);

impl Driver {
    /// For a name that suggests nothing else: the most common card.
    pub(super) const USUAL: Self = driver(1, 1, Roce);

    pub(super) fn suggested_by(name: &str) -> Self {
        let is_numbered = |prefix| {
            let rest = name.strip_prefix(prefix).unwrap_or_default();
            rest.starts_with(|c: char| c.is_ascii_hexdigit())
        };
        match BY_PREFIX.iter().find(|entry| name.starts_with(entry.0)) {
            Some((_, driver)) => *driver,
            // udev's other names for a device with no protocol: by board, domain, slot and GUID.
            None if ["rdmao", "rdmaP", "rdmas", "rdmax"]
                .into_iter()
                .any(is_numbered) =>
            {
                EFA
            }
            None if is_numbered("nes") => NES,
            None => Self::USUAL,
        }
    }
}
