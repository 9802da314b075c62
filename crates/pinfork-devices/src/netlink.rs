//! A client's `NETLINK_RDMA` socket.
//!
//! Its calls go through libc, so that a preloaded library sees them as it sees those of libibverbs.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::{io, panic, thread};

use nix::errno::Errno;
use nix::sched::{CloneFlags, setns};
use nix::sys::socket::{
    self, AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType, sockopt,
};
use nix::sys::time::TimeVal;
use pinfork_nldev::{AttributeId, Command, Header, Messages, Writer};
use pinfork_provider::Transport;

/// A kernel has answered by the time a send returns. This is for a responder that has died.
const TIMEOUT: TimeVal = TimeVal::new(30, 0);
const RDMA_NL_GROUP_NOTIFY: u32 = 4;

/// A socket to whatever answers `NETLINK_RDMA` for this process.
///
/// It is a [`Transport`], for [`Inventory::mirror`](pinfork_provider::Inventory::mirror).
#[derive(Debug)]
pub struct Netlink(OwnedFd);

impl Netlink {
    /// Opens one. On a kernel that has not loaded `ib_core`, this makes it try to.
    pub fn open() -> io::Result<Self> {
        let (family, protocol) = (AddressFamily::Netlink, SockProtocol::NetlinkRDMA);
        let open = || socket::socket(family, SockType::Raw, SockFlag::SOCK_CLOEXEC, protocol);
        let socket = restart(open)?;
        // Not every sandbox has the option, and it is only a safeguard.
        let _ = socket::setsockopt(&socket, sockopt::ReceiveTimeout, &TIMEOUT);
        Ok(Self(socket))
    }

    /// Opens one in a network namespace, such as `/proc/PID/ns/net`. That takes `CAP_SYS_ADMIN`.
    pub fn open_in(namespace: BorrowedFd<'_>) -> io::Result<Self> {
        Self::enter_and_open(namespace)?
    }

    /// The outer error is that of entering.
    pub(crate) fn enter_and_open(namespace: BorrowedFd<'_>) -> io::Result<io::Result<Self>> {
        // A socket stays in the namespace where it was made, and only a thread need go there.
        let enter = || {
            setns(namespace, CloneFlags::CLONE_NEWNET)?;
            Ok(Self::open())
        };
        thread::scope(|scope| {
            let thread = thread::Builder::new().spawn_scoped(scope, enter)?;
            thread.join().unwrap_or_else(|p| panic::resume_unwind(p))
        })
    }

    /// What `SYS_GET` says of copy-on-fork. Before Linux 5.13 it says nothing.
    pub fn copy_on_fork(&mut self) -> io::Result<Option<bool>> {
        let mut request = Vec::new();
        let header = Header::request(Command::SYS_GET, 0, 0);
        Writer::message(&mut request, header, |_| {}).map_err(io::Error::other)?;
        self.send(&request)?;
        let mut buffer = [0; 4096];
        let len = self.receive(&mut buffer)?;
        let reply = Messages::new(&buffer[..len])
            .find(|reply| reply.header().command() == Some(Command::SYS_GET));
        let answer = reply.and_then(|reply| reply.attributes().get(AttributeId::SYS_COPY_ON_FORK));
        Ok(answer.and_then(|answer| Some(answer.as_u8()? != 0)))
    }

    pub(crate) fn join_events(&self) -> io::Result<()> {
        let address = NetlinkAddr::new(0, 1 << (RDMA_NL_GROUP_NOTIFY - 1));
        restart(|| socket::bind(self.0.as_raw_fd(), &address))
    }

    pub(crate) fn try_receive(&self, buffer: &mut [u8]) -> nix::Result<usize> {
        socket::recv(self.0.as_raw_fd(), buffer, MsgFlags::MSG_DONTWAIT)
    }

    pub(crate) fn fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Transport for Netlink {
    type Error = io::Error;

    fn send(&mut self, datagram: &[u8]) -> io::Result<()> {
        let (socket, kernel) = (self.0.as_raw_fd(), NetlinkAddr::new(0, 0));
        restart(|| socket::sendto(socket, datagram, &kernel, MsgFlags::MSG_NOSIGNAL)).map(drop)
    }

    fn receive(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match restart(|| socket::recv(self.0.as_raw_fd(), buffer, MsgFlags::empty()))? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            len => Ok(len),
        }
    }
}

fn restart<T>(mut call: impl FnMut() -> nix::Result<T>) -> io::Result<T> {
    loop {
        match call() {
            Err(Errno::EINTR) => {}
            result => return Ok(result?),
        }
    }
}
