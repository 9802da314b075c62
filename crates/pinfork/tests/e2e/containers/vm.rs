//! crun, and containers with real soft-RoCE devices.

use std::fs;

use pinfork_testkit::{Need, Ran, fixture, require, run, vm};
use serde_json::{Value, json};

use super::image::{EFA_JOB, write_bundle};
use super::node::Node;
use crate::PINFORK;

const REPORT: &str = "echo $(/guest fork-status) \
    netlink: $(rdma dev | busybox cut -d: -f2) \
    verbs: $(ibv_devices 2>/dev/null | busybox grep -o 'rxe[0-9]')";

/// `$1` is pinfork and `$2` the node's folder.
const PRELUDE: &str = r#"
set -eu
cd "$2"
mount -t cgroup2 cgroup2 /sys/fs/cgroup
pinfork=$1 socket=$2/run/agent.sock
start_agent() {
    "$pinfork" agent --socket "$socket" "$@" &
    agent=$!
    until [ -S "$socket" ]; do kill -0 $agent; sleep 0.1; done
}
stop_agent() { kill $agent; wait $agent; }
await() { timeout 300 sh -c 'until grep -q "$0" "$1"; do sleep 0.1; done' "$@"; }
report() { echo "$1: $(crun run --bundle "$1" "$1")"; }
"#;

const DEVICES: &str = r#"
start_agent

# This needs there to be no other network namespace yet.
rdma system set netns exclusive
report elsewhere
report beside
rdma system set netns shared 2>/dev/null ||
    timeout 60 sh -c 'until rdma system set netns shared 2>/dev/null; do sleep 0.2; done'

crun run --detach --bundle first first >first.out
crun run --detach --bundle second second >second.out
await ^ok first.out; await ^ok second.out
echo "first: $(head -n1 first.out)"
echo "second: $(head -n1 second.out)"
echo "exec: $(crun exec first busybox sh -c "$3")"
echo "port: $(crun exec first /guest hold-port)"

# One second is what the manual promises.
pid=$(crun state second | sed -n 's/.*"pid": *\([0-9]*\).*/\1/p')
mknod -m 666 "/proc/$pid/root/dev/infiniband/uverbs0" c 231 192
sleep 1
echo "plugged: $(crun exec second busybox sh -c "$3")"
for name in none narrowed widened; do report $name; done

# Linux sends events only into the network namespace of the device, which this one shares.
crun run --bundle monitor monitor >monitor.out &
await listening monitor.out
rdma link delete rxe1
rdma link delete rxe0
await heard monitor.out
echo "monitor: $(tail -n1 monitor.out)"
"#;

/// crun connects at `create`, and sends the handshake after the hooks or at `start`.
const LATE_START: &str = r#"
start_agent --devices none
crun create --bundle late late >late.out
crun run --bundle hook hook >hook.out &
hook=$!
report tsync
wait $hook
echo "hook: $(cat hook.out)"
stop_agent
start_agent --devices none
crun start late
await . late.out
echo "late: $(cat late.out)"
stop_agent
"#;

/// With no way to pin, the experiment can neither confirm nor refute the kernel's 1.
const NO_PINS: &str = r#"
echo 2 >/proc/sys/kernel/io_uring_disabled
ip link set dummy0 down
start_agent 2>aside.log
report efa
report narrowed
stop_agent
start_agent --only rxe0 2>only.log
report plain
cat aside.log only.log >&2
"#;

fn in_vm(node: &Node, devices: &str, script: &str, bundles: &[(&str, Value)]) -> Ran {
    for (name, config) in bundles {
        write_bundle(&node.path(name), config);
    }
    let script = format!("{PRELUDE}{script}");
    let mut command = vm();
    command.args(["-n", devices, "sh", "-c", &script, "sh", PINFORK]);
    run(command.arg(node.path(".")).arg(REPORT))
}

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
    let mut monitor = config(&[0], &[], "/guest monitor");
    monitor["linux"]["namespaces"] = beside["linux"]["namespaces"].clone();
    let bundles = [
        ("monitor", monitor),
        ("elsewhere", config(&[1], &[], REPORT)),
        ("beside", beside),
        ("first", config(&[0], &[], &stay)),
        ("second", config(&[1], &[], &stay)),
        ("none", config(&[], &[], REPORT)),
        ("narrowed", config(&[0, 1], &["--only", "rxe1"], REPORT)),
        ("widened", config(&[0], &["--only", "rxe0,rxe1"], REPORT)),
    ];
    let ran = in_vm(&node, "2", DEVICES, &bundles);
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
monitor: heard of rxe0
";
    assert_eq!((&*ran.stdout, &*ran.stderr, ran.status), (expected, "", 0));
}

#[test]
fn crun_may_start_late_and_a_kernel_that_says_1_is_left_to_say_it() {
    require!(
        Need::Vm,
        Need::Program("crun"),
        Need::Package("libibverbs-dev"),
        Need::Package("libfabric-dev"),
    );
    let node = Node::new();
    node.image().add_efa_job();
    let config = |profile: &Value, command: &[&str]| {
        let mut config = node.image().config(profile, command);
        config["process"]["user"] = json!({"uid": 0, "gid": 0});
        config
    };
    let (profile, ask) = (node.profile(&[]), ["/guest", "fork-status"]);
    let mut hook = config(&profile, &ask);
    hook["process"]["noNewPrivileges"] = json!(false);
    hook["hooks"] = json!({"createRuntime": [{"path": "/bin/sleep", "args": ["sleep", "12"]}]});
    let tsync = fixture("recordings/profiles-v1/denylist.base.json");
    let bundles = [
        ("late", config(&profile, &ask)),
        ("hook", hook),
        (
            "tsync",
            config(&node.profile(&[tsync.to_str().unwrap()]), &ask),
        ),
        ("efa", config(&profile, &EFA_JOB)),
        ("narrowed", config(&node.profile(&["--only", "rxe0"]), &ask)),
        ("plain", config(&profile, &ask)),
    ];
    let ran = in_vm(&node, "1", &format!("{LATE_START}{NO_PINS}"), &bundles);
    let expected = "\
tsync: UNNEEDED
hook: UNNEEDED
late: UNNEEDED
efa: fork survived
narrowed: DISABLED
plain: DISABLED
";
    assert_eq!((&*ran.stdout, ran.status), (expected, 0), "{}", ran.stderr);
    let overrides = |line: &&str| line.contains("COPY_ON_FORK=0") && line.contains("kernel");
    let overridden: Vec<_> = ran.stderr.lines().filter(overrides).collect();
    let names = |id: &str| overridden.iter().any(|line| line.contains(id));
    assert!(
        names("narrowed") && names("plain") && !names("efa"),
        "{}",
        ran.stderr
    );
}
