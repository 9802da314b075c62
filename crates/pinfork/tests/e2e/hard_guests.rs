//! Guests whose circumstances are hard on a seccomp supervisor.

use std::fs;

use nix::sys::stat::Mode;
use nix::unistd::mkfifo;
use pinfork_testkit::{Need, compile, fixture, require, run, vm};

use crate::pinfork;
use crate::stage::{VERBS, shell, stage};

#[test]
fn the_descriptor_table_does_not_change_the_answer() {
    require!(VERBS);
    let folder = stage("hard_guest");
    for (limit, guest, asked) in [
        ("", "descriptors 5000", 100),
        ("", "descriptors 985", 100),
        ("prlimit --nofile=256", "descriptors 0", 100),
        ("prlimit --nofile=1024", "top-numbers", 32),
    ] {
        let before = shell(
            &folder,
            &format!("{limit} ./deny netlink-rdma -- ./guest {guest}"),
        );
        assert_eq!(before.success(), format!("heard 1 in 0 of {asked}\n"));
        let after = shell(
            &folder,
            &format!("{limit} ./pinfork run --always-serve -- ./guest {guest}"),
        );
        assert_eq!(after.success(), format!("heard 1 in {asked} of {asked}\n"));
    }
}

#[test]
fn a_limit_that_the_guest_lowers_itself_does_not_change_the_answer() {
    require!(VERBS);
    let script = "./pinfork run --always-serve -- prlimit --nofile=256 ./guest descriptors 0";
    assert_eq!(
        shell(&stage("hard_guest"), script).success(),
        "heard 1 in 100 of 100\n"
    );
}

