//! Real clients under runc and podman.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use pinfork_testkit::{Need, available, fixture, require, run};
use serde_json::{Value, json};

use super::RUNC;
use super::image::EFA_JOB;
use super::node::Node;
use crate::PINFORK;

const PODMAN_PROFILE: &str = "/usr/share/containers/seccomp.json";

/// A profile with no agent. Where the host itself has NETLINK_RDMA, it stands for one that has not.
fn without_agent(node: &Node) -> Value {
    if node.run(&Value::Null, &["/guest", "fork-status"]).success() == "DISABLED\n" {
        return Value::Null;
    }
    let is = |index: u8, value: i32| json!({"index": index, "op": "SCMP_CMP_EQ", "value": value});
    json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [
        {"names": ["socket"], "action": "SCMP_ACT_ERRNO", "args": [is(0, 16), is(2, 20)]},
    ]})
}

#[test]
fn libibverbs_hears_unneeded_only_with_the_agent_and_also_through_exec() {
    if !available(&RUNC) {
        return;
    }
    let node = Node::new();
    let mut before = node.start(&without_agent(&node));
    assert_eq!(before.ask("fork-status"), "DISABLED");
    assert_eq!(before.exec("fork-status"), "DISABLED");

    let _agent = node.agent(&[]);
    let mut after = node.start(&node.profile(&[]));
    assert_eq!(after.ask("fork-status"), "UNNEEDED");
    assert_eq!(after.exec("fork-status"), "UNNEEDED");
    assert_eq!(after.ask("loopback"), "ok");
    assert_eq!(node.log(), "");
}

#[test]
fn the_efa_job_survives_only_with_the_agent() {
    if !available(&RUNC) {
        return;
    }
    require!(Need::Package("libfabric-dev"));
    let node = Node::new();
    node.image().add_efa_job();
    let before = node.run(&without_agent(&node), &EFA_JOB);
    assert_eq!(before.status, 134, "{before:?}");
    let _agent = node.agent(&[]);
    assert_eq!(
        node.run(&node.profile(&[]), &EFA_JOB).success(),
        "fork survived\n"
    );
}

#[test]
fn each_container_hears_the_result_of_its_own_experiment() {
    if !available(&RUNC) {
        return;
    }
    require!(Need::Program("setpriv"), Need::Program("prlimit"));
    let node = Node::new();
    let with_memlock = |limit: &str| {
        let mut agent = Command::new("setpriv");
        agent.args([
            "--bounding-set=-ipc_lock",
            "prlimit",
            limit,
            PINFORK,
            "agent",
        ]);
        agent.args([
            "--pin-sources=io_uring",
            "--require-copy-on-fork",
            "--socket",
        ]);
        agent.arg(node.socket());
        agent
    };
    let refused = run(&mut with_memlock("--memlock=0"));
    assert!(
        refused.status == 1 && !node.socket().exists(),
        "{refused:?}"
    );

    let _agent = node.start_agent(&mut with_memlock("--memlock=4194304"));
    let mut early = node.start(&node.profile(&[]));
    assert_eq!(early.ask("fork-status"), "UNNEEDED");
    let pid = node.processes("pinfork-accept").remove(0);
    run(Command::new("prlimit").args(["--memlock=0", "--pid", &pid])).success();
    let mut late = node.start(&node.profile(&[]));
    assert_eq!(late.ask("fork-status"), "DISABLED");
    assert_eq!(early.ask("fork-status"), "UNNEEDED");
    assert!(node.log().contains(&late.id) && !node.log().contains(&early.id));
}

#[test]
fn podman_keeps_its_denials_under_its_merged_default_profile() {
    if !available(&RUNC) {
        return;
    }
    require!(
        Need::Program("podman"),
        Need::Package("golang-github-containers-common")
    );
    let node = Node::new();
    let merged: PathBuf = node.path("merged.json");
    fs::write(
        &merged,
        run(node.pinfork("profile").arg(PODMAN_PROFILE)).success(),
    )
    .unwrap();
    let again: String = run(node.pinfork("profile").arg(&merged)).success();
    assert!(
        again == fs::read_to_string(&merged).unwrap(),
        "a second merge changed it"
    );

    let podman = |profile: &str, cap: &str, command: &[&str]| {
        let mut podman = Command::new("podman");
        for option in ["root", "runroot", "tmpdir"] {
            podman
                .arg(format!("--{option}"))
                .arg(node.path(&format!("podman-{option}")));
        }
        let options = "--runtime runc --cgroup-manager cgroupfs --storage-driver vfs \
                       --events-backend none run --rm --network none \
                       --ulimit nofile=1024:1024 --ulimit nproc=1024:1024";
        podman.args(options.split(' ')).args([cap, "AUDIT_WRITE"]);
        podman.arg(format!("--security-opt=seccomp={profile}"));
        run(podman.arg("--rootfs").arg(&node.image().0).args(command)).success()
    };
    let _agent = node.agent(&[]);
    for cap in ["--cap-drop", "--cap-add"] {
        let before: String = podman(PODMAN_PROFILE, cap, &["/guest", "audit", "loopback"]);
        assert_eq!(before == "EINVAL\nok\n", cap == "--cap-drop", "{before}");
        let asked = ["/guest", "audit", "loopback", "fork-status"];
        assert_eq!(
            podman(merged.to_str().unwrap(), cap, &asked),
            before + "UNNEEDED\n"
        );
    }
}

