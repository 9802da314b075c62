//! A `NETLINK_RDMA` socket for sandbox kernels to embed, which answers as Linux does.
#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;
#[cfg(feature = "std")]
extern crate std;

mod errno;
mod inventory;
mod lock;
mod nldev;
mod provider;
mod socket;

pub use errno::Errno;
pub use inventory::{
    CharDevice, Detail, Device, Inventory, InventoryError, MirrorError, NodeType, PhysState, Port,
    PortState, Protocol, Transport,
};
pub use provider::{Provider, ProviderError};
pub use socket::{Received, Socket};
