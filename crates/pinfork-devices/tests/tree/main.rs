//! The guest's sysfs, over a made-up host. The sentry's tests hold it to a real kernel.

#![allow(unreachable_pub)]

mod host;

use std::fs;
use std::path::{Path, PathBuf};

use pinfork_devices::{SysfsKind, SysfsTree};
use pinfork_provider::{CharDevice, Device, Errno, Inventory};

use host::{GPU, Host, ROOT_PORT, SECRET, SWITCH};

const DEVICE: &str = "class/infiniband/mlx5_1";

fn text(tree: &SysfsTree, path: &str) -> Result<String, Errno> {
    let text = String::from_utf8(tree.read(path)?).unwrap();
    Ok(text.trim_end().to_owned())
}

fn names(tree: &SysfsTree, folder: &str) -> Vec<String> {
    let entries = tree.list(folder).unwrap();
    entries.into_iter().map(|(name, _)| name).collect()
}

/// Each path below `folder`, with its kind and with what it holds or links to.
fn everything(tree: &SysfsTree, folder: &Path) -> Vec<(PathBuf, SysfsKind, String)> {
    let mut found = Vec::new();
    for (name, kind) in tree.list(folder).unwrap() {
        let path = folder.join(name);
        assert_eq!(tree.lookup(&path).unwrap().kind(), kind, "{path:?}");
        let contents = match kind {
            SysfsKind::File => String::from_utf8(tree.read(&path).unwrap()).unwrap(),
            SysfsKind::Link => tree.read_link(&path).unwrap().display().to_string(),
            SysfsKind::Folder => {
                found.extend(everything(tree, &path));
                String::new()
            }
        };
        found.push((path, kind, contents));
    }
    found
}

#[test]
fn libibverbs_and_librdmacm_find_a_device_and_its_node() {
    let host = Host::new();
    let tree = host.tree();
    assert_eq!(names(&tree, "class/infiniband"), ["mlx5_1"]);
    let nodes = names(&tree, "/class/infiniband_verbs");
    assert_eq!(nodes, ["abi_version", "uverbs1"]);
    for (path, expected) in [
        ("class/infiniband_verbs/abi_version", "6"),
        ("class/infiniband_verbs/uverbs1/ibdev", "mlx5_1"),
        ("class/infiniband_verbs/uverbs1/device/vendor", "card"),
        ("class/infiniband/mlx5_1/ports/1/pkeys/0", "0xffff"),
        ("class/misc/rdma_cm/abi_version", "4"),
    ] {
        assert_eq!(text(&tree, path).as_deref(), Ok(expected), "{path}");
    }
}

#[test]
fn nccl_finds_its_way_from_a_card_and_from_a_gpu_to_the_root_port() {
    let host = Host::new();
    let tree = SysfsTree::new(&Host::inventory(), &host.options().with_pci_device(GPU));
    let card = tree.resolve(format!("{DEVICE}/device")).unwrap();
    assert_eq!(card.path(), Path::new(SWITCH).join("0000:02:00.1"));
    for (address, own, parents) in [
        // NCCL asks for function 0, which is hidden, so the visible function stands in.
        ("0000:02:00.0", "card", "switch"),
        ("0000:01:00.0", "switch", "root port"),
        (GPU, "gpu", "root port"),
    ] {
        let bus = &address[.."0000:00".len()];
        let function = format!("class/pci_bus/{bus}/../../{address}");
        assert_eq!(text(&tree, &format!("{function}/class")).unwrap(), own);
        let upstream = text(&tree, &format!("{function}/../max_link_speed"));
        assert_eq!(upstream.unwrap(), parents);
    }
    let cpus = text(&tree, "devices/system/node/node1/cpumap");
    assert_eq!(cpus.unwrap(), "f0");
    let without_gpu = host.tree().resolve(format!("{ROOT_PORT}/{GPU}"));
    assert_eq!(without_gpu, Err(Errno::ENOENT));
}

#[test]
fn libpci_finds_what_it_would_end_the_program_without() {
    let host = Host::new();
    let tree = host.tree();
    let functions = names(&tree, "bus/pci/devices");
    assert_eq!(functions.len(), 4);
    for function in functions {
        for file in ["class", "device", "irq", "resource", "vendor"] {
            let path = format!("bus/pci/devices/{function}/{file}");
            assert!(tree.read(&path).is_ok(), "{path}");
        }
    }
    let header = tree.read(format!("{DEVICE}/device/config"));
    assert_eq!(header.unwrap().len(), 64);
    let without_cards = SysfsTree::new(&Inventory::no_devices(), &host.options());
    assert!(names(&without_cards, "bus/pci/devices").is_empty());
}

#[test]
fn a_hidden_device_is_in_no_name_link_or_file() {
    let host = Host::new();
    let options = host.options().with_interfaces().with_pci_device(GPU);
    let tree = SysfsTree::new(&Host::inventory(), &options);
    let all = everything(&tree, Path::new(""));
    assert!(all.len() > 80, "{all:#?}");
    for entry in all {
        let entry = format!("{entry:?}");
        assert!(!entry.contains(SECRET), "{entry}");
        assert!(!entry.contains("uverbs0"), "{entry}");
    }
    assert_eq!(names(&tree, "class/net"), ["lo", "mlx5_1n"]);
    assert_eq!(names(&host.tree(), "class/net"), ["mlx5_1n"]);
}

