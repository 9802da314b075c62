//! Taking an inventory from a real kernel, by asking it over netlink.

mod client;
mod replies;

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::fmt;

use self::client::Client;
use super::{Inventory, InventoryError};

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
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MirrorError<E> {
    /// The [`Transport`] failed.
    Transport(E),
    /// The kernel refused to list its devices, with this errno.
    Refused(i32),
    /// The kernel's answers make no inventory.
    Invalid(InventoryError),
}

impl Inventory {
    /// The inventory of the kernel behind `transport`, as an unprivileged process sees it.
    ///
    /// What an older kernel cannot tell is left out. Its `COPY_ON_FORK` is ignored.
    pub fn mirror<T: Transport>(
        transport: &mut T,
        detail: Detail,
    ) -> Result<Self, MirrorError<T::Error>> {
        let mut client = Client::new(transport, detail);
        let system = client.system()?;
        let (mut devices, mut rdma_cm) = (Vec::new(), None);
        if detail >= Detail::Devices {
            devices = client.devices()?;
            rdma_cm = client.char_device("rdma_cm", &[])?;
        }
        let inventory = Self::new(devices).map_err(MirrorError::Invalid)?;
        Self {
            system: Arc::new(system),
            ..inventory
        }
        .with_rdma_cm(rdma_cm)
        .map_err(MirrorError::Invalid)
    }
}

impl<E: fmt::Display> fmt::Display for MirrorError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Transport(error) => write!(f, "cannot talk to NETLINK_RDMA: {error}"),
            Self::Refused(errno) => write!(f, "NETLINK_RDMA lists no devices: errno {errno}"),
            Self::Invalid(error) => write!(f, "NETLINK_RDMA describes impossible devices: {error}"),
        }
    }
}

impl<E: fmt::Debug + fmt::Display> core::error::Error for MirrorError<E> {}
