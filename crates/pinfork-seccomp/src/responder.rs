//! The provider, and what else all sockets need in order to answer.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::task::{Wake, Waker};

use nix::sys::eventfd::{EfdFlags, EventFd};
use pinfork_provider::{Provider, Socket, syscall};

use crate::Error;
use crate::call::errno;
use crate::procfs::Procfs;

pub(crate) type RequestHook = Box<dyn FnMut(&Provider, &[u8])>;

pub(crate) struct Responder {
    pub(crate) provider: Provider,
    pub(crate) procfs: Procfs,
    pub(crate) request_hook: RequestHook,
    pub(crate) events: Arc<PendingEvents>,
}

impl Responder {
    pub(crate) fn new(provider: Provider) -> Result<Self, Error> {
        let procfs = Procfs::open()?;
        let events = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)
            .map_err(Error::doing("open an eventfd"))?;
        Ok(Self {
            provider,
            procfs,
            request_hook: Box::new(|_, _| {}),
            events: Arc::new(PendingEvents(events)),
        })
    }

    pub(crate) fn open(&self, call: &syscall::Call) -> nix::Result<Socket> {
        let mut socket = self.provider.open(call).map_err(errno)?;
        (socket.set_waker(Waker::from(self.events.clone())))
            .map_err(|error| errno(error.into()))?;
        Ok(socket)
    }

    pub(crate) fn before_request(&mut self, request: &[u8]) {
        (self.request_hook)(&self.provider, request);
    }
}

/// Readable when monitor events have come for some socket. Any thread may bring them.
#[derive(Debug)]
pub(crate) struct PendingEvents(EventFd);

impl PendingEvents {
    pub(crate) fn clear(&self) {
        let _ = self.0.read();
    }
}

impl Wake for PendingEvents {
    fn wake(self: Arc<Self>) {
        let _ = self.0.write(1);
    }
}

impl AsFd for PendingEvents {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