#[test]
fn a_daemon_is_served_after_the_command_has_ended() {
    require!(VERBS);
    let folder = stage("hard_guest");
    let [go, answer] = ["go", "answer"].map(|name| folder.path().join(name));
    for fifo in [&go, &answer] {
        mkfifo(fifo, Mode::S_IRWXU).unwrap();
    }
    for (wrapper, heard) in [
        ("./deny netlink-rdma", 0),
        ("./pinfork run --always-serve", 100),
    ] {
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
    let folder = stage("hard_guest");
    for storm in ["16 1000", "0 16000"] {
        let before = shell(
            &folder,
            &format!("./deny netlink-rdma -- ./guest storm {storm}"),
        );
        assert_eq!(before.success(), "heard 1 in 0 of 16000\n");
        let served = format!("{wrapper} ./pinfork run --always-serve -- ./guest storm {storm}");
        assert_nothing_is_lost_or_leaked(&shell(&folder, &served).success());
    }
}

fn assert_nothing_is_lost_or_leaked(output: &str) {
    assert_eq!(output.lines().last(), Some("heard 1 in 16000 of 16000"));
    let samples: Vec<(u32, u32)> = (output.lines())
        .filter_map(|line| line.strip_prefix("supervisor ")?.split_once(' '))
        .map(|(descriptors, kib)| (descriptors.parse().unwrap(), kib.parse().unwrap()))
        .collect();
    assert_eq!(samples.len(), 10);
    // Leaking the smallest allocation on each query would add 450 KiB.
    let flat = |now: &(u32, u32)| now.0 == samples[0].0 && now.1 <= samples[0].1 + 128;
    assert!(samples.iter().all(flat), "{samples:?}");
}

#[test]
fn signals_neither_lose_nor_repeat_a_reply() {
    require!(VERBS);
    assert_storm_is_weathered("");
}

#[test]
fn signals_that_can_end_a_call_being_served_neither_lose_nor_repeat_a_reply() {
    require!(VERBS);
    assert_storm_is_weathered("./deny killable --");
}

#[test]
fn a_rootless_guest_is_served_unless_it_is_out_of_reach() {
    require!(VERBS, Need::Root);
    let folder = stage("hard_guest");
    let rootless = "setpriv --reuid 61001 --regid 61001 --clear-groups ./pinfork run --always-serve -- ./guest";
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
    // strace kills the supervisor as it makes its first attempt to send a reply.
    let script =
        "LD_BIND_NOW=1 strace -f -o trace -e inject=sendto:signal=KILL:error=EINTR:when=1 \
        ./pinfork run --devices none --pin-sources vmsplice -- ./guest dirty
        grep -c 'sendto(.*MSG_DONTWAIT' trace";
    assert_eq!(
        shell(&stage("hard_guest"), script).success(),
        "heard 1 in 0 of 1\n1\n"
    );
}

#[test]
fn a_guest_that_cannot_be_handed_a_descriptor_hears_0_with_one_warning() {
    require!(VERBS);
    let script = "./deny addfd -- ./pinfork run --always-serve -- ./guest descriptors 0";
    let ran = shell(&stage("hard_guest"), script);
    assert_eq!(ran.stderr.lines().count(), 1, "{ran:?}");
    assert!(ran.stderr.contains("SELinux") && ran.stderr.contains("label=disable"));
    assert_eq!(ran.success(), "heard 1 in 0 of 100\n");
}

#[test]
fn a_crowd_is_served_at_once() {
    require!(VERBS);
    let script = "./pinfork run --always-serve -- ./guest crowd 2100";
    assert_eq!(
        shell(&stage("raw_queries"), script).success(),
        "heard 1 in 2100 of 2100\n"
    );
}

#[test]
fn a_supervisor_that_runs_out_of_descriptors_says_so_and_serves_the_rest() {
    require!(VERBS);
    let script = "prlimit --nofile=256 ./pinfork run --always-serve -- ./guest crowd 300";
    let ran = shell(&stage("raw_queries"), script);
    assert_eq!(ran.stderr.matches("too many").count(), 1, "{ran:?}");
    let heard: u32 = ran.success().split(' ').nth(3).unwrap().parse().unwrap();
    assert!((200..256).contains(&heard), "{heard}");
}

#[test]
fn many_threads_or_files_still_hear_the_kernels_address() {
    require!(VERBS);
    let folder = stage("raw_queries");
    for (threads, files) in [(64, 0), (1, 900), (64, 900)] {
        let script = format!("./pinfork run --always-serve -- ./guest go {threads} {files}");
        let expected = format!("heard 1 in {threads} of {threads}\n");
        assert_eq!(shell(&folder, &script).success(), expected);
    }
}

#[test]
fn a_restarted_socket_call_leaks_nothing() {
    require!(VERBS);
    let script = "./deny killable -- ./pinfork run --always-serve -- ./guest restarts 3000 1000";
    assert_eq!(
        shell(&stage("raw_queries"), script).success(),
        "0 left over\nheard 1 in 3000 of 3000\n"
    );
}

#[test]
#[ignore = "needs another Debian suite: tests/run outside"]
fn a_restarted_socket_call_leaks_nothing_on_linux_5_10() {
    require!(VERBS, Need::Vm);
    let folder = stage("raw_queries");
    let mut boot = vm();
    boot.args(["-n", "0", "-k", "bullseye-security"])
        .current_dir(&folder);
    // That kernel is refuted, so the answer is 0.
    let script = "./pinfork run --devices none -- ./guest restarts 500 10000";
    assert_eq!(
        run(boot.arg(script)).success(),
        "0 left over\nheard 1 in 0 of 500\n"
    );
}

#[test]
fn a_call_that_is_restarted_just_before_its_answer_takes_effect_once() {
    require!(VERBS);
    let folder = stage("restarted_calls");
    let preload = folder.path().join("interrupt.so");
    compile(
        "clients/interrupt_answers.c",
        preload,
        &["-shared", "-fPIC"],
    );
    for threads in ["alone", "threaded"] {
        let script = format!(
            "LD_PRELOAD=./interrupt.so ./deny killable -- \
             ./pinfork run --always-serve -- ./guest {threads}"
        );
        assert_eq!(
            shell(&folder, &script).success(),
            "replies 1 2 3\n",
            "{threads}"
        );
    }
}

#[test]
fn a_socket_waits_and_is_copied_and_freed_as_on_linux() {
    require!(Need::Program("python3"));
    let expected = "signal EINTR\nrestart a reply\ntimeout EAGAIN\nepoll 0 1 0\n".to_owned()
        + "watched twice 2 1\ndup a reply 1\npython timed out, select 1, asyncio True, AF_NETLINK\n"
        + "overflow ENOBUFS after True\nport 0\nport 0\n"
        + &"abandoned 0\n".repeat(5);
    for threads in ["alone", "threaded"] {
        let mut guest = pinfork(&["run", "--always-serve", "--", "python3"]);
        guest.arg(fixture("clients/socket_life.py")).arg(threads);
        assert_eq!(run(&mut guest).success(), expected, "{threads}");
    }
}

#[test]
fn careless_and_greedy_calls_get_linuxs_errno() {
    require!(Need::Program("python3"));
    let mut guest = pinfork(&["run", "--always-serve", "--", "python3"]);
    let expected = "\
bind EFAULT\nbind EINVAL\nconnect EINVAL\ngetsockname EFAULT\nsetsockopt EFAULT\ngetsockopt EFAULT
sendto EFAULT\nsendto EMSGSIZE\nsendmsg EFAULT\nrecvmsg EMSGSIZE\nsendmsg EMSGSIZE\nreadv EINVAL
recvmsg EFAULT\nat once 2000\nflood held back, and all answered: True\npipelined 5200\ninherited True
oversized EMSGSIZE\nshut down True\nsockets 4096 ENFILE\nafterwards True\n";
    assert_eq!(
        run(guest.arg(fixture("clients/hostile_calls.py"))).success(),
        expected
    );
}
