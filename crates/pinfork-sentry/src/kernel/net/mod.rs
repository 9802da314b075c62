//! Sockets, which are the host's own and never block there.
//!
//! Unix sockets reach only one another. If the host is shared, a guest also has TCP and UDP on the
//! host's network, and can ask about its interfaces and routes. The sentry has no capabilities, so
//! the host refuses whatever would change those.

mod control;
mod messages;
mod options;
mod sys;
mod unix;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::event::PollFlags;
use rustix::net::{self, AddressFamily, Shutdown, SocketFlags, SocketType, sockopt};

use super::Task;
use super::abi::{Status, int, size};
use super::errno::{Errno, Result, require};
use super::file::{File, OpenFile, Patience};
pub(super) use unix::Unix;

const DESCRIPTOR_FLAGS: i32 = libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
const HOST_FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// A Unix socket cannot be polled for room in its listener's backlog, so it tries again.
const CONNECT_RETRY: Duration = Duration::from_millis(1);

struct Socket {
    fd: OwnedFd,
    family: i32,
    kind: i32,
    receive_timeout: Mutex<Option<Duration>>,
    send_timeout: Mutex<Option<Duration>>,
    /// What a Unix socket is bound to.
    name: Mutex<Option<Arc<unix::Name>>>,
}

impl Socket {
    fn new(fd: OwnedFd, family: i32, kind: i32) -> Self {
        Self {
            fd,
            family,
            kind,
            receive_timeout: Mutex::default(),
            send_timeout: Mutex::default(),
            name: Mutex::default(),
        }
    }

    fn open(self, flags: i32) -> Arc<OpenFile> {
        OpenFile::new(self, flags & DESCRIPTOR_FLAGS | libc::O_RDWR)
    }

    fn is_unix(&self) -> bool {
        self.family == libc::AF_UNIX
    }
}

impl File for Socket {
    fn status(&self) -> Result<Status> {
        Ok(rustix::fs::fstat(&self.fd)?.into())
    }

    fn read(&self, buffer: &mut [u8], offset: Option<u64>) -> Result<usize> {
        require(offset.is_none(), Errno::ESPIPE)?;
        Ok(rustix::io::read(&self.fd, buffer)?)
    }

    fn write(&self, bytes: &[u8], offset: Option<u64>) -> Result<usize> {
        require(offset.is_none(), Errno::ESPIPE)?;
        Ok(rustix::io::write(&self.fd, bytes)?)
    }

    fn ioctl(&self, task: &Task, request: u32, argument: u64) -> Result {
        task.ask_about_interfaces(self, request, argument)
    }

    fn host(&self) -> Option<BorrowedFd<'_>> {
        Some(self.fd.as_fd())
    }

    fn timeout(&self, events: PollFlags) -> Option<Duration> {
        if events == PollFlags::IN {
            *self.receive_timeout.lock()
        } else {
            *self.send_timeout.lock()
        }
    }
}

fn socket_of(open: &OpenFile) -> Result<&Socket> {
    open.as_a().ok_or(Errno::ENOTSOCK)
}

fn host_kind(kind: i32) -> SocketType {
    SocketType::from_raw(kind.cast_unsigned())
}

impl Task {
    fn check_socket(&self, family: i32, kind: i32, protocol: i32) -> Result<()> {
        let shares_host = self.kernel.settings.shares_host;
        let is_served = match family {
            libc::AF_UNIX => {
                [libc::SOCK_STREAM, libc::SOCK_DGRAM, libc::SOCK_SEQPACKET].contains(&kind)
            }
            libc::AF_NETLINK => shares_host && protocol == libc::NETLINK_ROUTE,
            libc::AF_INET | libc::AF_INET6 if shares_host => matches!(
                (kind, protocol),
                (libc::SOCK_STREAM, 0 | libc::IPPROTO_TCP)
                    | (libc::SOCK_DGRAM, 0 | libc::IPPROTO_UDP)
            ),
            _ => return Err(Errno::EAFNOSUPPORT),
        };
        require(is_served, Errno::EPROTONOSUPPORT)
    }