#[test]
fn metadata_narrows_described_devices_and_never_widens_them() {
    if !available(&RUNC) {
        return;
    }
    require!(Need::Package("iproute2"));
    let node = Node::new();
    node.image().install("/usr/bin/rdma");
    let file: PathBuf = node.path("devices.json");
    fs::write(
        &file,
        r#"{"devices": [{"name": "a0"}, {"name": "b0"}, {"name": "c0"}]}"#,
    )
    .unwrap();
    let _agent = node.agent(&["--devices", file.to_str().unwrap(), "--only", "a0,b0"]);
    fs::remove_file(&file).unwrap();
    let seen = |profile: &Value| -> Vec<String> {
        let list: String = node.run(profile, &["rdma", "dev"]).success();
        list.lines()
            .map(|line| line.split(": ").nth(1).unwrap().into())
            .collect()
    };

    assert_eq!(seen(&node.profile(&[])), ["a0", "b0"]);
    assert_eq!(seen(&node.profile(&["--only", "b0,c0"])), ["b0"]);
    let mut mistyped: Value = node.profile(&[]);
    mistyped["listenerMetadata"] = json!("format=3;olny=a0");
    assert_eq!(seen(&mistyped), [""; 0]);
    assert!(node.log().contains("olny=a0"));
}

#[test]
fn the_capabilities_of_the_systemd_unit_are_enough() {
    if !available(&RUNC) {
        return;
    }
    require!(Need::Program("setpriv"));
    let unit: String = fs::read_to_string(fixture("../packaging/pinfork-agent.service")).unwrap();
    let caps = unit
        .lines()
        .find_map(|line| line.strip_prefix("CapabilityBoundingSet="));
    let caps: String = caps
        .unwrap()
        .replace("CAP_", "+")
        .replace(' ', ",")
        .to_lowercase();
    let node = Node::new();
    let mut agent = Command::new("setpriv");
    agent.args([
        "--no-new-privs",
        &format!("--bounding-set=-all,{caps}"),
        PINFORK,
    ]);
    let _agent = node.start_agent(agent.args(["agent", "--socket"]).arg(node.socket()));
    let mut container = node.start(&node.profile(&[]));
    assert_eq!(container.ask("fork-status"), "UNNEEDED");
    assert_eq!(container.exec("fork-status"), "UNNEEDED");
    assert_eq!(node.log(), "");
}

#[test]
fn an_agent_that_cannot_see_the_runtime_names_the_pid_namespace() {
    if !available(&RUNC) {
        return;
    }
    let node = Node::new();
    let mut agent = Command::new("unshare");
    agent.args([
        "--pid",
        "--kill-child",
        "--mount-proc",
        PINFORK,
        "agent",
        "-v",
        "--socket",
    ]);
    let _agent = node.start_agent(agent.arg(node.socket()));
    let asked = ["/guest", "fork-status", "loopback"];
    assert_eq!(
        node.run(&node.profile(&[]), &asked).success(),
        node.run(&Value::Null, &asked).success()
    );
    let log = node.log();
    assert!(log.contains("PID namespace") && !log.contains("CAP_") && !log.contains(": serving"));
}

#[test]
fn a_runtime_in_a_nested_pid_namespace_is_served_without_trusting_its_process_ids() {
    if !available(&RUNC) {
        return;
    }
    let node = Node::new();
    let _agent = node.agent(&[]);
    let config = (node.image()).config(&node.profile(&[]), &["/guest", "fork-status"]);
    let runc = node.runc_run(&node.new_id(), &config);
    let mut nested = Command::new("unshare");
    nested
        .args(["--pid", "--fork", "--mount-proc", "runc"])
        .args(runc.get_args());
    assert_eq!(run(&mut nested).success(), "UNNEEDED\n");
    assert!(node.log().contains("another PID namespace"));
}
