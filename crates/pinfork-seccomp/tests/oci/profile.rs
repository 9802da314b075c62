//! Profiles as people have them: what is kept, and what is refused.

use pinfork_seccomp::oci::{Profile, ProfileError};
use serde_json::{Value, json};

use crate::model::{ALLOW, Filter, NOTIFY};
use crate::traps::TRAPS;

const RDMA: [u64; 6] = [16, 3, 20, 0, 0, 0];

pub(crate) fn merge(base: &Value) -> Result<Value, ProfileError> {
    let merged: Profile = Profile::from_json(base.to_string().as_bytes())?.merge("/a.sock")?;
    Ok(serde_json::from_str(&merged.to_string()).unwrap())
}

pub(crate) fn profile(default: &str, rules: &[Value]) -> Value {
    json!({"defaultAction": format!("SCMP_ACT_{default}"), "syscalls": rules})
}

pub(crate) fn rule(call: &str, action: &str, conditions: &[(u8, &str, u64)]) -> Value {
    let condition = |(index, op, value): &(u8, &str, u64)| json!({"index": index, "op": format!("SCMP_CMP_{op}"), "value": value});
    let args: Vec<Value> = conditions.iter().map(condition).collect();
    json!({"names": [call], "action": format!("SCMP_ACT_{action}"), "args": args})
}

pub(crate) fn with(mut object: Value, key: &str, value: Value) -> Value {
    object[key] = value;
    object
}

#[test]
fn fields_that_a_merge_does_not_need_are_kept() {
    let untouched = json!({"names": ["mount"], "action": "SCMP_ACT_ERRNO", "errnoRet": 95, "x": 1});
    let base = json!({
        "defaultAction": "SCMP_ACT_ERRNO", "defaultErrnoRet": 38, "defaultErrno": "ENOSYS",
        "archMap": [{"architecture": "SCMP_ARCH_X86_64", "subArchitectures": null}],
        "flags": ["SECCOMP_FILTER_FLAG_LOG"], "listenerMetadata": "only=a", "owner": {"Name": [1]},
        "syscalls": [
            untouched,
            {"names": ["read", "socket"], "action": "SCMP_ACT_ALLOW", "args": null, "ticket": 7,
             "includes": {"minKernel": "4.8"}},
        ],
    });
    let merged: Value = merge(&base).unwrap();
    for (key, value) in base.as_object().unwrap() {
        assert!(
            key == "syscalls" || key == "listenerMetadata" || merged[key] == *value,
            "{key}"
        );
    }
    assert_eq!(merged["listenerPath"], "/a.sock");
    assert_eq!(merged["listenerMetadata"], "format=3;only=a");
    let rules: &[Value] = merged["syscalls"].as_array().unwrap();
    assert_eq!(rules[0], untouched);
    assert_eq!(rules[1]["names"], json!(["read"]));
    for rule in &rules[1..] {
        assert_eq!(
            (&rule["ticket"], &rule["includes"]["minKernel"]),
            (&json!(7), &json!("4.8"))
        );
    }
}

