//! One of the provider's sockets, joined to the socket pair that the guest holds.
//!
//! Every transfer is the kernel's own: a trap prepares for it and lets the call continue. That is
//! what makes a trap safe to repeat when a signal restarts the call.
//!
//! The provider's queue stays the real one, since dumps and ENOBUFS depend on it. The pair holds
//! copies of its first datagrams, and one leaves the provider's queue when the guest takes its copy.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hasher};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::epoll::EpollFlags;
use nix::sys::socket::{MsgFlags, recv};
use nix::unistd::Pid;
use pinfork_provider::Socket;

use crate::pair::{self, Charges, QUIETLY};
use crate::responder::{Responder, errno};
use crate::sys;

/// Requests taken from one socket before the others get a turn.
const BATCH: usize = 64;

/// Sends that are answered but have yet to arrive. There is one at most for each guest thread that
/// shares the socket, unless signals made them fail.
const MAX_ANSWERED: usize = 256;

#[derive(Debug)]
pub(crate) struct Channel {
    pub(crate) socket: Socket,
    /// The last thread known to use it, which an untrapped send is put down to.
    pub(crate) user: Pid,
    /// The thread whose last call here was a successful `bind`, and the address that it gave.
    pub(crate) last_bind: Option<(Pid, Vec<u8>)>,
    end: OwnedFd,
    /// How many datagrams at the front of the provider's queue have a copy in the pair.
    mirrored: usize,
    /// The sender and digest of each request that was answered at its trap.
    answered: VecDeque<(Pid, u64)>,
    /// Whether requests were left unread for the sake of fairness.
    backlog: bool,
    watched: EpollFlags,
}

impl Channel {
    /// What every channel is watched for. Edges suffice, as `backlog` asks for another.
    pub(crate) const EVENTS: EpollFlags = EpollFlags::EPOLLIN
        .union(EpollFlags::EPOLLRDHUP)
        .union(EpollFlags::EPOLLET);

    pub(crate) fn new(socket: Socket, end: OwnedFd, user: Pid) -> Self {
        Self {
            socket,
            user,
            last_bind: None,
            end,
            mirrored: 0,
            answered: VecDeque::new(),
            backlog: false,
            watched: Self::EVENTS,
        }
    }

    /// Accounts for what the guest has sent and received since we last looked.
    pub(crate) fn catch_up(&mut self, responder: &mut Responder, buffer: &mut [u8]) {
        if self.watched.contains(EpollFlags::EPOLLOUT) {
            self.settle(&mut responder.charges);
        }
        for _ in 0..BATCH {
            // A request leaves the pair only once its reply is there. Should we die in between, the
            // guest then gets ECONNRESET. It must never get end-of-file: libnl takes that for
            // success, and libibverbs then reads its answer from an uninitialised byte.
            let Ok(len) = recv(self.end.as_raw_fd(), buffer, QUIETLY | MsgFlags::MSG_PEEK) else {
                self.backlog = false;
                return;
            };
            let request: &[u8] = &buffer[..len];
            let digest: u64 = digest(request);
            if let Some(index) = self.answered.iter().position(|sent| sent.1 == digest) {
                self.answered.remove(index);
            } else {
                self.settle(&mut responder.charges);
                if let Err(errno) = responder.send(&mut self.socket, self.user, request) {
                    tracing::debug!(%errno, "dropped a request that was sent without a trap");
                }
                self.mirror();
            }
            let _ = recv(self.end.as_raw_fd(), &mut [], QUIETLY);
        }
        self.backlog = true;
    }

    /// Answers a request that the guest is about to send, so that, as on Linux, the reply is there
    /// when the send returns.
    pub(crate) fn answer_early(
        &mut self,
        responder: &mut Responder,
        request: &[u8],
    ) -> nix::Result<()> {
        let sent: (Pid, u64) = (self.user, digest(request));
        // If its last send never arrived, this is that same call, restarted.
        if !self.answered.contains(&sent) {
            responder.send(&mut self.socket, self.user, request)?;
            self.answered.retain(|earlier| earlier.0 != self.user);
            if self.answered.len() == MAX_ANSWERED {
                self.answered.pop_front();
            }
            self.answered.push_back(sent);
        }
        Ok(())
    }

    /// Whether requests wait that [`catch_up`](Self::catch_up) did not get to. They come first.
    pub(crate) fn has_backlog(&self) -> bool {
        self.backlog
    }

    /// Makes on the provider's socket the receive that the guest is about to make on the pair.
    pub(crate) fn expect_receive(&mut self, buffer: &mut [u8], flags: i32) -> nix::Result<()> {
        self.mirror();
        // With the pair full, the provider's first datagram may have no copy yet, and must stay.
        let peek: bool = flags & libc::MSG_PEEK != 0 || self.mirrored == 0;
        let flags: i32 = flags | if peek { libc::MSG_PEEK } else { 0 };
        match self.socket.receive(buffer, flags).map_err(errno) {
            Ok(_) => self.mirrored -= usize::from(!peek),
            Err(Errno::EAGAIN) => {}
            Err(errno) => return Err(errno),
        }
        Ok(())
    }

    /// Drops from the provider's queue what the guest has taken without a trap, as with `read`.
    pub(crate) fn settle(&mut self, charges: &mut Charges) {
        if self.mirrored == 0 {
            return;
        }
        // Linux tells only how much memory the unread copies hold. They are the last ones.
        let unread: usize = sys::unread_memory(self.as_fd()).unwrap_or(0);
        let taken: usize = if unread == 0 {
            self.mirrored
        } else {
            let copies = self.socket.queued().take(self.mirrored);
            let copies: Vec<usize> = copies.map(|datagram| charges.of(datagram.len())).collect();
            let mut held: usize = copies.iter().sum();
            let is_taken = |charge: &&usize| {
                held -= **charge;
                held >= unread.saturating_sub(**charge / 2)
            };
            copies.iter().take_while(is_taken).count()
        };
        for _ in 0..taken {
            // Such a call has no way to be told of an overflow, so it is passed over.
            if self.socket.receive(&mut [], 0).map_err(errno) == Err(Errno::ENOBUFS) {
                let _ = self.socket.receive(&mut [], 0);
            }
        }
        self.mirrored -= taken;
    }

    /// Copies into the pair as much of the provider's queue as fits. Returns whether all did.
    fn mirror(&mut self) -> bool {
        for datagram in self.socket.queued().skip(self.mirrored) {
            match pair::put(&self.end, datagram) {
                Err(Errno::EAGAIN) => return false,
                Err(errno) => tracing::debug!(%errno, "a reply could not be delivered"),
                Ok(_) => {}
            }
            self.mirrored += 1;
        }
        true
    }

    /// Shows the guest what is queued. Returns the events to watch for, if they must be set anew.
    pub(crate) fn flush(&mut self) -> Option<EpollFlags> {
        let has_more: bool = !self.mirror() || self.socket.is_dumping();
        let mut events: EpollFlags = Self::EVENTS;
        // Each datagram that the guest takes is then an edge.
        events.set(EpollFlags::EPOLLOUT, has_more);
        let changed: bool = std::mem::replace(&mut self.watched, events) != events;
        (changed || self.backlog).then_some(events)
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.end.as_fd()
    }
}

fn digest(request: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(request);
    hasher.finish()
}
