//! The host's devices as sysfs shows them, for a host that has no `NETLINK_RDMA`.
//!
//! Sandboxes show only some of these files. A device is kept however little can be read of it.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::{fs, io};

use pinfork_provider::{
    CharDevice, Device, Inventory, NodeType, PhysState, Port, PortState, Protocol,
};

use crate::{Detail, Error};

pub(crate) struct Sysfs {
    root: PathBuf,
}

/// Character devices by their kind, and by the device and the port that they belong to.
type Nodes = HashMap<(&'static str, String, Option<u32>), CharDevice>;

impl Sysfs {
    pub(crate) fn new(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into() }
    }

    pub(crate) fn has_devices(&self) -> bool {
        fs::read_dir(self.root.join("class/infiniband")).is_ok_and(|mut all| all.next().is_some())
    }

    /// Whether it is mounted, and has no class for RDMA devices.
    pub(crate) fn lacks_rdma(&self) -> bool {
        let exists = |folder| self.root.join(folder).try_exists().ok();
        exists("class/infiniband") == Some(false) && exists("class") == Some(true)
    }

    /// The devices whose names `keep` accepts. sysfs has no indices, so each gets its place among all.
    pub(crate) fn read(
        &self,
        detail: Detail,
        keep: impl FnMut(&str) -> bool,
    ) -> Result<Inventory, Error> {
        let mut inventory = Inventory::no_devices();
        if detail >= Detail::Devices {
            let rdma_cm = self.root.join("class/misc/rdma_cm");
            inventory = Inventory::new(self.devices(keep)?)
                .and_then(|all| all.with_rdma_cm(char_device(&rdma_cm, "rdma_cm", &rdma_cm)))
                .map_err(Error::Invalid)?;
        }
        let netns_mode = text(&self.root, "module/ib_core/parameters/netns_mode");
        Ok(inventory.with_shared_netns(netns_mode.as_deref() != Some("N")))
    }

    fn devices(&self, mut keep: impl FnMut(&str) -> bool) -> Result<Vec<Device>, Error> {
        let class = self.root.join("class/infiniband");
        let names = list(&class).map_err(|error| Error::Sysfs(class.clone(), error))?;
        let names: Vec<_> = (0..).zip(names).filter(|(_, name)| keep(name)).collect();
        let kept = names.iter().map(|(_, name)| name).collect();
        let mut nodes = self.nodes("infiniband_verbs", &["uverbs"], &kept);
        nodes.extend(self.nodes("infiniband_mad", &["umad", "issm"], &kept));
        let mut devices = Vec::new();
        for (index, name) in names {
            let node = |kind, port| nodes.get(&(kind, name.clone(), port)).cloned();
            let folder = class.join(&name);
            let numbers = port_numbers(&folder);
            let device = device(&folder, index, &name, *numbers.start());
            let ports = numbers.map(|number| {
                let mut port = self.port(&folder.join(format!("ports/{number}")), number);
                if let Some(umad) = node("umad", Some(number)) {
                    port = port.with_umad(umad);
                }
                if let Some(issm) = node("issm", Some(number)) {
                    port = port.with_issm(issm);
                }
                port
            });
            devices.push(device.with_ports(ports).with_uverbs(node("uverbs", None)));
        }
        Ok(devices)
    }

    fn nodes(&self, class: &str, kinds: &[&'static str], devices: &HashSet<&String>) -> Nodes {
        let class = self.root.join("class").join(class);
        let node = |name: String| {
            let kind = *kinds.iter().find(|kind| name.starts_with(**kind))?;
            let folder = class.join(&name);
            // Each uverbs node has its driver's ABI. The others share that of their class.
            let abi_folder = if kind == "uverbs" { &folder } else { &class };
            let device = text(&folder, "ibdev").filter(|device| devices.contains(device))?;
            let owner = (kind, device, number(&folder, "port"));
            Some((owner, char_device(&folder, &name, abi_folder)?))
        };
        let names = list(&class).unwrap_or_default();
        names.into_iter().filter_map(node).collect()
    }

    fn port(&self, folder: &Path, port: u32) -> Port {
        let state = number(folder, "state").map_or(PortState::NOP, PortState::new);
        let phys_state = number(folder, "phys_state").map_or(PhysState::NOP, PhysState::new);
        let mut port = Port::new(port).with_state(state, phys_state);
        if is_infiniband(folder) {
            let gid = text(folder, "gids/0").unwrap_or_default();
            let prefix = gid.get(.."fe80:0000:0000:0000".len()).and_then(guid);
            port = port
                .with_lid(
                    number(folder, "lid").unwrap_or(0),
                    number(folder, "lid_mask_count").unwrap_or(0),
                )
                .with_subnet(prefix.unwrap_or(0), number(folder, "sm_lid").unwrap_or(0))
                .with_cap_flags(number(folder, "cap_mask").unwrap_or(0));
        }
        // Linux too names the interface only to those who can see it.
        if let Some(name) = text(folder, "gid_attrs/ndevs/0")
            && let Some(index) = number(&self.root.join("class/net").join(&name), "ifindex")
        {
            port = port.with_netdev(index, name);
        }
        port
    }
}

fn device(folder: &Path, index: u32, name: &str, first_port: u32) -> Device {
    let node_type = number(folder, "node_type").map_or(NodeType::CA, NodeType::new);
    let first_port = folder.join(format!("ports/{first_port}"));
    let protocol = match node_type {
        NodeType::UNSPECIFIED => None,
        NodeType::RNIC => Some(Protocol::Iwarp),
        NodeType::USNIC | NodeType::USNIC_UDP => Some(Protocol::Usnic),
        _ if !is_infiniband(&first_port) => Some(Protocol::Roce),
        _ if name.starts_with("hfi") || name.starts_with("opa") => Some(Protocol::OmniPath),
        _ => Some(Protocol::InfiniBand),
    };
    let guid = |file| text(folder, file).as_deref().and_then(guid).unwrap_or(0);
    Device::new(index, name)
        .with_guids(guid("node_guid"), guid("sys_image_guid"))
        .with_fw_version(text(folder, "fw_ver").unwrap_or_default())
        .with_node_type(node_type)
        .with_protocol(protocol)
}

fn port_numbers(device: &Path) -> std::ops::RangeInclusive<u32> {
    let names = list(&device.join("ports")).unwrap_or_default();
    let last = names
        .iter()
        .filter_map(|name| name.parse::<u16>().ok())
        .max()
        .map_or(1, u32::from);
    last.min(1)..=last
}

fn is_infiniband(port: &Path) -> bool {
    text(port, "link_layer").as_deref() == Some("InfiniBand")
}

/// sysfs has no driver id. Without one, libibverbs picks its provider by the PCI id or the name.
fn char_device(folder: &Path, name: &str, abi_folder: &Path) -> Option<CharDevice> {
    let numbers = text(folder, "dev")?;
    let (major, minor) = numbers.split_once(':')?;
    let abi = number(abi_folder, "abi_version").unwrap_or(0);
    Some(CharDevice::new(
        name,
        major.parse().ok()?,
        minor.parse().ok()?,
        abi,
    ))
}

/// The names in a folder, with `mlx5_2` before `mlx5_10`. None if it does not exist.
fn list(folder: &Path) -> io::Result<Vec<String>> {
    let mut names = Vec::new();
    match fs::read_dir(folder) {
        Ok(entries) => {
            for entry in entries {
                names.push(entry?.file_name().to_string_lossy().into_owned());
            }
        }
        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
        Err(error) => return Err(error),
    }
    names.sort_by_cached_key(|name| {
        let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
        (stem.to_owned(), name.len(), name.clone())
    });
    Ok(names)
}

fn text(folder: &Path, file: &str) -> Option<String> {
    Some(
        fs::read_to_string(folder.join(file))
            .ok()?
            .trim()
            .to_owned(),
    )
}

/// `12`, `0xc`, or the number in `4: ACTIVE`.
fn number<T: TryFrom<u64>>(folder: &Path, file: &str) -> Option<T> {
    let text = text(folder, file)?;
    let digits = text.split(':').next()?;
    let number = match digits.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16),
        None => digits.parse(),
    };
    number.ok()?.try_into().ok()
}

