//! Files as people save and type them: the same profile, or an error with the cause and the place.

use pinfork_seccomp::oci::Profile;
use pinfork_testkit::fixture;

use crate::profile::{profile, rule};

#[test]
fn a_file_from_windows_is_the_same_profile() {
    let clean = format!("{:#}\n", profile("ERRNO", &[rule("söcket", "ALLOW", &[])]));
    let typed = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    let utf16 = |bytes: fn(u16) -> [u8; 2]| typed.encode_utf16().flat_map(bytes).collect();
    let clean = Profile::from_json(clean.as_bytes()).unwrap();
    for bytes in [
        typed.clone().into_bytes(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
    ] {
        assert_eq!(Profile::from_json(&bytes).unwrap(), clean);
    }
}

#[track_caller]
fn assert_refused(text: impl AsRef<[u8]>, words: &[&str]) {
    let result = Profile::from_json(text.as_ref()).and_then(|base| base.merge("/a"));
    let message = result.unwrap_err().to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message}");
}

#[test]
fn a_document_around_a_profile_is_told_where_the_profile_is() {
    let documents = [
        (r#"{"kind": "SeccompProfile", "spec": @}"#, "its spec"),
        (
            r#"{"kind": "List", "items": [{"spec": @}]}"#,
            "its items[0].spec",
        ),
        (
            r#"{"ociVersion": "1.0.2", "linux": {"seccomp": @}}"#,
            "its linux.seccomp",
        ),
        (
            r#"{"info": {"runtimeSpec": {"linux": {"seccomp": @}}}}"#,
            "info.runtimeSpec.linux.seccomp",
        ),
        ("[@]", "its [0]"),
    ];
    for (document, place) in documents {
        assert_refused(
            document.replace('@', r#"{"defaultAction": "SCMP_ACT_ALLOW"}"#),
            &["only contains one", place],
        );
    }
}

#[test]
fn another_syntax_is_named_with_its_line() {
    let resource = "---\nkind: SeccompProfile\nspec:\n  defaultAction: SCMP_ACT_ALLOW\n";
    assert_refused(resource, &["line 1", "YAML", "its spec"]);
    assert_refused(
        "# Ours\ndefaultAction: SCMP_ACT_ALLOW\n",
        &["line 1", "YAML"],
    );
    assert_refused("```json\n{\"a\": 1}\n```", &["line 1", "begin with {"]);
    assert_refused("// Ours\n{}", &["line 1", "no comments"]);
    assert_refused(
        "{\n\"syscalls\": [], // none\n}",
        &["line 2", "no comments"],
    );
    assert_refused(
        "{\n\"syscalls\": [],\n}",
        &["broken JSON: trailing comma at line 3 column 1"],
    );
    assert_refused(b"{\n\"owner\": \"J\xf6rg\"}", &["line 2", "UTF-8"]);
}

#[test]
fn a_value_of_the_wrong_type_is_named_with_its_field() {
    let with = |field: &str| format!(r#"{{"defaultAction": "SCMP_ACT_ALLOW", {field}}}"#);
    let rule = |field: &str| {
        with(&format!(
            r#""syscalls": [{{"action": "SCMP_ACT_LOG", {field}}}]"#
        ))
    };
    let value = |value: &str| {
        rule(&format!(
            r#""names": ["bind"], "args": [{{"op": "SCMP_CMP_EQ", "value": {value}}}]"#
        ))
    };
    assert_refused(
        with(r#""defaultErrnoRet": "38""#),
        &["defaultErrnoRet: ", "without quotes"],
    );
    assert_refused(
        with(r#""flags": "SECCOMP_FILTER_FLAG_LOG""#),
        &["flags: ", "a list"],
    );
    assert_refused(
        with(r#""archMap": [{"architecture": 64}]"#),
        &["archMap[0].architecture: "],
    );
    assert_refused(with(r#""syscalls": {}"#), &["syscalls: ", "a list"]);
    assert_refused(
        rule(r#""errnoRet": -1"#),
        &["syscalls[0]", "errnoRet: ", "digits only"],
    );
    assert_refused(
        rule(r#""names": "bind""#),
        &["syscalls[0]", "names: ", "a list"],
    );
    assert_refused(
        value(r#""0x10""#),
        &["syscalls[0] (bind)", "args[0].value: ", "decimal"],
    );
    assert_refused(
        value("18446744073709552000"),
        &["args[0].value: ", "jq 1.6"],
    );
}

#[test]
fn a_key_that_is_given_twice_is_named_with_its_line() {
    let lists = "{\"defaultAction\": \"SCMP_ACT_ALLOW\",\n\"syscalls\": [],\n\"syscalls\": []}";
    assert_refused(lists, &["\"syscalls\" is given a second time", "line 3"]);
    let names = r#"{"defaultAction": "SCMP_ACT_ALLOW",
        "syscalls": [{"names": ["mount"], "names": ["bpf"], "action": "SCMP_ACT_ERRNO"}]}"#;
    assert_refused(names, &["\"names\" is given a second time", "line 2"]);
}

fn typos(text: &str) -> Vec<String> {
    Profile::from_json(text.as_bytes()).unwrap().typos()
}

#[test]
fn a_key_that_runtimes_would_skip_is_pointed_out_at_every_depth() {
    let with = |field: &str| format!(r#"{{"defaultAction": "SCMP_ACT_ALLOW", {field}}}"#);
    let in_rule = |field: &str| {
        let rule = format!(r#"{{"names": ["mount"], "action": "SCMP_ACT_ERRNO", {field}}}"#);
        with(&format!(r#""syscalls": [{rule}]"#))
    };
    for (text, place, cure) in [
        (with(r#""syscall": []"#), "syscall", r#""syscalls"?"#),
        (with(r#""syscalls ": []"#), "syscalls ", r#""syscalls"?"#),
        (
            with(r#""default_errno_ret": 1"#),
            "default_errno_ret",
            "its name",
        ),
        (with(r#""names": ["mount"]"#), "names", "its place"),
        (in_rule(r#""arg": []"#), "syscalls[0].arg", r#""args"?"#),
        (
            in_rule(r#""args": [{"op": "SCMP_CMP_EQ", "index": 0, "value": 1, "value2": 1}]"#),
            "syscalls[0].args[0].value2",
            r#""value"?"#,
        ),
        (
            in_rule(r#""excludes": {"cap": []}"#),
            "syscalls[0].excludes.cap",
            r#""caps"?"#,
        ),
    ] {
        let typos = typos(&text);
        assert_eq!(typos.len(), 1, "{typos:?}");
        let starts_right = typos[0].starts_with(&format!("{place}: runtimes know no such key"));
        assert!(starts_right && typos[0].contains(cure), "{typos:?}");
    }
}

#[test]
fn a_rule_for_no_call_that_can_exist_is_pointed_out() {
    for name in ["Mount", " mount", "mount,", "mount umount2", "ｍount"] {
        let typos = typos(&profile("ALLOW", &[rule(name, "ERRNO", &[])]).to_string());
        let start = format!("syscalls[0] ({name}): no call has this name");
        assert!(typos[0].starts_with(&start), "{typos:?}");
    }
    let typos = typos(&profile("ALLOW", &[rule("", "ERRNO", &[])]).to_string());
    assert!(typos[0].starts_with("syscalls[0]: it names no call"));
}

#[test]
fn a_number_that_would_be_read_as_0_is_pointed_out() {
    let mut base = profile("ALLOW", &[rule("bind", "ERRNO", &[(2, "EQ", 16)])]);
    base["syscalls"][0]["args"][0]["value"].take();
    let typos = typos(&base.to_string());
    assert!(typos[0].starts_with("syscalls[0].args[0].value: it is missing or null"));
}

#[test]
fn a_clean_profile_has_no_typos_before_a_merge_or_after() {
    for name in ["v1/allowlist.base", "v1/denylist.base", "v2/allowlist"] {
        let path = fixture(&format!("recordings/profiles-{name}.json"));
        let base = Profile::from_json(&std::fs::read(path).unwrap()).unwrap();
        assert_eq!(base.typos(), [""; 0]);
        assert_eq!(base.merge("/a").unwrap().typos(), [""; 0]);
    }
}

#[test]
fn what_is_no_profile_gets_the_cause() {
    let cases = [
        ("", "line 1"),
        ("[]", "no JSON object"),
        ("{}", "defaultAction"),
        (r#"{"ociVersion": "1.0.2", "linux": {}}"#, "linux.seccomp"),
        (r#"{"defaultAction": "SCMP_ACT_NOTIFY"}"#, "another agent"),
        (
            r#"{"defaultAction": "SCMP_ACT_ALLOW", "Syscalls": []}"#,
            "spell it",
        ),
        (
            r#"{"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [3]}"#,
            "syscalls[0]",
        ),
        (
            r#"{"defaultAction": "SCMP_ACT_ERRNO"}"#,
            "defaultAction: it denies socket",
        ),
        (&" ".repeat(Profile::MAX_BYTES + 1), "4 MiB"),
    ];
    for (text, why) in cases {
        assert_refused(text, &[why]);
    }
}
