//! The system-call layer: beside Linux, and in what only an embedder can see.

mod embedder;
mod events;
mod linux;

use libc::c_long;
use pinfork_mm::Identity;
use pinfork_nldev::{Command, Header, Writer};
use pinfork_provider::Sender;
use pinfork_provider::syscall::{Arch, Call, Outcome};
use pinfork_provider::{Errno, GuestMemory, Socket};
use pinfork_testkit_netlink::CountingAllocator;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

const PID: u32 = 100;
const SENDER: Sender<'_> = Sender::new(PID, &Identity::HOST);

/// A call on a descriptor, with the arguments that follow that.
fn decode(number: c_long, arguments: &[u64]) -> Call {
    let mut registers = [3, 0, 0, 0, 0, 0];
    registers[1..=arguments.len()].copy_from_slice(arguments);
    Call::decode(Arch::NATIVE, number.cast_unsigned(), registers).unwrap()
}

/// The result of a call that does not wait, and whom it wakes.
#[track_caller]
fn done(
    socket: &mut Socket,
    call: &mut Call,
    memory: &impl GuestMemory,
) -> (Result<u64, Errno>, i16) {
    match socket.call(call, SENDER, memory) {
        Outcome::Done { result, wake, .. } => (result, wake),
        Outcome::Wait { .. } => panic!("{call:?} waits"),
    }
}

fn sys_get() -> Vec<u8> {
    let mut request = Vec::new();
    let header = Header::request(Command::SYS_GET, 0, 1);
    Writer::message(&mut request, header, |_| {}).unwrap();
    request
}
