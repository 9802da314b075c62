//! One guest's way to the host's devices.

use pinfork_provider::{CharDevice, Device, Errno};

use crate::context::Context;
use crate::drivers::Driver;
use crate::identity;
use crate::limits::Budget;
use crate::privilege::Privileges;
use crate::sys::Node;
use crate::{Caller, DeviceFile, Host, Limit, Unsupported};

/// Opens devices for one guest, and holds all of its files to one set of [limits](Limit).
///
/// A guest is whatever you want to bound as a whole: usually a sandbox, with all its processes.
#[derive(Debug, Default)]
pub struct Proxy {
    budget: Budget,
    privileges: Privileges,
}

impl Proxy {
    /// With the default limits, and no privilege.
    pub fn new() -> Self {
        Self::default()
    }

    /// With this limit, for the files that it opens from here on.
    #[must_use]
    pub fn with_limit(mut self, limit: Limit, value: u64) -> Self {
        self.budget.set(limit, value);
        self
    }

    /// Lets the guest give a queue pair a controlled Q_Key, one with its top bit set, with which it
    /// can send to the fabric's management queues. Linux then asks this process for `CAP_NET_RAW`.
    #[must_use]
    pub fn with_controlled_qkeys(mut self) -> Self {
        self.privileges.controlled_qkeys = true;
        self
    }

    /// The value of `limit` for the files that it opens from here on.
    pub fn limit(&self, limit: Limit) -> u64 {
        self.budget.limit(limit)
    }

    /// How much of `limit` the guest holds. It holds none of [`Limit::RequestBytes`].
    pub fn used(&self, limit: Limit) -> u64 {
        self.budget.used(limit)
    }

    /// Says why `node` would be refused, so that you can tell the operator or hide the device.
    pub fn supports(&self, node: &CharDevice) -> Result<(), Unsupported> {
        Driver::of(node).map(drop)
    }

    /// The guest's `open` of the [`uverbs`](Device::uverbs) node of `device`, which is in the
    /// inventory that the guest sees.
    ///
    /// It opens the host's file of that name in `/dev/infiniband`, and then asks the host over
    /// netlink whether the node still belongs to the device with that index. If not, it gives
    /// `ENODEV`: a node passes to the next device that is added, which may be a hidden one.
    pub fn open(&self, device: &Device, caller: &impl Caller) -> Result<DeviceFile, Errno> {
        let node = device.uverbs().ok_or(Errno::ENOENT)?;
        self.driver(node)?;
        let host = Node::open(node)?;
        identity::confirm(device.index(), node)?;
        self.open_on(host, node, caller)
    }

    /// As [`open`](Self::open), on a file of `node`'s driver that you have just opened. You answer
    /// for its being a device that the guest may have.
    pub fn open_on(
        &self,
        host: impl Host,
        node: &CharDevice,
        caller: &impl Caller,
    ) -> Result<DeviceFile, Errno> {
        let driver = self.driver(node)?;
        let context = Context::new(Box::new(host), driver, &self.budget, self.privileges)?;
        Ok(DeviceFile::new(context, caller.id()))
    }

    pub(crate) fn budget(&self) -> &Budget {
        &self.budget
    }

    fn driver(&self, node: &CharDevice) -> Result<&'static Driver, Errno> {
        Driver::of(node).map_err(|why| {
            tracing::debug!(node = ?node.name(), %why, "refused to open a device");
            Errno::EOPNOTSUPP
        })
    }
}
