//! What a tree has beside the RDMA devices.

use std::path::PathBuf;

/// What a [`SysfsTree`](crate::SysfsTree) has beside the visible devices. By default, nothing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SysfsOptions {
    pub(super) root: PathBuf,
    pub(super) has_all_interfaces: bool,
    pub(super) pci_devices: Vec<String>,
}

impl Default for SysfsOptions {
    fn default() -> Self {
        Self {
            root: "/sys".into(),
            has_all_interfaces: false,
            pci_devices: Vec::new(),
        }
    }
}

impl SysfsOptions {
    /// Reads the host's sysfs at `root`, and not at `/sys`.
    #[must_use]
    pub fn with_root(mut self, root: impl Into<PathBuf>) -> Self {
        self.root = root.into();
        self
    }

    /// Also shows the host's other network interfaces, but for those of a hidden card. It suits a
    /// guest that shares the host's network.
    #[must_use]
    pub fn with_interfaces(mut self) -> Self {
        self.has_all_interfaces = true;
        self
    }

    /// Also shows where the PCI device at `address`, such as `0000:3b:00.0`, is plugged in. Name
    /// each of the guest's GPUs, so that NCCL and UCX can choose the nearest card.
    #[must_use]
    pub fn with_pci_device(mut self, address: impl Into<String>) -> Self {
        self.pci_devices.push(address.into().to_ascii_lowercase());
        self
    }
}