    pub(super) fn socket(&self, family: i32, flags: i32, protocol: i32) -> Result {
        let kind = flags & !DESCRIPTOR_FLAGS;
        self.check_socket(family, kind, protocol)?;
        let host_family =
            AddressFamily::from_raw(family.try_into().map_err(|_| Errno::EAFNOSUPPORT)?);
        // Each protocol that is served is the default of its family and kind.
        let fd = net::socket_with(host_family, host_kind(kind), HOST_FLAGS, None)?;
        self.install(Socket::new(fd, family, kind).open(flags), flags)
    }

    pub(super) fn socketpair(
        &self,
        family: i32,
        flags: i32,
        protocol: i32,
        numbers_at: u64,
    ) -> Result {
        let kind = flags & !DESCRIPTOR_FLAGS;
        self.check_socket(family, kind, protocol)?;
        require(family == libc::AF_UNIX, Errno::EOPNOTSUPP)?;
        let ends: [OwnedFd; 2] =
            net::socketpair(AddressFamily::UNIX, host_kind(kind), HOST_FLAGS, None)?.into();
        self.install_pair(
            ends.map(|fd| Socket::new(fd, family, kind).open(flags)),
            flags,
            numbers_at,
        )
    }

    fn read_address(&self, address_at: u64, len: i32) -> Result<Vec<u8>> {
        let len = usize::try_from(len)
            .ok()
            .filter(|&len| len <= size_of::<libc::sockaddr_storage>());
        self.read_bytes(address_at, len.ok_or(Errno::EINVAL)?)
    }

    /// What the host calls the peer at a guest's `address`.
    fn to_host(&self, socket: &Socket, address: Vec<u8>) -> Result<Vec<u8>> {
        if socket.is_unix() {
            Ok(self.find_unix_name(&address)?.on_host.clone())
        } else {
            Ok(address)
        }
    }

    fn to_guest(&self, socket: &Socket, address: Vec<u8>) -> Vec<u8> {
        if socket.is_unix() && !address.is_empty() {
            self.kernel.unix.to_guest(&address)
        } else {
            address
        }
    }

    /// Gives as much of `address` as there is room for, and its whole length.
    fn write_address(&self, address: &[u8], address_at: u64, len_at: u64) -> Result {
        let room = usize::try_from(self.read::<i32>(len_at)?).map_err(|_| Errno::EINVAL)?;
        self.write(address_at, &address[..address.len().min(room)])?;
        self.write(len_at, &int(address.len() as u64))
    }

    pub(super) fn bind(&self, fd: i32, address_at: u64, len: i32) -> Result {
        let open = self.file(fd)?;
        let (socket, address) = (socket_of(&open)?, self.read_address(address_at, len)?);
        if socket.is_unix() {
            self.bind_unix(socket, address)?;
        } else {
            sys::bind(socket.fd.as_fd(), &address)?;
        }
        Ok(0)
    }

    pub(super) fn listen(&self, fd: i32, backlog: i32) -> Result {
        net::listen(&socket_of(&*self.file(fd)?)?.fd, backlog)?;
        Ok(0)
    }

    pub(super) fn connect(&self, fd: i32, address_at: u64, len: i32) -> Result {
        let open = self.file(fd)?;
        let (socket, address) = (socket_of(&open)?, self.read_address(address_at, len)?);
        let patience = Patience::new(&open, PollFlags::OUT);
        if socket.is_unix() {
            let name = self.find_unix_name(&address)?;
            while let Err(errno) = sys::connect(socket.fd.as_fd(), &name.on_host) {
                require(errno == Errno::EAGAIN && patience.waits, errno)?;
                self.sleep(&[], Some(CONNECT_RETRY))?;
            }
            return Ok(0);
        }
        match sys::connect(socket.fd.as_fd(), &address) {
            Err(Errno::EINPROGRESS | Errno(libc::EALREADY)) if patience.waits => {}
            result => return result.map(|()| 0),
        }
        let is_over = || require(!socket.poll(PollFlags::OUT).is_empty(), Errno::EAGAIN);
        match patience.try_until_ready(self, is_over) {
            Err(Errno::EAGAIN) => return Err(Errno::EINPROGRESS),
            waited => waited?,
        }
        sockopt::socket_error(&socket.fd)??;
        Ok(0)
    }

