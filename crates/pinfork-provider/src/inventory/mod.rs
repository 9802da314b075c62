//! The devices that a provider tells its guests about.

mod chardev;
mod check;
mod device;
mod drivers;
#[cfg(feature = "json")]
mod file;
mod mirror;
mod numbers;
mod port;
mod resource;

use alloc::sync::Arc;
use alloc::vec::Vec;

pub use self::chardev::CharDevice;
pub use self::check::InventoryError;
pub use self::device::Device;
pub use self::mirror::{Detail, MirrorError, Transport};
pub use self::numbers::{NodeType, PhysState, PortState, Protocol};
pub(crate) use self::port::Counter;
pub use self::port::Port;
pub(crate) use self::resource::{Resource, ResourceKind};

/// A checked list of RDMA devices, with the settings of the subsystem. Cloning it is cheap.
///
/// Nothing in it bears on `COPY_ON_FORK`. The default has no devices.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Inventory {
    system: Arc<System>,
    /// In the order of their indices.
    devices: Arc<[Device]>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct System {
    pub(crate) shared_netns: bool,
    pub(crate) privileged_qkey: bool,
    pub(crate) monitor_mode: bool,
    pub(crate) rdma_cm: Option<CharDevice>,
}

impl Default for System {
    fn default() -> Self {
        Self {
            shared_netns: true,
            privileged_qkey: false,
            monitor_mode: false,
            rdma_cm: None,
        }
    }
}

impl Inventory {
    /// The most devices that an inventory holds.
    pub const MAX_DEVICES: usize = 4096;

    /// An inventory of these devices, if Linux could have them all at once.
    pub fn new(devices: impl IntoIterator<Item = Device>) -> Result<Self, InventoryError> {
        let mut devices: Vec<Device> = devices.into_iter().take(Self::MAX_DEVICES + 1).collect();
        check::devices(&devices)?;
        devices.sort_by_key(Device::index);
        Ok(Self {
            system: Arc::default(),
            devices: devices.into(),
        })
    }

    /// With the node that librdmacm opens, or with none.
    pub fn with_rdma_cm(mut self, node: Option<CharDevice>) -> Result<Self, InventoryError> {
        check::rdma_cm(node.as_ref())?;
        Arc::make_mut(&mut self.system).rdma_cm = node;
        Ok(self)
    }

    /// Saying that network namespaces share devices, as by default, or that each has its own.
    #[must_use]
    pub fn with_shared_netns(mut self, shared: bool) -> Self {
        Arc::make_mut(&mut self.system).shared_netns = shared;
        self
    }

    /// Only the devices that `keep` accepts, with their indices unchanged.
    ///
    /// This hides the others from netlink. It does not keep a guest from opening their nodes.
    #[must_use]
    pub fn filter(&self, mut keep: impl FnMut(&Device) -> bool) -> Self {
        Self {
            system: self.system.clone(),
            devices: self
                .devices
                .iter()
                .filter(|device| keep(device))
                .cloned()
                .collect(),
        }
    }

    /// The devices, in the order of their indices.
    pub fn devices(&self) -> &[Device] {
        &self.devices
    }

    /// Whether network namespaces share devices.
    pub fn has_shared_netns(&self) -> bool {
        self.system.shared_netns
    }

    pub(crate) fn device(&self, index: u32) -> Option<&Device> {
        let found = self.devices.binary_search_by_key(&index, Device::index);
        self.devices.get(found.ok()?)
    }

    #[inline]
    pub(crate) fn system(&self) -> &System {
        &self.system
    }
}
