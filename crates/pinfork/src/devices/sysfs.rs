//! The host's devices as sysfs shows them, for a host that has no `NETLINK_RDMA`.
//!
//! Sandboxes show only some of these files. A device is listed however little can be read of it.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result};
use pinfork_provider::{
    CharDevice, Detail, Device, Inventory, NodeType, PhysState, Port, PortState, Protocol,
};

pub(super) struct Sysfs {
    root: PathBuf,
    /// sysfs shows no index, so we number the devices, and each keeps its number.
    indices: HashMap<String, u32>,
}

/// A character device, and the device and port that it belongs to.
struct Node {
    device: String,
    port: Option<u32>,
    node: CharDevice,
}

impl Sysfs {
    pub(super) fn new(root: impl Into<PathBuf>) -> Self {
        Self {
            root: root.into(),
            indices: HashMap::new(),
        }
    }

    /// Whether it lists any device, if it can tell.
    pub(super) fn has_devices(&self) -> Option<bool> {
        match fs::read_dir(self.root.join("class/infiniband")) {
            Ok(mut entries) => Some(entries.next().is_some()),
            Err(error) => {
                let is_mounted = self.root.join("class").exists();
                (error.kind() == io::ErrorKind::NotFound && is_mounted).then_some(false)
            }
        }
    }

    pub(super) fn read(&mut self, detail: Detail) -> Result<Inventory> {
        let mut inventory = Inventory::default();
        if detail >= Detail::Devices {
            let rdma_cm = self.root.join("class/misc/rdma_cm");
            inventory = Inventory::new(self.devices(detail)?)?
                .with_rdma_cm(char_device(&rdma_cm, "rdma_cm", &rdma_cm))?;
        }
        let netns_mode = text(&self.root, "module/ib_core/parameters/netns_mode");
        Ok(inventory.with_shared_netns(netns_mode.as_deref() != Some("N")))
    }

    fn devices(&mut self, detail: Detail) -> Result<Vec<Device>> {
        let class = self.root.join("class/infiniband");
        let names = list(&class).with_context(|| format!("cannot list {}", class.display()))?;
        let mut nodes = self.nodes("infiniband_verbs");
        nodes.extend(self.nodes("infiniband_mad"));
        let mut devices = Vec::new();
        for name in names {
            let next = u32::try_from(self.indices.len())?;
            let index = *self.indices.entry(name.clone()).or_insert(next);
            let node = |kind: &str, port| {
                let is_it = |node: &&Node| node.device == name && node.port == port;
                let mut nodes = nodes.iter().filter(is_it).map(|node| &node.node);
                nodes.find(|node| node.name().starts_with(kind)).cloned()
            };
            let folder = class.join(&name);
            let numbers = port_numbers(&folder);
            let device = device(&folder, index, &name, *numbers.start());
            let ports = numbers.map(|number| {
                let mut port = self.port(&folder.join(format!("ports/{number}")), number, detail);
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

    fn nodes(&self, class: &str) -> Vec<Node> {
        let class = self.root.join("class").join(class);
        let node = |name: String| {
            let folder = class.join(&name);
            // Each uverbs node has its driver's ABI. The others share that of their class.
            let abi_folder = if name.starts_with("uverbs") {
                &folder
            } else {
                &class
            };
            Some(Node {
                device: text(&folder, "ibdev")?,
                port: number(&folder, "port"),
                node: char_device(&folder, &name, abi_folder)?,
            })
        };
        list(&class)
            .unwrap_or_default()
            .into_iter()
            .filter_map(node)
            .collect()
    }

    fn port(&self, folder: &Path, port: u32, detail: Detail) -> Port {
        let state = number(folder, "state").map_or(PortState::DOWN, PortState::new);
        let phys_state = number(folder, "phys_state").map_or(PhysState::DISABLED, PhysState::new);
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
        if detail >= Detail::Resources {
            let counters = folder.join("hw_counters");
            for name in list(&counters).unwrap_or_default() {
                if let Some(value) = number(&counters, &name).filter(|_| name != "lifespan") {
                    port = port.with_counter(name, value);
                }
            }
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
        .filter_map(|name| name.parse::<u8>().ok())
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

    fn read(sysfs: &mut Sysfs) -> Value {
        serde_json::from_str(&sysfs.read(Detail::Resources).unwrap().to_json()).unwrap()
    }

    #[test]
    fn sysfs_tells_what_netlink_told_of_the_same_kernel() {
        let tree = recorded_tree();
        let (got, want) = (
            read(&mut Sysfs::new(tree.path())),
            recording("devices.json"),
        );
        assert_eq!(got["rdma_cm"], want["rdma_cm"]);
        assert_eq!(got["devices"].as_array().unwrap().len(), 2);
        for at in 0..2 {
            let (got, mut want) = (&got["devices"][at], want["devices"][at].clone());
            want["uverbs"]["driver_id"] = Value::Null;
            for field in
                "index name node_guid sys_image_guid node_type protocol uverbs ports".split(' ')
            {
                assert_eq!(got[field], want[field], "{field}");
            }
        }
    }

    #[test]
    fn a_device_keeps_its_index_when_another_leaves() {
        let tree = recorded_tree();
        let mut sysfs = Sysfs::new(tree.path());
        read(&mut sysfs);
        fs::remove_file(tree.path().join("class/infiniband/rxe0")).unwrap();
        assert_eq!(read(&mut sysfs)["devices"][0]["index"], 1);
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
        let device = read(&mut Sysfs::new(tree.path()))["devices"][0].clone();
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
        let mut sysfs = Sysfs::new(tree.path());
        assert_eq!(
            sysfs.has_devices(),
            None,
            "without sysfs, only netlink can tell"
        );
        fs::create_dir_all(tree.path().join("class/net")).unwrap();
        assert_eq!(sysfs.has_devices(), Some(false));
        for name in ["mlx5_10", "mlx5_2"] {
            fs::create_dir_all(tree.path().join("class/infiniband").join(name)).unwrap();
        }
        assert_eq!(sysfs.has_devices(), Some(true));
        let inventory = sysfs.read(Detail::Devices).unwrap();
        let names: Vec<&str> = inventory.devices().iter().map(Device::name).collect();
        assert_eq!(names, ["mlx5_2", "mlx5_10"]);
    }
}