    pub(super) fn accept(&self, fd: i32, address_at: u64, len_at: u64, flags: i32) -> Result {
        require(flags & !DESCRIPTOR_FLAGS == 0, Errno::EINVAL)?;
        let open = self.file(fd)?;
        let listener = socket_of(&open)?;
        let accepted = Patience::new(&open, PollFlags::IN).try_until_ready(self, || {
            let accepted = net::accept_with(&listener.fd, HOST_FLAGS)?;
            require(
                !listener.is_unix() || unix::is_from_a_guest(accepted.as_fd()),
                Errno::EAGAIN,
            )?;
            Ok(accepted)
        })?;
        let mut socket = Socket::new(accepted, listener.family, listener.kind);
        *socket.receive_timeout.get_mut() = *listener.receive_timeout.lock();
        *socket.send_timeout.get_mut() = *listener.send_timeout.lock();
        if address_at != 0 {
            // A peer that has hung up already has no address.
            let address = sys::peer_address(socket.fd.as_fd()).unwrap_or_default();
            self.write_address(&self.to_guest(&socket, address), address_at, len_at)?;
        }
        self.install(socket.open(flags), flags)
    }

    pub(super) fn getsockname(&self, fd: i32, address_at: u64, len_at: u64) -> Result {
        self.report_address(fd, sys::own_address, address_at, len_at)
    }

    pub(super) fn getpeername(&self, fd: i32, address_at: u64, len_at: u64) -> Result {
        self.report_address(fd, sys::peer_address, address_at, len_at)
    }

    fn report_address(
        &self,
        fd: i32,
        ask: fn(BorrowedFd<'_>) -> Result<Vec<u8>>,
        address_at: u64,
        len_at: u64,
    ) -> Result {
        let open = self.file(fd)?;
        let socket = socket_of(&open)?;
        self.write_address(
            &self.to_guest(socket, ask(socket.fd.as_fd())?),
            address_at,
            len_at,
        )
    }

    pub(super) fn shutdown(&self, fd: i32, how: i32) -> Result {
        let how = match how {
            libc::SHUT_RD => Shutdown::Read,
            libc::SHUT_WR => Shutdown::Write,
            libc::SHUT_RDWR => Shutdown::Both,
            _ => return Err(Errno::EINVAL),
        };
        net::shutdown(&socket_of(&*self.file(fd)?)?.fd, how)?;
        Ok(0)
    }

    /// The `SIOCGIF*` requests, which any socket takes.
    fn ask_about_interfaces(&self, socket: &Socket, request: u32, argument: u64) -> Result {
        /// Enough for 1,600 addresses.
        const MAX_LIST_LEN: usize = 64 << 10;
        require(self.kernel.settings.shares_host, Errno::ENOTTY)?;
        if u64::from(request) != libc::SIOCGIFCONF {
            let question = sys::InterfaceQuestion::new(request)?;
            return self.write(
                argument,
                &question.ask(socket.fd.as_fd(), self.read(argument)?)?,
            );
        }
        let [room, list_at] = self.read::<[u64; 2]>(argument)?;
        let room = if list_at == 0 {
            MAX_LIST_LEN
        } else {
            size(int(room).max(0).unsigned_abs().into())
        };
        let list = sys::interface_list(socket.fd.as_fd(), room.min(MAX_LIST_LEN))?;
        if list_at != 0 {
            self.write(list_at, &list[..])?;
        }
        self.write(argument, &int(list.len() as u64))
    }
}
