//! Under `run`, a NETLINK_RDMA socket is a descriptor like any other, with threads and without.

use std::process::Command;

use pinfork_testkit::{Need, compile, fixture, require, run, scratch};

use crate::stage::{VERBS, shell, stage};
use crate::{PINFORK, pinfork};

pub(crate) const LIBRARIES: [Need; 3] = [
    VERBS,
    Need::Package("libnl-3-dev"),
    Need::Package("libmnl-dev"),
];

/// For `clients/ordinary_socket.c`.
pub(crate) const FLAGS: [&str; 5] = [
    "-D_FORTIFY_SOURCE=2",
    "-I/usr/include/libnl3",
    "-libverbs",
    "-lnl-3",
    "-lmnl",
];

#[track_caller]
pub(crate) fn assert_all_worked(output: &str) {
    assert_eq!(output.lines().count(), 13, "{output}");
    assert!(output.ends_with("closed_by_exec\n"), "{output}");
}

#[test]
fn a_socket_is_selected_polled_copied_inherited_and_closed_by_exec() {
    require!(LIBRARIES[0], LIBRARIES[1], LIBRARIES[2]);
    let folder = scratch();
    let guest = compile("clients/ordinary_socket.c", folder.path().join("a"), &FLAGS);
    for threads in ["alone", "threaded"] {
        let mut command = pinfork(&["run", "--always-serve", "prlimit", "--nofile=1024"]);
        let ran = run(command.arg(&guest).arg(threads));
        assert_eq!(ran.stderr, "");
        assert_all_worked(&ran.success());
    }
}

#[test]
fn iwpmd_waits_for_its_socket_with_select() {
    require!(
        Need::Package("rdma-core"),
        Need::Package("busybox-static"),
        Need::UserNamespaces
    );
    let mut command = Command::new("unshare");
    command.args(["-rn", PINFORK, "run", "--always-serve"]);
    let ran = run(command.arg(fixture("clients/start-iwpmd")));
    assert_eq!(ran.success(), "iwpmd waits\n");
}

#[test]
fn gos_netlink_package_works_with_many_goroutines_many_files_or_a_low_limit() {
    require!(
        Need::Program("go"),
        Need::Package("golang-github-mdlayher-netlink-dev")
    );
    let folder = scratch();
    let guest = folder.path().join("guest");
    let mut go = Command::new("go");
    go.env("GO111MODULE", "off")
        .env("GOPATH", "/usr/share/gocode")
        .env("GOCACHE", folder.path().join("cache"));
    go.args(["build", "-o"]).arg(&guest);
    run(go.arg(fixture("clients/netlink_package.go"))).success();
    for (limit, goroutines, files) in [
        ("--nofile=1024", "64", "0"),
        ("--nofile=4096", "64", "1100"),
        ("--nofile=1500", "8", "1100"),
        ("--nofile=256", "4", "0"),
    ] {
        let mut command = Command::new("prlimit");
        command.args([limit, PINFORK, "run", "--always-serve"]);
        assert_eq!(
            run(command.arg(&guest).args([goroutines, files])).success(),
            format!("heard 1 in {goroutines} of {goroutines}\n"),
        );
    }
}

#[test]
fn with_no_trapped_number_free_a_socket_gets_an_ordinary_one_and_a_warning() {
    require!(Need::Program("python3"));
    let script = r#"
import socket, struct, threading
for _ in range(2):
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 20) as link:
        link.send(struct.pack("=IHHII", 16, 5 << 10 | 6, 1, 1, 0))
        print(link.fileno() < 128, link.recv(4096)[-4])
    threading.Thread(target=threading.Event().wait, daemon=True).start()"#;
    let mut command = pinfork(&["run", "--always-serve", "prlimit", "--nofile=128"]);
    let ran = run(command.args(["python3", "-c", script]));
    assert_eq!(ran.stderr.matches("ulimit -n").count(), 1, "{ran:?}");
    assert_eq!(ran.success(), "True 1\nTrue 1\n");
}

#[test]
fn a_guest_that_cannot_be_held_is_served_with_one_warning_if_it_has_threads() {
    require!(VERBS, Need::Program("strace"));
    let folder = stage("raw_queries");
    for launcher in [
        "./pinfork run --always-serve -- strace -f -o trace",
        "./deny ptrace -- ./pinfork run --always-serve --",
    ] {
        for (guest, warnings) in [("crowd 64", 0), ("go 64 100", 1)] {
            let ran = shell(&folder, &format!("{launcher} ./guest {guest}"));
            assert_eq!(ran.stderr.lines().count(), warnings, "{ran:?}");
            assert_eq!(ran.stderr.matches("strace").count(), warnings);
            assert_eq!(ran.success(), "heard 1 in 64 of 64\n");
        }
    }
}

#[test]
fn sockets_are_placed_without_the_calls_that_dockers_profile_denies() {
    require!(VERBS);
    let folder = stage("raw_queries");
    for guest in ["crowd 64", "go 64 900"] {
        let script = format!("./deny inspection -- ./pinfork run --always-serve ./guest {guest}");
        let ran = shell(&folder, &script);
        assert_eq!(ran.stderr, "");
        assert_eq!(ran.success(), "heard 1 in 64 of 64\n");
    }
}

#[test]
fn a_held_thread_loses_no_signal_and_keeps_its_mask() {
    require!(VERBS);
    let folder = stage("held_threads");
    for wrapper in ["", "./deny killable --"] {
        let script = format!("{wrapper} ./pinfork run --always-serve ./guest signals 3000");
        assert_eq!(
            shell(&folder, &script).success(),
            "took 3000 signals, worth 9000\n"
        );
    }
}

#[test]
fn a_held_thread_can_be_stopped_killed_or_replaced_by_exec() {
    require!(VERBS);
    let script = "./pinfork run --always-serve ./guest children 100";
    let ran = shell(&stage("held_threads"), script);
    assert_eq!(ran.stderr, "");
    assert_eq!(ran.success(), "all were reaped\n");
}

#[test]
fn a_supervisor_that_is_the_parent_of_a_held_thread_relays_its_exit_status() {
    require!(VERBS, Need::UserNamespaces);
    let script = "for how in exit exec; do for _ in 1 2 3 4 5; do
        timeout -s KILL 120 unshare -rpf --mount-proc ./pinfork run --always-serve ./guest $how
        echo $?; done; done";
    assert_eq!(
        shell(&stage("held_threads"), script).success(),
        "7\n".repeat(10)
    );
}
