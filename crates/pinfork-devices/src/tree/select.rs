//! Choosing the folders and links of a tree.
//!
//! Paths here start at the root of sysfs. What the host lacks, or cannot tell, is left out.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use pinfork_provider::{Device, Inventory};

use super::live::HostFolder;
use super::rules::{self, Rule};
use super::{Node, SysfsOptions};

const RDMA_CLASS: &str = "class/infiniband";
const VERBS_CLASS: &str = "class/infiniband_verbs";
const MISC_CLASS: &str = "class/misc";
const NET_CLASS: &str = "class/net";
const PCI_BUS_CLASS: &str = "class/pci_bus";
const PCI_DEVICES: &str = "bus/pci/devices";
const NUMA_NODES: &str = "devices/system/node";
const MACHINE: &str = "devices/virtual/dmi/id";

pub(super) fn nodes(inventory: &Inventory, options: &SysfsOptions) -> BTreeMap<PathBuf, Node> {
    let mut selection = Selection {
        root: fs::canonicalize(&options.root).unwrap_or_else(|_| options.root.clone()),
        nodes: BTreeMap::from([(PathBuf::new(), Node::Folder(None))]),
    };
    // Programs take a list that is empty in their stride, but not one that is missing.
    for list in [RDMA_CLASS, NET_CLASS, PCI_DEVICES] {
        if selection.find(list).is_some() {
            selection.add_folder(Path::new(list));
        }
    }
    selection.add_host_folder(Path::new(VERBS_CLASS), &rules::VERBS_CLASS);
    for device in inventory.devices() {
        selection.add_device(device);
    }
    if inventory.rdma_cm().is_some() {
        selection.add_member(MISC_CLASS, "rdma_cm", &rules::CHARACTER_DEVICE, |_| true);
    }
    for address in &options.pci_devices {
        selection.add_member(PCI_DEVICES, address, &rules::PCI_FUNCTION, |_| true);
    }
    // These come after the devices, since they depend on which are hidden.
    if options.has_all_interfaces {
        selection.add_other_interfaces();
    }
    selection.add_first_functions();
    selection.add_machine();
    selection.nodes
}

struct Selection {
    root: PathBuf,
    nodes: BTreeMap<PathBuf, Node>,
}

impl Selection {
    fn add_device(&mut self, device: &Device) -> Option<()> {
        // As the kernel spells it in sysfs.
        let name = device.name().replace('/', "!");
        self.add_member(RDMA_CLASS, &name, &rules::RDMA_DEVICE, |folder| {
            let digits = folder
                .text("node_guid")
                .unwrap_or_default()
                .replace(':', "");
            u64::from_str_radix(&digits, 16).unwrap_or(0) == device.node_guid()
        })?;
        if let Some(node) = device.uverbs() {
            let is_its = |folder: &HostFolder| folder.text("ibdev").as_ref() == Some(&name);
            self.add_member(VERBS_CLASS, node.name(), &rules::CHARACTER_DEVICE, is_its);
        }
        for port in device.ports() {
            if let Some((interface, index)) = port.netdev_name().zip(port.netdev_index()) {
                let is_its =
                    |folder: &HostFolder| folder.text("ifindex") == Some(index.to_string());
                self.add_member(NET_CLASS, interface, &rules::INTERFACE, is_its);
            }
        }
        Some(())
    }

    fn add_other_interfaces(&mut self) {
        for name in self.names_in(Path::new(NET_CLASS)) {
            let card = self.find(Path::new(NET_CLASS).join(&name).join("device"));
            if !card.is_some_and(|card| self.has_hidden_device(&card)) {
                self.add_member(NET_CLASS, &name, &rules::INTERFACE, |_| true);
            }
        }
    }

    /// NCCL places a card by the first function of its slot, or of its bus. Where that function is
    /// a hidden device's, the visible function's own files stand in for it.
    fn add_first_functions(&mut self) {
        let devices = self.names_in(Path::new(RDMA_CLASS));
        for link in devices.iter().map(|name| Path::new(RDMA_CLASS).join(name)) {
            if self.nodes.contains_key(&link)
                && let Some(card) = self.find(link.join("device"))
                && let Some(address) = PciAddress::of(&card)
            {
                let PciAddress { bus, slot } = address;
                self.add_neighbour(&card, &format!("{bus}:{slot}.0"));
                self.add_neighbour(&card, &format!("{bus}:00.0"));
            }
        }
    }

    fn add_neighbour(&mut self, card: &Path, address: &str) {
        let neighbour = card.with_file_name(address);
        if self.nodes.contains_key(&neighbour) {
            return;
        }
        if !self.has_hidden_device(&neighbour) {
            self.add_member(PCI_DEVICES, address, &rules::PCI_FUNCTION, |_| true);
            return;
        }
        let stand_in = HostFolder::new(self.root.join(card), &rules::PCI_FUNCTION);
        self.nodes.insert(neighbour.clone(), Node::Folder(stand_in));
        self.add_link(&Path::new(PCI_DEVICES).join(address), &neighbour);
        self.add_usual_links(&neighbour, card);
    }

