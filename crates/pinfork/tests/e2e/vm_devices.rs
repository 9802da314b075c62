//! The host's devices under `run`, beside what Linux itself says of them. It boots the VM once.

#[path = "../../../pinfork-nldev/examples/devices.rs"]
mod nldev_example;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use pinfork_testkit::{Need, compile, fixture, require, run, scratch, vm};
use serde_json::Value;

use crate::{PINFORK, pinfork};

/// Each `name` file is what a client printed by itself, and `name.run` what it printed under `run`.
const SCRIPT: &str = r#"
set -eu
cd "$3"
pinfork=$1
# The verbs source would send packets, and so change the counters that are compared.
serve() { "$pinfork" run --always-serve --pin-sources io_uring "$@"; }
nobody() { setpriv --reuid 65534 --regid 65534 --clear-groups "$@"; }
both() { nobody sh -ec "$2" >"$1"; serve -- sh -ec "$2" >"$1.run"; }

"$pinfork" query --json >snapshot
serve -- "$pinfork" query --json >snapshot.run
"$2" --exact vm_devices::the_nldev_example --ignored --nocapture >example
both devices 'rdma -d link; rdma -d dev; rdma system; rdma statistic; ibv_devices'
"$pinfork" run --only rxe1 -- sh -ec 'rdma link; rdma resource; ibv_devices' >only
! "$pinfork" run --only rxe7 -- true 2>unknown

serve -- ibv_rc_pingpong -d rxe0 -g 1 -n 20 >server &
until ss -Hltn | grep -q :18515; do kill -0 $!; sleep 0.1; done
both resources 'rdma resource; for kind in qp cq mr pd ctx; do rdma resource show $kind; done'
serve -- ibv_rc_pingpong -d rxe0 -g 1 -n 20 localhost >client
wait $!

# One second is what the manual promises, counted from when the kernel knows.
serve -- sh -ec '
    rdma link show rxe0/1
    ip link set dummy0 down
    until grep -q DOWN /sys/class/infiniband/rxe0/ports/1/state; do sleep 0.1; done
    sleep 1
    rdma link show rxe0/1' >down

soon() { for _ in {1..300}; do "$@" && return; sleep 0.5; done; echo "never: $*" >&2; false; }

# `--only` takes the names of devices that exist, so `late` is there at first.
ip link add early type dummy
rdma link add late type rxe netdev early
python3 -S "$4" --listen >events &
bare=$!
"$pinfork" run --only rxe1,late -- python3 -S "$4" --listen >events.only &
soon grep -q ready events
soon grep -q ready events.only
rdma link delete late
python3 -S "$4" >/dev/null
# The last event is that rxe1, whose name is here in hexadecimal, is gone.
soon grep -q 7278653100 events
soon grep -q 7278653100 events.only
kill $bare $!

# The only device left has an index that no count of sysfs would give it. Without netlink,
# libibverbs knows its driver by its name.
rdma link delete rxe0
ip link set other up
rdma link add rxe9 type rxe netdev other
rdma dev set rxe9 name a/b
both slash 'rdma link'
rdma dev set a/b name rxe9
blind() { LD_PRELOAD=$PWD/hide_netlink_rdma.so serve -- env -u LD_PRELOAD "$@"; }
listens() { rdma resource show cm_id | grep -q LISTEN; }
blind "$pinfork" query >unlisted
blind timeout 120 rping -s -a 192.0.2.1 -C 3 &
soon listens
blind timeout 120 rping -c -a 192.0.2.1 -C 3 -v >rping
"#;

#[test]
#[ignore = "the test below runs it in the VM"]
fn the_nldev_example() {
    nldev_example::main().unwrap();
}

#[test]
fn clients_cannot_tell_run_from_linux() {
    let tools = ["ibverbs-utils", "ibverbs-providers", "rdmacm-utils"].map(Need::Package);
    require!(
        Need::Vm,
        tools[0],
        tools[1],
        tools[2],
        Need::Program("python3")
    );
    let out = scratch();
    fs::set_permissions(&out, Permissions::from_mode(0o777)).unwrap();
    let hide = out.path().join("hide_netlink_rdma.so");
    compile("clients/hide_netlink_rdma.c", hide, &["-shared", "-fPIC"]);
    let mut boot = vm();
    boot.arg("-w")
        .arg(out.path())
        .args(["bash", "-c", SCRIPT, "-", PINFORK]);
    boot.arg(std::env::current_exe().unwrap()).arg(out.path());
    run(boot.arg(fixture("recordings/linux-nldev-events/record.py"))).success();
    let read = |name: &str| fs::read_to_string(out.path().join(name)).unwrap();

    let devices = read("devices");
    assert!(devices.contains("link rxe1/1 state ACTIVE") && devices.contains("000000fffe000002"));
    assert_eq!(read("devices.run"), devices);

    // Under `run` the client is root, and must still see no more than an unprivileged one.
    let resources = read("resources");
    assert!(
        resources.contains("mrlen 4096") && resources.contains(" pid "),
        "{resources}"
    );
    assert_eq!(read("resources.run"), resources);

    let only = read("only");
    assert_eq!(
        (only.matches("rxe1").count(), only.matches("rxe0").count()),
        (3, 0),
        "{only}"
    );
    assert!(read("unknown").contains("the devices are rxe0, rxe1"));

    assert!(read("server").contains("20 iters") && read("client").contains("20 iters"));

    let down = read("down");
    let states: Vec<_> = down
        .lines()
        .filter_map(|line| line.split(' ').nth(3))
        .collect();
    assert_eq!(states, ["ACTIVE", "DOWN"], "{down}");

    assert!(
        read("example").contains("copy-on-fork 1\nrxe0 000000fffe000001\nrxe1 000000fffe000002")
    );

    let events = read("events");
    let hidden: String = b"hidden".map(|byte| format!("{byte:02x}")).concat();
    let visible: Vec<_> = events
        .lines()
        .filter(|line| !line.contains(&hidden))
        .collect();
    assert_eq!((events.lines().count(), visible.len()), (15, 9), "{events}");
    assert_eq!(read("events.only").lines().collect::<Vec<_>>(), visible);

    assert!(read("slash").starts_with("link a/b/1 "));
    assert_eq!(read("slash.run"), read("slash"));
    assert!(read("unlisted").contains("these are from sysfs"));
    assert_eq!(read("rping").matches("ping data: rdma-ping-").count(), 3);

    let json = |text: String| serde_json::from_str::<Value>(&text).unwrap();
    let recordings = fixture("recordings/linux-nldev");
    let recorded = json(fs::read_to_string(recordings.join("devices.json")).unwrap());
    assert_eq!(json(read("snapshot")), recorded);
    assert_eq!(json(read("snapshot.run")), recorded);

    let mut replay = pinfork(&["run", "--devices"]);
    replay
        .arg(out.path().join("snapshot"))
        .args(["--", "python3", "record.py"]);
    replay.args([
        "--check",
        "cases.jsonl",
        "--groups",
        "device,port,chardev,resource,stat,kernel-object",
    ]);
    assert!(
        run(replay.current_dir(recordings))
            .success()
            .ends_with(" passed, 0 failed\n")
    );
}