#[test]
fn metadata_is_read_and_replaced_without_the_mark_of_the_format() {
    let mut merged = Profile::allow_all().merge("/a").unwrap();
    assert_eq!(merged.listener_metadata(), "");
    merged.set_listener_metadata("only=mlx5_0");
    assert_eq!(merged.listener_metadata(), "only=mlx5_0");
    assert!(merged.to_string().contains(r#""format=3;only=mlx5_0""#));
    assert_eq!(merged.merge("/a").unwrap(), merged);
}

#[test]
fn tsync_is_dropped_since_linux_refuses_it_beside_a_listener() {
    let flags =
        |names: &[&str]| Value::from_iter(names.iter().map(|n| format!("SECCOMP_FILTER_FLAG_{n}")));
    let merged = |names| merge(&with(profile("ALLOW", &[]), "flags", flags(names))).unwrap();
    assert_eq!(merged(&["TSYNC"])["flags"], json!([]));
    let others = ["LOG", "SPEC_ALLOW", "WAIT_KILLABLE_RECV"];
    let all = ["TSYNC", others[0], others[1], "TSYNC", others[2]];
    assert_eq!(merged(&all)["flags"], flags(&others));
    // runc 1.1 refuses every flag, and any list would end the runtimes' default of SPEC_ALLOW.
    assert_eq!(merge(&profile("ALLOW", &[])).unwrap().get("flags"), None);
}

#[test]
fn what_would_swell_in_a_merge_is_refused() {
    let calls = Value::from_iter(TRAPS.iter().map(|trap| trap.0));
    let for_all = with(rule("", "ALLOW", &[]), "names", calls);
    let with_field = |key, value| profile("ERRNO", &[with(for_all.clone(), key, value)]);
    let caps = Value::from_iter((0..450_000).map(|n| n.to_string()));
    // Indentation makes this a hundred times longer.
    let deep = (0..100).fold(json!(vec![0; 30_000]), |inner, _| json!([inner]));
    let cases = [
        (
            with_field("includes", json!({"caps": caps})),
            "syscalls[0]",
            "256 names",
        ),
        (
            with_field("note", json!("x".repeat(4_000_000))),
            "syscalls[0]",
            "4 MiB",
        ),
        (with_field("note", deep.clone()), "syscalls[0]", "4 MiB"),
        (with(profile("ALLOW", &[]), "note", deep), "note", "4 MiB"),
        (
            with_field("action", json!("x".repeat(4_000_000))),
            "syscalls[0]",
            "SCMP_ACT_ALLOW",
        ),
    ];
    for (base, place, why) in cases {
        let message = merge(&base).unwrap_err().to_string();
        assert!(
            message.len() < 1000 && message.starts_with(place) && message.contains(why),
            "{message:.1000}"
        );
    }
}

#[test]
fn a_long_list_of_other_calls_is_not_repeated() {
    let others = (0..100_000).map(|n| format!("call{n}"));
    let names = Value::from_iter(others.chain(["socket".into()]));
    let merged = merge(&profile(
        "ERRNO",
        &[with(rule("", "ALLOW", &[]), "names", names)],
    ))
    .unwrap();
    assert_eq!(merged.to_string().matches("\"call7\"").count(), 1);
}

#[test]
fn merging_for_another_socket_changes_only_the_path() {
    for default in ["ALLOW", "ERRNO"] {
        let base: String = profile(default, &[rule("socket", "ALLOW", &[])]).to_string();
        let base = Profile::from_json(base.as_bytes()).unwrap();
        assert_eq!(base.merge("/a").unwrap().merge("/b"), base.merge("/b"));
    }
}

#[test]
fn a_rule_that_repeats_the_default_is_dead_as_in_the_runtimes() {
    let rules = [
        rule("socket", "ALLOW", &[]),
        rule("socket", "ERRNO", &[(0, "EQ", 16)]),
    ];
    let merged = Filter::new(&merge(&profile("ERRNO", &rules)).unwrap(), &[]);
    assert_eq!(merged.actions("socket", RDMA), [NOTIFY]);
    assert_eq!(merged.actions("socket", [16, 3, 0, 0, 0, 0]), [ALLOW]);
}

#[test]
fn two_conditions_on_one_argument_are_alternatives() {
    let either = rule("socket", "ALLOW", &[(0, "EQ", 2), (0, "EQ", 16)]);
    let merged = Filter::new(&merge(&profile("KILL", &[either])).unwrap(), &[]);
    assert_eq!(merged.actions("socket", RDMA), [NOTIFY]);
    assert_eq!(merged.actions("socket", [2, 1, 0, 0, 0, 0]), [ALLOW]);
    assert_eq!(merged.actions("socket", [10, 1, 0, 0, 0, 0]), [0]);
}

#[test]
fn a_call_that_the_base_denies_outright_gets_no_rule() {
    let merged: Value = merge(&profile("ALLOW", &[rule("connect", "KILL", &[])])).unwrap();
    let rules = Filter::new(&merged, &[]).rules;
    assert_eq!(
        rules.iter().filter(|rule| rule.call == "connect").count(),
        1
    );
}

#[test]
fn what_cannot_be_merged_safely_is_refused_with_the_rule_named() {
    let allow: Value = rule("socket", "ALLOW", &[]);
    let guard = json!({"caps": ["CAP_NET_ADMIN"]});
    let many: Vec<(u8, &str, u64)> = (0..7).map(|value| (0, "EQ", value)).collect();
    let odd: u64 = 0x5555_5555;
    let cases = [
        (
            "ERRNO",
            rule("socket", "KILL", &[(0, "EQ", 40)]),
            "overlaps syscalls[0]",
        ),
        ("ERRNO", rule("mount", "NOTIFY", &[]), "another agent"),
        ("ERRNO", rule("connect", "NOTIFY", &[]), "another agent"),
        (
            "ERRNO",
            rule("bind", "ALLOW", &[(0, "NE", 3), (1, "EQ", 0)]),
            "compiles wrongly",
        ),
        (
            "ERRNO",
            rule("bind", "ALLOW", &[(0, "EQ", 1 << 32)]),
            "cut short",
        ),
        (
            "ERRNO",
            rule("bind", "ALLOW", &[(6, "EQ", 1)]),
            "argument 6",
        ),
        (
            "ERRNO",
            rule("bind", "ALLOW", &[(0, "EQUAL", 1)]),
            "SCMP_CMP_EQUAL",
        ),
        (
            "ERRNO",
            rule("bind", "ALLOW", &[(0, "LT", 0)]),
            "never tells",
        ),
        ("ERRNO", rule("bind", "ALLOW", &many), "more than six"),
        (
            "ERRNO",
            rule("bind", "ALLOW", &[0, 1, 2, 3].map(|i| (i, "LT", odd))),
            "256 rules",
        ),
        (
            "ERRNO",
            rule("recvfrom", "ALLOW", &[(5, "GT", 7)]),
            "tests the pointer",
        ),
        ("ERRNO", rule("bind", "DENY", &[]), "SCMP_ACT_DENY"),
        (
            "ERRNO",
            with(rule("bind", "ALLOW", &[]), "Args", json!([])),
            "spell it \"args\"",
        ),
        (
            "ERRNO",
            with(rule("bind", "ALLOW", &[]), "name", json!("x")),
            "both",
        ),
        (
            "ERRNO",
            with(
                rule("bind", "ALLOW", &[]),
                "args",
                json!([[0, 1, 0, "SCMP_CMP_EQ"]]),
            ),
            "object",
        ),
        (
            "ALLOW",
            rule("socket", "ERRNO", &[(0, "EQ", 16)]),
            "never be asked",
        ),
        (
            "ALLOW",
            with(rule("bind", "ERRNO", &[]), "excludes", guard),
            "some containers",
        ),
        (
            "ALLOW",
            rule("socket", "ERRNO", &[(0, "EQ", 2), (1, "EQ", 3)]),
            "socketcall",
        ),
    ];
    for (default, culprit, why) in cases {
        let base: Value = profile(default, &[allow.clone(), culprit.clone()]);
        let base: Value = with(base, "architectures", json!(["SCMP_ARCH_X86"]));
        let error: ProfileError = merge(&base).expect_err(why);
        let place = format!("syscalls[1] ({})", culprit["names"][0].as_str().unwrap());
        let message: String = error.to_string();
        assert!(
            message.starts_with(&place) && message.contains(why),
            "{message}"
        );
        assert_eq!(error.rule_index(), Some(1));
    }
}

/// On i386 libseccomp loses the second rule to the first, and a merge would bring it back to life.
#[test]
fn a_rule_that_spoils_its_neighbours_is_refused_though_it_needs_no_cut() {
    let spoiler: Value = rule("socket", "ALLOW", &[(0, "NE", 16), (1, "NE", 9)]);
    let small: Value = rule("socket", "ALLOW", &[(0, "LT", 9)]);
    let rules = [spoiler, small, rule("socket", "ALLOW", &[(1, "EQ", 16)])];
    assert_eq!(
        merge(&profile("ERRNO", &rules)).unwrap_err().rule_index(),
        Some(0)
    );
}
