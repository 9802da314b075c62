//! The protocol of a device or a port, where the file does not give it.

use serde_json::{Value, json};

use super::{spelled_out, with_warnings};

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
