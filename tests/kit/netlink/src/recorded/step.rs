//! The fields of `record.py`'s steps and results.

use std::fmt::Write;

use pinfork_provider::Errno;
use serde_json::{Value, json};

/// Of `struct sockaddr_storage`.
pub const ADDRESS_ROOM: usize = 128;

/// A step's result.
pub type Outcome = Result<Value, Errno>;

pub fn int(value: &Value, default: i32) -> i32 {
    let low_half = |number: i64| u32::try_from(number & 0xffff_ffff).unwrap().cast_signed();
    value.as_i64().map_or(default, low_half)
}

pub fn size(value: &Value, default: usize) -> usize {
    value
        .as_u64()
        .map_or(default, |size| size.try_into().unwrap())
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().fold(String::new(), |mut text, byte| {
        write!(text, "{byte:02x}").unwrap();
        text
    })
}

pub fn unhex(value: &Value) -> Vec<u8> {
    let text = value.as_str().unwrap();
    let byte = |at| u8::from_str_radix(&text[at..at + 2], 16).unwrap();
    (0..text.len()).step_by(2).map(byte).collect()
}

pub fn word(bytes: &[u8], at: usize) -> u32 {
    u32::from_ne_bytes(*bytes[at..].first_chunk().unwrap())
}

/// A datagram in hexadecimal, with the socket's port in each header as `PPPPPPPP`.
pub fn masked_hex(port: u32, data: &[u8]) -> String {
    let (mut text, mut at) = (hex(data), 0);
    while at + 16 <= data.len() {
        if port != 0 && word(data, at + 12) == port {
            text.replace_range(2 * at + 24..2 * at + 32, "PPPPPPPP");
        }
        at += (word(data, at) as usize).next_multiple_of(4).max(16);
    }
    text
}

pub fn control_messages(mut control: &[u8]) -> Vec<Value> {
    let mut messages = Vec::new();
    while control.len() >= 16 {
        let len = word(control, 0) as usize;
        let (level, kind) = (word(control, 8), word(control, 12));
        messages.push(json!({"level": level, "type": kind, "data": hex(&control[16..len])}));
        control = control.get(len.next_multiple_of(8)..).unwrap_or_default();
    }
    messages
}

pub fn pack(pid: u32, address: &Value) -> Vec<u8> {
    let half = |key, default| {
        u16::try_from(int(&address[key], default))
            .unwrap()
            .to_ne_bytes()
    };
    let port = match address["port"].as_str() {
        Some(_) => pid.cast_signed(),
        None => int(&address["port"], 0),
    };
    let mut bytes = [half("family", libc::AF_NETLINK), half("pad", 0)].concat();
    bytes.extend(
        [port, int(&address["groups"], 0)]
            .map(i32::to_ne_bytes)
            .as_flattened(),
    );
    bytes.resize(size(&address["len"], 12), 0);
    bytes
}

/// An address as it reads from a zeroed buffer of which `room` bytes could be written.
pub fn unpack(pid: u32, mut address: [u8; 12], room: usize) -> Value {
    address[room.min(12)..].fill(0);
    let port = match word(&address, 4) {
        port if port == pid => json!("pid"),
        port if port == pid - 1 => json!("parent"),
        port if port.cast_signed() <= -4097 => json!("negative"),
        port => json!(port),
    };
    let half = |at| u16::from_ne_bytes([address[at], address[at + 1]]);
    json!({"len": 12, "family": half(0), "pad": half(2), "port": port, "groups": word(&address, 8)})
}

/// What a `send` step sends.
pub fn datagram(step: &Value) -> Vec<u8> {
    let mut data = unhex(&step["data"]);
    data.resize(data.len().max(size(&step["pad_to"], 0)), 0);
    data
}
