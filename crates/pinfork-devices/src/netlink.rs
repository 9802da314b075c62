//! A client's `NETLINK_RDMA` socket.
//!
//! Its calls go through libc, so that a preloaded library sees them as it sees those of libibverbs.

use std::os::fd::{AsFd, BorrowedFd};
use std::{io, panic, thread};

use bytes::BytesMut;
use netlink_sys::protocols::NETLINK_RDMA;
use netlink_sys::{Socket, SocketAddr};
use nix::sched::{CloneFlags, setns};
use nix::sys::socket::{setsockopt, sockopt};
use nix::sys::time::TimeVal;
use pinfork_nldev::{AttributeId, Attributes, Command};

use crate::query::{Connection, QueryError, Transport};

/// A kernel has answered by the time a send returns. This is for a responder that has died.
const TIMEOUT: TimeVal = TimeVal::new(30, 0);
const RDMA_NL_GROUP_NOTIFY: u32 = 4;

/// A socket to whatever answers `NETLINK_RDMA` for this process.
///
/// It is a [`Transport`], for [`query`](crate::query).
#[derive(Debug)]
pub struct Netlink(Socket);

impl Netlink {
    /// Opens one. On a kernel that has not loaded `ib_core`, this makes it try to.
    pub fn open() -> io::Result<Self> {
        let socket = restart(|| Socket::new(NETLINK_RDMA))?;
        // Not every sandbox has the option, and it is only a safeguard.
        let _ = setsockopt(&socket, sockopt::ReceiveTimeout, &TIMEOUT);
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
        let read = |reply: Attributes<'_>| reply.get(AttributeId::SYS_COPY_ON_FORK)?.as_u8();
        match Connection::new(self).ask(Command::SYS_GET, &[], read) {
            Ok(answer) => Ok(answer.ok().flatten().map(|answer| answer != 0)),
            Err(QueryError::Transport(error)) => Err(error),
            Err(error) => Err(io::Error::other(error)),
        }
    }

    pub(crate) fn join_events(&mut self) -> io::Result<()> {
        let address = SocketAddr::new(0, 1 << (RDMA_NL_GROUP_NOTIFY - 1));
        restart(|| self.0.bind(&address))
    }

    /// Replaces `datagram` with the next that is queued, and does not wait for one.
    pub(crate) fn try_receive(&self, datagram: &mut BytesMut) -> io::Result<()> {
        datagram.clear();
        self.receive_with(datagram, libc::MSG_DONTWAIT)
    }

    fn receive_with(&self, datagram: &mut BytesMut, flags: i32) -> io::Result<()> {
        match self.0.recv(datagram, flags)? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            _ => Ok(()),
        }
    }
}

impl AsFd for Netlink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Transport for Netlink {
    fn send(&mut self, datagram: &[u8]) -> io::Result<()> {
        let kernel = SocketAddr::new(0, 0);
        restart(|| self.0.send_to(datagram, &kernel, libc::MSG_NOSIGNAL)).map(drop)
    }

    fn receive(&mut self, datagram: &mut BytesMut) -> io::Result<()> {
        restart(|| self.receive_with(datagram, 0))
    }
}

fn restart<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match call() {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            result => return result,
        }
    }
}
