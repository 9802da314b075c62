//! A sandbox on pinfork's memory manager, whose guest asks what libibverbs asks.

use std::error::Error;

use pinfork_sandbox::manager::{Manager, Mapping, Options, Placement, Protection};
use pinfork_sandbox::{Arch, Call, Devices, Interpreter, Managed, Outcome, Sandbox, SimpleTask};

const SYS_READ: u64 = 0;
const SYS_WRITE: u64 = 1;
const SYS_SOCKET: u64 = 41;
const AF_NETLINK: u64 = 16;
const SOCK_RAW: u64 = 3;
const NETLINK_RDMA: u64 = 20;
/// A netlink message of the type `RDMA_NLDEV_CMD_SYS_GET`.
const SYS_GET: [u8; 16] = [16, 0, 0, 0, 6, 20, 1, 0, 1, 0, 0, 0, 0, 0, 0, 0];
/// The header of the attribute `RDMA_NLDEV_SYS_ATTR_COPY_ON_FORK`. Its one byte follows.
const COPY_ON_FORK: [u8; 4] = [5, 0, 93, 0];

fn main() -> Result<(), Box<dyn Error>> {
    // Once for each sandbox. This runs the experiment.
    let kernel = Managed::new(Manager::new(Options::default())?, Interpreter);
    let sandbox = Sandbox::new(kernel, Devices::host()?)?;

    // Once for each process: its memory, and its descriptors.
    let guest = sandbox.spawn(())?;
    let mut task = SimpleTask::new(1);

    // For each system call.
    let mut syscall = |number, [a, b, c]: [u64; 3]| -> Result<u64, Box<dyn Error>> {
        let mut call = Call::new(Arch::X86_64, number, [a, b, c, 0, 0, 0]);
        match guest.syscall(&mut call, &mut task) {
            Outcome::Done(result) => Ok(result?),
            Outcome::NotOurs => Err("a real kernel would run this call itself".into()),
            Outcome::Wait { .. } => Err("a real kernel would let the guest sleep".into()),
        }
    };

    // The rest is what the guest does.
    let (memory, writable) = (guest.space(), Protection::READ_WRITE);
    let buffer = memory.map(Placement::Anywhere, 4096, writable, Mapping::Private)?;
    memory.write(buffer, &SYS_GET)?;
    let socket = syscall(SYS_SOCKET, [AF_NETLINK, SOCK_RAW, NETLINK_RDMA])?;
    syscall(SYS_WRITE, [socket, buffer.get(), 16])?;
    syscall(SYS_READ, [socket, buffer.get(), 4096])?;

    let mut reply = [0; 256];
    memory.read(buffer, &mut reply)?;
    let found = reply.windows(5).find(|it| it.starts_with(&COPY_ON_FORK));
    println!("COPY_ON_FORK={}", found.ok_or("there was no answer")?[4]);
    Ok(())
}
