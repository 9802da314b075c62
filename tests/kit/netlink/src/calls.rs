//! The system calls that set a socket up, with their arguments as plain bytes.

use pinfork_provider::syscall::{Arch, Call, Outcome};
use pinfork_provider::{Errno, Socket};

use crate::arena::Arena;
use crate::client::sender;

/// A `sockaddr_nl` of port 0, in no group.
pub const KERNEL_ADDRESS: [u8; 12] = [16, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];

pub trait SetUp {
    fn bind(&mut self, address: &[u8]) -> Result<(), Errno>;

    fn connect(&mut self, address: &[u8]) -> Result<(), Errno>;

    fn set_option(&mut self, level: i32, name: i32, value: &[u8]) -> Result<(), Errno>;

    /// Returns `optlen`.
    fn get_option(&mut self, level: i32, name: i32, value: &mut [u8]) -> Result<usize, Errno>;
}

impl SetUp for Socket {
    fn bind(&mut self, address: &[u8]) -> Result<(), Errno> {
        let (memory, at, len) = holding(address);
        run(self, &memory, libc::SYS_bind, [at, len, 0, 0])
    }

    fn connect(&mut self, address: &[u8]) -> Result<(), Errno> {
        let (memory, at, len) = holding(address);
        run(self, &memory, libc::SYS_connect, [at, len, 0, 0])
    }

    fn set_option(&mut self, level: i32, name: i32, value: &[u8]) -> Result<(), Errno> {
        let (memory, at, len) = holding(value);
        let arguments = [register(level), register(name), at, len];
        run(self, &memory, libc::SYS_setsockopt, arguments)
    }

    fn get_option(&mut self, level: i32, name: i32, value: &mut [u8]) -> Result<usize, Errno> {
        let (memory, at, room) = holding(value);
        let len_at = memory.put_words(&[room]);
        let arguments = [register(level), register(name), at, len_at];
        run(self, &memory, libc::SYS_getsockopt, arguments)?;
        value.copy_from_slice(&memory.get(at, room));
        let len = memory.get(len_at, 8).try_into().unwrap();
        Ok(usize::from_ne_bytes(len))
    }
}

/// A memory with `bytes` in it and a little to spare, their address and their length.
fn holding(bytes: &[u8]) -> (Arena, u64, u64) {
    let len = bytes.len() as u64;
    let memory = Arena::new(len + 16);
    let address = memory.put(bytes);
    (memory, address, len)
}

fn register(value: i32) -> u64 {
    value.cast_unsigned().into()
}

fn run(socket: &mut Socket, memory: &Arena, number: i64, arguments: [u64; 4]) -> Result<(), Errno> {
    let [a, b, c, d] = arguments;
    let call = Call::decode(Arch::NATIVE, number.cast_unsigned(), [3, a, b, c, d, 0]);
    match socket.call(&mut call.unwrap(), sender(), memory) {
        Outcome::Done { result, .. } => result.map(drop),
        Outcome::Wait { .. } => unreachable!("only a receive waits"),
    }
}
