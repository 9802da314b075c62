//! TCP, on the host's network. The host's sockets never block: the guest's process waits instead.

use std::net::{SocketAddr, SocketAddrV6};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, SendFlags, Shutdown, SocketAddrAny, SocketFlags, SocketType, sockopt,
};

use crate::file::{self, File, Status};
use crate::task::{CallError, CallResult, INVALID, NOT_READY, Task, capped, int};
use crate::transfer::Vector;

const HOST_FLAGS: SocketFlags = SocketFlags::NONBLOCK.union(SocketFlags::CLOEXEC);
const GUEST_FLAGS: i32 = libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC;
const MESSAGE_FLAGS: i32 = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
const NO_SUCH_OPTION: CallError = CallError::Errno(libc::ENOPROTOOPT);

/// The address of a buffer, and the address of its length.
type Answer = [u64; 2];

struct Tcp(OwnedFd);

impl File for Tcp {
    fn read(&self, buffer: &mut [u8]) -> CallResult<usize> {
        Ok(rustix::io::read(&self.0, buffer)?)
    }

    fn write(&self, bytes: &[u8]) -> CallResult<usize> {
        Ok(net::send(&self.0, bytes, SendFlags::NOSIGNAL)?)
    }

    fn status(&self) -> CallResult<Status> {
        Ok(file::status(libc::S_IFSOCK, 0, 0))
    }

    fn host(&self) -> Option<BorrowedFd<'_>> {
        Some(self.0.as_fd())
    }
}

fn with_socket<T>(
    task: &Task,
    fd: i32,
    action: impl FnOnce(&OwnedFd) -> CallResult<T>,
) -> CallResult<T> {
    let open = task.descriptors.get(fd)?;
    let Tcp(socket) = open.as_a().ok_or(CallError::Errno(libc::ENOTSOCK))?;
    action(socket)
}

fn read_address(task: &Task, [address, len]: Vector) -> CallResult<SocketAddr> {
    let bytes = task.read(address, len.min(size_of::<libc::sockaddr_in6>() as u64))?;
    let (&[family, 0, high, low], rest) = bytes.split_first_chunk().ok_or(INVALID)? else {
        return Err(Errno::AFNOSUPPORT.into());
    };
    let port = u16::from_be_bytes([high, low]);
    match (family.into(), rest) {
        (libc::AF_INET, &[a, b, c, d, ..]) => Ok(([a, b, c, d], port).into()),
        (libc::AF_INET6, &[_, _, _, _, ref ip @ .., a, b, c, d]) => {
            let ip = <[u8; 16]>::try_from(ip).map_err(|_| INVALID)?;
            Ok(SocketAddrV6::new(ip.into(), port, 0, u32::from_ne_bytes([a, b, c, d])).into())
        }
        (libc::AF_INET | libc::AF_INET6, _) => Err(INVALID),
        _ => Err(Errno::AFNOSUPPORT.into()),
    }
}

fn write_address(task: &Task, answer: Answer, address: SocketAddrAny) -> CallResult {
    let family = address.address_family().as_raw().to_ne_bytes();
    let address = SocketAddr::try_from(address)?;
    let rest = match address {
        SocketAddr::V4(v4) => [&v4.ip().octets()[..], &[0; 8]].concat(),
        SocketAddr::V6(v6) => {
            [&[0; 4][..], &v6.ip().octets(), &v6.scope_id().to_ne_bytes()].concat()
        }
    };
    write_answer(
        task,
        answer,
        &[&family[..], &address.port().to_be_bytes(), &rest].concat(),
    )
}

/// Writes as much of `bytes` as there is room for, and their full length.
fn write_answer(task: &Task, [address, len_at]: Answer, bytes: &[u8]) -> CallResult {
    let room = u64::try_from(task.read_int(len_at)?).map_err(|_| INVALID)?;
    task.write(address, &bytes[..bytes.len().min(capped(room))])?;
    task.write(len_at, &int(bytes.len() as u64).to_ne_bytes())
}

pub(super) fn socket(task: &Task, family: i32, kind: i32, protocol: i32) -> CallResult {
    let family = match family {
        libc::AF_INET => AddressFamily::INET,
        libc::AF_INET6 => AddressFamily::INET6,
        _ => return Err(Errno::AFNOSUPPORT.into()),
    };
    if kind & !GUEST_FLAGS != libc::SOCK_STREAM || ![0, libc::IPPROTO_TCP].contains(&protocol) {
        return Err(Errno::PROTONOSUPPORT.into());
    }
    let socket = net::socket_with(family, SocketType::STREAM, HOST_FLAGS, None)?;
    task.descriptors
        .open(Tcp(socket), libc::O_RDWR | kind & GUEST_FLAGS)
}

pub(super) fn bind(task: &Task, fd: i32, address: Vector) -> CallResult {
    with_socket(task, fd, |socket| {
        Ok(net::bind(socket, &read_address(task, address)?)?)
    })
    .and(Ok(0))
}

pub(super) fn listen(task: &Task, fd: i32, backlog: i32) -> CallResult {
    with_socket(task, fd, |socket| Ok(net::listen(socket, backlog)?)).and(Ok(0))
}

