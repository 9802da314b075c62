//! Any socket calls in any order, while the embedder changes the devices and the evidence.
//!
//! The input is records, as `fuzz/seed` writes them: the call and the socket in a byte each,
//! then two numbers and a length in 16 bits each, then that many bytes.

#![no_main]

use std::sync::LazyLock;

use pinfork_provider::Inventory;
use pinfork_testkit_netlink::guest::{Action, Guest};

/// An experiment takes as long as a thousand other calls.
const MAX_EXPERIMENTS: usize = 2;

static INVENTORY: LazyLock<Inventory> = LazyLock::new(|| {
    let json = include_bytes!("../../tests/kit/netlink/cluster.json");
    Inventory::from_json(json).unwrap()
});

fn next(input: &mut &[u8]) -> Option<(usize, Action)> {
    let head = input.split_off(..8)?;
    let [a, b, len] = [2, 4, 6].map(|at| u16::from_le_bytes([head[at], head[at + 1]]));
    let bytes = input.split_off(..input.len().min(len.into()))?.to_vec();
    let call = match head[0] {
        0 => Action::Reopen,
        1 => Action::Bind(bytes),
        2 => Action::Connect(bytes),
        3 => Action::SetOption(a.into(), b.into(), bytes),
        4 => Action::GetOption(a.into(), b.into(), bytes.len()),
        5 => {
            let (to, data) = bytes.split_at(bytes.len().min(b.into()));
            Action::Send(data.into(), Some(to.into()), a.into())
        }
        6 => Action::Receive(a.into(), b.into()),
        7 => Action::KeepDevices(head[2]),
        8 if a == u16::from_le_bytes(*b"ok") => Action::GiveEvidence,
        9 => Action::WithdrawEvidence,
        _ => Action::Send(bytes, None, 0),
    };
    Some((head[1].into(), call))
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut input = input;
    let mut guest = Guest::new(INVENTORY.clone(), pinfork_testkit_toy::evidence);
    let mut experiments = 0;
    while let Some((socket, call)) = next(&mut input) {
        experiments += usize::from(matches!(call, Action::GiveEvidence));
        if experiments > MAX_EXPERIMENTS {
            break;
        }
        guest.call(socket, &call);
    }
    guest.finish();
});
