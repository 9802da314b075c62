//! Bases that merge, but under which something will not work.

use pinfork_seccomp::oci::Profile;
use pinfork_testkit::{Need, require};
use serde_json::{Value, json};

use crate::libseccomp::Compiler;
use crate::model::Filter;
use crate::profile::{merge, profile, rule, with};

fn warnings(base: &Value) -> Vec<String> {
    let merged = merge(base).unwrap().to_string();
    Profile::from_json(merged.as_bytes()).unwrap().warnings()
}

#[track_caller]
fn assert_warns(base: &Value, start: &str) {
    let warnings = warnings(base);
    assert!(
        warnings.len() == 1 && warnings[0].starts_with(start),
        "{warnings:?}"
    );
}

fn for_calls(calls: &str, action: &str) -> Value {
    with(rule("", action, &[]), "names", calls.split(' ').collect())
}

#[test]
fn calls_that_libibverbs_is_denied_are_named() {
    let denying = |rule| profile("ALLOW", &[rule]);
    assert_warns(
        &denying(for_calls("sendmsg recvmsg", "ERRNO")),
        "the profile denies sendmsg, recvmsg, which libibverbs",
    );
    assert_warns(
        &denying(rule("setsockopt", "KILL", &[(1, "EQ", 1)])),
        "the profile denies setsockopt, ",
    );

    let enough = for_calls(
        "socket setsockopt getsockname sendmsg recvmsg read recvfrom wait4 fcntl close",
        "ALLOW",
    );
    let allowing = |rule| profile("ERRNO", &[enough.clone(), rule]);
    let guarded = |key, guard| with(rule("bind", "ALLOW", &[]), key, guard);
    for bind in [
        rule("mount", "ALLOW", &[]),
        rule("bind", "ALLOW", &[(2, "EQ", 16)]),
        rule("bind", "ALLOW", &[(0, "LT", 256)]),
        guarded("includes", json!({"caps": ["CAP_NET_ADMIN"]})),
        guarded("includes", json!({"arches": ["s390x"]})),
    ] {
        assert_warns(&allowing(bind), "the profile denies bind, ");
    }
    assert_eq!(
        warnings(&allowing(rule("bind", "LOG", &[(2, "EQ", 12)]))),
        [""; 0]
    );
    assert_eq!(
        warnings(&denying(rule("setsockopt", "ERRNO", &[(1, "EQ", 6)]))),
        [""; 0]
    );
}

#[test]
fn calls_that_a_runtime_needs_only_for_a_listener_are_named() {
    let denying = |call| profile("ALLOW", &[rule(call, "ERRNO", &[])]);
    assert_warns(&denying("wait4"), "the profile denies wait4, which crun");
    assert_warns(
        &denying("recvfrom"),
        "the profile denies recvfrom, which runc",
    );
}

#[test]
fn calls_that_a_thread_needs_to_move_its_socket_are_named() {
    for call in ["fcntl", "close"] {
        let base = profile("ALLOW", &[rule(call, "KILL", &[])]);
        assert_warns(
            &base,
            &format!("the profile denies {call}, which a program with threads"),
        );
    }
}

/// An allowlist with `count` rules for each of `calls`, one for each option of SOL_NETLINK.
fn strict_base(calls: &[&str], count: u64) -> Value {
    let needed =
        "socket socketcall bind getsockname sendmsg recvmsg close fcntl read recvfrom wait4";
    let mut rules = vec![
        for_calls(needed, "ALLOW"),
        rule("setsockopt", "ALLOW", &[(1, "EQ", 1)]),
    ];
    for (&call, first) in calls.iter().zip([1, 100]) {
        let conditions = |option| [(1, "EQ", 270), (2, "EQ", option)];
        rules.extend((first..first + count).map(|option| rule(call, "ALLOW", &conditions(option))));
    }
    let architectures = json!(["SCMP_ARCH_X86_64", "SCMP_ARCH_X86", "SCMP_ARCH_X32"]);
    with(profile("ERRNO", &rules), "architectures", architectures)
}

#[test]
fn a_strict_base_gives_up_traps_until_linux_can_load_the_filter() {
    require!(Need::Package("libseccomp-dev"));
    let base = strict_base(&["setsockopt", "getsockopt"], 7);
    assert_warns(&base, "the filter has no room to trap getsockopt, ");

    let merged = merge(&base).unwrap();
    assert_eq!(merge(&merged).unwrap(), merged);
    let program = Compiler::new().compile(&Filter::new(&merged, &[])).unwrap();
    assert!(program.len() <= 4096, "{}", program.len());
}

#[test]
fn a_filter_that_may_be_too_long_all_the_same_is_pointed_out() {
    let mut base = strict_base(&["setsockopt"], 1);
    let rules = base["syscalls"].as_array_mut().unwrap();
    rules.extend((0..1500).map(|command| rule("prctl", "ALLOW", &[(0, "EQ", command)])));
    assert_warns(&base, "the filter may pass Linux's 4,096 instructions");
}
