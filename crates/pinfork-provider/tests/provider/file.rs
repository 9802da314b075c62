//! The inventory file, as programs write it and as people type it.

use std::fs;

use pinfork_provider::Inventory;
use pinfork_testkit::fixture;
use serde_json::{Value, json};

fn recorded() -> String {
    fs::read_to_string(fixture("recordings/linux-nldev/devices.json")).unwrap()
}

/// The file that spells out what `json` means.
fn spelled_out(json: impl AsRef<[u8]>) -> Value {
    serde_json::from_str(&Inventory::from_json(json.as_ref()).unwrap().to_json()).unwrap()
}

fn device(fields: &str) -> String {
    format!(r#"{{"devices": [{{"name": "mlx5_0", {fields}}}]}}"#)
}

fn error(json: impl AsRef<[u8]>) -> String {
    Inventory::from_json(json.as_ref()).unwrap_err().to_string()
}

#[test]
fn the_recorded_file_is_written_back_as_it_is() {
    let squeezed = |text: &str| text.split_whitespace().collect::<String>();
    let written = Inventory::from_json(recorded().as_bytes())
        .unwrap()
        .to_json();
    assert_eq!(squeezed(&written), squeezed(&recorded()));
}

#[test]
fn a_name_is_enough() {
    let file =
        spelled_out(r#"{"devices":[{"name":"mlx5_0"},{"name":"rxe0","index":0},{"name":"siw0"}]}"#);
    let facts = |at: usize| {
        let (device, uverbs) = (&file["devices"][at], &file["devices"][at]["uverbs"]);
        json!([
            device["name"],
            device["node_guid"],
            device["protocol"],
            uverbs["name"],
            uverbs["driver_id"],
            uverbs["abi"]
        ])
    };
    assert_eq!(
        facts(0),
        json!(["rxe0", "0x020000ff00000001", "roce", "uverbs0", 14, 2])
    );
    assert_eq!(
        facts(1),
        json!(["mlx5_0", "0x020000ff00000002", "roce", "uverbs1", 1, 1])
    );
    assert_eq!(
        facts(2),
        json!(["siw0", "0x020000ff00000003", "iw", "uverbs2", 18, 1])
    );
    let port = &file["devices"][1]["ports"][0];
    assert_eq!(
        json!([port["port"], port["state"], port["phys_state"]]),
        json!([1, 4, 5])
    );
}

#[test]
fn windows_encodings_mean_the_same() {
    let text = format!("\u{feff}{}", recorded().replace('\n', "\r\n"));
    let utf16 = |unit: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(unit).collect::<Vec<u8>>();
    for bytes in [
        text.clone().into_bytes(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
    ] {
        assert_eq!(spelled_out(bytes), spelled_out(recorded()));
    }
}

#[test]
fn every_spelling_of_a_value_means_the_same() {
    let guids = r#""0x0002c90300a1b203"|"0002:c903:00a1:b203"|"0002C90300A1B203"|" 0002:c903:00a1:b203\n"|"00:02:c9:03:00:a1:b2:03"|"0X2c90300a1b203"|783964686103043"#;
    for (template, spellings) in [
        (r#""node_guid": @"#, guids),
        (
            r#""ports": [{"state": @}]"#,
            r#"1|1.0|"1"|"down"|"DOWN"|"Down"|"1: DOWN"|"PORT_DOWN (1)""#,
        ),
        (
            r#""ports": [{"phys_state": @}]"#,
            r#"5|"LINK_UP"|"LinkUp"|"link up"|"5: LinkUp"|null"#,
        ),
        (r#""ports": [{"lid": @}]"#, r#"31|"31"|"0x1f""#),
        (
            r#""ports": @"#,
            r#"[{}, {"state": 1}]|[{"port": 2, "state": 1}, {"port": 1}]"#,
        ),
        (r#""protocol": @"#, r#""ib"|"IB"|"InfiniBand""#),
        (r#""node_type": @"#, r#"4|"rnic"|"4: RNIC""#),
        (r#""dim": @"#, r#"1|true|"on"|"TRUE""#),
    ] {
        let mut meanings = spellings
            .split('|')
            .map(|each| (each, spelled_out(device(&template.replace('@', each)))));
        let (_, first) = meanings.next().unwrap();
        meanings.for_each(|(spelling, meaning)| assert_eq!(meaning, first, "{spelling}"));
    }
}

#[test]
fn a_mistake_is_told_with_its_place_and_its_cause() {
    let object = |entries: &str| device(&format!(r#""kernel_objects": {{{entries}}}"#));
    let port = |fields: &str| device(&format!(r#""ports": [{{{fields}}}]"#));
    let names = |a: &str, b: &str| json!({"devices": [{"name": a}, {"name": b}]}).to_string();
    let cases: &[(String, &str, &str)] = &[
        (
            "{\"devices\": [\n{\"nmae\": \"a\"}]}".into(),
            "line 2, column 7, devices[0].nmae",
            "unknown field `nmae`",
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
            "line 1, column 16",
            "trailing comma",
        ),
        (
            r#"{"devices": []} {}"#.into(),
            "line 1, column 17",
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
        (names("a", "../b"), "devices[1].name", "is no name"),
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
            "1 to 255 ports",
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
    assert!(error(start(4097) + ", never read").ends_with("devices: too many: the limit is 4096"));

    let mut padded = (start(0) + "]}").into_bytes();
    padded.resize(16 << 20, b' ');
    assert!(Inventory::from_json(&padded).is_ok());
    padded.push(b' ');
    assert_eq!(error(padded), "the file is larger than 16 MiB");
}
