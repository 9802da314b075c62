//! One guest's way to the host's devices.

use pinfork_provider::{CharDevice, Errno};

use crate::context::Context;
use crate::drivers::Driver;
use crate::limits::Budget;
use crate::sys::Node;
use crate::{DeviceFile, Host, Limit, Process, Unsupported};

/// Opens devices for one guest, and holds all of its files to one set of [limits](Limit).
///
/// A guest is whatever you want to bound as a whole: usually a sandbox, with all its processes.
#[derive(Debug, Default)]
pub struct Proxy {
    budget: Budget,
    efa: bool,
}

impl Proxy {
    /// Serves soft-RoCE, with the default limits.
    pub fn new() -> Self {
        Self::default()
    }

    /// With this limit, for the files that it opens from here on.
    #[must_use]
    pub fn with_limit(mut self, limit: Limit, value: u64) -> Self {
        self.budget.set(limit, value);
        self
    }

    /// Serves the `efa` driver too. **That was tested on a mock driver, and never run on a card.**
    #[must_use]
    pub fn with_efa(self) -> Self {
        Self { efa: true, ..self }
    }

    /// How much of `limit` the guest holds. It holds none of [`Limit::RequestBytes`].
    pub fn used(&self, limit: Limit) -> u64 {
        self.budget.used(limit)
    }

    /// Says why `node` would be refused, so that you can tell the operator or hide the device.
    pub fn supports(&self, node: &CharDevice) -> Result<(), Unsupported> {
        Driver::of(node, self.efa).map(drop)
    }

    /// The guest's `open` of `node`, which is a device's [`uverbs`](pinfork_provider::Device::uverbs)
    /// in the inventory that the guest sees.
    ///
    /// It opens the host's file of that name in `/dev/infiniband`, and gives `ENODEV` if that has
    /// another device number.
    pub fn open(&self, node: &CharDevice, process: &impl Process) -> Result<DeviceFile, Errno> {
        self.driver(node)?;
        self.open_on(Node::open(node)?, node, process)
    }

    /// As [`open`](Self::open), on a file of `node`'s driver that you have just opened.
    pub fn open_on(
        &self,
        host: impl Host,
        node: &CharDevice,
        process: &impl Process,
    ) -> Result<DeviceFile, Errno> {
        let context = Context::new(Box::new(host), self.driver(node)?, &self.budget)?;
        Ok(DeviceFile::new(context, process.id()))
    }

    pub(crate) fn budget(&self) -> &Budget {
        &self.budget
    }

    fn driver(&self, node: &CharDevice) -> Result<&'static Driver, Errno> {
        Driver::of(node, self.efa).map_err(|why| {
            tracing::debug!(node = ?node.name(), %why, "refused to open a device");
            Errno::EOPNOTSUPP
        })
    }
}
