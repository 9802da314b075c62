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

use super::buffers::GuestEnd;
use super::pair::{self, Charges, QUIETLY};
use crate::call::errno;
use crate::responder::Responder;
use crate::served::Served;
use crate::sys;

/// Requests taken from one socket before the others get a turn.
const BATCH: usize = 64;

/// Sends that are answered but have yet to arrive. There is one at most for each guest thread that
/// shares the socket, unless signals made them fail.
const MAX_ANSWERED: usize = 256;

/// What all channels use, one at a time.
#[derive(Debug)]
pub(super) struct Scratch {
    /// Has room for the longest request and one more byte.
    pub(super) buffer: Vec<u8>,
    pub(super) charges: Charges,
}

impl Default for Scratch {
    fn default() -> Self {
        Self {
            buffer: vec![0; Socket::MAX_REQUEST + 1],
            charges: Charges::default(),
        }
    }
}

#[derive(Debug)]
pub(super) struct Channel {
    pub(super) served: Served,
    pub(super) guest: GuestEnd,
    end: OwnedFd,
    /// How many datagrams at the front of the provider's queue have a copy in the pair.
    mirrored: usize,
    /// The sender and digest of each request that was answered at its trap.
    answered: VecDeque<(Pid, u64)>,
    /// Whether requests were left unread for the sake of fairness.
    backlog: bool,
    /// Whether a receive that was past its trap, or had none, should have failed with ENOBUFS.
    owes_overflow: bool,
    watched: EpollFlags,
}

impl Channel {
    /// What every channel is watched for. Edges suffice, as `backlog` asks for another.
    pub(super) const EVENTS: EpollFlags = EpollFlags::EPOLLIN
        .union(EpollFlags::EPOLLRDHUP)
        .union(EpollFlags::EPOLLET);

    pub(super) fn new(served: Served, end: OwnedFd, guest: GuestEnd) -> Self {
        Self {
            served,
            guest,
            end,
            mirrored: 0,
            answered: VecDeque::new(),
            backlog: false,
            owes_overflow: false,
            watched: Self::EVENTS,
        }
    }

    /// Accounts for what the guest has sent and received since we last looked.
    pub(super) fn catch_up(&mut self, responder: &mut Responder, scratch: &mut Scratch) {
        let Scratch { buffer, charges } = scratch;
        if self.watched.contains(EpollFlags::EPOLLOUT) {
            self.settle(charges);
        }
        for _ in 0..BATCH {
            // A request leaves the pair only once its reply is there. Should we die in between, the
            // guest then gets ECONNRESET. It must never get end-of-file: libnl takes that for
            // success, and libibverbs then reads its answer from an uninitialised byte.
            let Ok(len) = recv(self.end.as_raw_fd(), buffer, QUIETLY | MsgFlags::MSG_PEEK) else {
                self.backlog = false;
                return;
            };
            let request = &buffer[..len];
            let digest = digest(request);
            if let Some(index) = self.answered.iter().position(|sent| sent.1 == digest) {
                self.answered.remove(index);
            } else {
                self.settle(charges);
                self.copy_sizes(responder);
                let sent = self.send(responder, request);
                self.mirror();
                if let (Err(errno), Some(header)) = (sent, request.first_chunk()) {
                    let port = self.served.socket.port().unwrap_or(0);
                    let _ = pair::put(&self.end, &refusal(header, port, errno));
                }
            }
            let _ = recv(self.end.as_raw_fd(), &mut [], QUIETLY);
        }
        self.backlog = true;
    }

    /// Answers a request that the guest is about to send, so that, as on Linux, the reply is there
    /// when the send returns.
    pub(super) fn answer_early(
        &mut self,
        responder: &mut Responder,
        request: &[u8],
    ) -> nix::Result<()> {
        let sent = (self.guest.user, digest(request));
        // If its last send never arrived, this is that same call, restarted.
        if !self.answered.contains(&sent) {
            self.send(responder, request)?;
            self.answered.retain(|earlier| earlier.0 != self.guest.user);
            if self.answered.len() == MAX_ANSWERED {
                self.answered.pop_front();
            }
            self.answered.push_back(sent);
        }
        Ok(())
    }

    fn send(&mut self, responder: &mut Responder, request: &[u8]) -> nix::Result<()> {
        responder.before_request(request);
        self.send_unseen(responder, request)
    }

