//! The monitor events that were recorded from Linux, and those that a provider sends.

use pinfork_mm::Identity;
use pinfork_provider::{Device, Inventory, Port, Provider};
use serde_json::Value;

use crate::calls::SetUp;

/// One change to the devices: what Linux sent, and what it had afterwards.
pub struct Step {
    pub datagrams: Vec<Vec<u8>>,
    pub inventory: Inventory,
}

pub fn steps(version: &str) -> Vec<Step> {
    let path = format!("recordings/linux-nldev-events/linux-{version}.jsonl");
    let lines = std::fs::read_to_string(pinfork_testkit::fixture(&path)).unwrap();
    let step = |line| {
        let step: Value = serde_json::from_str(line).unwrap();
        let list = |key: &str| step[key].as_array().unwrap().iter();
        Step {
            datagrams: list("events").map(datagram).collect(),
            inventory: Inventory::new(list("links").map(device)).unwrap(),
        }
    };
    lines.lines().map(step).collect()
}

fn datagram(event: &Value) -> Vec<u8> {
    let hex = event["datagram"].as_str().unwrap();
    let byte = |at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
    (0..hex.len()).step_by(2).map(byte).collect()
}

fn device(link: &Value) -> Device {
    let number = |key: &str| u32::try_from(link[key].as_u64().unwrap()).unwrap();
    let text = |key: &str| link[key].as_str().unwrap();
    let port = Port::new(1).with_netdev(number("netdev_index"), text("netdev"));
    Device::new(number("ifindex"), text("ifname")).with_ports([port])
}

/// The datagrams that a listener gets when `old` is replaced by `new`.
pub fn heard_when(old: Inventory, new: Inventory) -> Vec<Vec<u8>> {
    const SOCK_RAW: i32 = 3;
    const IN_THE_NOTIFY_GROUP: [u8; 12] = [16, 0, 0, 0, 0, 0, 0, 0, 8, 0, 0, 0];

    let provider = Provider::new(&Identity::HOST, old);
    let mut socket = provider.socket(SOCK_RAW).unwrap();
    socket.bind(&IN_THE_NOTIFY_GROUP).unwrap();
    provider.set_inventory(new).unwrap();
    let mut buffer = [0; 4096];
    let next = || {
        let len = socket.receive(&mut buffer, 0).ok()?.copied();
        Some(buffer[..len].to_vec())
    };
    std::iter::from_fn(next).collect()
}
