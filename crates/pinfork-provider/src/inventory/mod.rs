//! The devices that a provider tells its guests about.

mod chardev;
mod check;
mod device;
mod drivers;
mod event;
#[cfg(feature = "json")]
mod file;
mod name;
mod numbers;
mod port;
pub mod reported;
mod resource;

use alloc::sync::Arc;
use alloc::vec::Vec;

pub use self::chardev::CharDevice;
pub use self::check::InventoryError;
pub use self::device::Device;
pub use self::event::{Event, EventKind};
pub use self::numbers::{NodeType, PhysState, PortState, Protocol};
pub(crate) use self::port::Counter;
pub use self::port::Port;
pub(crate) use self::resource::{Resource, ResourceKind};

/// A checked list of RDMA devices, with the settings of the subsystem. Cloning it is cheap.
///
/// Nothing in it bears on `COPY_ON_FORK`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Inventory {
    system: Arc<System>,
    /// In the order of their indices.
    devices: Arc<[Device]>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct System {
    pub(crate) is_listed: bool,
    pub(crate) shared_netns: bool,
    pub(crate) privileged_qkey: bool,
    pub(crate) monitor_mode: bool,
    pub(crate) rdma_cm: Option<CharDevice>,
}

impl Default for System {
    fn default() -> Self {
        Self {
            is_listed: true,
            shared_netns: true,
            privileged_qkey: false,
            monitor_mode: false,
            rdma_cm: None,
        }
    }
}

impl Inventory {
    /// The most devices that can be described. A kernel's own may be more.
    pub const MAX_DEVICES: usize = 4096;

    /// An empty list. libibverbs takes that as final, so it hides real cards: to leave a guest
    /// those, use [`Inventory::unlisted`].
    pub fn no_devices() -> Self {
        Self {
            system: Arc::default(),
            devices: Arc::default(),
        }
    }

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

    /// An inventory that declines to list devices, so that libibverbs looks for them in sysfs.
    ///
    /// This is for an embedder that does not know the kernel's own indices, without which librdmacm
    /// finds no device. The list fails with `EOPNOTSUPP`, and so does the `rdma` tool.
    pub fn unlisted() -> Self {
        Self::no_devices().into_unlisted()
    }

    /// As [`unlisted`](Self::unlisted), with the settings kept. The devices are kept too, for the
    /// embedder alone.
    #[must_use]
    pub fn into_unlisted(mut self) -> Self {
        Arc::make_mut(&mut self.system).is_listed = false;
        self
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

    /// Saying that a socket can hear [`Event`]s, or, as by default, that it cannot.
    #[must_use]
    pub fn with_monitor_mode(mut self, on: bool) -> Self {
        Arc::make_mut(&mut self.system).monitor_mode = on;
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

    /// The node of the connection manager, which serves all devices.
    pub fn rdma_cm(&self) -> Option<&CharDevice> {
        self.system.rdma_cm.as_ref()
    }

    /// Whether network namespaces share devices.
    pub fn has_shared_netns(&self) -> bool {
        self.system.shared_netns
    }

    /// Whether guests are told of the devices, and not left to find them in sysfs.
    pub fn is_listed(&self) -> bool {
        self.system.is_listed
    }

    /// The devices that guests are told of.
    pub(crate) fn listed(&self) -> &[Device] {
        if self.is_listed() { &self.devices } else { &[] }
    }

    pub(crate) fn device(&self, index: u32) -> Option<&Device> {
        let found = self.listed().binary_search_by_key(&index, Device::index);
        self.devices.get(found.ok()?)
    }

    #[inline]
    pub(crate) fn system(&self) -> &System {
        &self.system
    }
}
