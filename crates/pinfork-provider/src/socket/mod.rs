//! A `NETLINK_RDMA` socket, after Linux's `net/netlink/af_netlink.c`.

mod ack;
mod address;
mod events;
mod options;
mod poll;
mod port_mapper;
mod queue;
mod received;
mod serve;
mod sol_socket;

use alloc::sync::Arc;
use core::task::Waker;
use core::time::Duration;

pub(crate) use self::address::{ADDRESS_LEN, AF_NETLINK, MAX_ADDRESS_LEN};
use self::address::{AF_UNSPEC, Address};
use self::options::Options;
pub(crate) use self::options::{MAX_OPTION_LEN, SOL_SOCKET, check_option_level, option_bytes_read};
use self::poll::{POLLERR, POLLOUT, POLLPRI, POLLWRBAND, POLLWRNORM, READABLE};
use self::queue::Queue;
pub use self::received::Received;
pub(crate) use self::received::{CONTROL_HEADER_LEN, SCM_CREDENTIALS};
use crate::facts::Facts;
use crate::nldev::Dump;
use crate::{Errno, Provider, Sender};

pub(crate) const SOCK_NONBLOCK: i32 = 0o4000;
pub(crate) const SOCK_CLOEXEC: i32 = 0o2000000;
const SOCK_FLAGS: i32 = SOCK_NONBLOCK | SOCK_CLOEXEC;

const MSG_OOB: i32 = 0x1;
const MSG_PEEK: i32 = 0x2;

/// What Linux keeps back from `SO_SNDBUF`.
const SEND_OVERHEAD: usize = 32;

/// One open `NETLINK_RDMA` socket, which all descriptors for it share. Dropping it frees its port.
///
/// [`call`](Self::call) runs a guest's system call on it. [`send`](Self::send) and
/// [`receive`](Self::receive) move plain bytes, for `splice`, io_uring and the like. None of them
/// blocks: replies are queued before a send returns.
#[derive(Debug)]
// Sockets served by different threads must not share a cache line.
#[repr(align(128))]
pub struct Socket {
    provider: Provider,
    facts: Arc<Facts>,
    /// What `getsockname` shows. Linux leaves the port of a failed `bind` here.
    port: u32,
    bound: bool,
    options: Options,
    queue: Queue,
    dump: Option<(Dump, u32)>,
    /// The largest buffer that the guest has offered, to which Linux sizes a dump's datagrams.
    largest_read: usize,
    /// Those that `F_SETFL` can change.
    pub(crate) status_flags: i32,
    /// Whether the provider counts it among the listeners.
    hears_events: bool,
    waker: Option<Arc<Waker>>,
}

/// As `__sys_socket_create` and `netlink_create`.
pub(crate) fn check_type(socket_type: i32) -> Result<(), Errno> {
    const SOCK_DGRAM: i32 = 2;
    const SOCK_RAW: i32 = 3;
    const SOCK_MAX: i32 = 11;
    match socket_type & !SOCK_FLAGS {
        SOCK_DGRAM | SOCK_RAW => Ok(()),
        0..SOCK_MAX => Err(Errno::ESOCKTNOSUPPORT),
        _ => Err(Errno::EINVAL),
    }
}

impl Socket {
    /// No longer request is accepted, whatever `SO_SNDBUF` says, so none needs copying in.
    pub const MAX_REQUEST: usize = options::MAX_BUFFER as usize - SEND_OVERHEAD;

    pub(crate) fn new(provider: Provider, facts: Arc<Facts>, socket_type: i32) -> Self {
        Self {
            provider,
            facts,
            port: 0,
            bound: false,
            options: Options::new(socket_type & !SOCK_FLAGS),
            queue: Queue::new(),
            dump: None,
            largest_read: 0,
            status_flags: socket_type & SOCK_NONBLOCK,
            hears_events: false,
            waker: None,
        }
    }

