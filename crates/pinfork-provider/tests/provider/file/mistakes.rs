//! What is said of a file that cannot be read.

use pinfork_provider::Inventory;
use serde_json::json;

use super::device;

fn error(json: impl AsRef<[u8]>) -> String {
    Inventory::from_json(json.as_ref()).unwrap_err().to_string()
}

#[test]
fn a_mistake_is_told_with_its_place_and_its_cause() {
    let object = |entries: &str| device(&format!(r#""kernel_objects": {{{entries}}}"#));
    let port = |fields: &str| device(&format!(r#""ports": [{{{fields}}}]"#));
    let names = |a: &str, b: &str| json!({"devices": [{"name": a}, {"name": b}]}).to_string();
    let cases: &[(String, &str, &str)] = &[
        (
            "{\"devices\": [\n{\"nmae\": \"a\"}]}".into(),
            "devices[0].nmae: unknown field `nmae`",
            "at line 2 column 7",
        ),
        (
            r#"{"devices": [{}]}"#.into(),
            "devices[0]",
            "missing field `name`",
        ),
        (
            r#"{"devices": [["a"]]}"#.into(),
            "devices[0]",
            "expected an object",
        ),
        (
            r#"{"devices": [],}"#.into(),
            "line 1 column 16",
            "trailing comma",
        ),
        (
            r#"{"devices": []} {}"#.into(),
            "line 1 column 17",
            "trailing characters",
        ),
        (
            r#"{"version": 2, "new": 1}"#.into(),
            "version",
            "format version 2",
        ),
        ("\u{feff} \n".into(), "", "the file is empty"),
        (
            names("a", " a "),
            "devices[1].name",
            "duplicate name \"a\": devices[0]",
        ),
        (
            names("a", &"x".repeat(64)),
            "devices[1].name",
            "64 bytes, and Linux allows 63",
        ),
        (names("a", " "), "devices[1].name", "is no name"),
        (
            device(r#""uverbs": {"name": "../b"}"#),
            "uverbs.name",
            "is no name",
        ),
        (
            device(r#""ports": [{"query_error": 5000}]"#),
            "ports[0].query_error",
            "5000 is no errno",
        ),
        (
            device(r#""sub_type": "smj""#),
            "sub_type",
            "expected one of smi",
        ),
        (
            device(r#""cap_flags": "<XRC, SM>""#),
            "cap_flags",
            "\"SM\" is unknown",
        ),
        (
            r#"[{"ifindex": 0, "ifname": "mlx5_0"}]"#.into(),
            "`rdma -j`",
            "query --json",
        ),
        (
            r#"{"devices": [{"ifindex": 0}]}"#.into(),
            "`rdma -j`",
            "query --json",
        ),
        (
            "hca_id:\tmlx5_0\n\ttransport:\t\t\tInfiniBand (0)\n".into(),
            "ibv_devinfo",
            "query --json",
        ),
        ("CA 'mlx5_0'\n".into(), "ibstat", "query --json"),
        ("0: mlx5_0: node_type ca\n".into(), "rdma", "query --json"),
        ("// ours\n{}".into(), "line 1 column 1", "no comments"),
        (
            port(r#""counters": {"ifindex": "many"}"#),
            "counters.ifindex",
            "no whole number",
        ),
        (names("a", "b\0"), "devices[1].name", "NUL"),
        (
            device(r#""name": "b""#),
            "devices[0]",
            "duplicate field `name`",
        ),
        (
            device(r#""index": 1}, {"name": "b", "index": 1"#),
            "devices[1].index",
            "duplicate index 1",
        ),
        (
            device(r#""index": -1"#),
            "devices[0].index",
            "a whole number from 0 up",
        ),
        (
            device(r#""node_guid": "0002:c903:00a1""#),
            "devices[0].node_guid",
            "is not a GUID",
        ),
        (
            device(r#""node_guid": 7.8e14"#),
            "devices[0].node_guid",
            "expected a GUID",
        ),
        (
            device(r#""cap_flags": "00001234""#),
            "devices[0].cap_flags",
            "write 0x before it",
        ),
        (
            device(r#""uverbs": {"major": 4096}"#),
            "devices[0].uverbs.major",
            "more than 4095",
        ),
        (
            device(r#""ports": []"#),
            "devices[0].ports",
            "1 to 65536 ports",
        ),
        (
            device(r#""ports": [{"port": 1}, {"port": 1}]"#),
            "ports[1].port",
            "expected port 2",
        ),
        (
            device(r#""protocol": "roce", "ports": [{"lid": 1}]"#),
            "ports[0]",
            "only an InfiniBand port",
        ),
        (
            port(r#""state": "actve""#),
            "ports[0].state",
            "expected one of NOP, DOWN, INIT, ARMED, ACTIVE",
        ),
        (
            port(r#""state": "1: ACTIVE""#),
            "ports[0].state",
            "disagree",
        ),
        (
            port(r#""lmc": 256"#),
            "ports[0].lmc",
            "does not fit in 8 bits",
        ),
        (
            port(r#""netdev_name": "0123456789abcdef""#),
            "ports[0].netdev_name",
            "Linux allows 15",
        ),
        (
            port(r#""counters": {"a": 1, "a": 2}"#),
            "ports[0].counters",
            "duplicate field `a`",
        ),
        (
            device(r#""resource_counts": {"qps": 1}"#),
            "resource_counts",
            "unknown field \"qps\"",
        ),
        (
            object(r#""pd": [{"pdn": 1}, {"pdn": 1}]"#),
            "kernel_objects.pd[1]",
            "pd[0] has it too",
        ),
        (
            object(r#""qp": [{"port": 2}]"#),
            "kernel_objects.qp[0].port",
            "no port 2",
        ),
        (
            device(r#""\u001b[2J": 1"#),
            "\\u{1b}[2J",
            "unknown field `\\u{1b}[2J`",
        ),
    ];
    for (json, place, cause) in cases {
        let text = error(json);
        assert!(
            text.contains(place) && text.contains(cause),
            "{json}\n{text}"
        );
    }
    assert_eq!(
        error(b"{\n\"\xe9\""),
        "line 2: this is not UTF-8; save the file as UTF-8"
    );
}

#[test]
fn an_error_stays_short_however_long_its_escapes_are() {
    let text = error(format!(r#"{{"{}": 1}}"#, "\u{10ffff}".repeat(5000)));
    assert!(text.len() < 1100, "{text}");
}

#[test]
fn no_field_sets_copy_on_fork() {
    let top = r#"{"copy_on_fork": 1, "devices": []}"#;
    let system = r#"{"system": {"copy_on_fork": 1}, "devices": []}"#;
    for json in [top, system, &device(r#""copy_on_fork": true"#)] {
        assert!(
            error(json).contains("no file can set copy-on-fork"),
            "{json}"
        );
    }
}

#[test]
fn the_limits_are_exact_and_end_the_reading() {
    let start = |count| {
        let devices: Vec<String> = (0..count)
            .map(|n| format!(r#"{{"name": "d{n}"}}"#))
            .collect();
        format!(r#"{{"devices": [{}"#, devices.join(","))
    };
    assert_eq!(
        Inventory::from_json((start(4096) + "]}").as_bytes())
            .unwrap()
            .devices()
            .len(),
        4096
    );
    assert!(
        error(start(4097) + ", never read").starts_with("devices: too many: the limit is 4096")
    );

    let mut padded = (start(0) + "]}").into_bytes();
    padded.resize(16 << 20, b' ');
    assert!(Inventory::from_json(&padded).is_ok());
    padded.push(b' ');
    assert_eq!(error(padded), "the file is larger than 16 MiB");
}
