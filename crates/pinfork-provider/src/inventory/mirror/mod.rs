//! Taking an inventory from a real kernel, by asking it over netlink.

mod client;
mod exchange;
mod replies;

use alloc::sync::Arc;
use alloc::vec::Vec;

use self::client::Client;
use super::{Device, Inventory, InventoryError};

/// A `NETLINK_RDMA` socket of the kernel to be mirrored, with nothing queued on it.
pub trait Transport {
    /// What its calls fail with.
    type Error;

    /// Sends one datagram to the kernel.
    fn send(&mut self, datagram: &[u8]) -> Result<(), Self::Error>;

    /// Waits for the kernel's next datagram, and returns its length.
    fn receive(&mut self, buffer: &mut [u8]) -> Result<usize, Self::Error>;
}

/// How much [`Inventory::mirror`] asks for. Each level includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Detail {
    /// The settings of the subsystem, and no devices. This is one request.
    Settings,
    /// Devices, ports and character devices: all that libibverbs asks about.
    Devices,
    /// Hardware counters and resources, which can cost a firmware call each.
    Resources,
    /// The process that owns each resource. For guests in the mirror's own pid namespace.
    Owners,
}

/// Why [`Inventory::mirror`] failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum MirrorError<E> {
    /// The [`Transport`] failed.
    #[error("cannot talk to NETLINK_RDMA: {0}")]
    Transport(E),
    /// The kernel refused to list its devices, with this errno.
    #[error("NETLINK_RDMA lists no devices: errno {0}")]
    Refused(i32),
    /// The kernel's answers make no inventory.
    #[error("NETLINK_RDMA describes impossible devices: {0}")]
    Invalid(InventoryError),
    /// The transport kept giving datagrams, or empty ones, and never the end of an answer.
    #[error("NETLINK_RDMA never finished an answer")]
    Unfinished,
}

impl Inventory {
    /// The inventory of the kernel behind `transport`, as an unprivileged process sees it.
    ///
    /// What an older kernel cannot tell is left out. Its `COPY_ON_FORK` is ignored.
    pub fn mirror<T: Transport>(
        transport: &mut T,
        detail: Detail,
    ) -> Result<Self, MirrorError<T::Error>> {
        Self::mirror_some(transport, detail, |_| true, |_| true)
    }

    /// As [`mirror`](Self::mirror), with only the devices that both filters accept.
    ///
    /// `by_name` sees each device as the kernel's list has it, with no node and no ports, and
    /// nothing is asked about one that it rejects. `by_node` also sees the `uverbs` node. Ports
    /// come after that, since a query of one can be a firmware command.
    pub fn mirror_some<T: Transport>(
        transport: &mut T,
        detail: Detail,
        by_name: impl FnMut(&Device) -> bool,
        by_node: impl FnMut(&Device) -> bool,
    ) -> Result<Self, MirrorError<T::Error>> {
        let mut client = Client::new(transport, detail);
        let mut system = client.system()?;
        let mut devices = Vec::new();
        if detail >= Detail::Devices {
            devices = client.devices(by_name, by_node)?;
            system.rdma_cm = client.char_device("rdma_cm", &[])?;
        }
        Ok(Self {
            system: Arc::new(system),
            devices: devices.into(),
        })
    }
}
