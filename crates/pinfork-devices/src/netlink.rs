//! A client's `NETLINK_RDMA` socket.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;
use std::{io, panic, thread};

use pinfork_nldev::{AttributeId, Command, Header, Messages, Writer};
use pinfork_provider::Transport;
use rustix::io::retry_on_intr;
use rustix::net::netlink::{RDMA, SocketAddrNetlink};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

/// A kernel has answered by the time a send returns. This is for a responder that has died.
const TIMEOUT: Duration = Duration::from_secs(30);
const RDMA_NL_GROUP_NOTIFY: u32 = 4;

/// A socket to whatever answers `NETLINK_RDMA` for this process.
///
/// It is a [`Transport`], for [`Inventory::mirror`](pinfork_provider::Inventory::mirror).
#[derive(Debug)]
pub struct Netlink(OwnedFd);

impl Netlink {
    /// Opens one. On a kernel that has not loaded `ib_core`, this makes it try to.
    pub fn open() -> io::Result<Self> {
        let (family, flags) = (AddressFamily::NETLINK, SocketFlags::CLOEXEC);
        let socket =
            retry_on_intr(|| net::socket_with(family, SocketType::RAW, flags, Some(RDMA)))?;
        // Not every sandbox has the option, and it is only a safeguard.
        let _ = set_socket_timeout(&socket, Timeout::Recv, Some(TIMEOUT));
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
            move_into_link_name_space(namespace, Some(LinkNameSpaceType::Network))?;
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
        let address = SocketAddrNetlink::new(0, 1 << (RDMA_NL_GROUP_NOTIFY - 1));
        Ok(retry_on_intr(|| net::bind(&self.0, &address))?)
    }

    pub(crate) fn try_receive(&self, buffer: &mut [u8]) -> rustix::io::Result<usize> {
        Ok(net::recv(&self.0, buffer, RecvFlags::DONTWAIT)?.0)
    }

    pub(crate) fn fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Transport for Netlink {
    type Error = io::Error;

    fn send(&mut self, datagram: &[u8]) -> io::Result<()> {
        let kernel = SocketAddrNetlink::new(0, 0);
        retry_on_intr(|| net::sendto(&self.0, datagram, SendFlags::NOSIGNAL, &kernel))?;
        Ok(())
    }

    fn receive(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match retry_on_intr(|| net::recv(&self.0, &mut *buffer, RecvFlags::empty()))? {
            (0, _) => Err(io::ErrorKind::UnexpectedEof.into()),
            (len, _) => Ok(len),
        }
    }
}
