//! Asking the running kernel what it says of its own fork.

use std::io;
use std::time::Duration;

use pinfork_nldev::{AttributeId, Command, Header, Messages, Writer};
use rustix::io::retry_on_intr;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

/// A kernel has answered by the time the send returns. This is for a responder in user space.
const TIMEOUT: Duration = Duration::from_secs(5);

/// Whether it answers `SYS_GET` with `COPY_ON_FORK=1`.
pub(super) fn says_copy_on_fork() -> bool {
    ask().unwrap_or_else(|error| {
        tracing::debug!(%error, "the kernel gave no answer about copy-on-fork");
        false
    })
}

fn ask() -> io::Result<bool> {
    let (family, protocol) = (AddressFamily::NETLINK, Some(netlink::RDMA));
    let socket = rustix::net::socket_with(family, SocketType::RAW, SocketFlags::CLOEXEC, protocol)?;
    set_socket_timeout(&socket, Timeout::Recv, Some(TIMEOUT))?;

    let mut request = Vec::new();
    let header = Header::request(Command::SYS_GET, 0, 0);
    Writer::message(&mut request, header, |_| {}).map_err(io::Error::other)?;
    retry_on_intr(|| rustix::net::send(&socket, &request, SendFlags::empty()))?;

    let mut datagram = [0; 4096];
    let (len, _) =
        retry_on_intr(|| rustix::net::recv(&socket, &mut datagram[..], RecvFlags::empty()))?;
    let mut replies = Messages::new(&datagram[..len]);
    let reply = replies.find(|reply| reply.header().command() == Some(Command::SYS_GET));
    let answer = reply.and_then(|reply| reply.attributes().get(AttributeId::SYS_COPY_ON_FORK));
    Ok(answer.and_then(|answer| answer.as_u8()) == Some(1))
}
