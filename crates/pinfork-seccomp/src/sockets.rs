//! The guests' open sockets: making them, knowing them again, and seeing them closed.

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd};

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use pinfork_provider::{Provider, Socket};
use tracing::{debug, trace, warn};

use crate::Error;
use crate::call::{Call, Reply};
use crate::channel::Channel;
use crate::emulate::Emulation;
use crate::pair::Pair;
use crate::responder::{Responder, errno};

/// Sockets open at once among one supervisor's guests. A job needs one for each thread that is in
/// the middle of a query. Past this, `socket` fails with ENFILE.
const MAX_SOCKETS: usize = 1024;

pub(crate) struct Sockets {
    pub(crate) responder: Responder,
    /// By the inode of the guest's end, which is also each one's key in `epoll`.
    channels: HashMap<u64, Channel>,
    epoll: Epoll,
    events: Vec<EpollEvent>,
    buffer: Vec<u8>,
    /// A guest can cause either warning at will, so each is given once.
    warned_of_reach: bool,
    warned_of_limit: bool,
}

impl Sockets {
    pub(crate) fn new(provider: Provider) -> Result<Self, Error> {
        Ok(Self {
            responder: Responder::new(provider)?,
            channels: HashMap::new(),
            epoll: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)
                .map_err(Error::doing("open epoll"))?,
            events: vec![EpollEvent::empty(); MAX_SOCKETS],
            buffer: vec![0; Socket::MAX_REQUEST + 1],
            warned_of_reach: false,
            warned_of_limit: false,
        })
    }

    /// Deals with what guests have done without a trap: sends, receives and closes.
    pub(crate) fn catch_up(&mut self) {
        let count: usize = (self.epoll.wait(&mut self.events, EpollTimeout::ZERO)).unwrap_or(0);
        for event in &self.events[..count] {
            let inode: u64 = event.data();
            if (event.events()).intersects(EpollFlags::EPOLLHUP | EpollFlags::EPOLLRDHUP) {
                debug!(inode, "socket closed");
                self.channels.remove(&inode);
            } else if let Some(channel) = self.channels.get_mut(&inode) {
                channel.catch_up(&mut self.responder, &mut self.buffer);
                flush(&self.epoll, inode, channel);
            }
        }
    }

    pub(crate) fn serve(&mut self, call: Call<'_>) {
        let is_rdma = || (call.int(0), call.int(2)) == (libc::AF_NETLINK, libc::NETLINK_RDMA);
        let result: nix::Result<Reply> = match call.number() {
            Some(libc::SYS_socket) if is_rdma() => self.open(&call),
            Some(libc::SYS_socketpair) if is_rdma() => {
                (self.responder.provider.socket(call.int(1)).map_err(errno))
                    .and(Err(Errno::EOPNOTSUPP))
            }
            Some(libc::SYS_socket | libc::SYS_socketpair) | None => Ok(Reply::Continue),
            Some(number) => self.emulate(number, &call),
        };
        trace!(thread = %call.thread(), number = call.number(), ?result, "call");
        call.finish(result);
    }

    fn emulate(&mut self, number: libc::c_long, call: &Call<'_>) -> nix::Result<Reply> {
        if self.channels.is_empty() {
            return Ok(Reply::Continue);
        }
        let inode: Option<u64> = self
            .responder
            .procfs
            .socket_inode(call.thread(), call.int(0));
        let Some((inode, channel)) = inode.and_then(|i| Some((i, self.channels.get_mut(&i)?)))
        else {
            return Ok(Reply::Continue);
        };
        let emulation = Emulation {
            call,
            channel,
            responder: &mut self.responder,
            buffer: &mut self.buffer,
        };
        let result: nix::Result<Reply> = emulation.run(number);
        flush(&self.epoll, inode, channel);
        result
    }

    fn open(&mut self, call: &Call<'_>) -> nix::Result<Reply> {
        let kind: i32 = call.int(1);
        let socket: Socket = self.responder.provider.socket(kind).map_err(errno)?;
        if !call.is_within_reach()? {
            if !std::mem::replace(&mut self.warned_of_reach, true) {
                warn!(
                    "thread {} gets no NETLINK_RDMA socket, and so hears no copy-on-fork: its \
                     memory is out of reach, as when a process is not dumpable or changes user. \
                     To serve it, give pinfork CAP_SYS_PTRACE",
                    call.thread()
                );
            }
            // What a kernel without RDMA says. libibverbs then reads sysfs, and assumes the worst.
            return Err(Errno::EPROTONOSUPPORT);
        }
        let pair: Pair = self.new_pair(kind & libc::SOCK_NONBLOCK != 0)?;
        let channel = Channel::new(socket, pair.ours, call.thread());
        (self.epoll).add(&channel, EpollEvent::new(Channel::EVENTS, pair.inode))?;

        let hand_over = |slot| {
            call.return_file(pair.theirs.as_fd(), slot, kind & libc::SOCK_CLOEXEC != 0)
                .inspect(|_| debug!(inode = pair.inode, slot, "socket opened"))
        };
        let reply: Reply = match hand_over(self.responder.procfs.free_slot(call.thread())) {
            // The window is above the guest's RLIMIT_NOFILE.
            Err(Errno::EBADF) => hand_over(None),
            result => result,
        }?;
        self.channels.insert(pair.inode, channel);
        Ok(reply)
    }

    fn new_pair(&mut self, non_blocking: bool) -> nix::Result<Pair> {
        let pair: nix::Result<Pair> = match self.channels.len() {
            MAX_SOCKETS => Err(Errno::EMFILE),
            _ => Pair::new(non_blocking),
        };
        match pair {
            // It is we who have run out, not the guest.
            Err(Errno::EMFILE) => {
                if !std::mem::replace(&mut self.warned_of_limit, true) {
                    let open: usize = self.channels.len();
                    warn!("with {open} NETLINK_RDMA sockets open, more fail until some are closed");
                }
                Err(Errno::ENFILE)
            }
            // Socket inodes are 32 bits wide, and a long-lived host wraps around.
            Ok(pair) if self.channels.contains_key(&pair.inode) => self.new_pair(non_blocking),
            pair => pair,
        }
    }
}

fn flush(epoll: &Epoll, inode: u64, channel: &mut Channel) {
    if let Some(events) = channel.flush()
        && let Err(errno) = epoll.modify(&*channel, &mut EpollEvent::new(events, inode))
    {
        debug!(inode, %errno, "cannot watch a socket");
    }
}

impl AsFd for Sockets {
    /// Readable when there is something for [`catch_up`](Self::catch_up).
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.0.as_fd()
    }
}
