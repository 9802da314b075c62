//! The provider, and what else all sockets need in order to answer.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::task::{Wake, Waker};

use nix::sys::eventfd::{EfdFlags, EventFd};
use pinfork_mm::Identity;
use pinfork_provider::syscall::Call;
use pinfork_provider::{Provider, Sender, Socket};

use crate::Error;
use crate::notification::errno;
use crate::procfs::Procfs;

pub(crate) type RequestHook = Box<dyn FnMut(&Provider, &[u8])>;

pub(crate) struct Responder {
    pub(crate) provider: Provider,
    pub(crate) procfs: Procfs,
    /// The request in hand. There is room for the longest, and one more byte.
    pub(crate) request: Vec<u8>,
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
            request: vec![0; Socket::MAX_REQUEST + 1],
            request_hook: Box::new(|_, _| {}),
            events: Arc::new(PendingEvents(events)),
        })
    }

    pub(crate) fn open(&self, call: &Call) -> nix::Result<Socket> {
        let mut socket = self.provider.open(call).map_err(errno)?;
        let waker = Waker::from(self.events.clone());
        socket.set_waker(waker).map_err(errno)?;
        Ok(socket)
    }

    /// Shows the request in hand, which has `len` bytes, to the embedder's hook, and returns it.
    pub(crate) fn prepare_for_request(&mut self, len: usize) -> &[u8] {
        let request = &self.request[..len];
        (self.request_hook)(&self.provider, request);
        request
    }
}

/// The host kernel forks these guests, so only evidence about the host gives them a 1.
pub(crate) fn sender(pid: u32) -> Sender<'static> {
    Sender::new(pid, &Identity::HOST)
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
