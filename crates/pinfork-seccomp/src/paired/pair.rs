//! The socket pair that stands in for a netlink socket.
//!
//! SEQPACKET keeps datagrams whole, ignores the address given to a send, and tells us of the last
//! close. Blocking, signals, PEEK, `poll` and `fork` all stay the kernel's own.

use std::collections::HashMap;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, UnixAddr, bind, socketpair};
use nix::sys::socket::{MsgFlags, send, setsockopt, sockopt};
use nix::sys::stat::fstat;

use crate::sys;

/// The flags of every use of our end.
pub(super) const QUIETLY: MsgFlags = MsgFlags::MSG_DONTWAIT.union(MsgFlags::MSG_NOSIGNAL);

#[derive(Debug)]
pub(super) struct Pair {
    pub(super) ours: OwnedFd,
    pub(super) theirs: OwnedFd,
    /// Of `theirs`. It is how we know the socket again, under whatever number the guest uses.
    pub(super) inode: u64,
}

impl Pair {
    /// `non_blocking` is for the guest's end.
    pub(super) fn new(non_blocking: bool) -> nix::Result<Self> {
        let mut flags = SockFlag::SOCK_CLOEXEC;
        flags.set(SockFlag::SOCK_NONBLOCK, non_blocking);
        let (ours, theirs) = socketpair(AddressFamily::Unix, SockType::SeqPacket, None, flags)?;
        let inode = fstat(&theirs)?.st_ino;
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

/// Sends a datagram from our end.
pub(super) fn put(end: &OwnedFd, datagram: &[u8]) -> nix::Result<usize> {
    let put = || send(end.as_raw_fd(), datagram, QUIETLY);
    match put() {
        // The error that echoes a request of nearly the largest size.
        Err(Errno::EMSGSIZE) => {
            setsockopt(end, sockopt::SndBuf, &datagram.len()).and_then(|()| put())
        }
        result => result,
    }
}

/// The memory that this kernel charges for a datagram in a pair, found by trying each size once.
#[derive(Debug, Default)]
pub(super) struct Charges(HashMap<usize, usize>);

impl Charges {
    pub(super) fn of(&mut self, len: usize) -> usize {
        // Linux rounds up to cache lines, which also bounds the table.
        let len = len.next_multiple_of(64);
        let measure = || {
            let pair = Pair::new(false)?;
            put(&pair.ours, &vec![0; len])?;
            sys::unread_memory(pair.ours.as_fd())
        };
        // A guess that is too low only makes replies leave the provider's queue late.
        *self
            .0
            .entry(len)
            .or_insert_with(|| measure().unwrap_or(len))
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
