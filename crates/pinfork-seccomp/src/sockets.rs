//! The guests' open sockets, of both kinds, and which kind a call is for.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use pinfork_provider::{Provider, syscall};
use tracing::warn;

use crate::call::{Call, Ending};
use crate::paired::PairedSockets;
use crate::responder::Responder;
use crate::served::Served;
use crate::virtuals::VirtualSockets;
use crate::{Error, memory};

/// Keys in `epoll`. Those of paired sockets are their inodes, which are 32 bits wide.
const MONITOR_EVENTS: u64 = 1 << 32;
const FIRST_WATCH: u64 = MONITOR_EVENTS + 1;

type WatchHook = Box<dyn FnMut(&Provider)>;

pub(crate) struct Sockets {
    pub(crate) responder: Responder,
    pub(crate) steps_aside: bool,
    paired: PairedSockets,
    virtuals: VirtualSockets,
    epoll: Rc<Epoll>,
    events: Vec<EpollEvent>,
    watches: Vec<(OwnedFd, WatchHook)>,
    /// A guest can cause either warning at will, so each is given once.
    warned_of_reach: bool,
    warned_of_limit: bool,
}

impl Sockets {
    pub(crate) fn new(provider: Provider) -> Result<Self, Error> {
        let responder = Responder::new(provider)?;
        let readable = EpollEvent::new(EpollFlags::EPOLLIN, MONITOR_EVENTS);
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)
            .and_then(|epoll| {
                epoll
                    .add(&responder.events, readable)
                    .map(|()| Rc::new(epoll))
            })
            .map_err(Error::doing("open epoll"))?;
        Ok(Self {
            responder,
            steps_aside: false,
            paired: PairedSockets::new(epoll.clone()),
            virtuals: VirtualSockets::default(),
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
        for event in &self.events[..count] {
            let responder = &mut self.responder;
            match event.data() {
                ..MONITOR_EVENTS => self.paired.catch_up(responder, event),
                MONITOR_EVENTS => {
                    responder.events.clear();
                    self.paired.deliver_events(responder);
                    self.virtuals.deliver_events(responder);
                }
                key => {
                    let mut watches = (FIRST_WATCH..).zip(&mut self.watches);
                    if let Some((_, (_, hook))) = watches.find(|(watch, _)| *watch == key) {
                        hook(&responder.provider);
                    }
                }
            }
        }
    }

    /// How soon [`check_waiting_calls`](Self::check_waiting_calls) has work.
    pub(crate) fn time_to_check(&self) -> Option<Duration> {
        self.virtuals.time_to_check()
    }

    pub(crate) fn check_waiting_calls(&mut self) {
        self.virtuals.check_waiting_calls(&mut self.responder);
    }

    pub(crate) fn serve(&mut self, call: Call) {
        if call.number() == libc::SYS_bind {
            self.virtuals.before_bind(&self.responder.procfs);
        }
        let opening = call.decode().filter(|call| call.descriptor().is_none());
        if !call.is_native() || (opening.is_some() && self.steps_aside) {
            call.finish(Ok(Ending::Continue));
        } else if let Some(opening) = opening {
            if let Err(errno) = self.open(&call, &opening) {
                call.finish(Err(errno));
            }
        } else if VirtualSockets::is_for_one(&call) {
            self.virtuals.serve(&mut self.responder, call);
        } else {
            self.paired.serve(&mut self.responder, &call);
        }
    }

    /// Finishes the call, unless it fails.
    fn open(&mut self, call: &Call, opening: &syscall::Call) -> nix::Result<()> {
        let served = self.new_socket(opening)?;
        if !memory::is_within_reach(call)? {
            if !std::mem::replace(&mut self.warned_of_reach, true) {
                warn_of_reach(call);
            }
            // What a kernel without RDMA says. libibverbs then reads sysfs, and assumes the worst.
            return Err(Errno::EPROTONOSUPPORT);
        }
        if self.paired.open(&mut self.responder, call, served)? {
            return Ok(());
        }
        if call.window().is_none() {
            return Err(Errno::EPROTONOSUPPORT);
        }
        let served = self.new_socket(opening)?;
        (self.virtuals).open(&mut self.responder, call, served, opening.closes_on_exec());
        Ok(())
    }

    fn new_socket(&mut self, opening: &syscall::Call) -> nix::Result<Served> {
        let opened = match self.responder.open(opening) {
            Err(Errno::ENFILE) => {
                self.virtuals.close_abandoned(&self.responder.procfs);
                self.responder.open(opening)
            }
            opened => opened,
        };
        if matches!(opened, Err(Errno::ENFILE))
            && !std::mem::replace(&mut self.warned_of_limit, true)
        {
            warn!("too many NETLINK_RDMA sockets are open, so more fail until some are closed");
        }
        opened.map(Served::new)
    }
}

fn warn_of_reach(call: &Call) {
    match call.thread().as_raw() {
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
