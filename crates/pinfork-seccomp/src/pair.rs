//! The socket pair that stands in for a netlink socket.
//!
//! SEQPACKET keeps datagrams whole, ignores the address given to a send, and tells us of the last
//! close. Blocking, signals, PEEK, `poll`, `dup`, `fork` and `exec` all stay the kernel's own.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::rc::{Rc, Weak};

use nix::errno::Errno;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, UnixAddr, bind, socketpair};
use nix::sys::socket::{MsgFlags, recv, send, setsockopt, sockopt};
use nix::sys::stat::fstat;

use crate::sys;

/// The flags of every use of our end.
const QUIETLY: MsgFlags = MsgFlags::MSG_DONTWAIT.union(MsgFlags::MSG_NOSIGNAL);

/// A buffer for a burst. Linux doubles it, and then it holds some 5,400 small datagrams.
const BURST_BYTES: usize = 2 << 20;

/// How many of our ends may have such a buffer at once. That memory is charged to us.
const MAX_BURSTS: usize = 64;

/// Counts the ends that have a buffer for a burst: each holds a clone of the `Rc`.
#[derive(Debug, Default)]
pub(crate) struct Bursts(Rc<()>);

#[derive(Debug)]
pub(crate) struct Pair {
    pub(crate) ours: OurEnd,
    pub(crate) theirs: OwnedFd,
    /// Of `theirs`. It is how we know the socket again, under whatever number the guest uses.
    pub(crate) inode: u64,
}

impl Pair {
    /// `non_blocking` is for the guest's end.
    pub(crate) fn new(non_blocking: bool, bursts: &Bursts) -> nix::Result<Self> {
        let mut flags = SockFlag::SOCK_CLOEXEC;
        flags.set(SockFlag::SOCK_NONBLOCK, non_blocking);
        let (fd, theirs) = socketpair(AddressFamily::Unix, SockType::SeqPacket, None, flags)?;
        // A send on a netlink socket never has to wait, so this one should seldom.
        setsockopt(&theirs, sockopt::SndBuf, &BURST_BYTES)?;
        let inode = fstat(&theirs)?.st_ino;
        give_name(&fd, inode)?;
        let ours = OurEnd {
            fd,
            bursts: Rc::downgrade(&bursts.0),
            burst: None,
        };
        Ok(Self {
            ours,
            theirs,
            inode,
        })
    }
}

#[derive(Debug)]
pub(crate) struct OurEnd {
    fd: OwnedFd,
    bursts: Weak<()>,
    burst: Option<Rc<()>>,
}

impl OurEnd {
    /// Copies the guest's next datagram, and leaves it in the pair.
    pub(crate) fn peek(&self, buffer: &mut [u8]) -> nix::Result<usize> {
        recv(self.fd.as_raw_fd(), buffer, QUIETLY | MsgFlags::MSG_PEEK)
    }

    /// Drops the guest's next datagram.
    pub(crate) fn discard(&self) {
        let _ = recv(self.fd.as_raw_fd(), &mut [], QUIETLY);
    }

    /// Sends a datagram to the guest. Returns false if there is no room for it yet.
    pub(crate) fn put(&mut self, datagram: &[u8]) -> bool {
        let mut sent = send(self.fd.as_raw_fd(), datagram, QUIETLY);
        // Only an error that echoes a request of nearly the largest size is too long.
        let needed = match sent {
            Err(Errno::EAGAIN | Errno::EMSGSIZE) if self.begin_burst() => Some(BURST_BYTES),
            Err(Errno::EMSGSIZE) => Some(datagram.len()),
            _ => None,
        };
        if let Some(size) = needed {
            // Without CAP_NET_ADMIN, net.core.wmem_max caps it.
            let _ = setsockopt(&self.fd, sockopt::SndBufForce, &size)
                .or_else(|_| setsockopt(&self.fd, sockopt::SndBuf, &size));
            sent = send(self.fd.as_raw_fd(), datagram, QUIETLY);
        }
        if let Err(errno) = sent {
            tracing::trace!(%errno, "a reply is not delivered");
        }
        // After any other failure, the guest has closed its end or can receive no more.
        !matches!(sent, Err(Errno::EAGAIN | Errno::ENOBUFS | Errno::ENOMEM))
    }

    fn begin_burst(&mut self) -> bool {
        if self.burst.is_some() || self.bursts.strong_count() > MAX_BURSTS {
            return false;
        }
        self.burst = self.bursts.upgrade();
        self.burst.is_some()
    }

    /// Whether the guest has received all that we have sent.
    pub(crate) fn is_all_read(&self) -> bool {
        // While Linux wakes us for a datagram that was read, it still counts one byte of it.
        const LESS_THAN_ANY_DATAGRAM: usize = 128;
        sys::unread_memory(self.fd.as_fd()).unwrap_or(0) < LESS_THAN_ANY_DATAGRAM
    }
}

impl AsFd for OurEnd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

fn give_name(ours: &OwnedFd, inode: u64) -> nix::Result<()> {
    for name in names(inode) {
        match bind(ours.as_raw_fd(), &UnixAddr::new_abstract(&name)?) {
            Err(Errno::EADDRINUSE) => {}
            result => return result,
        }
    }
    Err(Errno::ENOBUFS)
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
