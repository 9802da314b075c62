//! A host descriptor that is readable while a socket in this process is.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Wake;

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::eventfd::{EfdFlags, EventFd};

/// Readable while it is raised, and while the host's monitor events wait to be passed on. So
/// whoever sleeps on a socket wakes for those, and no thread has to watch them.
#[derive(Debug)]
pub(super) struct Readiness {
    either: Epoll,
    flag: EventFd,
    /// Whether [`raise`](Self::raise) has raised the flag. A wake may have too.
    is_raised: AtomicBool,
}

impl Readiness {
    pub(super) fn new(host_events: Option<BorrowedFd<'_>>) -> io::Result<Self> {
        let either = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let flag = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        for descriptor in host_events.into_iter().chain([flag.as_fd()]) {
            either.add(descriptor, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
        }
        Ok(Self {
            either,
            flag,
            is_raised: AtomicBool::new(false),
        })
    }

    /// Raising it again makes no new edge, or one who polls at each edge would never rest.
    pub(super) fn raise(&self) {
        if !self.is_raised.swap(true, Ordering::Relaxed) {
            // It fails only when the count is full, and then it is readable.
            let _ = self.flag.write(1);
        }
    }

    pub(super) fn lower(&self) {
        self.is_raised.store(false, Ordering::Relaxed);
        // It fails only when it is low already.
        let _ = self.flag.read();
    }
}

/// Another thread has passed a monitor event to the socket.
impl Wake for Readiness {
    fn wake(self: Arc<Self>) {
        let _ = self.flag.write(1);
    }
}

impl AsFd for Readiness {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.either.0.as_fd()
    }
}
