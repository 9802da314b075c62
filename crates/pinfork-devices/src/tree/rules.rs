//! Which files of each kind of folder a guest may read.
//!
//! Whatever a rule says, a file is shown only if every user of the host may read it.

use std::path::Path;

use super::SysfsKind;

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

/// A card, or a bridge on the way to one. Root reads more of `config` than others do, and
/// `resource` has the host's physical addresses, so neither is here.
pub(super) const PCI_FUNCTION: Rule = files(&[
    "class",
    "current_link_speed",
    "current_link_width",
    "device",
    "local_cpulist",
    "local_cpus",
    "max_link_speed",
    "max_link_width",
    "modalias",
    "numa_node",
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
