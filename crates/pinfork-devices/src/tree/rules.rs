//! Which files of each kind of folder a guest may read.
//!
//! Whatever a rule says, a file is shown only if every user of the host may read it.

use std::path::Path;

use super::SysfsKind;

/// A text file of sysfs holds at most a page, and no page is larger.
const MAX_FILE_LEN: u64 = 64 << 10;

/// Linux gives the rest of a PCI function's `config` only to root.
const PCI_HEADER_LEN: u64 = 64;

/// How much is shown of the file at `path`, which starts in a rule's folder.
pub(super) fn shown_len(path: &Path) -> u64 {
    if path == Path::new("config") {
        PCI_HEADER_LEN
    } else {
        MAX_FILE_LEN
    }
}

#[derive(Debug)]
pub(super) struct Rule {
    files: Files,
    /// These are shown with all the files and folders in them.
    folders: &'static [&'static str],
}

#[derive(Debug)]
enum Files {
    All,
    Named(&'static [&'static str]),
}

/// An RDMA device, whose files tell of nothing else. Not so its other folders: mlx4's `iov` names
/// the virtual functions.
pub(super) const RDMA_DEVICE: Rule = Rule {
    files: Files::All,
    folders: &["hw_counters", "ports", "tc"],
};

/// `uverbsN` and `rdma_cm`.
pub(super) const CHARACTER_DEVICE: Rule = files(&["abi_version", "dev", "ibdev", "uevent"]);

/// `class/infiniband_verbs`.
pub(super) const VERBS_CLASS: Rule = files(&["abi_version"]);

/// A card, or a bridge on the way to one. libpci, which perftest uses, ends its program if a
/// function has no `irq` or no `resource`.
pub(super) const PCI_FUNCTION: Rule = files(&[
    "class",
    "config",
    "current_link_speed",
    "current_link_width",
    "device",
    "irq",
    "local_cpulist",
    "local_cpus",
    "max_link_speed",
    "max_link_width",
    "modalias",
    "numa_node",
    "resource",
    "revision",
    "subsystem_device",
    "subsystem_vendor",
    "vendor",
]);

/// A network interface.
pub(super) const INTERFACE: Rule = Rule {
    files: Files::Named(&[
        "addr_len",
        "address",
        "broadcast",
        "carrier",
        "dev_id",
        "dev_port",
        "duplex",
        "flags",
        "ifindex",
        "iflink",
        "mode",
        "mtu",
        "operstate",
        "pkey",
        "speed",
        "type",
        "uevent",
    ]),
    folders: &["bonding", "bridge", "statistics"],
};

/// `devices/system/node`, and each NUMA node in it, which a card's `numa_node` refers to.
pub(super) const NUMA: Rule = files(&["cpulist", "cpumap", "distance", "online", "possible"]);

/// `devices/virtual/dmi/id`. UCX reads the machine's model. Its serial numbers stay out.
pub(super) const MACHINE: Rule = files(&["product_name"]);

const fn files(names: &'static [&'static str]) -> Rule {
    Rule {
        files: Files::Named(names),
        folders: &[],
    }
}

impl Rule {
    /// Whether it shows the entry of this `kind` at `path`, which starts in the rule's folder.
    pub(super) fn shows(&self, path: &Path, kind: SysfsKind) -> bool {
        if self.folders.iter().any(|folder| path.starts_with(folder)) {
            return true;
        }
        kind == SysfsKind::File
            && match self.files {
                Files::All => path.components().count() == 1,
                Files::Named(names) => names.iter().any(|name| path == Path::new(name)),
            }
    }
}
