//! In a container too, a NETLINK_RDMA socket is a descriptor like any other.

use std::fs;

use pinfork_testkit::{Need, available, fixture, require};

use super::RUNC;
use super::node::Node;
use crate::ordinary_sockets::{FLAGS, LIBRARIES, assert_all_worked};

#[test]
fn a_containers_socket_is_selected_polled_copied_inherited_and_closed_by_exec() {
    if !available(&RUNC) || !available(&LIBRARIES) {
        return;
    }
    let node = Node::new();
    (node.image()).compile("clients/ordinary_socket.c", "ordinary", &FLAGS);
    let _agent = node.agent(&[]);
    let allowlist = fixture("recordings/profiles-v1/allowlist.base.json");
    let mut base: serde_json::Value =
        serde_json::from_slice(&fs::read(allowlist).unwrap()).unwrap();
    let allowed = base["syscalls"][0]["names"].as_array_mut().unwrap();
    allowed.extend(["pause", "pselect6"].map(Into::into));
    fs::write(node.path("base.json"), base.to_string()).unwrap();
    let profile = node.profile(&[node.path("base.json").to_str().unwrap()]);
    for threads in ["alone", "threaded"] {
        assert_all_worked(&node.run(&profile, &["/ordinary", threads]).success());
    }
    assert_eq!(node.log(), "");
}

#[test]
fn iwpmd_waits_for_its_socket_in_a_container() {
    if !available(&RUNC) {
        return;
    }
    require!(Need::Package("rdma-core"));
    let node = Node::new();
    node.image().install("/usr/sbin/iwpmd");
    let _agent = node.agent(&[]);
    let script = fs::read_to_string(fixture("clients/start-iwpmd")).unwrap();
    let ran = node.run(&node.profile(&[]), &["busybox", "sh", "-c", &script]);
    assert_eq!(ran.success(), "iwpmd waits\n");
}
