//! One virtual socket, and how a guest's epoll learns that it is readable.

use std::mem::offset_of;
use std::os::fd::{AsFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags};
use nix::sys::eventfd::{EfdFlags, EventFd};
use pinfork_provider::{Socket, syscall};

use crate::call::{Call, Ending};
use crate::memory::{Accesses, Memory};
use crate::procfs::Procfs;
use crate::responder::Responder;
use crate::served::{Progress, Served};

#[derive(Debug)]
pub(super) struct VirtualSocket {
    pub(super) served: Served,
    stand_in: Option<StandIn>,
}

/// What the guest's epoll watches in the socket's place. It too is always writable.
#[derive(Debug)]
struct StandIn {
    file: EventFd,
    is_readable: bool,
}

impl VirtualSocket {
    pub(super) fn new(served: Served) -> Self {
        Self {
            served,
            stand_in: None,
        }
    }

    pub(super) fn run(
        &mut self,
        responder: &mut Responder,
        call: (&Call, &mut syscall::Call),
    ) -> Progress {
        self.served.run(responder, call, None, |socket, raised| {
            if let Some(stand_in) = &mut self.stand_in {
                stand_in.show(socket, raised != 0);
            }
        })
    }

    pub(super) fn deliver_events(&mut self) {
        let socket = &mut self.served.socket;
        if socket.hears_events() {
            socket.deliver_events();
            if let Some(stand_in) = &mut self.stand_in {
                stand_in.show(socket, true);
            }
        }
    }

    pub(super) fn is_readable(&self) -> bool {
        is_readable(&self.served.socket)
    }

    /// Finishes an `epoll_ctl` on a number whose copy of the stand-in, once it has one, is `watched`.
    /// Each number needs its own, since an epoll takes a descriptor only once.
    pub(super) fn epoll_ctl(
        &mut self,
        procfs: &mut Procfs,
        call: &Call,
        watched: &mut Option<OwnedFd>,
    ) {
        if !self.served.answers.repeat_unheard(call) {
            let result = self
                .change_epoll(procfs, call, watched)
                .map(|()| Ending::Return(0));
            self.served.answers.give(call, Accesses::default(), result);
        }
    }

    /// Makes the call on the guest's own epoll, with the stand-in for the socket.
    fn change_epoll(
        &mut self,
        procfs: &mut Procfs,
        call: &Call,
        watched: &mut Option<OwnedFd>,
    ) -> nix::Result<()> {
        let epoll = Epoll(procfs.copy_file(call.thread(), call.int(0))?);
        let file = match watched {
            Some(file) => file,
            // It is not the guest that has run out of descriptors.
            None => watched.insert(self.copy_stand_in().ok_or(Errno::ENOMEM)?),
        };
        match call.int(1) {
            libc::EPOLL_CTL_ADD => epoll.add(file, event(call)?),
            libc::EPOLL_CTL_MOD => epoll.modify(file, &mut event(call)?),
            libc::EPOLL_CTL_DEL => epoll.delete(file),
            _ => Err(Errno::EINVAL),
        }
    }

    fn copy_stand_in(&mut self) -> Option<OwnedFd> {
        let stand_in = match &mut self.stand_in {
            Some(stand_in) => stand_in,
            None => self.stand_in.insert(StandIn::new().ok()?),
        };
        stand_in.show(&self.served.socket, false);
        stand_in.file.as_fd().try_clone_to_owned().ok()
    }
}

impl StandIn {
    fn new() -> nix::Result<Self> {
        let flags = EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK;
        Ok(Self {
            file: EventFd::from_flags(flags)?,
            is_readable: false,
        })
    }

    /// `has_news` makes an edge even if `socket` was readable before.
    fn show(&mut self, socket: &Socket, has_news: bool) {
        let was_readable = std::mem::replace(&mut self.is_readable, is_readable(socket));
        if self.is_readable && (has_news || !was_readable) {
            let _ = self.file.write(1);
        } else if was_readable && !self.is_readable {
            let _ = self.file.read();
        }
    }
}

/// Whether a receive would end at once.
fn is_readable(socket: &Socket) -> bool {
    socket.poll() & (libc::POLLIN | libc::POLLERR) != 0
}

fn event(call: &Call) -> nix::Result<EpollEvent> {
    let (memory, address) = (Memory::of(call), call.arguments()[3]);
    let data_at = address.wrapping_add(offset_of!(libc::epoll_event, u64) as u64);
    let events = EpollFlags::from_bits_retain(i32::from_ne_bytes(memory.array(address)?));
    Ok(EpollEvent::new(
        events,
        u64::from_ne_bytes(memory.array(data_at)?),
    ))
}