fn guid(text: &str) -> Option<u64> {
    u64::from_str_radix(&text.replace(':', ""), 16).ok()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use pinfork_testkit::{TempDir, fixture, scratch};
    use serde_json::{Value, json};

    use super::*;

    fn recording(name: &str) -> Value {
        let path = fixture("recordings/linux-nldev").join(name);
        serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
    }

    fn write(root: &Path, path: &str, text: &str) {
        let path = root.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    fn recorded_tree() -> TempDir {
        let root = scratch();
        for (path, entry) in recording("sysfs.json").as_object().unwrap() {
            let path = path.strip_prefix("/sys/").unwrap();
            if let Some(text) = entry["text"].as_str() {
                write(root.path(), path, text);
            } else if let Some(target) = entry["link"].as_str() {
                let link = root.path().join(path);
                fs::create_dir_all(link.parent().unwrap()).unwrap();
                symlink(target, link).unwrap();
            }
        }
        write(root.path(), "class/net/dummy0/ifindex", "2\n");
        write(root.path(), "class/net/dummy1/ifindex", "3\n");
        root
    }

    fn read(root: &TempDir) -> Value {
        let inventory = Sysfs::new(root.path()).read(Detail::Devices, |_| true);
        serde_json::from_str(&inventory.unwrap().to_json()).unwrap()
    }

    #[test]
    fn sysfs_tells_what_netlink_told_of_the_same_kernel() {
        let tree = recorded_tree();
        let (got, want) = (read(&tree), recording("devices.json"));
        assert_eq!(got["rdma_cm"], want["rdma_cm"]);
        assert_eq!(got["devices"].as_array().unwrap().len(), 2);
        for at in 0..2 {
            let (got, mut want) = (&got["devices"][at], want["devices"][at].clone());
            want["uverbs"]["driver_id"] = Value::Null;
            want["ports"][0]["counters"] = json!({});
            want["ports"][0]
                .as_object_mut()
                .unwrap()
                .remove("optional_counters");
            for field in
                "index name node_guid sys_image_guid node_type protocol uverbs ports".split(' ')
            {
                assert_eq!(got[field], want[field], "{field}");
            }
        }
    }

    #[test]
    fn every_port_of_a_switch_is_read() {
        let tree = scratch();
        for port in 1..=300 {
            let path = format!("class/infiniband/mlx5_0/ports/{port}/state");
            write(tree.path(), &path, "4: ACTIVE\n");
        }
        let ports = read(&tree)["devices"][0]["ports"].take();
        assert_eq!(
            json!([ports[299]["port"], ports[299]["state"]]),
            json!([300, 4])
        );
    }

    #[test]
    fn an_infiniband_port_has_its_subnet() {
        let tree = scratch();
        for (file, text) in [
            ("link_layer", "InfiniBand\n"),
            ("state", "2: INIT\n"),
            ("lid", "0x1f\n"),
            ("sm_lid", "0x1\n"),
            ("gids/0", "fec0:0000:0000:0007:0002:c903:0001:0203\n"),
        ] {
            write(
                tree.path(),
                &format!("class/infiniband/mlx5_0/ports/1/{file}"),
                text,
            );
        }
        let device = read(&tree)["devices"][0].clone();
        let port = &device["ports"][0];
        assert_eq!(
            json!([
                device["protocol"],
                port["state"],
                port["lid"],
                port["sm_lid"],
                port["subnet_prefix"]
            ]),
            json!(["ib", 2, 31, 1, "0xfec0000000000007"])
        );
    }

    #[test]
    fn a_card_of_which_only_the_name_shows_is_still_listed() {
        let tree = scratch();
        let sysfs = Sysfs::new(tree.path());
        assert!(!sysfs.lacks_rdma(), "without sysfs, only netlink can tell");
        fs::create_dir_all(tree.path().join("class/net")).unwrap();
        assert!(sysfs.lacks_rdma() && !sysfs.has_devices());
        for name in ["mlx5_10", "mlx5_2"] {
            fs::create_dir_all(tree.path().join("class/infiniband").join(name)).unwrap();
        }
        assert!(!sysfs.lacks_rdma() && sysfs.has_devices());
        let inventory = sysfs.read(Detail::Devices, |_| true).unwrap();
        assert_eq!(inventory.devices()[0].ports()[0].state(), PortState::NOP);
        let names: Vec<&str> = inventory.devices().iter().map(Device::name).collect();
        assert_eq!(names, ["mlx5_2", "mlx5_10"]);
    }
}
