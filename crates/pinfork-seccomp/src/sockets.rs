//! The guests' open sockets, and which of them a call or an event is for.

use std::collections::HashMap;
use std::mem;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::resource::{Resource, getrlimit};
use nix::unistd::Pid;
use pinfork_provider::Provider;
use pinfork_provider::syscall::Call;
use tracing::{debug, warn};

use crate::channel::Channel;
use crate::memory::Memory;
use crate::notification::{Ending, NewFile, Notification};
use crate::pair::{Bursts, Pair};
use crate::place::{Placed, Placer};
use crate::responder::Responder;
use crate::{Error, calls};

/// Keys in `epoll`. Those of sockets are their inodes, which are 32 bits wide.
const MONITOR_EVENTS: u64 = 1 << 32;
const FIRST_WATCH: u64 = MONITOR_EVENTS + 1;

/// Descriptors of ours that pairs leave free, for `/proc`, new listeners and the embedder.
const SPARE_DESCRIPTORS: u64 = 32;

type WatchHook = Box<dyn FnMut(&Provider)>;

pub(crate) struct Sockets {
    pub(crate) responder: Responder,
    pub(crate) steps_aside: bool,
    /// By the inode of the guest's end.
    channels: HashMap<u64, Channel>,
    /// By the thread that asked.
    unclaimed: HashMap<Pid, Unclaimed>,
    placer: Placer,
    bursts: Bursts,
    epoll: Epoll,
    events: Vec<EpollEvent>,
    watches: Vec<(OwnedFd, WatchHook)>,
    /// A guest can cause either warning at will, so each is given once.
    warned_of_reach: bool,
    warned_of_limit: bool,
}

/// A socket that is in the guest's table, although a signal kept the call from returning it, as one
/// can before Linux 5.14. We cannot close it there, so that thread's next such call returns it.
#[derive(Clone, Copy, Debug)]
struct Unclaimed {
    socket_type: u64,
    number: RawFd,
    inode: u64,
}