    fn add_machine(&mut self) {
        let numa = Path::new(NUMA_NODES);
        self.add_host_folder(numa, &rules::NUMA);
        for name in self.names_in(numa) {
            if name.starts_with("node") {
                self.add_host_folder(&numa.join(name), &rules::NUMA);
            }
        }
        self.add_host_folder(Path::new(MACHINE), &rules::MACHINE);
    }

    /// Adds the device that `class` lists as `name`, if it `is_meant`, with those that lead to it.
    fn add_member(
        &mut self,
        class: &str,
        name: &str,
        rule: &'static Rule,
        is_meant: impl FnOnce(&HostFolder) -> bool,
    ) -> Option<()> {
        let link = Path::new(class).join(name);
        // A name such as `..` leads to some other folder.
        let path = self.find(&link).filter(|path| name_of(path) == name)?;
        let folder = HostFolder::new(self.root.join(&path), rule).filter(is_meant)?;
        for above in path.ancestors() {
            if PciAddress::of(above).is_some() {
                self.add_pci_function(above);
            }
        }
        self.add_folder(&path);
        self.nodes.insert(path.clone(), Node::Folder(Some(folder)));
        self.add_link(&link, &path);
        self.add_usual_links(&path, &path);
        Some(())
    }

    fn add_pci_function(&mut self, path: &Path) -> Option<()> {
        let link = Path::new(PCI_DEVICES).join(name_of(path));
        if self.nodes.contains_key(&link) {
            return Some(());
        }
        self.add_host_folder(path, &rules::PCI_FUNCTION);
        self.add_link(&link, path);
        self.add_usual_links(path, path);
        // NCCL finds a function by going up from its bus.
        let bus = Path::new(PCI_BUS_CLASS).join(PciAddress::of(path)?.bus);
        self.add_link(&bus, &self.find(&bus)?);
        Some(())
    }

    /// Gives the device at `path` the links to the parent, driver and class that `like` has.
    fn add_usual_links(&mut self, path: &Path, like: &Path) {
        for name in ["device", "driver", "subsystem"] {
            // A PCI function's `device` is a file.
            if self.root.join(like).join(name).is_symlink()
                && let Some(target) = self.find(like.join(name))
            {
                self.add_link(&path.join(name), &target);
            }
        }
    }

    /// Its target becomes a folder, which is empty unless something else is added there.
    fn add_link(&mut self, link: &Path, target: &Path) {
        self.add_folder(target);
        if let Some(parent) = link.parent() {
            self.add_folder(parent);
        }
        let node = Node::Link(target.to_owned());
        self.nodes.entry(link.to_owned()).or_insert(node);
    }

    fn add_host_folder(&mut self, path: &Path, rule: &'static Rule) {
        if let Some(folder) = HostFolder::new(self.root.join(path), rule) {
            self.add_folder(path);
            let node = Node::Folder(Some(folder));
            self.nodes.insert(path.to_owned(), node);
        }
    }

    fn add_folder(&mut self, path: &Path) {
        for folder in path.ancestors() {
            let entry = self.nodes.entry(folder.to_owned());
            entry.or_insert(Node::Folder(None));
        }
    }

    fn has_hidden_device(&self, card: &Path) -> bool {
        let devices = card.join("infiniband");
        let is_hidden = |name| !self.nodes.contains_key(&devices.join(name));
        self.names_in(&devices).iter().any(is_hidden)
    }

    /// The host's folder that `path` leads to, if that is in sysfs.
    fn find(&self, path: impl AsRef<Path>) -> Option<PathBuf> {
        let found = fs::canonicalize(self.root.join(path)).ok()?;
        let inside = found.strip_prefix(&self.root).ok()?;
        found.is_dir().then(|| inside.to_owned())
    }

    fn names_in(&self, folder: &Path) -> Vec<String> {
        let entries = fs::read_dir(self.root.join(folder)).into_iter().flatten();
        entries
            .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
            .collect()
    }
}

fn name_of(path: &Path) -> &str {
    let name = path.file_name().and_then(|name| name.to_str());
    name.unwrap_or_default()
}

/// `0000:3b` and `00` of a function's folder `0000:3b:00.1`.
struct PciAddress<'a> {
    bus: &'a str,
    slot: &'a str,
}

impl<'a> PciAddress<'a> {
    fn of(path: &'a Path) -> Option<Self> {
        let (rest, function) = name_of(path).split_once('.')?;
        let (bus, slot) = rest.rsplit_once(':')?;
        let (domain, bus_number) = bus.split_once(':')?;
        let is_number = |part: &&str| u32::from_str_radix(part, 16).is_ok();
        let parts = [domain, bus_number, slot, function];
        parts.iter().all(is_number).then_some(Self { bus, slot })
    }
}
