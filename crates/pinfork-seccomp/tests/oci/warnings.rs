//! Bases that merge, but under which something will not work.

use pinfork_seccomp::oci::Profile;
use serde_json::{Value, json};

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
