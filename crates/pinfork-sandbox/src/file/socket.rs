//! A `NETLINK_RDMA` socket that threads can share and sleep on.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use pinfork_mm::Identity;
use pinfork_provider::syscall::{Call, Outcome};
use pinfork_provider::{Errno, Sender, Socket};

use super::Progress;
use super::readiness::Readiness;
use crate::responder::Responder;
use crate::{Guest, Kernel};

#[derive(Debug)]
pub(super) struct SocketFile {
    /// It is locked before the responder's devices.
    socket: Mutex<Socket>,
    responder: Arc<Responder>,
    /// Made when somebody first wants to sleep, so that a query costs the host no descriptor.
    readiness: OnceLock<Arc<Readiness>>,
}

impl SocketFile {
    pub(super) fn open(responder: &Arc<Responder>, call: &Call) -> Result<Self, Errno> {
        Ok(Self {
            socket: Mutex::new(responder.provider.open(call)?),
            responder: Arc::clone(responder),
            readiness: OnceLock::new(),
        })
    }

    pub(super) fn call<K: Kernel>(&self, guest: &Guest<K>, call: &mut Call, pid: u32) -> Progress {
        let sandbox = guest.sandbox();
        let mut socket = self.lock_and_update();
        let outcome = if sandbox.owns(&self.responder) {
            let sender = Sender::new(pid, sandbox.identity());
            socket.call_with(call, sender, guest, |request| sandbox.prepare_for(request))
        } else {
            // The socket came from another sandbox, whose evidence is not about this guest.
            let stranger = Identity::unique();
            let refresh = |request: &[u8]| self.responder.refresh_for(request);
            socket.call_with(call, Sender::new(pid, &stranger), guest, refresh)
        };
        self.show_readiness(&socket);
        match outcome {
            Outcome::Done { result, .. } => Progress::Done(result),
            Outcome::Wait { timeout, .. } => Progress::Blocked { timeout },
        }
    }

    pub(super) fn poll(&self) -> i16 {
        let socket = self.lock_and_update();
        self.show_readiness(&socket);
        socket.poll()
    }

    pub(super) fn readiness(&self) -> io::Result<BorrowedFd<'_>> {
        if let Some(readiness) = self.readiness.get() {
            return Ok(readiness.as_fd());
        }
        let mut socket = self.lock();
        let made = Arc::new(Readiness::new(self.responder.host_events())?);
        // Another thread may have been first to the lock.
        let readiness = self.readiness.get_or_init(|| made);
        let waker = Arc::clone(readiness).into();
        socket.set_waker(waker).map_err(Errno::from)?;
        self.show_readiness(&socket);
        Ok(readiness.as_fd())
    }

    /// Locks the socket. If the host's events are for it, or wake those who sleep on it, they are
    /// passed on.
    fn lock_and_update(&self) -> MutexGuard<'_, Socket> {
        let socket = self.lock();
        if socket.hears_events() || self.readiness.get().is_some() {
            self.responder.forward_events();
        }
        socket
    }

    /// Only an embedder's own code can panic under this lock, and that leaves the socket whole.
    fn lock(&self) -> MutexGuard<'_, Socket> {
        self.socket.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn show_readiness(&self, socket: &Socket) {
        let Some(readiness) = self.readiness.get() else {
            return;
        };
        let is_ready = || socket.poll() & (libc::POLLIN | libc::POLLERR) != 0;
        if !is_ready() {
            readiness.lower();
        }
        // An event that came just before it was lowered must raise it again.
        if is_ready() {
            readiness.raise();
        }
    }
}
