//! The inventory file, as programs write it and as people type it.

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

/// The protocol of the device in `entry` and then of each port, and the warnings.
fn protocols(entry: &Value) -> (String, String) {
    let (file, warnings) = with_warnings(json!({"devices": [entry]}).to_string());
    let device = &file["devices"][0];
    let of_device = device["protocol"].as_str().unwrap_or("none");
    let ports = device["ports"].as_array().unwrap().iter();
    let of_ports = ports.map(|port| port["protocol"].as_str().unwrap_or(of_device));
    (
        format!("{of_device}: {}", of_ports.collect::<Vec<_>>().join(" ")),
        warnings,
    )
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
fn a_name_suggests_the_driver_and_the_protocol_that_linux_and_udev_give_it() {
    for (names, driver_id, protocol) in [
        (
            "mlx5_0 rocep193s0f0S88 roceo1 rdma0 rdmasrv nest a/b",
            1,
            Some("roce"),
        ),
        (
            "ibp0s12 ibo1 ibs3 ibP2p1s0 ibx525400c0fe123455",
            1,
            Some("ib"),
        ),
        ("hfi1_0 opap129s0 opas1 opao2", 15, Some("opa")),
        ("iwp3s0f0 iws2 iwo1 i40iw0", 9, Some("iw")),
        (
            "efa_0 rdmap16s27 rdmao1 rdmas3 rdmaP1p0s0 rdmaxfe00",
            17,
            None,
        ),
        ("usnic_0 usnicp1s0", 13, Some("usnic")),
        ("ionic_0", 21, Some("roce")),
        ("mthca0", 5, Some("ib")),
        ("ocrdma0", 7, Some("roce")),
        ("qib0", 16, Some("ib")),
        ("nes0", 8, Some("iw")),
    ] {
        for name in names.split(' ') {
            let file = spelled_out(json!({"devices": [{"name": name}]}).to_string());
            let device = &file["devices"][0];
            assert_eq!(
                json!([device["uverbs"]["driver_id"], device["protocol"]]),
                json!([driver_id, protocol]),
                "{name}"
            );
        }
    }
}

#[test]
fn only_what_no_other_port_shows_makes_a_port_infiniband() {
    let zeros = json!({"sm_lid": 0, "lid": "0x0", "lmc": "0x01", "cap_flags": "0x04010000"});
    let intel = json!([{"lid": 1, "sm_lid": 0}]);
    let disabled =
        json!([{"lid": 0, "sm_lid": 0, "cap_flags": "0x2651e848", "phys_state": "disabled"}]);
    for (mut entry, ports, protocol) in [
        (json!({"name": "rdmap16s27"}), json!([zeros]), None),
        (json!({"name": "mlx5_0"}), disabled, Some("ib")),
        (json!({"name": "mlx5_0"}), intel.clone(), Some("ib")),
        (json!({"name": "irdma0"}), intel.clone(), Some("roce")),
        (json!({"name": "rocep59s0f0"}), intel.clone(), Some("roce")),
        (
            json!({"name": "a", "node_type": "rnic"}),
            intel.clone(),
            Some("iw"),
        ),
        (
            json!({"name": "a", "protocol": "roce"}),
            intel,
            Some("roce"),
        ),
        (
            json!({"name": "mlx5_6"}),
            json!([zeros, zeros]),
            Some("roce"),
        ),
        (json!({"name": "siw0"}), json!([{"lmc": 0}]), Some("iw")),
        (
            json!({"name": "a", "protocol": "roce"}),
            json!([zeros]),
            Some("roce"),
        ),
        (
            json!({"name": "rxe0"}),
            json!([{"lid": 0, "phys_state": 2}]),
            Some("roce"),
        ),
        (json!({"name": "ibp1s0"}), json!([zeros]), Some("ib")),
        (
            json!({"name": "mlx5_0"}),
            json!([{"state": "down"}, {"lid": 17}]),
            Some("ib"),
        ),
        (
            json!({"name": "mlx5_0"}),
            json!([{"lid": 0, "state": "init"}]),
            Some("ib"),
        ),
        (
            json!({"name": "mlx5_0"}),
            json!([{"lid": 0, "phys_state": 2}]),
            Some("ib"),
        ),
        (
            json!({"name": "mlx5_0"}),
            json!([{"lid": 0, "subnet_prefix": 1}]),
            Some("ib"),
        ),
        (
            json!({"name": "mlx5_0"}),
            json!([{"cap_flags": 2}]),
            Some("ib"),
        ),
    ] {
        entry["ports"] = ports;
        let device = spelled_out(json!({"devices": [entry]}).to_string())["devices"][0].take();
        assert_eq!(
            (&device["protocol"], device["ports"][0]["lid"].is_number()),
            (&json!(protocol), protocol == Some("ib")),
            "{entry}"
        );
    }
}

#[test]
fn each_port_is_judged_by_its_own_values() {
    // As `ibstat` prints the two ports of a ConnectX-3.
    let infiniband = json!({"state": "Active", "phys_state": "LinkUp", "lid": 5, "sm_lid": 1, "lmc": 0, "cap_flags": "0x02514868"});
    let ethernet = json!({"state": "Active", "phys_state": "LinkUp", "lid": 0, "sm_lid": 0, "lmc": 0, "cap_flags": "0x00010000", "netdev_name": "eth1"});
    for (name, ports, expected) in [
        ("mlx4_0", json!([infiniband, ethernet]), "ib: ib roce"),
        ("mlx4_0", json!([ethernet, infiniband]), "roce: roce ib"),
        ("mlx4_0", json!([ethernet]), "roce: roce"),
        ("mlx4_0", json!([{}]), "ib: ib"),
        (
            "mlx4_0",
            json!([{"lid": 5}, {"netdev_name": "enp3s0d1"}]),
            "ib: ib roce",
        ),
        (
            "mlx4_0",
            json!([{"lid": 5}, {"cap_flags": "0x04010000"}]),
            "ib: ib roce",
        ),
        (
            "mlx4_0",
            json!([{"lid": 5}, {"state": "Active", "lid": 0}]),
            "ib: ib roce",
        ),
        (
            "mlx4_0",
            json!([{"protocol": "Ethernet"}, {"lid": 5}]),
            "roce: roce ib",
        ),
        (
            "mlx5_0",
            json!([{"lid": 5}, {"state": "down", "lid": 0}]),
            "ib: ib ib",
        ),
        ("mlx5_0", json!([{"netdev_name": "ibp8s0"}]), "ib: ib"),
        ("mlx5_0", json!([{"state": "Initializing"}]), "ib: ib"),
        ("mlx5_0", json!([{"phys_state": "training"}]), "ib: ib"),
        ("mlx5_1", json!([{"protocol": "Ethernet"}]), "roce: roce"),
        ("cxgb4_0", json!([{"protocol": "Ethernet"}]), "iw: iw"),
        ("hfi1_0", json!([{"protocol": "InfiniBand"}]), "opa: opa"),
        (
            "efa_0",
            json!([{"protocol": "Unspecified", "state": 4, "lid": 0}]),
            "none: none",
        ),
        (
            "a",
            json!([{"lid": 1, "sm_lid": 0, "netdev_name": "eno1"}]),
            "roce: roce",
        ),
    ] {
        let entry = json!({"name": name, "ports": ports});
        assert_eq!(
            protocols(&entry),
            (expected.into(), String::new()),
            "{entry}"
        );
    }
    for (port, expected) in [(infiniband, "ib: ib"), (ethernet, "roce: roce")] {
        let entry = json!({"name": "mlx5_0", "protocol": "InfiniBand (0)", "ports": [port]});
        assert_eq!(
            protocols(&entry),
            (expected.into(), String::new()),
            "{entry}"
        );
    }
}

#[test]
fn a_protocol_that_is_guessed_against_a_hint_comes_with_a_warning() {
    for (entry, expected, warning) in [
        (
            json!({"name": "mlx5_0", "ports": [{"lid": 5, "netdev_name": "eth1"}]}),
            "ib: ib",
            "devices[0].ports[0]: its protocol is taken to be ib because of values that only a \
             subnet gives, in spite of an Ethernet interface's name",
        ),
        (
            json!({"name": "rocep1s0", "ports": [{"lid": 5}]}),
            "ib: ib",
            "in spite of the device's name",
        ),
        (
            json!({"name": "ibp1s0", "ports": [{"lid": 0, "cap_flags": "0x04010000"}]}),
            "ib: ib",
            "in spite of an Ethernet port's cap_flags",
        ),
        (
            json!({"name": "mlx5_0", "ports": [{"state": "init", "netdev_name": "eth1"}]}),
            "roce: roce",
            "in spite of a state that only InfiniBand has",
        ),
        (
            json!({"name": "mlx4_0", "protocol": "ib", "ports": [{"lid": 5}, {"netdev_name": "eth1"}]}),
            "ib: ib ib",
            "ports[1]: its protocol is taken to be ib because of the device's \"protocol\"",
        ),
        (
            json!({"name": "mlx5_0", "protocol": "InfiniBand (0)"}),
            "ib: ib",
            "prints that transport for RoCE too",
        ),
    ] {
        let (found, warnings) = protocols(&entry);
        assert!(
            found == expected && warnings.contains(warning),
            "{entry}: {found}\n{warnings}"
        );
        let (written, _) = with_warnings(json!({"devices": [entry]}).to_string());
        assert_eq!(with_warnings(written.to_string()), (written, String::new()));
    }
}

#[test]
fn an_smi_sub_device_has_no_protocol_and_no_uverbs_node() {
    // The second port is as `ibstat` prints it.
    for port in [
        json!({}),
        json!({"lid": 3, "sm_lid": 1, "cap_flags": "0xa751e848", "protocol": "InfiniBand"}),
    ] {
        let entry = json!({"name": "smi0", "sub_type": "smi", "parent": "mlx5_0", "ports": [port]});
        let (file, warnings) =
            with_warnings(json!({"devices": [{"name": "mlx5_0"}, entry]}).to_string());
        let smi = &file["devices"][1];
        assert_eq!(
            json!([
                smi["protocol"],
                smi["uverbs"],
                smi["node_type"],
                smi["ports"][0]["lid"],
                warnings
            ]),
            json!([null, null, 1, null, ""])
        );
    }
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
