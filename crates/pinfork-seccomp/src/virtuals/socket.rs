//! One virtual socket, and how a guest's epoll learns that it is readable.

use std::mem::offset_of;

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags};
use nix::sys::eventfd::{EfdFlags, EventFd};
use pinfork_provider::syscall;

use crate::call::{Call, Ending};
use crate::memory::Memory;
use crate::procfs::Procfs;
use crate::responder::Responder;
use crate::served::{Progress, Served};

#[derive(Debug)]
pub(super) struct VirtualSocket {
    pub(super) served: Served,
    /// What the guest's epoll watches in the socket's place. It too is always writable.
    stand_in: Option<EventFd>,
    stand_in_is_readable: bool,
}

impl VirtualSocket {
    pub(super) fn new(served: Served) -> Self {
        Self {
            served,
            stand_in: None,
            stand_in_is_readable: false,
        }
    }

    pub(super) fn run(
        &mut self,
        responder: &mut Responder,
        call: (&Call, &mut syscall::Call),
    ) -> Progress {
        let progress = self.served.run(responder, call, None);
        self.show_readiness(matches!(progress, Progress::Finished { raised } if raised != 0));
        progress
    }

    pub(super) fn deliver_events(&mut self) {
        if self.served.socket.hears_events() {
            self.served.socket.deliver_events();
            self.show_readiness(true);
        }
    }

    /// Whether a receive would end at once.
    pub(super) fn is_readable(&self) -> bool {
        self.served.socket.poll() & (libc::POLLIN | libc::POLLERR) != 0
    }

    /// `has_news` makes an edge even if it was readable before.
    fn show_readiness(&mut self, has_news: bool) {
        let Some(stand_in) = &self.stand_in else {
            return;
        };
        let is_readable = self.is_readable();
        let was_readable = std::mem::replace(&mut self.stand_in_is_readable, is_readable);
        if is_readable && (has_news || !was_readable) {
            let _ = stand_in.write(1);
        } else if was_readable && !is_readable {
            let _ = stand_in.read();
        }
    }

    /// Makes the call on the guest's own epoll, with the stand-in for the socket.
    pub(super) fn epoll_ctl(&mut self, procfs: &mut Procfs, call: &Call) -> nix::Result<Ending> {
        let epoll = Epoll(procfs.copy_file(call.thread(), call.int(0))?);
        let stand_in = match &self.stand_in {
            Some(stand_in) => stand_in,
            None => {
                let flags = EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK;
                // It is not the guest that has run out of descriptors.
                let made = EventFd::from_flags(flags).map_err(|_| Errno::ENOMEM)?;
                self.stand_in.insert(made)
            }
        };
        match call.int(1) {
            libc::EPOLL_CTL_ADD => epoll.add(stand_in, event(call)?),
            libc::EPOLL_CTL_MOD => epoll.modify(stand_in, &mut event(call)?),
            libc::EPOLL_CTL_DEL => epoll.delete(stand_in),
            _ => Err(Errno::EINVAL),
        }?;
        self.show_readiness(false);
        Ok(Ending::Return(0))
    }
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
