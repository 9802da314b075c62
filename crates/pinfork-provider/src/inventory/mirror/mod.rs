//! Taking an inventory from a real kernel, by asking it over netlink.

mod client;
mod exchange;
mod replies;

use alloc::sync::Arc;
use alloc::vec::Vec;

use self::client::Client;
pub use self::client::Detail;
pub use self::exchange::{MirrorError, Transport};
use super::{Device, Inventory};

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
