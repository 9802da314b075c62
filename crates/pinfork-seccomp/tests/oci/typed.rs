//! Files as people save and type them: the same profile, or an error with the cause and the place.

use pinfork_seccomp::oci::Profile;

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
    assert_refused("{\n\"syscalls\": [],\n}", &["line 3", "trailing comma"]);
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
