//! The guest's sysfs, beside the real one.

use std::collections::BTreeMap;

use crate::{output, require_vm};

/// What the case `name` found at each path.
fn found(name: &str) -> BTreeMap<String, String> {
    let output = output(name);
    let pairs = output.lines().map(|line| line.split_once('\t').unwrap());
    pairs.map(|(a, b)| (a.into(), b.into())).collect()
}

#[test]
fn ibv_query_pkey_works_without_share_host() {
    require_vm!();
    let mut lines: Vec<_> = output("pkey").lines().map(String::from).collect();
    lines.sort();
    assert_eq!(lines, ["rxe0: 0xffff", "rxe1: 0xffff"]);
}

#[test]
fn each_path_of_the_tree_leads_where_it_does_natively_and_holds_the_same() {
    require_vm!();
    let (ours, native) = (found("found"), found("found-native"));
    assert!(ours.len() > 200, "{ours:#?}");
    assert!(ours.keys().eq(native.keys()));
    for (path, ours) in &ours {
        assert_eq!(ours, &native[path], "{path}");
    }
}

#[test]
fn the_tree_has_all_of_each_visible_device_and_of_its_node() {
    require_vm!();
    let tree = found("tree");
    let mut native = found("tree-native");
    let is_visible = |path: &str| path.contains("/rxe1") || path.contains("/mlx5_0");
    native.retain(|path, _| is_visible(path) && !path.contains("/power"));
    assert!(
        native
            .values()
            .any(|v| v == "cannot read: Invalid argument")
    );
    for (path, native) in &native {
        assert_eq!(tree.get(path), Some(native), "{path}");
    }
    let owners = tree.iter().filter(|(path, _)| path.ends_with("/ibdev"));
    let owners: Vec<_> = owners.map(|(_, device)| device.trim_end()).collect();
    assert_eq!(owners, ["mlx5_0", "rxe1"]);
    let card = "/sys/devices/pci0000:00/0000:00:10.0";
    assert_eq!(tree[&format!("{card}/vendor")], "0x15b3 ");
    // The sentry is root there, and its guest still reads only what any user may.
    assert_eq!(tree[&format!("{card}/config")].len(), 64);
}

#[test]
fn a_hidden_device_is_nowhere_in_sysfs_with_or_without_share_host() {
    require_vm!();
    let (closed, shared) = (output("tree"), output("tree-shared"));
    for hidden in ["rxe0", "uverbs1", "dummy0"] {
        assert!(!closed.contains(hidden), "{hidden} in {closed}");
    }
    assert!(shared.contains("rxe1") && shared.contains("/class/net/lo"));
    for hidden in ["rxe0", "uverbs0", "uverbs1", "mlx5", "0000:00:10.0"] {
        assert!(!shared.contains(hidden), "{hidden} in {shared}");
    }
}