    /// `bind`, with the bytes of a `sockaddr_nl`.
    pub(crate) fn bind(&mut self, pid: u32, address: &[u8]) -> Result<(), Errno> {
        self.deliver_events();
        let address = Address::decode(address)?;
        if address.groups != 0 {
            self.options.groups.get_or_insert(0);
        }
        if self.bound {
            if address.port != self.port {
                return Err(Errno::EINVAL);
            }
        } else if address.port == 0 {
            self.port = self.provider.claim_any_port(pid)?;
        } else {
            self.port = address.port;
            self.provider.claim_port(address.port)?;
        }
        self.bound = true;
        if let Some(groups) = &mut self.options.groups {
            *groups = address.groups;
        }
        Ok(self.update_membership()?)
    }

    /// `connect`. The kernel is the only peer that an unprivileged process may have.
    pub(crate) fn connect(&mut self, pid: u32, address: &[u8]) -> Result<(), Errno> {
        if address::family(address)? == AF_UNSPEC {
            return Ok(());
        }
        Address::decode(address)?.require_kernel()?;
        self.autobind(pid)
    }

    /// `getsockname`: a `sockaddr_nl`.
    pub(crate) fn local_address(&self) -> [u8; ADDRESS_LEN] {
        let groups = self.options.groups.unwrap_or(0);
        Address {
            port: self.port,
            groups,
        }
        .encode()
    }

    /// `getpeername`: the kernel's `sockaddr_nl`, connected or not.
    pub(crate) fn peer_address(&self) -> [u8; ADDRESS_LEN] {
        Address::KERNEL.encode()
    }

    /// Its port, once it is bound.
    pub fn port(&self) -> Option<u32> {
        self.bound.then_some(self.port)
    }

    /// `sendmsg` and its kin, with the bytes of the destination if the guest gave one.
    ///
    /// A request that is refused still counts as sent: its error is a reply, as in Linux.
    #[inline]
    pub fn send(
        &mut self,
        sender: Sender<'_>,
        datagram: &[u8],
        destination: Option<&[u8]>,
        flags: i32,
    ) -> Result<usize, Errno> {
        self.admit(sender.pid, datagram.len(), destination, flags)?;
        self.serve(datagram, sender.forked_by)?;
        Ok(datagram.len())
    }

    /// What `netlink_sendmsg` does before it copies the datagram in.
    #[inline]
    pub(crate) fn admit(
        &mut self,
        pid: u32,
        len: usize,
        destination: Option<&[u8]>,
        flags: i32,
    ) -> Result<(), Errno> {
        check_envelope(len, destination, flags)?;
        self.autobind(pid)?;
        self.check_len(len)
    }

    /// `recvmsg` and its kin. Like Linux, it then queues the next datagram of a dump.
    ///
    /// With nothing queued the error is [`Errno::EAGAIN`]. If the guest's call blocks, wait until
    /// [`poll`](Self::poll) changes. A `read` of 0 bytes returns 0 without coming here.
    #[inline]
    pub fn receive(&mut self, buffer: &mut [u8], flags: i32) -> Result<Received, Errno> {
        self.receive_with(buffer.len(), flags, |bytes| {
            buffer[..bytes.len()].copy_from_slice(bytes);
            Ok(())
        })
    }

    /// A receive into `room` bytes, which `copy` fills. As in Linux, the datagram is gone even if
    /// that fails.
    #[inline]
    pub(crate) fn receive_with(
        &mut self,
        room: usize,
        flags: i32,
        copy: impl FnOnce(&[u8]) -> Result<(), Errno>,
    ) -> Result<Received, Errno> {
        if flags & MSG_OOB != 0 {
            return Err(Errno::EOPNOTSUPP);
        }
        self.deliver_events();
        let result = self.take(room, flags, copy);
        self.queue.wake();
        result
    }

