//! One of the provider's sockets, joined to the socket pair whose other end the guest holds.
//!
//! Requests come out of the pair and replies go into it, with no trap. While a reply does not fit,
//! no further request is read, so none is lost: the guest's sends wait instead.

use std::os::fd::{AsFd, BorrowedFd};

use nix::errno::Errno;
use nix::sys::epoll::EpollFlags;
use nix::unistd::Pid;
use pinfork_provider::Socket;

use crate::notification::errno;
use crate::pair::OurEnd;
use crate::responder::{Responder, sender};
use crate::trap::ADDRESS_LEN;

/// Requests taken from one socket before the others get a turn.
const BATCH: usize = 64;

/// Datagrams that may stay in the provider's queue during a dump, well short of overflowing it.
const MAX_SHOWN: usize = 16;

/// The size of an `nlmsghdr`.
const HEADER_LEN: usize = 16;

#[derive(Debug)]
pub(crate) struct Channel {
    pub(crate) socket: Socket,
    /// The last thread known to use it, which an untrapped send is put down to.
    pub(crate) user: Pid,
    /// The address of the last `bind` that succeeded.
    pub(crate) bound_to: Option<[u8; ADDRESS_LEN]>,
    end: OurEnd,
    /// How many datagrams at the front of the provider's queue are in the pair too. Taking one from
    /// that queue advances a dump, so during a dump they stay until the guest has read them.
    shown: usize,
    /// An error that Linux would have given as a call's errno, and that is yet to enter the pair.
    error_reply: Option<Vec<u8>>,
    /// Whether the pair had no room for something.
    is_full: bool,
    /// Whether requests may have been left unread, although there is room for their replies.
    has_backlog: bool,
    /// Whether the pair may hold something other than monitor events.
    holds_replies: bool,
    /// Whether the guest has shut its end down for sending.
    pub(crate) is_shut_down: bool,
    watched: EpollFlags,
}

impl Channel {
    /// What every channel is watched for. Edges suffice, as a backlog asks for another.
    pub(crate) const EVENTS: EpollFlags = EpollFlags::EPOLLIN
        .union(EpollFlags::EPOLLRDHUP)
        .union(EpollFlags::EPOLLET);

    pub(crate) fn new(socket: Socket, end: OurEnd, user: Pid) -> Self {
        Self {
            socket,
            user,
            bound_to: None,
            end,
            shown: 0,
            error_reply: None,
            is_full: false,
            has_backlog: false,
            holds_replies: false,
            is_shut_down: false,
            watched: Self::EVENTS,
        }
    }

    /// Answers what the guest has sent, and fills the room that it has made, since we last looked.
    pub(crate) fn catch_up(&mut self, responder: &mut Responder) {
        if self.holds_replies && self.socket.hears_events() && self.end.is_all_read() {
            self.holds_replies = false;
        }
        self.deliver();
        self.has_backlog = false;
        if (0..BATCH).all(|_| self.answer_next(responder)) {
            self.has_backlog = true;
        }
    }

    /// Returns false if there is no request, or no room for its replies.
    fn answer_next(&mut self, responder: &mut Responder) -> bool {
        if self.is_full || self.shown >= MAX_SHOWN {
            return false;
        }
        let len = match self.end.peek(&mut responder.request) {
            // Most likely the guest has just closed its end, which the next event will say. But an
            // empty datagram looks the same, and requests may follow that.
            Ok(0) => {
                self.end.discard();
                self.has_backlog = !self.is_shut_down;
                return false;
            }
            Ok(len) => len,
            Err(_) => return false,
        };
        let pid = self.pid_for_port(responder);
        let request = responder.prepare_for_request(len);
        if let Err(error) = self.socket.send(sender(pid), request, None, 0)
            && let Some(header) = request.first_chunk()
        {
            self.report(errno(error), header);
        }
        self.holds_replies = true;
        self.deliver();
        // A request leaves the pair only once its reply is there. Should we die in between, the
        // guest then gets ECONNRESET. It must never get end-of-file: libnl takes that for success,
        // and libibverbs then reads its answer from an uninitialised byte.
        self.end.discard();
        true
    }

    /// Moves as much of the provider's queue into the pair as may go there now.
    fn deliver(&mut self) {
        self.socket.deliver_events();
        loop {
            self.is_full = !self.show_queue();
            let must_wait = || self.socket.is_dumping() && !self.end.is_all_read();
            if self.is_full || self.shown == 0 || must_wait() {
                return;
            }
            while self.shown > 0 {
                match self.socket.receive(&mut [], 0).map_err(errno) {
                    // As on Linux, one datagram held too many requests, or events went unread.
                    Err(Errno::ENOBUFS) => self.report(Errno::ENOBUFS, &[0; HEADER_LEN]),
                    _ => self.shown -= 1,
                }
            }
        }
    }

    /// Copies the queue into the pair. Returns whether all of it fits.
    fn show_queue(&mut self) -> bool {
        for datagram in self.socket.queued().skip(self.shown) {
            if !self.end.put(datagram) {
                return false;
            }
            self.shown += 1;
        }
        self.error_reply.take_if(|reply| self.end.put(reply));
        self.error_reply.is_none()
    }

    /// Queues an NLMSG_ERROR for the request with this header. The call that Linux would have failed
    /// is not trapped.
    fn report(&mut self, errno: Errno, header: &[u8; HEADER_LEN]) {
        const LEN: u32 = 36;
        const NLMSG_ERROR: u16 = 2;
        const NLM_F_CAPPED: u16 = 0x100;
        let sequence = &header[8..12];
        let fields = [
            &LEN.to_ne_bytes(),
            &NLMSG_ERROR.to_ne_bytes()[..],
            &NLM_F_CAPPED.to_ne_bytes(),
            sequence,
            &self.socket.port().unwrap_or(0).to_ne_bytes(),
            &(-(errno as i32)).to_ne_bytes(),
            header,
        ];
        self.error_reply = Some(fields.concat());
    }

    /// The process id from which Linux would pick a port, if the socket has none yet.
    pub(crate) fn pid_for_port(&self, responder: &mut Responder) -> u32 {
        match self.socket.port() {
            None => responder.procfs.own_process_id(self.user),
            Some(_) => 0,
        }
    }

    /// The `sockaddr_nl` of the next datagram: the kernel, with the group of a monitor event. While
    /// replies are unread too, the two cannot be told apart, and all count as replies.
    pub(crate) fn next_sender(&self) -> [u8; ADDRESS_LEN] {
        const AF_NETLINK: u16 = 16;
        const NOTIFY_GROUPS: u32 = 1 << 3;
        let mut address = [0; ADDRESS_LEN];
        address[..2].copy_from_slice(&AF_NETLINK.to_ne_bytes());
        if self.socket.hears_events() && !self.holds_replies {
            address[8..].copy_from_slice(&NOTIFY_GROUPS.to_ne_bytes());
        }
        address
    }

    /// The events to watch for, if they must be set anew.
    pub(crate) fn new_events(&mut self) -> Option<EpollFlags> {
        let mut events = Self::EVENTS;
        // The guest's receives are then edges too.
        events.set(EpollFlags::EPOLLOUT, self.is_full || self.shown > 0);
        let has_changed = std::mem::replace(&mut self.watched, events) != events;
        (has_changed || self.has_backlog).then_some(events)
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.end.as_fd()
    }
}
