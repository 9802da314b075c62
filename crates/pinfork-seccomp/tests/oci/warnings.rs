//! Bases that merge, but under which something will not work.

use pinfork_seccomp::oci::Profile;
use pinfork_testkit::{Need, require};
use serde_json::{Value, json};

use crate::libseccomp::Compiler;
use crate::model::{Filter, NOTIFY};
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
        "socket setsockopt getsockname sendmsg recvmsg read recvfrom wait4",
        "ALLOW",
    );
    let allowing = |rule| profile("ERRNO", &[enough.clone(), rule]);
    let guarded = |key, guard| with(rule("bind", "ALLOW", &[]), key, guard);
    for bind in [
        rule("mount", "ALLOW", &[]),
        rule("bind", "ALLOW", &[(2, "EQ", 16)]),
        rule("bind", "ALLOW", &[(0, "LT", 1024)]),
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
fn a_name_that_no_call_can_have_is_pointed_out() {
    for name in ["Mount", " mount", "mount,", "ｍount"] {
        let base = profile("ALLOW", &[rule(name, "ERRNO", &[])]);
        assert_warns(
            &base,
            &format!("syscalls[0] ({name}): no call has this name"),
        );
    }
}

/// Format 1 did not trap `ioctl`, so there are stored profiles with such rules.
#[test]
fn rules_that_cannot_be_cut_stay_if_only_a_virtual_socket_needs_their_call() {
    let guard = json!({"caps": ["CAP_SYS_ADMIN"]});
    let no_tiocsti = with(
        rule("ioctl", "ERRNO", &[(1, "EQ", 0x5412)]),
        "excludes",
        guard,
    );
    let base = profile("ALLOW", std::slice::from_ref(&no_tiocsti));
    assert_warns(&base, "ioctl is not trapped");

    let merged = merge(&base).unwrap();
    assert_eq!(merged["syscalls"][0], no_tiocsti);
    let rules = Filter::new(&merged, &[]).rules;
    let notifies = |call| rules.iter().any(|r| r.call == call && r.action == NOTIFY);
    assert!(notifies("read") && !notifies("ioctl"));
}

/// An allowlist with `count` rules for each of `calls`, which are told apart by two arguments.
fn strict_base(calls: &[&str], count: u64) -> Value {
    let needed = "socket socketcall bind getsockname sendmsg recvmsg close read recvfrom wait4";
    let mut rules = vec![for_calls(needed, "ALLOW")];
    for (&call, level) in calls.iter().zip(1..) {
        let conditions = |option| [(1, "EQ", level), (2, "EQ", option)];
        rules.extend((7..7 + count).map(|option| rule(call, "ALLOW", &conditions(option))));
    }
    let architectures = json!(["SCMP_ARCH_X86_64", "SCMP_ARCH_X86", "SCMP_ARCH_X32"]);
    with(profile("ERRNO", &rules), "architectures", architectures)
}

#[test]
fn a_strict_base_gives_up_traps_until_linux_can_load_the_filter() {
    require!(Need::Package("libseccomp-dev"));
    let base = strict_base(&["setsockopt", "getsockopt", "fcntl"], 8);
    assert_warns(&base, "the filter has no room to trap getsockopt, fcntl, ");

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
