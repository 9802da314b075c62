//! crun, and containers with real soft-RoCE devices.

use std::fs;

use pinfork_testkit::{Need, require, run, vm};
use serde_json::{Value, json};

use super::image::write_bundle;
use super::node::Node;
use crate::PINFORK;

const REPORT: &str = "echo $(/guest fork-status) \
    netlink: $(rdma dev | busybox cut -d: -f2) \
    verbs: $(ibv_devices 2>/dev/null | busybox grep -o 'rxe[0-9]')";

/// `$1` is pinfork and `$2` the node's folder.
const SCRIPT: &str = r#"
set -eu
cd "$2"
mount -t cgroup2 cgroup2 /sys/fs/cgroup
"$1" agent --socket "$2/run/agent.sock" &
until [ -S run/agent.sock ]; do kill -0 $!; sleep 0.1; done
report() { echo "$1: $(crun run --bundle "$1" "$1")"; }

# This needs there to be no other network namespace yet.
rdma system set netns exclusive
report elsewhere
report beside
rdma system set netns shared 2>/dev/null ||
    timeout 60 sh -c 'until rdma system set netns shared 2>/dev/null; do sleep 0.2; done'

crun run --detach --bundle first first >first.out
crun run --detach --bundle second second >second.out
until grep -qx ok first.out && grep -qx ok second.out; do sleep 0.1; done
echo "first: $(head -n1 first.out)"
echo "second: $(head -n1 second.out)"
echo "exec: $(crun exec first busybox sh -c "$3")"
echo "port: $(crun exec first /guest hold-port)"

# One second is what the mirror promises.
pid=$(crun state second | sed -n 's/.*"pid": *\([0-9]*\).*/\1/p')
mknod -m 666 "/proc/$pid/root/dev/infiniband/uverbs0" c 231 192
sleep 1
echo "plugged: $(crun exec second busybox sh -c "$3")"
for name in none narrowed widened; do report $name; done
"#;

#[test]
fn under_crun_each_container_lists_only_the_devices_that_it_was_given() {
    require!(
        Need::Vm,
        Need::Program("crun"),
        Need::Package("libibverbs-dev"),
        Need::Package("ibverbs-utils"),
        Need::Package("ibverbs-providers"),
    );
    let node = Node::new();
    let image = node.image();
    let providers = fs::read_dir("/usr/lib/x86_64-linux-gnu/libibverbs")
        .unwrap()
        .flatten();
    let rxe = providers.map(|entry| entry.path().display().to_string());
    rxe.filter(|path| path.contains("librxe"))
        .for_each(|path| image.install(&path));
    for path in [
        "/usr/bin/rdma",
        "/usr/bin/ibv_devices",
        "/etc/libibverbs.d/rxe.driver",
    ] {
        image.install(path);
    }
    let config = |nodes: &[u32], options: &[&str], script: &str| {
        let mut config: Value =
            image.config(&node.profile(options), &["busybox", "sh", "-c", script]);
        let device = |n: &u32| {
            let path = format!("/dev/infiniband/uverbs{n}");
            json!({"path": path, "type": "c", "major": 231, "minor": 192 + n, "fileMode": 0o666})
        };
        config["linux"]["devices"] = nodes.iter().map(device).collect();
        // Files that the VM makes belong to root, and so must be the process that writes to them.
        config["process"]["user"] = json!({"uid": 0, "gid": 0});
        config
    };
    let stay: String = format!("{REPORT}; (echo hold-port; busybox sleep 600) | /guest");
    let mut beside: Value = config(&[1], &[], REPORT);
    beside["linux"]["namespaces"] = json!([{"type": "pid"}, {"type": "mount"}]);
    let bundles = [
        ("elsewhere", config(&[1], &[], REPORT)),
        ("beside", beside),
        ("first", config(&[0], &[], &stay)),
        ("second", config(&[1], &[], &stay)),
        ("none", config(&[], &[], REPORT)),
        ("narrowed", config(&[0, 1], &["--only", "rxe1"], REPORT)),
        ("widened", config(&[0], &["--only", "rxe0,rxe1"], REPORT)),
    ];
    for (name, config) in bundles {
        write_bundle(&node.path(name), &config);
    }

    let mut command = vm();
    let ran = run(command
        .args(["sh", "-c", SCRIPT, "sh", PINFORK])
        .arg(node.path("."))
        .arg(REPORT));
    let expected = "\
elsewhere: UNNEEDED netlink: verbs:
beside: UNNEEDED netlink: rxe1 verbs: rxe1
first: UNNEEDED netlink: rxe0 verbs: rxe0
second: UNNEEDED netlink: rxe1 verbs: rxe1
exec: UNNEEDED netlink: rxe0 verbs: rxe0
port: EADDRINUSE
plugged: UNNEEDED netlink: rxe0 rxe1 verbs: rxe0 rxe1
none: UNNEEDED netlink: verbs:
narrowed: UNNEEDED netlink: rxe1 verbs: rxe1
widened: UNNEEDED netlink: rxe0 verbs: rxe0
";
    assert_eq!((&*ran.stdout, &*ran.stderr, ran.status), (expected, "", 0));
}
