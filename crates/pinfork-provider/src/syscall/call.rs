//! A system call, from the guest's registers.

use core::time::Duration;

use pinfork_nldev::NETLINK_RDMA;

use super::arguments::int;
use super::numbers::Name;
use super::{Arch, file};
use crate::Errno;
use crate::socket::{AF_NETLINK, SOCK_CLOEXEC};

/// One system call that may be for a `NETLINK_RDMA` socket. While it waits, it keeps its progress.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Call {
    pub(super) arch: Arch,
    pub(super) name: Name,
    pub(super) arguments: [u64; 6],
    /// For the next datagram.
    pub(super) waited: Duration,
    /// For the datagrams that a `recvmmsg` already has.
    pub(super) waited_before: Duration,
    /// How many those are.
    pub(super) received: u64,
}

impl Call {
    /// The call of this number and these six registers, unless pinfork has nothing to do with it.
    ///
    /// Only the embedder knows whether its [`descriptor`](Self::descriptor) is one of pinfork's.
    #[inline]
    pub fn decode(arch: Arch, number: u64, arguments: [u64; 6]) -> Option<Self> {
        let name = arch.name(number)?;
        let [first, second, third, ..] = arguments.map(int);
        let is_ours = match name {
            Name::Socket | Name::SocketPair => (first, third) == (AF_NETLINK.into(), NETLINK_RDMA),
            Name::Fcntl => file::is_our_fcntl(second),
            Name::Ioctl => file::is_our_ioctl(second),
            _ => true,
        };
        is_ours.then_some(Self {
            arch,
            name,
            arguments,
            waited: Duration::ZERO,
            waited_before: Duration::ZERO,
            received: 0,
        })
    }

    /// Which call it is.
    #[inline]
    pub fn name(&self) -> Name {
        self.name
    }

    /// Its six registers.
    #[inline]
    pub fn arguments(&self) -> [u64; 6] {
        self.arguments
    }

    /// The descriptor that it is made on, or `None` if it asks for a new socket.
    #[inline]
    pub fn descriptor(&self) -> Option<i32> {
        (!matches!(self.name, Name::Socket | Name::SocketPair)).then_some(int(self.arguments[0]))
    }

    /// Whether it asks for a new socket with `SOCK_CLOEXEC`.
    pub fn closes_on_exec(&self) -> bool {
        self.descriptor().is_none() && int(self.arguments[1]) & SOCK_CLOEXEC != 0
    }

    /// Tells a call how long it has just slept. It has no other clock for its timeouts.
    pub fn waited(&mut self, time: Duration) {
        self.waited = self.waited.saturating_add(time);
    }

    /// What a waiting call returns when a signal ends it: how many datagrams a `recvmmsg` has
    /// taken, or else [`Errno::EINTR`].
    ///
    /// `SA_RESTART` applies to that error if the wait had no timeout.
    pub fn interrupted(&self) -> Result<u64, Errno> {
        match self.received {
            0 => Err(Errno::EINTR),
            received => Ok(received),
        }
    }
}
