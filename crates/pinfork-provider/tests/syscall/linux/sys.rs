//! The real kernel's socket, and real pages at the arena's addresses.

#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, OwnedFd};
use std::{io, ptr, slice};

use nix::sys::socket::{AddressFamily, SockFlag, SockProtocol, SockType, socket};
use pinfork_provider::Errno;

use pinfork_testkit_netlink::arena::{Arena, FILL, PAGE, START};
use pinfork_testkit_netlink::wild::RawCall;

pub(super) fn open() -> OwnedFd {
    let (family, protocol) = (AddressFamily::Netlink, SockProtocol::NetlinkRDMA);
    socket(family, SockType::Raw, SockFlag::empty(), protocol).unwrap()
}

pub(super) fn poll(socket: &OwnedFd) -> i16 {
    let mut entry = libc::pollfd {
        fd: socket.as_raw_fd(),
        events: 0x3ff,
        revents: 0,
    };
    // SAFETY: there is one entry.
    unsafe { libc::poll(&mut entry, 1, 0) };
    entry.revents
}

/// The writable pages.
pub(super) struct Pages(&'static mut [u8]);

impl Pages {
    pub(super) fn like(arena: &Arena) -> Self {
        let len = arena.bytes.borrow().len();
        let writable = len - usize::try_from(PAGE).unwrap();
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
        let wanted = ptr::without_provenance_mut(START.try_into().unwrap());
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: it replaces no mapping.
        let start = unsafe { libc::mmap(wanted, len, protection, flags, -1, 0) };
        assert_eq!(start, wanted, "{}", io::Error::last_os_error());
        // SAFETY: the mapping is new, and stays for good.
        let all = unsafe { slice::from_raw_parts_mut(start.cast::<u8>(), len) };
        all.fill(FILL);
        let (writable, last) = all.split_at_mut(writable);
        // SAFETY: nothing uses `last` again.
        let status =
            unsafe { libc::mprotect(last.as_mut_ptr().cast(), last.len(), libc::PROT_READ) };
        assert_eq!(status, 0);
        Self(writable)
    }

    pub(super) fn bytes(&mut self) -> &mut [u8] {
        self.0
    }

    pub(super) fn call(&mut self, socket: &OwnedFd, call: &RawCall) -> Result<u64, Errno> {
        let [a, b, c, d, e] = call.arguments;
        self.0.as_mut_ptr().expose_provenance();
        // SAFETY: the call's pointers lead into these pages or to nothing, as the program and its
        // heap lie far above them.
        let result = unsafe { libc::syscall(call.number, socket.as_raw_fd(), a, b, c, d, e) };
        (result.try_into()).map_err(|_| io::Error::last_os_error().into())
    }
}
