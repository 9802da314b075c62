//! Raw system calls with bad pointers, lengths and flags.
//!
//! The input is the choices from which `wild.rs` makes each call. After each come two bytes that
//! may spoil a register, and three that may spoil what it points to.

#![no_main]

use std::time::Duration;

use pinfork_mm::Identity;
use pinfork_provider::Sender;
use pinfork_provider::syscall::{Arch, Call, Outcome};
use pinfork_provider::{Device, Errno, GuestMemory, Inventory, Provider, Socket};
use pinfork_testkit_netlink::arena::{Arena, START};
use pinfork_testkit_netlink::wild::{ROOM, Wild};

const PID: u32 = 7;
const WAKES: i16 = libc::POLLIN | libc::POLLERR;

/// Fails the run if the layer asks for no bytes, or for more than a datagram can have.
struct Watched<'a>(&'a Arena);

impl GuestMemory for Watched<'_> {
    fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), Errno> {
        assert!((1..=Socket::MAX_REQUEST).contains(&bytes.len()));
        self.0.read(address, bytes)
    }

    fn write(&self, address: u64, bytes: &[u8]) -> Result<(), Errno> {
        assert!((1..=Socket::MAX_REQUEST).contains(&bytes.len()));
        self.0.write(address, bytes)
    }
}

fn check(socket: &mut Socket, mut call: Call, arena: &Arena) {
    let (memory, before) = (&Watched(arena), socket.poll());
    let transfer = call.transfer(memory);
    let mut outcome = socket.call(&mut call, Sender::new(PID, &Identity::HOST), memory);
    if let Outcome::Wait { timeout, .. } = outcome {
        assert!(socket.poll() & WAKES == 0 && !socket.is_nonblocking());
        assert_ne!(timeout, Some(Duration::ZERO));
        let Some(timeout) = timeout else { return };
        call.waited(timeout);
        outcome = socket.call(&mut call, Sender::new(PID, &Identity::HOST), memory);
    }
    let Outcome::Done { result, wake, .. } = outcome else {
        panic!("it waits past its timeout");
    };
    let raised = socket.poll() & !before & libc::POLLIN;
    assert_eq!(wake & raised, raised, "a reader is left asleep");
    match (transfer, result) {
        (Err(foreseen), _) => assert_eq!(result, Err(foreseen)),
        (Ok(Some(sent)), Ok(len)) if sent.is_send() => assert_eq!(len, sent.size() as u64),
        (Ok(Some(received)), Ok(len)) if received.flags() & libc::MSG_TRUNC == 0 => {
            assert!(len <= received.size() as u64);
        }
        _ => {}
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let devices = (0..3).map(|index| Device::new(index, format!("d{index}")));
    let provider = Provider::new(&Identity::HOST, Inventory::new(devices).unwrap());
    let mut socket = provider.socket(libc::SOCK_RAW).unwrap();
    let mut input = input.iter().copied();
    while input.len() > 0 {
        let arena = &Arena::new(ROOM);
        let (choices, credentials) = (&mut input, [PID, 0, 0]);
        let raw = Wild {
            choices,
            arena,
            credentials,
        }
        .call();
        let mut registers = [3; 6];
        registers[1..].copy_from_slice(&raw.arguments);

        let [register, bit, low, high, byte] = [(); 5].map(|()| input.next().unwrap_or(0));
        registers[usize::from(register) % 6] ^= 1 << (bit % 64);
        let _ = arena.write(START + u64::from(u16::from_le_bytes([low, high])), &[byte]);
        if let Some(call) = Call::decode(Arch::NATIVE, raw.number.cast_unsigned(), registers) {
            check(&mut socket, call, arena);
        }
    }
});
