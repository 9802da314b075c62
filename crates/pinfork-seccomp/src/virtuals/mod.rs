//! Sockets that the guest knows by a virtual number, which no descriptor can have.
//!
//! Nothing is put into the guest's table, so this works with any limit and any number of threads.
//! In return every call is trapped and served whole, and the kernel knows nothing of the socket: not
//! in `poll`, nor when the process forks, executes or ends. The numbers are therefore shared by all
//! guests, and each belongs to the process that asked for it.

mod socket;
mod waiting;

use std::cell::RefCell;
use std::collections::HashMap;
use std::os::fd::{OwnedFd, RawFd};
use std::rc::Rc;
use std::time::Duration;

use nix::errno::Errno;
use nix::unistd::Pid;
use tracing::debug;

use self::socket::VirtualSocket;
use self::waiting::WaitingCalls;
use crate::call::{Call, Ending};
use crate::procfs::Procfs;
use crate::responder::Responder;
use crate::served::Served;
use crate::trap::FIRST_VIRTUAL;

/// The provider limits sockets, but `dup` makes more numbers for one.
const MAX_NUMBERS: usize = 1 << 16;

/// So many owners can be looked up in about the time of one query.
const FEW: usize = 64;

#[derive(Debug, Default)]
pub(crate) struct VirtualSockets {
    descriptors: HashMap<RawFd, Descriptor>,
    /// How many numbers have been given out. None is used again before all others have been.
    issued: u64,
    /// How many descriptors were left after the last look for abandoned ones.
    known_in_use: usize,
    waiting: WaitingCalls,
}

#[derive(Debug)]
struct Descriptor {
    socket: Rc<RefCell<VirtualSocket>>,
    /// The process whose `close`, or whose end, frees it.
    owner: Pid,
    close_on_exec: bool,
    /// What the guest's epolls watch for this number.
    watched: Option<OwnedFd>,
}

impl VirtualSockets {
    pub(crate) fn is_for_one(call: &Call) -> bool {
        number_in(call) >= FIRST_VIRTUAL.cast_signed()
    }

    /// Finishes a `socket` call.
    pub(crate) fn open(
        &mut self,
        responder: &mut Responder,
        call: &Call,
        served: Served,
        close_on_exec: bool,
    ) {
        let socket = Rc::new(RefCell::new(VirtualSocket::new(served)));
        self.add(&mut responder.procfs, call, socket, close_on_exec);
    }

    /// Finishes the call with a new number for `socket`.
    fn add(
        &mut self,
        procfs: &mut Procfs,
        call: &Call,
        socket: Rc<RefCell<VirtualSocket>>,
        close_on_exec: bool,
    ) {
        if self.descriptors.len() > (2 * self.known_in_use).min(MAX_NUMBERS - 1) {
            self.close_abandoned(procfs);
        }
        if self.descriptors.len() == MAX_NUMBERS {
            call.finish(Err(Errno::EMFILE));
            return;
        }
        let number = self.next_number();
        let descriptor = Descriptor {
            socket,
            owner: procfs.process(call.thread()).id,
            close_on_exec,
            watched: None,
        };
        if call.finish(Ok(Ending::descriptor(number))) {
            debug!(number, "socket opened");
            self.descriptors.insert(number, descriptor);
        }
    }

    fn next_number(&mut self) -> RawFd {
        loop {
            #[expect(clippy::cast_possible_truncation)] // It is meant to wrap around.
            let number = (FIRST_VIRTUAL + self.issued as u32 % FIRST_VIRTUAL).cast_signed();
            self.issued += 1;
            if !self.descriptors.contains_key(&number) {
                return number;
            }
        }
    }

    /// Frees the ports of processes that have ended, as long as that is quick.
    pub(crate) fn before_bind(&mut self, procfs: &Procfs) {
        if self.descriptors.len() <= FEW {
            self.close_abandoned(procfs);
        }
    }

    /// Frees what belonged to processes that have ended.
    pub(crate) fn close_abandoned(&mut self, procfs: &Procfs) {
        let mut alive = HashMap::new();
        self.descriptors.retain(|_, Descriptor { owner, .. }| {
            *alive.entry(*owner).or_insert_with(|| procfs.exists(*owner))
        });
        self.known_in_use = self.descriptors.len();
    }

    pub(crate) fn serve(&mut self, responder: &mut Responder, call: Call) {
        let number = number_in(&call);
        if call.number() == libc::SYS_close {
            call.finish(self.close(&mut responder.procfs, &call));
            return;
        }
        let Some(descriptor) = self.descriptors.get_mut(&number) else {
            // The kernel says EBADF, unless an embedder's filter has trapped some other call.
            call.finish(Ok(Ending::Continue));
            return;
        };
        let socket = descriptor.socket.clone();
        if let Some(close_on_exec) = call.duplicates() {
            self.add(&mut responder.procfs, &call, socket, close_on_exec);
        } else if call.number() == libc::SYS_epoll_ctl {
            (socket.borrow_mut()).epoll_ctl(&mut responder.procfs, &call, &mut descriptor.watched);
        } else if let Some(decoded) = call.decode() {
            self.waiting.run(responder, call, decoded, socket);
        } else {
            call.finish(descriptor.control(&call));
        }
    }

    fn close(&mut self, procfs: &mut Procfs, call: &Call) -> nix::Result<Ending> {
        let number = call.int(0);
        match self.descriptors.get(&number) {
            Some(descriptor) if descriptor.owner == procfs.process(call.thread()).id => {
                debug!(number, "socket closed");
                self.descriptors.remove(&number);
            }
            // A forked child closes what it takes for its own copy.
            Some(_) => {}
            // A signal can make a thread repeat a `close` that we have served.
            None if u64::from(number.cast_unsigned() - FIRST_VIRTUAL) < self.issued => {}
            None => return Ok(Ending::Continue),
        }
        Ok(Ending::Return(0))
    }

    pub(crate) fn deliver_events(&mut self, responder: &mut Responder) {
        for Descriptor { socket, .. } in self.descriptors.values() {
            socket.borrow_mut().deliver_events();
        }
        self.waiting.resume(responder);
    }

    pub(crate) fn time_to_check(&self) -> Option<Duration> {
        self.waiting.time_to_check()
    }

    pub(crate) fn check_waiting_calls(&mut self, responder: &mut Responder) {
        self.waiting.check(responder);
    }
}

impl Descriptor {
    /// The `fcntl` and `ioctl` calls that are about the descriptor, and not its socket.
    fn control(&mut self, call: &Call) -> nix::Result<Ending> {
        const FIONCLEX: i32 = 0x5450;
        const FIOCLEX: i32 = 0x5451;
        self.close_on_exec = match (call.number(), call.int(1)) {
            (libc::SYS_fcntl, libc::F_GETFD) => {
                return Ok(Ending::Return(self.close_on_exec.into()));
            }
            (libc::SYS_fcntl, libc::F_SETFD) => call.int(2) & libc::FD_CLOEXEC != 0,
            (libc::SYS_ioctl, FIOCLEX) => true,
            (libc::SYS_ioctl, FIONCLEX) => false,
            (libc::SYS_ioctl, _) => return Err(Errno::ENOTTY),
            _ => return Err(Errno::EINVAL),
        };
        Ok(Ending::Return(0))
    }
}

fn number_in(call: &Call) -> RawFd {
    match call.number() {
        libc::SYS_epoll_ctl => call.int(2),
        _ => call.int(0),
    }
}