impl Sockets {
    pub(crate) fn new(provider: Provider) -> Result<Self, Error> {
        let responder = Responder::new(provider)?;
        let epoll =
            Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).map_err(Error::doing("open epoll"))?;
        let readable = EpollEvent::new(EpollFlags::EPOLLIN, MONITOR_EVENTS);
        (epoll.add(&responder.events, readable)).map_err(Error::doing("watch for events"))?;
        Ok(Self {
            responder,
            steps_aside: false,
            channels: HashMap::new(),
            unclaimed: HashMap::new(),
            placer: Placer::default(),
            bursts: Bursts::default(),
            epoll,
            events: vec![EpollEvent::empty(); Provider::DEFAULT_SOCKET_LIMIT],
            watches: Vec::new(),
            warned_of_reach: false,
            warned_of_limit: false,
        })
    }

    pub(crate) fn watch(&mut self, source: OwnedFd, hook: WatchHook) -> nix::Result<()> {
        let key = FIRST_WATCH + self.watches.len() as u64;
        (self.epoll).add(&source, EpollEvent::new(EpollFlags::EPOLLIN, key))?;
        self.watches.push((source, hook));
        Ok(())
    }

    /// Deals with all that has happened without a trap: guests' sends, receives and closes, and
    /// changes of the devices.
    pub(crate) fn catch_up(&mut self) {
        let count = (self.epoll.wait(&mut self.events, EpollTimeout::ZERO)).unwrap_or(0);
        for index in 0..count {
            let event = self.events[index];
            match event.data() {
                inode @ ..MONITOR_EVENTS => self.catch_up_on(inode, event.events()),
                MONITOR_EVENTS => self.deliver_monitor_events(),
                key => {
                    let mut watches = (FIRST_WATCH..).zip(&mut self.watches);
                    if let Some((_, (_, hook))) = watches.find(|(watch, _)| *watch == key) {
                        hook(&self.responder.provider);
                    }
                }
            }
        }
    }

    fn catch_up_on(&mut self, inode: u64, events: EpollFlags) {
        if events.contains(EpollFlags::EPOLLHUP) {
            debug!(inode, "socket closed");
            self.channels.remove(&inode);
            self.unclaimed.retain(|_, socket| socket.inode != inode);
        } else if let Some(channel) = self.channels.get_mut(&inode) {
            channel.is_shut_down |= events.contains(EpollFlags::EPOLLRDHUP);
            channel.catch_up(&mut self.responder);
            rewatch(&self.epoll, inode, channel);
        }
    }

    fn deliver_monitor_events(&mut self) {
        self.responder.events.clear();
        for (&inode, channel) in &mut self.channels {
            if channel.socket.hears_events() {
                channel.catch_up(&mut self.responder);
                rewatch(&self.epoll, inode, channel);
            }
        }
    }

    pub(crate) fn serve(&mut self, notification: &Notification<'_>) {
        let Some(call) = notification.decode() else {
            notification.finish(Ok(Ending::Continue));
            return;
        };
        let result = match call.descriptor() {
            Some(number) => self.serve_on(number, notification, call),
            None if self.steps_aside => Ok(Ending::Continue),
            None => match self.open(notification, &call) {
                Ok(()) => return,
                Err(errno) => Err(errno),
            },
        };
        notification.finish(result);
    }

    /// A call on a descriptor, which may be one of the guest's own.
    fn serve_on(
        &mut self,
        number: RawFd,
        notification: &Notification<'_>,
        call: Call,
    ) -> nix::Result<Ending> {
        if !self.channels.is_empty()
            && let Some(inode) = (self.responder.procfs).socket_inode(notification.thread(), number)
            && let Some(channel) = self.channels.get_mut(&inode)
        {
            let result = calls::serve(&mut self.responder, channel, notification, call);
            rewatch(&self.epoll, inode, channel);
            return result;
        }
        Ok(Ending::Continue)
    }

    /// Finishes the call, unless it fails.
    fn open(&mut self, notification: &Notification<'_>, call: &Call) -> nix::Result<()> {
        let thread = notification.thread();
        let [_, socket_type, ..] = notification.arguments();
        if let Some(&left) = self.unclaimed.get(&thread)
            && left.socket_type == socket_type
            && self.responder.procfs.socket_inode(thread, left.number) == Some(left.inode)
        {
            if notification.finish(Ok(Ending::descriptor(left.number))) {
                self.unclaimed.remove(&thread);
            }
            return Ok(());
        }
        let opened = self.new_channel(thread, call);
        if matches!(opened, Err(Errno::ENFILE)) && !mem::replace(&mut self.warned_of_limit, true) {
            warn!("too many NETLINK_RDMA sockets are open, so more fail until some are closed");
        }
        let (channel, theirs, inode) = opened?;
        if !Memory::of(notification).is_within_reach()? {
            if !mem::replace(&mut self.warned_of_reach, true) {
                warn_of_reach(thread);
            }
            // What a kernel without RDMA says. libibverbs then reads sysfs, and assumes the worst.
            return Err(Errno::EPROTONOSUPPORT);
        }
        let file = NewFile {
            ours: theirs.as_fd(),
            number: None,
            closes_on_exec: call.closes_on_exec(),
        };
        let Placed { number, was_heard } =
            (self.placer).place(&self.responder.procfs, notification, file)?;
        debug!(inode, number, "socket opened");
        self.channels.insert(inode, channel);
        if !was_heard {
            let unclaimed = Unclaimed {
                socket_type,
                number,
                inode,
            };
            self.unclaimed.insert(thread, unclaimed);
        }
        Ok(())
    }

    /// A channel that is being watched, the guest's end of it, and that end's inode.
    fn new_channel(&self, thread: Pid, call: &Call) -> nix::Result<(Channel, OwnedFd, u64)> {
        let socket = self.responder.open(call)?;
        // If this fails, it is we who have run out, not the guest.
        let pair = (self.new_pair(socket.is_nonblocking())).map_err(|_| Errno::ENFILE)?;
        let channel = Channel::new(socket, pair.ours, thread);
        (self.epoll).add(&channel, EpollEvent::new(Channel::EVENTS, pair.inode))?;
        Ok((channel, pair.theirs, pair.inode))
    }

    fn new_pair(&self, non_blocking: bool) -> nix::Result<Pair> {
        let (limit, _) = getrlimit(Resource::RLIMIT_NOFILE)?;
        let pair = Pair::new(non_blocking, &self.bursts)?;
        // It has the lowest free number, so this says how full our table is.
        if u64::from(pair.theirs.as_raw_fd().cast_unsigned()) + SPARE_DESCRIPTORS > limit {
            return Err(Errno::EMFILE);
        }
        // Socket inodes are 32 bits wide, and a long-lived host wraps around.
        if self.channels.contains_key(&pair.inode) {
            return self.new_pair(non_blocking);
        }
        Ok(pair)
    }
}

fn rewatch(epoll: &Epoll, inode: u64, channel: &mut Channel) {
    if let Some(events) = channel.new_events()
        && let Err(errno) = epoll.modify(&*channel, &mut EpollEvent::new(events, inode))
    {
        debug!(inode, %errno, "cannot watch a socket");
    }
}

fn warn_of_reach(thread: Pid) {
    match thread.as_raw() {
        0 => warn!(
            "a guest gets no NETLINK_RDMA socket, and so hears no copy-on-fork: it is outside \
             pinfork's PID namespace. To serve it, start pinfork in the host's"
        ),
        thread => warn!(
            "thread {thread} gets no NETLINK_RDMA socket, and so hears no copy-on-fork: its memory \
             is out of reach, as when a process is not dumpable or changes user. To serve it, give \
             pinfork CAP_SYS_PTRACE"
        ),
    }
}

impl AsFd for Sockets {
    /// Readable when there is something for [`catch_up`](Self::catch_up).
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.0.as_fd()
    }
}
