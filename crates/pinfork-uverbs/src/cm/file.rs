//! A guest's open `/dev/infiniband/rdma_cm`.

use std::collections::VecDeque;
use std::fmt;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use pinfork_provider::{Errno, GuestMemory};
use rustix::event::{EventfdFlags, epoll, eventfd};

use super::allowlist::Command;
use super::commands::Source;
use super::state::{Channel, Id, State};
use super::{CmHost, Shared};
use crate::Limit;
use crate::limits::Charge;
use crate::sys::errno;

/// The host's file, the bell and the poller.
const DESCRIPTORS: u64 = 3;

/// An open `rdma_cm`, which librdmacm calls an event channel. A clone is a `dup`, or the copy that
/// a forked child gets, and dropping the last one destroys the file's ids.
///
/// The node has only `write` and `poll`: `read` gets `EINVAL`, `ioctl` `ENOTTY` and `mmap` `ENODEV`.
///
/// [`as_fd`](AsFd::as_fd) is readable whenever [`poll`](Self::poll) has something to say. It also
/// wakes you for an event that the guest must not hear, so ask `poll` before you tell the guest.
#[derive(Clone)]
pub struct CmFile(Arc<Open>);

struct Open {
    shared: Arc<Shared>,
    /// Its key in [`State::files`].
    file: usize,
    opener: u64,
    host: Box<dyn CmHost>,
    /// An eventfd that is readable while events wait in the proxy.
    bell: OwnedFd,
    /// Changed only under the lock. To ring twice would wake an edge-triggered sleeper for ever.
    is_ringing: AtomicBool,
    /// An epoll of `host` and `bell`.
    poller: OwnedFd,
    /// Filled by `drop`, so that the ids count against the limits until `host` has been closed.
    closed_ids: Vec<Id>,
    _charge: Charge,
}

impl CmFile {
    pub(super) fn new(
        shared: Arc<Shared>,
        host: Box<dyn CmHost>,
        opener: u64,
    ) -> Result<Self, Errno> {
        let charge = shared.budget.charge(Limit::Files, DESCRIPTORS)?;
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map_err(errno)?;
        let poller = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(errno)?;
        for watched in [host.as_fd(), bell.as_fd()] {
            let no_data = epoll::EventData::new_u64(0);
            epoll::add(&poller, watched, no_data, epoll::EventFlags::IN).map_err(errno)?;
        }
        let file = shared.lock().files.insert(VecDeque::new());
        Ok(Self(Arc::new(Open {
            shared,
            file,
            opener,
            host,
            bell,
            is_ringing: AtomicBool::new(false),
            poller,
            closed_ids: Vec::new(),
            _charge: charge,
        })))
    }

    /// The guest's `write` of one command, which returns `len`.
    ///
    /// `caller` is the calling process's number, as in [`RdmaCm::open`](super::RdmaCm::open).
    /// `file_at` looks up one of its descriptors: give `ENOENT` if that is not open, and `EINVAL`
    /// if it is another kind of file.
    ///
    /// It never blocks. On `EAGAIN`, a guest that wants to block waits until
    /// [`as_fd`](AsFd::as_fd) is readable, and then makes the same call again.
    pub fn write(
        &self,
        memory: &impl GuestMemory,
        caller: u64,
        file_at: impl FnOnce(i32) -> Result<Self, Errno>,
        address: u64,
        len: u64,
    ) -> Result<u64, Errno> {
        let open = &*self.0;
        if caller != open.opener {
            return Err(Errno::EACCES);
        }
        let command = Command::read(memory, address, len)?;
        // Declared before the lock is taken, so that it is dropped after the lock is released.
        let other = match &command {
            Command::MigrateId(request) => Some(file_at(request.descriptor)?.0),
            _ => None,
        };
        // Another guest's file is as good as another kind of file.
        let other = other.filter(|other| Arc::ptr_eq(&other.shared, &open.shared));
        let source = other.as_ref().map(|other| Source {
            host: &*other.host,
            file: other.file,
        });

        let mut state = open.shared.lock();
        let result = open.channel(&mut state).run(command, source, memory);
        open.settle(&mut state);
        if let Some(other) = &other {
            other.settle(&mut state);
        }
        result.map(|()| len)
    }

    /// The events that the guest's `poll` finds at this moment.
    pub fn poll(&self) -> i16 {
        if self.0.settle(&mut self.0.shared.lock()) {
            libc::POLLIN | libc::POLLRDNORM
        } else {
            0
        }
    }
}

impl Open {
    fn channel<'a>(&'a self, state: &'a mut State) -> Channel<'a> {
        Channel {
            shared: &self.shared,
            state,
            host: &*self.host,
            file: self.file,
        }
    }

    /// Has the guest's next event ready if there is one, sets the bell to match, and says if so.
    ///
    /// It follows every command, since Linux wakes nobody for the events that move with an id.
    fn settle(&self, state: &mut State) -> bool {
        self.channel(state).look_ahead();
        let has_event = !state.files[self.file].is_empty();
        // Neither can fail, since the count is only ever 0 or 1.
        match (
            self.is_ringing.swap(has_event, Ordering::Relaxed),
            has_event,
        ) {
            (false, true) => _ = rustix::io::write(&self.bell, &1_u64.to_ne_bytes()),
            (true, false) => _ = rustix::io::read(&self.bell, &mut [0; size_of::<u64>()]),
            _ => {}
        }
        has_event
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        let State { files, ids, groups } = &mut *self.shared.lock();
        files.remove(self.file);
        groups.retain(|_, group| ids[group.id].file != self.file);
        let own = ids.iter().filter(|(_, id)| id.file == self.file);
        let keys: Vec<usize> = own.map(|(key, _)| key).collect();
        self.closed_ids
            .extend(keys.into_iter().map(|key| ids.remove(key)));
    }
}

impl AsFd for CmFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.poller.as_fd()
    }
}

impl fmt::Debug for CmFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CmFile")
            .field("host", &self.0.host.as_fd())
            .field("opener", &self.0.opener)
            .finish_non_exhaustive()
    }
}
