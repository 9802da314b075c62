//! Sockets that the guest holds a real descriptor for: one end of a Unix socket pair.

mod buffers;
mod channel;
mod emulate;
mod pair;
mod place;

use std::collections::HashMap;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::rc::Rc;

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags};
use nix::unistd::Pid;
use rustix::process::{Resource, getrlimit};
use tracing::debug;

use self::buffers::{GuestEnd, Sizes, sizes_of};
use self::channel::{Channel, Scratch};
use self::pair::Pair;
use self::place::{Place, Placer};
use crate::call::{Call, Ending, Signature};
use crate::responder::Responder;
use crate::served::Served;

/// Descriptors that pairs leave free, for `/proc`, new listeners and the embedder.
const SPARE: u64 = 32;

pub(crate) struct PairedSockets {
    /// By the inode of the guest's end, which is also each one's key in `epoll`.
    channels: HashMap<u64, Channel>,
    epoll: Rc<Epoll>,
    scratch: Scratch,
    placer: Placer,
    /// Those of a new pair.
    default_sizes: Option<Sizes>,
    /// By the thread that asked.
    unclaimed: HashMap<Pid, Unclaimed>,
}

/// A socket that is in the guest's table, although a signal kept the `socket` or `dup` call from
/// returning it. We cannot close it there, so it is what that thread's next such call returns.
#[derive(Clone, Copy, Debug)]
struct Unclaimed {
    signature: Signature,
    number: RawFd,
    inode: u64,
}

impl PairedSockets {
    pub(crate) fn new(epoll: Rc<Epoll>) -> Self {
        Self {
            channels: HashMap::new(),
            epoll,
            scratch: Scratch::default(),
            placer: Placer::default(),
            default_sizes: None,
            unclaimed: HashMap::new(),
        }
    }

    /// Finishes a `socket` call, or returns false if this guest cannot have a real descriptor.
    pub(crate) fn open(
        &mut self,
        responder: &mut Responder,
        call: &Call,
        served: Served,
    ) -> nix::Result<bool> {
        if self.claim(responder, call, |_| true) {
            return Ok(true);
        }
        let Some(place) = Place::find(&responder.procfs, call, 0) else {
            return Ok(false);
        };
        // If this fails, it is we who have run out of descriptors, not the guest.
        let Ok(Pair {
            ours,
            theirs,
            inode,
        }) = self.new_pair(served.socket.is_nonblocking())
        else {
            return Ok(false);
        };
        let sizes = self.default_sizes.map_or_else(|| sizes_of(&theirs), Ok)?;
        let guest = GuestEnd {
            inode,
            user: call.thread(),
            number: place.number,
            sizes: *self.default_sizes.insert(sizes),
        };
        let channel = Channel::new(served, ours, guest);
        (self.epoll).add(&channel, EpollEvent::new(Channel::EVENTS, inode))?;
        let close_on_exec = call.int(1) & libc::SOCK_CLOEXEC != 0;
        let Some(ending) = self
            .placer
            .put(call, theirs.as_fd(), place, close_on_exec)?
        else {
            return Ok(false);
        };
        debug!(inode, ?place, "socket opened");
        self.channels.insert(inode, channel);
        self.hand_over(call, ending, inode);
        Ok(true)
    }

    /// Finishes a call that has put the socket `inode` into the guest's table.
    fn hand_over(&mut self, call: &Call, ending: Ending, inode: u64) {
        if !call.finish(Ok(ending))
            && let Ending::Return(number) = ending
            && let Ok(number) = number.try_into()
        {
            let unclaimed = Unclaimed {
                signature: call.signature(),
                number,
                inode,
            };
            self.unclaimed.insert(call.thread(), unclaimed);
        }
    }

    /// Finishes `call`, and returns true, if its last attempt left a socket whose inode `fits`.
    fn claim(
        &mut self,
        responder: &mut Responder,
        call: &Call,
        fits: impl Fn(u64) -> bool,
    ) -> bool {
        let thread = call.thread();
        let Some(&left) = self.unclaimed.get(&thread) else {
            return false;
        };
        let is_there = left.signature == call.signature()
            && fits(left.inode)
            && responder.procfs.socket_inode(thread, left.number) == Some(left.inode);
        if is_there && call.finish(Ok(Ending::descriptor(left.number))) {
            self.unclaimed.remove(&thread);
        }
        is_there
    }

    fn new_pair(&self, non_blocking: bool) -> nix::Result<Pair> {
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        match Pair::new(non_blocking)? {
            // It has the lowest free number, so this says how full our table is.
            pair if u64::from(pair.theirs.as_raw_fd().cast_unsigned()) + SPARE > limit => {
                Err(Errno::EMFILE)
            }
            // Socket inodes are 32 bits wide, and a long-lived host wraps around.
            pair if self.channels.contains_key(&pair.inode) => self.new_pair(non_blocking),
            pair => Ok(pair),
        }
    }

    /// Finishes a call on a real descriptor, which may be one of the guest's own.
    pub(crate) fn serve(&mut self, responder: &mut Responder, call: &Call) {
        let inode = (!self.channels.is_empty())
            .then(|| responder.procfs.socket_inode(call.thread(), call.int(0)))
            .flatten();
        let Some((inode, channel)) = inode.and_then(|i| Some((i, self.channels.get_mut(&i)?)))
        else {
            call.finish(Ok(Ending::Continue));
            return;
        };
        if let Some(close_on_exec) = call.duplicates() {
            return self.duplicate(responder, call, inode, close_on_exec);
        }
        let flush = |channel: &mut Channel| flush(&self.epoll, inode, channel);
        emulate::serve(responder, &mut self.scratch, channel, call, flush);
    }

    fn duplicate(
        &mut self,
        responder: &mut Responder,
        call: &Call,
        inode: u64,
        close_on_exec: bool,
    ) {
        if self.claim(responder, call, |left| left == inode) {
            return;
        }
        match (self.placer).duplicate(&mut responder.procfs, call, close_on_exec) {
            Ok(ending) => self.hand_over(call, ending.unwrap_or(Ending::Continue), inode),
            Err(errno) => _ = call.finish(Err(errno)),
        }
    }

    /// Deals with what a guest has done to a socket without a trap.
    pub(crate) fn catch_up(&mut self, responder: &mut Responder, event: &EpollEvent) {
        let inode = event.data();
        if (event.events()).intersects(EpollFlags::EPOLLHUP | EpollFlags::EPOLLRDHUP) {
            debug!(inode, "socket closed");
            self.channels.remove(&inode);
            self.unclaimed.retain(|_, socket| socket.inode != inode);
        } else if let Some(channel) = self.channels.get_mut(&inode) {
            channel.catch_up(responder, &mut self.scratch);
            flush(&self.epoll, inode, channel);
        }
    }

    pub(crate) fn deliver_events(&mut self, responder: &mut Responder) {
        for (&inode, channel) in &mut self.channels {
            if channel.served.socket.hears_events() {
                channel.settle(&mut self.scratch.charges);
                channel.copy_sizes(responder);
                channel.served.socket.deliver_events();
                flush(&self.epoll, inode, channel);
            }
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