#[test]
fn what_is_not_listed_cannot_be_reached_by_its_path() {
    let host = Host::new();
    let tree = host.tree();
    for below in [
        "../hidden_0",
        "../../../0000:02:00.0/infiniband",
        "subsystem/hidden_0",
        "device/physfn",
        "device/resource0",
        "device/driver/0000:02:00.0",
        "iov",
        "only_for_root",
        "ports/1/peer",
        "ports/1/outside/passwd",
        "../../../../../../../../../../../../../../etc/passwd",
    ] {
        let path = format!("{DEVICE}/{below}");
        assert!(
            below.starts_with("../h") || host.path(&path).exists(),
            "{path}"
        );
        assert_eq!(tree.lookup(&path), Err(Errno::ENOENT), "{path}");
        assert_eq!(tree.read(&path), Err(Errno::ENOENT), "{path}");
    }
    assert_eq!(tree.resolve("/../class/../.."), tree.resolve(""));
}

#[test]
fn every_link_leads_where_its_text_says_and_where_the_hosts_does() {
    let host = Host::new();
    let tree = host.tree();
    for (path, kind, text) in everything(&tree, Path::new("")) {
        if kind == SysfsKind::Link {
            let target = tree.resolve(&path).unwrap();
            assert_eq!(tree.resolve(path.with_file_name(text)).unwrap(), target);
            let on_host = |path: &Path| fs::canonicalize(host.path("").join(path)).unwrap();
            assert_eq!(on_host(&path), on_host(target.path()));
        }
    }
    // libfabric and UCX take the last name of a link's text.
    let parent = tree.read_link(format!("{DEVICE}/device")).unwrap();
    assert_eq!(parent, Path::new("../../../0000:02:00.1"));
}

#[test]
fn ports_are_read_anew_at_each_call() {
    let host = Host::new();
    let tree = host.tree();
    let state = format!("{DEVICE}/ports/1/state");
    assert_eq!(text(&tree, &state).unwrap(), "4: ACTIVE");
    host.write(&state, "1: DOWN");
    host.write(&format!("{DEVICE}/ports/1/pkeys/1"), "0x8001");
    assert_eq!(text(&tree, &state).unwrap(), "1: DOWN");
    assert_eq!(names(&tree, &format!("{DEVICE}/ports/1/pkeys")), ["0", "1"]);
}

#[test]
fn a_device_that_takes_a_visible_ones_name_stays_hidden() {
    let host = Host::new();
    let before = host.tree();
    let card = format!("{SWITCH}/0000:02:00.1");
    let folder = host.path(&format!("{card}/infiniband/mlx5_1"));
    fs::rename(folder, host.path("unplugged")).unwrap();
    host.add_device(&card, "mlx5_1", 2);

    let guid = format!("{DEVICE}/node_guid");
    assert_eq!(before.read(&guid), Err(Errno::ENOENT));
    assert_eq!(names(&before, DEVICE), ["device", "subsystem"]);
    assert!(names(&host.tree(), "class/infiniband").is_empty());
}

#[test]
fn a_description_cannot_name_another_devices_node_or_folder() {
    let host = Host::new();
    let wrong_node = Device::new(1, "mlx5_1")
        .with_guids(0x0002_c903_0000_0001, 0)
        .with_uverbs(Some(CharDevice::new("uverbs0", 231, 192, 1)));
    let inventory = Inventory::new([wrong_node]).unwrap();
    let tree = SysfsTree::new(&inventory, &host.options().with_pci_device("../drivers"));
    assert_eq!(names(&tree, "class/infiniband_verbs"), ["abi_version"]);
    assert!(names(&tree, "bus/pci/drivers/mlx5_core").is_empty());
}

#[test]
fn a_wrong_kind_of_entry_gets_the_errno_of_linux() {
    let host = Host::new();
    let tree = host.tree();
    let file = format!("{DEVICE}/node_guid");
    for after in ["/", "/.", "/..", "/x"] {
        assert_eq!(tree.lookup(file.clone() + after), Err(Errno::ENOTDIR));
    }
    assert_eq!(tree.list(&file), Err(Errno::ENOTDIR));
    assert_eq!(tree.read_link(&file), Err(Errno::EINVAL));
    assert_eq!(tree.read(DEVICE), Err(Errno::EISDIR));
    assert_eq!(tree.lookup(DEVICE).unwrap().mode(), 0o120_777);
    assert_eq!(tree.lookup(format!("{DEVICE}/")).unwrap().mode(), 0o040_755);
    assert_eq!(tree.lookup(&file).unwrap().mode(), 0o100_444);
}

#[test]
fn a_host_without_sysfs_gives_an_empty_tree() {
    let host = Host::new();
    let options = host.options().with_root(host.path("nothing"));
    let tree = SysfsTree::new(&Host::inventory(), &options);
    assert_eq!(tree.list("/"), Ok(Vec::new()));
}
