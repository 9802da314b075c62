//! `pinfork profile`, and containers that have a profile which the first release merged.

use std::fs;

use pinfork_testkit::{Deny, Ran, available, fixture, run};
use serde_json::{Value, json};

use super::RUNC;
use super::node::Node;
use crate::PINFORK;

/// A stored profile of format 1, for this node's agent.
pub(super) fn stored(node: &Node, name: &str) -> Value {
    let text = fs::read(fixture(&format!("recordings/profiles-v1/{name}.json"))).unwrap();
    let mut profile: Value = serde_json::from_slice(&text).unwrap();
    profile["listenerPath"] = json!(node.socket());
    profile
}

fn merge(node: &Node, base: &Value) -> Ran {
    fs::write(node.path("base.json"), base.to_string()).unwrap();
    let input = fs::File::open(node.path("base.json")).unwrap();
    run(node.pinfork("profile").arg("-").stdin(input))
}

#[test]
fn a_stored_profile_is_served_and_so_is_its_upgrade() {
    if !available(&RUNC) {
        return;
    }
    let node = Node::new();
    let _agent = node.agent(&[]);
    for name in ["none", "allowlist"] {
        let stored = stored(&node, name);
        let upgraded: Value = serde_json::from_str(&merge(&node, &stored).success()).unwrap();
        assert_ne!(stored, upgraded);
        for profile in [stored, upgraded] {
            let mut container = node.start(&profile);
            assert_eq!(container.ask("fork-status"), "UNNEEDED");
            assert_eq!(container.exec("fork-status"), "UNNEEDED");
            assert_eq!(container.ask("loopback"), "ok");
            assert_eq!(container.ask("audit") == "EINVAL", name == "allowlist");
        }
    }
    assert_eq!(node.log(), "");
}

/// Under format 1 a socket must be a real descriptor, whatever this machine's limits are.
#[test]
fn a_descriptor_that_a_container_may_not_take_is_logged_once_with_the_cure() {
    if !available(&RUNC) {
        return;
    }
    let (node, deny) = (Node::new(), Deny::build());
    let mut agent = deny.command(&["addfd"], PINFORK);
    let _agent = node.start_agent(agent.args(["agent", "--socket"]).arg(node.socket()));
    let mut container = node.start(&stored(&node, "none"));
    assert_eq!(container.ask("fork-status"), "DISABLED");
    assert_eq!(container.ask("fork-status"), "DISABLED");
    let log = node.log();
    assert_eq!(log.lines().count(), 1);
    assert!(
        [&container.id, "SELinux", "label=disable"]
            .iter()
            .all(|word| log.contains(word))
    );
    assert_eq!(
        node.start(&node.profile(&[])).ask("fork-status"),
        "UNNEEDED"
    );
}

#[test]
fn every_usual_limit_on_descriptors_is_served() {
    if !available(&RUNC) {
        return;
    }
    let node = Node::new();
    let (profile, _agent) = (node.profile(&[]), node.agent(&[]));
    let most = rustix::process::getrlimit(rustix::process::Resource::Nofile).maximum;
    let most = most.unwrap_or(1 << 20);
    for (soft, hard) in [(256, 256), (1024, 1024), (1024, most), (most, most)] {
        let mut config = node.image().config(&profile, &["/guest", "fork-status"]);
        config["process"]["rlimits"] =
            json!([{"type": "RLIMIT_NOFILE", "soft": soft, "hard": hard}]);
        assert_eq!(
            run(&mut node.runc_run(&node.new_id(), &config)).success(),
            "UNNEEDED\n"
        );
    }
    assert_eq!(node.log(), "");
}

#[test]
fn a_base_that_cannot_be_merged_prints_nothing_and_names_the_rule() {
    let base = json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [
        {"names": ["mount\u{1b}[2J"], "action": "SCMP_ACT_NOTIFY"},
    ]});
    let ran = merge(&Node::new(), &base);
    assert_eq!((ran.status, &*ran.stdout), (1, ""));
    assert!(ran.stderr.contains("syscalls[0] (mount") && !ran.stderr.contains('\u{1b}'));
}

#[test]
fn a_base_under_which_libibverbs_cannot_ask_is_merged_with_a_warning() {
    let base = json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [
        {"names": ["sendmsg", "recvmsg"], "action": "SCMP_ACT_ERRNO"},
    ]});
    let ran = merge(&Node::new(), &base);
    assert!(
        ran.stderr.starts_with("pinfork: warning: ") && ran.stderr.contains("sendmsg, recvmsg"),
        "{ran:?}"
    );
    assert!(ran.success().contains("SCMP_ACT_NOTIFY"));
}
