//! The socket pair that stands in for a netlink socket.
//!
//! SEQPACKET keeps datagrams whole, ignores the address given to a send, and tells us of the last
//! close. Blocking, signals, PEEK, `poll` and `fork` all stay the kernel's own.

use std::os::fd::{AsRawFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, UnixAddr, bind, socketpair};
use nix::sys::stat::fstat;

#[derive(Debug)]
pub(crate) struct Pair {
    pub(crate) ours: OwnedFd,
    pub(crate) theirs: OwnedFd,
    /// Of `theirs`. It is how we know the socket again, under whatever number the guest uses.
    pub(crate) inode: u64,
}

impl Pair {
    /// `non_blocking` is for the guest's end. Every use of ours passes MSG_DONTWAIT.
    pub(crate) fn new(non_blocking: bool) -> nix::Result<Self> {
        let mut flags: SockFlag = SockFlag::SOCK_CLOEXEC;
        flags.set(SockFlag::SOCK_NONBLOCK, non_blocking);
        let (ours, theirs) = socketpair(AddressFamily::Unix, SockType::SeqPacket, None, flags)?;
        let inode: u64 = fstat(&theirs)?.st_ino;
        for name in names(inode) {
            match bind(ours.as_raw_fd(), &UnixAddr::new_abstract(&name)?) {
                Err(Errno::EADDRINUSE) => {}
                result => {
                    return result.map(|()| Self {
                        ours,
                        theirs,
                        inode,
                    });
                }
            }
        }
        Err(Errno::ENOBUFS)
    }
}

/// Abstract names that are as long as a `sockaddr_nl` and, read as one, say port 0: clients check
/// both of a reply's sender. They lie over the second byte of `nl_pad`, `nl_pid` and `nl_groups`.
///
/// A network namespace has only 256 that also say "no group". Past those, the inode, which no other
/// socket has, stands in `nl_groups`.
fn names(inode: u64) -> impl Iterator<Item = [u8; 9]> {
    let [a, b, c, d, ..] = inode.to_le_bytes();
    let exact = (0..4).map(move |n: u8| [a.wrapping_add(n * 61), 0, 0, 0, 0, 0, 0, 0, 0]);
    exact.chain((0..=u8::MAX).map(move |pad| [pad, 0, 0, 0, 0, a, b, c, d]))
}
