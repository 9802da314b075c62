//! The same query through a [`Guest`](pinfork_sandbox::Guest), with its lock and its descriptors.

use std::hint::black_box;
use std::io;

use pinfork_nldev::NETLINK_RDMA;
use pinfork_sandbox::{
    Access, Arch, Call, Devices, Errno, Inventory, Kernel, Outcome, Pinned, Sandbox, SimpleTask,
    Trial, TrialResult,
};
use pinfork_testkit_netlink::arena::Arena;

/// A kernel whose memory costs what that of the other rows does. It earns no evidence, and a reply
/// of 0 takes the same work as one of 1.
struct Flat;

impl Kernel for Flat {
    type Space = Arena;
    type Platform = Arena;

    fn new_space(&self, memory: Arena) -> Result<Arena, Errno> {
        Ok(memory)
    }

    fn fork(&self, _: &Arena, _: Arena) -> Result<Arena, Errno> {
        Err(Errno::ENOSYS)
    }

    fn pin(&self, _: &Arena, _: u64, _: u64, _: Access) -> Result<Pinned, Errno> {
        Err(Errno::ENOSYS)
    }

    fn experiment(&self, _: Trial<'_, Self>) -> io::Result<TrialResult> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

pub(crate) fn sys_get() -> impl FnMut() {
    let sandbox = Sandbox::new(Flat, Devices::fixed(Inventory::no_devices())).unwrap();
    let (memory, calls) = crate::query_as_system_calls();
    let (guest, mut task) = (sandbox.spawn(memory).unwrap(), SimpleTask::new(1));
    let mut syscall = move |number: i64, [a, b, c]: [u64; 3]| {
        let mut call = Call::new(Arch::NATIVE, number.cast_unsigned(), [a, b, c, 0, 0, 0]);
        match guest.syscall(&mut call, &mut task) {
            Outcome::Done(result) => result.unwrap(),
            other => panic!("{other:?}"),
        }
    };
    let kind = [libc::AF_NETLINK, libc::SOCK_RAW, NETLINK_RDMA];
    let socket = syscall(libc::SYS_socket, kind.map(|n| n.try_into().unwrap()));
    move || {
        for (number, header, len) in black_box(calls) {
            assert_eq!(syscall(number, [socket, header, 0]), len);
        }
    }
}