    /// Sends without showing the request to the embedder's hook.
    pub(super) fn send_unseen(
        &mut self,
        responder: &mut Responder,
        request: &[u8],
    ) -> nix::Result<()> {
        let socket = &mut self.served.socket;
        let pid = match socket.port() {
            None => responder.procfs.process(self.guest.user).own_id,
            Some(_) => 0,
        };
        socket
            .send(
                pinfork_provider::Sender::new(pid, &pinfork_mm::Identity::HOST),
                request,
                None,
                0,
            )
            .map(drop)
            .map_err(errno)
    }

    pub(super) fn copy_sizes(&mut self, responder: &mut Responder) {
        (self.guest).copy_sizes_to(&mut self.served.socket, &mut responder.procfs);
    }

    /// Whether requests wait that [`catch_up`](Self::catch_up) did not get to. They come first.
    pub(super) fn has_backlog(&self) -> bool {
        self.backlog
    }

    /// Makes on the provider's socket the receive that the guest is about to make on the pair.
    pub(super) fn expect_receive(&mut self, buffer: &mut [u8], flags: i32) -> nix::Result<()> {
        self.mirror();
        if std::mem::take(&mut self.owes_overflow) {
            return Err(Errno::ENOBUFS);
        }
        // With the pair full, the provider's first datagram may have no copy yet, and must stay.
        let peek = flags & libc::MSG_PEEK != 0 || self.mirrored == 0;
        let flags = flags | if peek { libc::MSG_PEEK } else { 0 };
        match self.served.socket.receive(buffer, flags).map_err(errno) {
            Ok(_) => self.mirrored -= usize::from(!peek),
            Err(Errno::EAGAIN) => {}
            Err(errno) => return Err(errno),
        }
        Ok(())
    }

    /// Drops from the provider's queue what the guest has taken without a trap, as with `read`.
    pub(super) fn settle(&mut self, charges: &mut Charges) {
        if self.mirrored == 0 {
            return;
        }
        // Linux tells only how much memory the unread copies hold. They are the last ones.
        let unread = sys::unread_memory(self.as_fd()).unwrap_or(0);
        let taken = if unread == 0 {
            self.mirrored
        } else {
            let copies = self.served.socket.queued().take(self.mirrored);
            let copies: Vec<usize> = copies.map(|datagram| charges.of(datagram.len())).collect();
            let mut held: usize = copies.iter().sum();
            let is_taken = |charge: &&usize| {
                held -= **charge;
                held >= unread.saturating_sub(**charge / 2)
            };
            copies.iter().take_while(is_taken).count()
        };
        for _ in 0..taken {
            if self.served.socket.receive(&mut [], 0).map_err(errno) == Err(Errno::ENOBUFS) {
                self.owes_overflow = true;
                let _ = self.served.socket.receive(&mut [], 0);
            }
        }
        self.mirrored -= taken;
    }

    /// Copies into the pair as much of the provider's queue as fits. Returns whether all did.
    fn mirror(&mut self) -> bool {
        for datagram in self.served.socket.queued().skip(self.mirrored) {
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
    pub(super) fn flush(&mut self) -> Option<EpollFlags> {
        let has_more = !self.mirror() || self.served.socket.is_dumping();
        let mut events = Self::EVENTS;
        // Each datagram that the guest takes is then an edge.
        events.set(EpollFlags::EPOLLOUT, has_more);
        let changed = std::mem::replace(&mut self.watched, events) != events;
        (changed || self.backlog).then_some(events)
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.end.as_fd()
    }
}

/// The NLMSG_ERROR for a request with this header. Linux would have failed the send, but that was
/// not trapped and has returned.
fn refusal(header: &[u8; 16], port: u32, errno: Errno) -> Vec<u8> {
    const LEN: u32 = 36;
    const NLMSG_ERROR: u16 = 2;
    const NLM_F_CAPPED: u16 = 0x100;
    let sequence = &header[8..12];
    [
        &LEN.to_ne_bytes(),
        &NLMSG_ERROR.to_ne_bytes()[..],
        &NLM_F_CAPPED.to_ne_bytes(),
        sequence,
        &port.to_ne_bytes(),
        &(-(errno as i32)).to_ne_bytes(),
        header,
    ]
    .concat()
}

fn digest(request: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(request);
    hasher.finish()
}
