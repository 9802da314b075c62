//! What the proxy knows of one guest's ids, groups and events.

use std::collections::VecDeque;
use std::net::SocketAddr;

use pinfork_provider::Errno;
use slab::Slab;

use super::host::HostId;
use super::{CmHost, Shared, abi};
use crate::limits::Charge;

/// The guest's number for an id or a group is its key here.
#[derive(Default)]
pub(super) struct State {
    /// For each open file, the events that were let through and that the guest has yet to read.
    pub(super) files: Slab<VecDeque<Waiting>>,
    pub(super) ids: Slab<Id>,
    pub(super) groups: Slab<Group>,
}

/// One `rdma_cm_id`.
pub(super) struct Id {
    pub(super) file: usize,
    /// `None` once it was found where the guest may not be, and so destroyed on the host.
    pub(super) on_host: Option<HostId>,
    /// What the guest wants echoed in its events. As on Linux, it gets none while this is 0.
    pub(super) uid: u64,
    /// False for a request that the guest has not read yet.
    pub(super) is_known_to_guest: bool,
    /// The address that it asked for, in which the port may be 0.
    pub(super) bound: Option<SocketAddr>,
    /// Linux never moves an id off its device, so this is found out only once.
    pub(super) is_on_visible_device: bool,
    /// Only a listener has one.
    pub(super) backlog: Option<Charge>,
    /// Resolutions that were started, and whose event the guest has not read.
    pub(super) unread_resolutions: u8,
    pub(super) events_read: u32,
    _charge: Charge,
}

impl Id {
    pub(super) fn new(file: usize, on_host: HostId, uid: u64, charge: Charge) -> Self {
        Self {
            file,
            on_host: Some(on_host),
            uid,
            is_known_to_guest: true,
            bound: None,
            is_on_visible_device: false,
            backlog: None,
            unread_resolutions: 0,
            events_read: 0,
            _charge: charge,
        }
    }
}

/// An id's membership of a multicast group.
pub(super) struct Group {
    pub(super) id: usize,
    pub(super) on_host: HostId,
    pub(super) uid: u64,
    pub(super) events_read: u32,
    pub(super) _charge: Charge,
}

/// An event as the guest will read it.
pub(super) struct Waiting {
    pub(super) event: abi::Event,
    /// The id that it counts on. For a request that is the listener.
    pub(super) id: usize,
    pub(super) subject: Subject,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Subject {
    /// The id itself.
    Id,
    /// This group of the id's.
    Group(usize),
    /// This new id, which a peer's request to the listener made.
    Request(usize),
}

/// The guest's number for the id or the group at `key`.
pub(super) fn number_of(key: usize) -> u32 {
    u32::try_from(key).unwrap_or(u32::MAX)
}

/// What the host is to echo for the id or the group at `key`. It is never 0, which means none.
pub(super) fn host_uid_of(key: usize) -> u64 {
    key as u64 + 1
}

/// The inverse of [`host_uid_of`].
pub(super) fn key_of(host_uid: u64) -> Option<usize> {
    host_uid.checked_sub(1)?.try_into().ok()
}

/// One open file, with the guest's state locked.
pub(super) struct Channel<'a> {
    pub(super) shared: &'a Shared,
    pub(super) state: &'a mut State,
    pub(super) host: &'a dyn CmHost,
    pub(super) file: usize,
}

impl Channel<'_> {
    /// The key of the guest's id `number`, which must belong to this file.
    pub(super) fn find(&self, number: u32) -> Result<usize, Errno> {
        self.find_in(self.file, number)
    }

    #[doc(alias = "_ucma_find_context")]
    pub(super) fn find_in(&self, file: usize, number: u32) -> Result<usize, Errno> {
        let key = number as usize;
        match self.state.ids.get(key) {
            Some(id) if id.is_known_to_guest && id.file == file => Ok(key),
            Some(id) if id.is_known_to_guest => Err(Errno::EINVAL),
            _ => Err(Errno::ENOENT),
        }
    }

    pub(super) fn on_host(&self, key: usize) -> Result<HostId, Errno> {
        self.state.ids[key].on_host.ok_or(Errno::ENODEV)
    }

    pub(super) fn waiting(&mut self) -> &mut VecDeque<Waiting> {
        &mut self.state.files[self.file]
    }

    /// Destroys an id with its groups, its unread events and the requests among those.
    pub(super) fn destroy(&mut self, key: usize) -> Result<Id, Errno> {
        if let Some(on_host) = self.state.ids[key].on_host {
            self.host.destroy(on_host)?;
        }
        self.state.groups.retain(|_, group| group.id != key);
        let id = self.state.ids.remove(key);
        for unread in take_events(self.waiting(), key) {
            if let Subject::Request(request) = unread.subject {
                self.destroy(request)?;
            }
        }
        Ok(id)
    }
}

/// Takes the events of the id at `key` out of `waiting`, in their order.
pub(super) fn take_events(waiting: &mut VecDeque<Waiting>, key: usize) -> VecDeque<Waiting> {
    let (taken, left) = waiting.drain(..).partition(|event| event.id == key);
    *waiting = left;
    taken
}
