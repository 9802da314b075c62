//! A host's sysfs in a temporary folder, laid out as Linux lays out a card behind a PCI switch.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use pinfork_devices::{SysfsOptions, SysfsTree};
use pinfork_provider::{CharDevice, Device, Inventory, Port};
use pinfork_testkit::{TempDir, scratch};

pub const ROOT_PORT: &str = "devices/pci0000:00/0000:00:01.0";
pub const SWITCH: &str = "devices/pci0000:00/0000:00:01.0/0000:01:00.0";
pub const GPU: &str = "0000:05:00.0";

/// Every file and name that belongs to the hidden device has this in it.
pub const SECRET: &str = "hidden";

/// Function 0 of its one card is hidden, and function 1 is `mlx5_1`.
pub struct Host(TempDir);

impl Host {
    pub fn new() -> Self {
        let host = Self(scratch());
        host.write("class/infiniband_verbs/abi_version", "6");
        host.write("devices/system/node/node1/cpumap", "f0");
        host.write("devices/system/node/node1/meminfo", SECRET);
        host.write("devices/virtual/dmi/id/product_name", "a server");
        host.write("devices/virtual/dmi/id/board_asset_tag", SECRET);
        host.add_member("devices/virtual", "misc", "rdma_cm");
        host.write("devices/virtual/misc/rdma_cm/abi_version", "4");
        host.add_member("devices/virtual", "net", "lo");

        host.add_function("devices/pci0000:00", "0000:00:01.0", "root port");
        host.add_function(ROOT_PORT, "0000:01:00.0", "switch");
        host.add_function(ROOT_PORT, GPU, "gpu");
        let hidden = host.add_function(SWITCH, "0000:02:00.0", SECRET);
        let visible = host.add_function(SWITCH, "0000:02:00.1", "card");
        host.add_device(&hidden, "hidden_0", 0);
        host.add_device(&visible, "mlx5_1", 1);

        // The ways from a visible device to others that drivers provide.
        let device = format!("{visible}/infiniband/mlx5_1");
        host.link(&format!("{visible}/physfn"), &hidden);
        host.link(&format!("{device}/ports/1/peer"), &hidden);
        host.write(&format!("{device}/iov/0000:02:00.0/name"), SECRET);
        host.write(&format!("{visible}/config"), &("-".repeat(64) + SECRET));
        host.write(&format!("{visible}/resource0"), SECRET);
        host.write(&format!("{device}/only_for_root"), SECRET);
        let only_for_root = host.path(&format!("{device}/only_for_root"));
        fs::set_permissions(only_for_root, Permissions::from_mode(0o400)).unwrap();
        symlink("/etc", host.path(&format!("{device}/ports/1/outside"))).unwrap();
        host
    }

    pub fn inventory() -> Inventory {
        let device = Device::new(1, "mlx5_1")
            .with_guids(0x0002_c903_0000_0001, 0)
            .with_uverbs(Some(CharDevice::new("uverbs1", 231, 193, 1)))
            .with_ports([Port::new(1).with_netdev(11, "mlx5_1n")]);
        let rdma_cm = CharDevice::new("rdma_cm", 10, 260, 4);
        let inventory = Inventory::new([device]).unwrap();
        inventory.with_rdma_cm(Some(rdma_cm)).unwrap()
    }

    pub fn options(&self) -> SysfsOptions {
        SysfsOptions::default().with_root(self.0.path())
    }

    pub fn tree(&self) -> SysfsTree {
        SysfsTree::new(&Self::inventory(), &self.options())
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.0.path().join(path)
    }

    pub fn write(&self, path: &str, line: &str) {
        let path = self.path(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{line}\n")).unwrap();
    }

    fn link(&self, link: &str, target: &str) {
        let depth = Path::new(link).components().count() - 1;
        fs::create_dir_all(self.path(target)).unwrap();
        fs::create_dir_all(self.path(link).parent().unwrap()).unwrap();
        if !self.path(link).exists() {
            symlink("../".repeat(depth) + target, self.path(link)).unwrap();
        }
    }

    fn add_member(&self, parent: &str, class: &str, name: &str) -> String {
        let path = format!("{parent}/{class}/{name}");
        self.link(&format!("class/{class}/{name}"), &path);
        self.link(&format!("{path}/subsystem"), &format!("class/{class}"));
        if parent != "devices/virtual" {
            self.link(&format!("{path}/device"), parent);
        }
        path
    }

    /// Each of its files holds `label`.
    fn add_function(&self, parent: &str, address: &str, label: &str) -> String {
        let path = format!("{parent}/{address}");
        for file in [
            "class",
            "device",
            "irq",
            "max_link_speed",
            "resource",
            "vendor",
        ] {
            self.write(&format!("{path}/{file}"), label);
        }
        self.link(&format!("bus/pci/devices/{address}"), &path);
        self.link(&format!("{path}/subsystem"), "bus/pci");
        self.link(&format!("{path}/driver"), "bus/pci/drivers/mlx5_core");
        self.link(&format!("bus/pci/drivers/mlx5_core/{address}"), &path);
        self.add_member(parent, "pci_bus", &address[.."0000:00".len()]);
        path
    }

    pub fn add_device(&self, card: &str, name: &str, number: u32) {
        let device = self.add_member(card, "infiniband", name);
        let guid = format!("0002:c903:0000:000{number}");
        self.write(&format!("{device}/node_guid"), &guid);
        self.write(&format!("{device}/node_desc"), name);
        self.write(&format!("{device}/ports/1/state"), "4: ACTIVE");
        self.write(&format!("{device}/ports/1/pkeys/0"), "0xffff");
        let uverbs = self.add_member(card, "infiniband_verbs", &format!("uverbs{number}"));
        self.write(&format!("{uverbs}/ibdev"), name);
        let interface = self.add_member(card, "net", &format!("{name}n"));
        self.write(&format!("{interface}/ifindex"), &format!("1{number}"));
    }
}
