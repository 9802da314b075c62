//! What goes wrong in current rdma-core when it does not hear a 1, and does not when it does.

use pinfork_testkit::{Deny, Need, compile_with_conda, require, run, scratch};

use crate::doctor::has_io_uring;
use crate::pinfork;

/// What the client prints where nothing answers, and under `pinfork run`.
fn before_and_after(mode: &str) -> (String, String) {
    let folder = scratch();
    let client = folder.path().join("fork_safety");
    compile_with_conda("clients/fork_safety.c", &client, &["-libverbs", "-pthread"]);
    (
        run(Deny::build().command(&["netlink-rdma"], &client).arg(mode)).success(),
        run(pinfork(&["run", "--"]).arg(&client).arg(mode)).success(),
    )
}

#[test]
fn scattered_ranges_exhaust_mappings_and_crash_the_child_unless_under_run() {
    require!(Need::Conda);
    if !has_io_uring() {
        return;
    }
    let (before, after) = before_and_after("scatter");
    assert!(
        before.starts_with("Resource temporarily unavailable after "),
        "{before}"
    );
    assert!(before.ends_with("\nSegmentation fault\n"), "{before}");
    assert_eq!(after, "all ranges registered\nthe child read the buffer\n");
}

#[test]
fn children_hang_on_libibverbs_lock_unless_under_run() {
    require!(Need::Conda);
    if !has_io_uring() {
        return;
    }
    let (before, after) = before_and_after("race");
    assert!(
        before.ends_with(" children hung\n") && !before.starts_with("0 "),
        "{before}"
    );
    assert_eq!(after, "0 of 200 children hung\n");
}

#[test]
fn an_inherited_socket_shares_its_port_and_its_queue() {
    require!(Need::Program("python3"));
    let script = "
import os, socket, struct
ours = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 20)
ours.bind((0, 0))
port = ours.getsockname()[0]
if os.fork() == 0:
    ours.send(struct.pack('IHHII', 16, 5 << 10 | 6, 1, 77, 0))
    os._exit(ours.getsockname()[0] != port)
status = os.wait()[1]
sequence, to = struct.unpack_from('II', ours.recv(4096), 8)
print(status, sequence, to == port)";
    let output = run(&mut pinfork(&["run", "--", "python3", "-c", script])).success();
    assert_eq!(output, "0 77 True\n");
}
