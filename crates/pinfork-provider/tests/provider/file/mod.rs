//! The inventory file, as programs write it and as people type it.

mod mistakes;
mod protocols;

use std::cell::RefCell;
use std::sync::Once;
use std::{fs, io};

use pinfork_provider::Inventory;
use pinfork_testkit::fixture;
use serde_json::{Value, json};

fn recorded() -> String {
    fs::read_to_string(fixture("recordings/linux-nldev/devices.json")).unwrap()
}

thread_local! {
    static LOG: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

struct ThreadsLog;

impl io::Write for ThreadsLog {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        LOG.with_borrow_mut(|log| log.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The file that spells out what `json` means, and the warnings that reading it gave.
fn with_warnings(json: impl AsRef<[u8]>) -> (Value, String) {
    // One subscriber for all tests: tracing remembers for every thread that a warning went unheard.
    static SUBSCRIBE: Once = Once::new();
    SUBSCRIBE.call_once(|| tracing_subscriber::fmt().with_writer(|| ThreadsLog).init());
    let written = Inventory::from_json(json.as_ref()).unwrap().to_json();
    let warnings = String::from_utf8(LOG.take()).unwrap();
    (serde_json::from_str(&written).unwrap(), warnings)
}

fn spelled_out(json: impl AsRef<[u8]>) -> Value {
    with_warnings(json).0
}

fn device(fields: &str) -> String {
    format!(r#"{{"devices": [{{"name": "mlx5_0", {fields}}}]}}"#)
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
fn files_of_the_first_release_mean_what_they_meant() {
    let stored =
        |name| fs::read_to_string(fixture("recordings/inventories-v1").join(name)).unwrap();
    let meaning: Value = serde_json::from_str(&stored("snapshot.json")).unwrap();
    for name in ["typed.json", "snapshot.json"] {
        assert_eq!(
            with_warnings(stored(name)),
            (meaning.clone(), String::new()),
            "{name}"
        );
    }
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
fn a_name_pasted_with_a_tools_punctuation_is_kept_with_a_warning() {
    for (name, warning) in [
        (
            "mlx5_7/1",
            "devices[0].name: \"mlx5_7/1\" is taken whole, though it seems to include the port",
        ),
        ("mlx5_7:", "punctuation"),
        ("mlx5_7:1", "punctuation"),
        ("'mlx5_7'", "punctuation"),
        ("link mlx5_7", "punctuation"),
        ("\u{1b}[32mmlx5_7\u{1b}[0m", "\"\\u{1b}[32mmlx5_7"),
        ("mlx5_7\u{200b}", "other marks"),
    ] {
        let (file, warnings) = with_warnings(json!({"devices": [{"name": name}]}).to_string());
        assert!(
            file["devices"][0]["name"] == name && warnings.contains(warning),
            "{warnings}"
        );
    }
    let (_, warnings) = with_warnings(device(r#""ports": [{"netdev_name": "eth0:"}]"#));
    assert!(
        warnings.contains("devices[0].ports[0].netdev_name"),
        "{warnings}"
    );
    let many: Vec<_> = (0..100)
        .map(|port| json!({"name": format!("a/{port}")}))
        .collect();
    let (_, warnings) = with_warnings(json!({"devices": many}).to_string());
    assert!(
        warnings.lines().count() == 11 && warnings.contains("90 more"),
        "{warnings}"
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
        (r#""ports": [{"phys_state": @}]"#, r#"9|"OPA_OFFLINE""#),
        (r#""ports": [{"phys_state": @}]"#, r#"11|"OPA_TEST""#),
        (r#""ports": [{"phys_state": @}]"#, r#"4|"ARMED"|"training""#),
        (r#""ports": [{"phys_state": @}]"#, r#"0|"NOP""#),
        (r#""ports": [{"phys_state": @}]"#, r#"8|"UNKNOWN""#),
        (r#""node_type": @"#, r#"0|"unknown""#),
        (r#""sub_type": @"#, r#"1|"1"|"smi"|"SMI""#),
        (
            r#""cap_flags": @"#,
            r#""0x1000110002"|"<BAD_PKEY_CNTR, UNKNOWN, XRC, PCI_WRITE_END_PADDING>"|["bad_pkey_cntr", "UNKNOWN", "XRC", "PCI_WRITE_END_PADDING"]"#,
        ),
        (
            r#""ports": [{"cap_flags": @}]"#,
            r#""0x2080010002"|"<SM, CM, HIERARCHY_INFO, LINK_SPEED_HDR>""#,
        ),
        (
            r#""kernel_objects": {"qp": [@]}"#,
            r#"{"type": 1, "state": 3, "path_mig_state": 2}|{"type": "GSI", "state": "RTS", "path_mig_state": "ARMED", "kernel_name": "[ib_core]"}"#,
        ),
        (
            r#""kernel_objects": {"qp": [{"type": @}]}"#,
            r#"255|"DRIVER""#,
        ),
        (
            r#""kernel_objects": {"cq": [{"poll_ctx": @}]}"#,
            r#"3|"UNBOUND_WORKQUEUE""#,
        ),
        (
            r#""ports": [{"phys_state": @}]"#,
            r#"4|"PORT_CONFIGURATION TRAINNING (4)"|"PortConfigurationTraining""#,
        ),
        (
            r#""ports": [{"phys_state": @}]"#,
            r#"7|"PHY TEST (7)"|"PhyTest"|"7: Phy Test""#,
        ),
        (
            r#""ports": [{"phys_state": @}]"#,
            r#"0|"No state change"|"0: <unknown>""#,
        ),
        (
            r#""ports": [{"phys_state": @}]"#,
            r#"9|"invalid physical state (9)""#,
        ),
        (
            r#""ports": [{"state": @}]"#,
            r#"5|"invalid state (5)"|"active defer""#,
        ),
        (r#""ports": [{"state": @}]"#, r#"6|"???"|"UNKNOWN""#),
        (r#""ports": [{"state": @}]"#, r#"0|"no state change (NOP)""#),
        (r#""node_type": @"#, r#"4|"iWARP RNIC"|"iWARP NIC""#),
        (
            r#""node_type": @"#,
            r#"1|"CA"|"InfiniBand channel adapter""#,
        ),
        (r#""protocol": @"#, r#""iw"|"iWARP (1)""#),
        (r#""protocol": @"#, r#""usnic"|"usNIC (2)"|"usNIC UDP (3)""#),
        (
            r#""protocol": @"#,
            r#"null|"unspecified (4)"|"Unspecified"|"Unknown""#,
        ),
        (
            r#""cap_flags": @"#,
            r#""0x42"|"BAD_PKEY_CNTR\n\t\tUD_AV_PORT_ENFORCE""#,
        ),
        (r#""dim": @"#, r#"1|true|"on"|"TRUE""#),
    ] {
        let mut meanings = spellings
            .split('|')
            .map(|each| (each, spelled_out(device(&template.replace('@', each)))));
        let (_, first) = meanings.next().unwrap();
        meanings.for_each(|(spelling, meaning)| assert_eq!(meaning, first, "{spelling}"));
    }
}