    /// The `revents` that `poll` would report if asked for everything. Only a call on this socket
    /// changes them, or a monitor event, of which its [waker](Self::set_waker) is told.
    pub fn poll(&self) -> i16 {
        let (has_events, overflows) = self.foresee_events();
        let mut events = POLLOUT | POLLWRNORM | POLLWRBAND;
        if self.queue.front().is_some() || has_events {
            events |= READABLE;
        }
        if self.queue.error.is_some() || overflows {
            events |= POLLERR;
            if self.options.selects_error_queue() {
                events |= POLLPRI;
            }
        }
        events
    }

    /// The datagrams that wait to be received, oldest first. It changes nothing.
    pub fn queued(&self) -> impl Iterator<Item = &[u8]> {
        self.queue.iter()
    }

    /// Whether `O_NONBLOCK` is set, which [`call`](Self::call) heeds.
    pub fn is_nonblocking(&self) -> bool {
        self.status_flags & SOCK_NONBLOCK != 0
    }

    pub(crate) fn set_status_flag(&mut self, flag: i32, on: bool) {
        self.status_flags = self.status_flags & !flag | if on { flag } else { 0 };
    }

    /// The `poll` events that were raised since this was last called.
    #[inline]
    pub(crate) fn take_raised(&mut self) -> i16 {
        core::mem::take(&mut self.queue.raised)
    }

    /// The error that the next receive or `SO_ERROR` reports.
    pub(crate) fn pending_error(&mut self) -> &mut Option<Errno> {
        &mut self.queue.error
    }

    /// Whether a dump has more to queue.
    pub fn is_dumping(&self) -> bool {
        self.dump.is_some()
    }

    /// How long a blocking receive waits before it fails with [`Errno::EAGAIN`], if not for ever.
    #[doc(alias = "SO_RCVTIMEO")]
    pub(crate) fn receive_timeout(&self) -> Option<Duration> {
        self.options.receive_timeout
    }

    #[inline]
    fn autobind(&mut self, pid: u32) -> Result<(), Errno> {
        if !self.bound {
            self.port = self.provider.claim_any_port(pid)?;
            self.bound = true;
            self.update_membership()?;
        }
        Ok(())
    }

    #[inline]
    fn check_len(&self, len: usize) -> Result<(), Errno> {
        if len > self.options.send_buffer as usize - SEND_OVERHEAD {
            return Err(Errno::EMSGSIZE);
        }
        Ok(())
    }

    #[inline]
    fn take(
        &mut self,
        room: usize,
        flags: i32,
        copy: impl FnOnce(&[u8]) -> Result<(), Errno>,
    ) -> Result<Received, Errno> {
        if let Some(error) = self.queue.error.take() {
            return Err(error);
        }
        let datagram = self.queue.front().ok_or(Errno::EAGAIN)?;
        let (len, group) = (datagram.len().min(room), self.queue.front_group());
        let copied = copy(&datagram[..len]);
        let received = Received::new(len, datagram.len(), flags, group, &self.options);
        self.largest_read = self.largest_read.max(room);
        if flags & MSG_PEEK == 0 {
            self.queue.pop();
        }
        if self.dump.is_some() && self.queue.is_at_most_half_full() {
            // A forked child that cannot have newer facts finishes its dump with the old ones.
            let _ = self.provider.refresh(&mut self.facts);
            self.advance_dump();
        }
        copied.map(|()| received)
    }
}

/// The checks of `netlink_sendmsg` that come before it binds the socket.
#[inline]
fn check_envelope(len: usize, destination: Option<&[u8]>, flags: i32) -> Result<(), Errno> {
    let destination = destination.unwrap_or_default();
    address::check_len(destination)?;
    check_datagram(len, flags)?;
    if destination.is_empty() {
        return Ok(());
    }
    Address::decode(destination)?.require_kernel()
}

/// The first of those, which come before control messages are looked at.
#[inline]
pub(crate) fn check_datagram(len: usize, flags: i32) -> Result<(), Errno> {
    if flags & MSG_OOB != 0 {
        return Err(Errno::EOPNOTSUPP);
    }
    if len == 0 {
        return Err(Errno::ENODATA);
    }
    Ok(())
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.provider.close(self.port());
    }
}
