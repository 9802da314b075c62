//! A client's `NETLINK_RDMA` socket.

use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::{io, thread};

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

/// A socket to whatever answers `NETLINK_RDMA` for this process.
#[derive(Debug)]
pub(crate) struct Netlink(OwnedFd);

impl Netlink {
    pub(crate) fn open() -> io::Result<Self> {
        let (family, protocol) = (AddressFamily::Netlink, SockProtocol::NetlinkRDMA);
        let open = || socket::socket(family, SockType::Raw, SockFlag::SOCK_CLOEXEC, protocol);
        let socket = restart(open)?;
        // Not every sandbox has the option, and it is only a safeguard.
        let _ = socket::setsockopt(&socket, sockopt::ReceiveTimeout, &TIMEOUT);
        Ok(Self(socket))
    }

    /// A socket in the network namespace `namespace`. The outer error is that of entering it.
    pub(super) fn open_in(namespace: BorrowedFd<'_>) -> io::Result<io::Result<Self>> {
        // A socket stays in the namespace where it was made, and only a thread need go there.
        let enter = || Ok(setns(namespace, CloneFlags::CLONE_NEWNET).map(|()| Self::open())?);
        thread::scope(|scope| {
            let thread = thread::Builder::new().spawn_scoped(scope, enter)?;
            thread
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    /// What `SYS_GET` says of copy-on-fork, if it says anything.
    pub(crate) fn copy_on_fork(&mut self) -> io::Result<Option<bool>> {
        let mut request = Vec::new();
        Writer::message(
            &mut request,
            Header::request(Command::SYS_GET, 0, 0),
            |_| {},
        )
        .map_err(io::Error::other)?;
        self.send(&request)?;
        let mut buffer = [0; 4096];
        let len = self.receive(&mut buffer)?;
        let reply = Messages::new(&buffer[..len])
            .find(|reply| reply.header().command() == Some(Command::SYS_GET));
        let answer = reply.and_then(|reply| reply.attributes().get(AttributeId::SYS_COPY_ON_FORK));
        Ok(answer
            .and_then(|answer| answer.as_u8())
            .map(|answer| answer != 0))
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
