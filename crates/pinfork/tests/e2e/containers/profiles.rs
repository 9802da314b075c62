//! `pinfork profile`, and containers that have a profile which an earlier release merged.

use std::fs;

use pinfork_testkit::{Deny, Ran, available, fixture, run};
use serde_json::{Value, json};

use super::node::Node;
use super::{RUNC, wait_until};
use crate::PINFORK;

/// A stored profile of an earlier format, for this node's agent.
fn stored(node: &Node, name: &str) -> Value {
    let text = fs::read(fixture(&format!("recordings/profiles-{name}.json"))).unwrap();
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
fn a_stored_profile_is_left_to_the_kernel_and_the_logged_command_upgrades_it() {
    if !available(&RUNC) {
        return;
    }
    let node = Node::new();
    let _agent = node.agent(&[]);
    let kernels_answer = node.start(&Value::Null).ask("fork-status");
    let names = ["v1/none", "v1/allowlist", "v2/none", "v2/allowlist"];
    for name in names {
        let stored = stored(&node, name);
        let upgraded: Value = serde_json::from_str(&merge(&node, &stored).success()).unwrap();
        for (profile, answer) in [(stored, &*kernels_answer), (upgraded, "UNNEEDED")] {
            let mut container = node.start(&profile);
            assert_eq!(container.ask("fork-status"), answer);
            assert_eq!(container.exec("fork-status"), answer);
            assert_eq!(container.ask("loopback"), "ok");
            let is_denied = container.ask("audit") == "EINVAL";
            assert_eq!(is_denied, name.ends_with("allowlist"));
        }
    }
    let log = node.log();
    let command = format!("pinfork profile --socket {}", node.socket().display());
    assert_eq!(log.lines().count(), names.len());
    assert!(log.lines().all(|line| line.contains(&command)));
}

#[test]
fn a_stored_profile_is_refused_if_its_devices_were_to_be_chosen() {
    if !available(&RUNC) {
        return;
    }
    for (options, metadata) in [(&["--devices", "none"][..], ""), (&[], "only=mlx5_0")] {
        let node = Node::new();
        let _agent = node.agent(options);
        let mut profile = stored(&node, "v2/none");
        profile["listenerMetadata"] = json!(metadata);
        assert_ne!(node.run(&profile, &["busybox", "sleep", "60"]).status, 0);
        wait_until("the refusal is logged", || {
            node.log().contains("pinfork profile")
        });
        assert!(node.log().contains("it is killed") && node.servers().is_empty());
    }
}

#[test]
fn a_descriptor_that_a_container_may_not_take_is_logged_once_with_the_cure() {
    if !available(&RUNC) {
        return;
    }
    let (node, deny) = (Node::new(), Deny::build());
    let mut agent = deny.command(&["addfd"], PINFORK);
    let _agent = node.start_agent(agent.args(["agent", "--socket"]).arg(node.socket()));
    let mut container = node.start(&node.profile(&[]));
    assert_eq!(container.ask("fork-status"), "DISABLED");
    assert_eq!(container.ask("fork-status"), "DISABLED");
    let log = node.log();
    assert_eq!(log.lines().count(), 1);
    assert!(
        [&container.id, "SELinux", "label=disable"]
            .iter()
            .all(|word| log.contains(word))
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
fn a_misspelt_key_is_merged_with_a_warning() {
    let base = json!({"defaultAction": "SCMP_ACT_ALLOW", "syscall": [
        {"names": ["mount"], "action": "SCMP_ACT_ERRNO"},
    ]});
    let ran = merge(&Node::new(), &base);
    assert_eq!(ran.stderr.lines().count(), 1, "{ran:?}");
    assert!(ran.stderr.contains(r#"did you mean "syscalls"?"#));
    assert!(ran.success().contains("SCMP_ACT_NOTIFY"));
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