pub(super) fn accept(task: &mut Task, fd: i32, peer_at: Answer, flags: i32) -> CallResult {
    if flags & !GUEST_FLAGS != 0 {
        return Err(INVALID);
    }
    let (socket, peer) = match with_socket(task, fd, |socket| {
        Ok(net::acceptfrom_with(socket, HOST_FLAGS)?)
    }) {
        Err(NOT_READY) => return Err(task.not_ready(task.descriptors.get(fd)?, PollFlags::IN, 0)),
        accepted => accepted?,
    };
    if let Some(peer) = peer.filter(|_| peer_at[0] != 0) {
        write_address(task, peer_at, peer)?;
    }
    task.descriptors.open(Tcp(socket), libc::O_RDWR | flags)
}

/// Asking the host again gives `EALREADY` until the attempt is over, and then its result.
pub(super) fn connect(task: &mut Task, fd: i32, address: Vector) -> CallResult {
    let open = task.descriptors.get(fd)?;
    match with_socket(task, fd, |socket| {
        Ok(net::connect(socket, &read_address(task, address)?)?)
    }) {
        Err(CallError::Errno(libc::EINPROGRESS | libc::EALREADY)) if open.blocks() => {
            Err(task.not_ready(open, PollFlags::OUT, 0))
        }
        connected => connected.and(Ok(0)),
    }
}

pub(super) fn shutdown(task: &Task, fd: i32, how: i32) -> CallResult {
    let how = match how {
        libc::SHUT_RD => Shutdown::Read,
        libc::SHUT_WR => Shutdown::Write,
        libc::SHUT_RDWR => Shutdown::Both,
        _ => return Err(INVALID),
    };
    with_socket(task, fd, |socket| Ok(net::shutdown(socket, how)?)).and(Ok(0))
}

pub(super) fn getsockname(task: &Task, fd: i32, answer: Answer) -> CallResult {
    with_socket(task, fd, |socket| {
        write_address(task, answer, net::getsockname(socket)?)
    })
}

pub(super) fn getpeername(task: &Task, fd: i32, answer: Answer) -> CallResult {
    with_socket(task, fd, |socket| {
        write_address(
            task,
            answer,
            net::getpeername(socket)?.ok_or(Errno::NOTCONN)?,
        )
    })
}

pub(super) fn setsockopt(
    task: &Task,
    fd: i32,
    option: (i32, i32),
    [address, len]: Vector,
) -> CallResult {
    with_socket(task, fd, |socket| {
        let set = match option {
            (libc::SOL_SOCKET, libc::SO_REUSEADDR) => sockopt::set_socket_reuseaddr,
            (libc::SOL_SOCKET, libc::SO_REUSEPORT) => sockopt::set_socket_reuseport,
            (libc::SOL_SOCKET, libc::SO_KEEPALIVE) => sockopt::set_socket_keepalive,
            (libc::IPPROTO_TCP, libc::TCP_NODELAY) => sockopt::set_tcp_nodelay,
            (libc::IPPROTO_IPV6, libc::IPV6_V6ONLY) => sockopt::set_ipv6_v6only,
            _ => return Err(NO_SUCH_OPTION),
        };
        if int(len) < 4 {
            return Err(INVALID);
        }
        set(socket, task.read_int(address)? != 0)?;
        Ok(0)
    })
}

pub(super) fn getsockopt(task: &Task, fd: i32, option: (i32, i32), answer: Answer) -> CallResult {
    with_socket(task, fd, |socket| {
        let value = match option {
            (libc::SOL_SOCKET, libc::SO_TYPE) => libc::SOCK_STREAM,
            (libc::SOL_SOCKET, libc::SO_ERROR) => sockopt::socket_error(socket)?
                .err()
                .map_or(0, Errno::raw_os_error),
            _ => return Err(NO_SUCH_OPTION),
        };
        write_answer(task, answer, &value.to_ne_bytes())
    })
}

fn check_transfer(task: &Task, fd: i32, flags: i32) -> CallResult<()> {
    with_socket(task, fd, |_| match flags & !MESSAGE_FLAGS {
        0 => Ok(()),
        _ => Err(Errno::OPNOTSUPP.into()),
    })
}

pub(super) fn send(task: &mut Task, fd: i32, bytes: Vector, flags: i32) -> CallResult {
    check_transfer(task, fd, flags)?;
    task.write_file(fd, &[bytes], flags)
}

pub(super) fn receive(
    task: &mut Task,
    fd: i32,
    [address, room]: Vector,
    flags: i32,
    from: Answer,
) -> CallResult {
    check_transfer(task, fd, flags & !libc::MSG_WAITALL)?;
    loop {
        let done = task.wait.moved;
        let len = match task.read_file(fd, &[[address.wrapping_add(done), room - done]], flags) {
            Err(CallError::Errno(_)) if done > 0 => 0,
            len => len?,
        };
        task.wait.moved += len;
        if len == 0 || flags & libc::MSG_WAITALL == 0 {
            break;
        }
    }
    if from[0] != 0 {
        write_answer(task, from, &[])?;
    }
    Ok(task.wait.moved)
}
