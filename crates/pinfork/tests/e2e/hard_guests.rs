//! Guests whose circumstances are hard on a seccomp supervisor.

use std::fs;
use std::process::Command;

use nix::sys::stat::Mode;
use nix::unistd::mkfifo;
use pinfork_testkit::{Need, Ran, TempDir, compile, deny_in, fixture, require, run, scratch};

use crate::{PINFORK, pinfork};

const VERBS: Need = Need::Package("libibverbs-dev");

/// A folder that every user can read, with `guest`, `deny` and `pinfork` in it.
fn stage() -> TempDir {
    let folder = scratch();
    compile(
        "clients/hard_guest.c",
        folder.path().join("guest"),
        &["-libverbs"],
    );
    deny_in(&folder);
    // Not `fs::copy`: another test's fork could inherit its descriptor, and make the file busy.
    run(Command::new("cp").arg(PINFORK).arg(folder.path())).success();
    folder
}

fn shell(folder: &TempDir, script: &str) -> Ran {
    run(Command::new("sh").args(["-c", script]).current_dir(folder))
}

#[test]
fn the_descriptor_table_does_not_change_the_answer() {
    require!(VERBS);
    let folder = stage();
    for (limit, guest, asked) in [
        ("", "descriptors 5000", 100),
        ("", "descriptors 985", 100),
        ("prlimit --nofile=256", "descriptors 0", 100),
        ("", "window", 32),
    ] {
        let before = shell(
            &folder,
            &format!("{limit} ./deny netlink-rdma -- ./guest {guest}"),
        );
        assert_eq!(before.success(), format!("heard 1 in 0 of {asked}\n"));
        let after = shell(
            &folder,
            &format!("{limit} ./pinfork run -- ./guest {guest}"),
        );
        assert_eq!(after.success(), format!("heard 1 in {asked} of {asked}\n"));
    }
}

#[test]
fn a_daemon_is_served_after_the_command_has_ended() {
    require!(VERBS);
    let folder = stage();
    let [go, answer] = ["go", "answer"].map(|name| folder.path().join(name));
    for fifo in [&go, &answer] {
        mkfifo(fifo, Mode::S_IRWXU).unwrap();
    }
    for (wrapper, heard) in [("./deny netlink-rdma", 0), ("./pinfork run", 100)] {
        // This returns only when nothing holds the command's output open, the supervisor included.
        shell(
            &folder,
            &format!("{wrapper} -- ./guest daemon $PWD/go $PWD/answer"),
        )
        .success();
        fs::write(&go, "").unwrap();
        let answer = fs::read_to_string(&answer).unwrap();
        assert_eq!(answer, format!("heard 1 in {heard} of 100\n"));
    }
}

fn assert_storm_is_weathered(wrapper: &str) {
    let folder = stage();
    let before = shell(&folder, "./deny netlink-rdma -- ./guest storm 16 6250");
    assert_eq!(before.success(), "heard 1 in 0 of 100000\n");

    let output = shell(
        &folder,
        &format!("{wrapper} ./pinfork run -- ./guest storm 16 6250"),
    )
    .success();
    assert_eq!(output.lines().last(), Some("heard 1 in 100000 of 100000"));
    let samples: Vec<(u32, u32)> = (output.lines())
        .filter_map(|line| line.strip_prefix("supervisor ")?.split_once(' '))
        .map(|(descriptors, kib)| (descriptors.parse().unwrap(), kib.parse().unwrap()))
        .collect();
    assert_eq!(samples.len(), 10);
    // Leaking the smallest allocation on each query would add 2,800 KiB.
    let flat = |now: &(u32, u32)| now.0 == samples[0].0 && now.1 <= samples[0].1 + 128;
    assert!(samples.iter().all(flat), "{samples:?}");
}

#[test]
fn signals_neither_lose_nor_repeat_a_reply() {
    require!(VERBS);
    assert_storm_is_weathered("");
}

#[test]
fn nor_do_they_where_they_can_interrupt_a_call_being_served() {
    require!(VERBS);
    assert_storm_is_weathered("./deny killable --");
}

#[test]
fn a_rootless_guest_is_served_unless_it_is_out_of_reach() {
    require!(VERBS, Need::Root);
    let folder = stage();
    let rootless = "setpriv --reuid 61001 --regid 61001 --clear-groups ./pinfork run -- ./guest";
    let served = shell(&folder, &format!("{rootless} descriptors 0"));
    assert_eq!(served.success(), "heard 1 in 100 of 100\n");

    let hidden = shell(&folder, &format!("{rootless} undumpable"));
    assert_eq!(
        hidden.stderr.matches("out of reach").count(),
        1,
        "{hidden:?}"
    );
    assert_eq!(hidden.success(), "heard 1 in 0 of 100\n");
}

#[test]
fn a_supervisor_that_dies_before_it_replies_leaves_no_false_one() {
    require!(VERBS, Need::Program("strace"));
    // The low limit keeps the socket out of the window, so that the guest waits in the kernel.
    // strace kills the supervisor as it makes its first attempt to send a reply.
    let script = "LD_BIND_NOW=1 prlimit --nofile=256 \
        strace -f -o trace -e inject=sendto:signal=KILL:error=EINTR:when=1 \
        ./pinfork run --devices none --pin-sources vmsplice -- ./guest dirty
        grep -c 'sendto(.*MSG_DONTWAIT' trace";
    assert_eq!(shell(&stage(), script).success(), "heard 1 in 0 of 1\n1\n");
}

#[test]
fn careless_and_greedy_calls_get_linuxs_errno() {
    require!(Need::Program("python3"));
    let mut guest = pinfork(&["run", "--", "python3"]);
    let expected = "\
bind EFAULT\nbind EINVAL\nconnect EINVAL\ngetsockname EFAULT\nsetsockopt EFAULT\ngetsockopt EFAULT
sendto EFAULT\nsendto EMSGSIZE\nsendmsg EFAULT\nrecvmsg EMSGSIZE\nrecvmsg EFAULT\nat once 2000
flood ENOBUFS\npipelined 5200\ninherited True\nsockets 1024 ENFILE\nafterwards True\n";
    assert_eq!(
        run(guest.arg(fixture("clients/hostile_calls.py"))).success(),
        expected
    );
}
