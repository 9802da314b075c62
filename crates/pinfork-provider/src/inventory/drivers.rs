//! What a device's name says about its driver.

use super::Protocol;

/// What libibverbs needs in order to pick a provider, and what kind of device the driver makes.
#[derive(Clone, Copy)]
pub(super) struct Driver {
    /// From Linux's `enum rdma_driver_id`.
    pub(super) id: u32,
    pub(super) abi: u64,
    pub(super) protocol: Option<Protocol>,
}

const fn driver(id: u32, abi: u64, protocol: Option<Protocol>) -> Driver {
    Driver { id, abi, protocol }
}

const MLX5: Driver = driver(1, 1, Some(Protocol::Roce));
const EFA: Driver = driver(17, 1, None);

/// The names that drivers give, and those that rdma-core's udev rules give by protocol.
const BY_PREFIX: [(&str, Driver); 15] = [
    ("mlx4", driver(2, 4, Some(Protocol::InfiniBand))),
    ("cxgb4", driver(4, 3, Some(Protocol::Iwarp))),
    ("bnxt_re", driver(6, 1, Some(Protocol::Roce))),
    ("irdma", driver(9, 5, Some(Protocol::Roce))),
    ("vmw_pvrdma", driver(10, 3, Some(Protocol::Roce))),
    ("qedr", driver(11, 8, Some(Protocol::Roce))),
    ("hns", driver(12, 1, Some(Protocol::Roce))),
    ("rxe", driver(14, 2, Some(Protocol::Roce))),
    ("hfi1", driver(15, 2, Some(Protocol::OmniPath))),
    ("efa", EFA),
    ("rdmap", EFA),
    ("siw", driver(18, 1, Some(Protocol::Iwarp))),
    ("erdma", driver(19, 1, Some(Protocol::Iwarp))),
    ("mana", driver(20, 1, Some(Protocol::Roce))),
    (
        "ib",
        Driver {
            protocol: Some(Protocol::InfiniBand),
            ..MLX5
        },
    ),
];

impl Driver {
    /// Any other name is taken for the most common card.
    pub(super) fn suggested_by(name: &str) -> Self {
        let found = BY_PREFIX
            .iter()
            .find(|(prefix, _)| name.starts_with(prefix));
        found.map_or(MLX5, |(_, driver)| *driver)
    }
}
