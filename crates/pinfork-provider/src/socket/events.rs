//! A socket's part in monitor events, after `netlink_broadcast`.

use alloc::sync::Arc;
use core::mem;
use core::task::Waker;

use super::Socket;
use super::address::group_mask;
use super::options::MAX_BUFFER;
use super::queue::{MIN_CHARGE, charge_for};
use crate::ProviderError;
use crate::listeners::{MAX_EVENTS, Mailbox};

const RDMA_NL_GROUP_NOTIFY: u32 = 4;

const _: () = assert!(MAX_EVENTS * MIN_CHARGE > MAX_BUFFER as usize);

impl Socket {
    /// Sets whom to wake when a monitor event comes for this socket, which is the only way for
    /// [`poll`](Self::poll) to change between calls on it.
    ///
    /// The thread that changes the inventory wakes it, with no lock held. That may be within
    /// [`call_with`](Self::call_with) on this very socket.
    pub fn set_waker(&mut self, waker: Waker) -> Result<(), ProviderError> {
        let _old = self.waker.replace(Arc::new(waker));
        if self.hears_events {
            let waker = self.waker.clone();
            (self.provider).with_listeners(|listeners| listeners.join(self.port, waker))?;
        }
        Ok(())
    }

    /// Whether it has joined the monitor group. As in Linux, it must also have a port.
    pub fn hears_events(&self) -> bool {
        self.hears_events
    }

    /// Queues the monitor events that have come. Every call on the socket does that first, so
    /// this is needed only before [`queued`](Self::queued).
    #[inline]
    pub fn deliver_events(&mut self) {
        if self.hears_events {
            self.empty_mailbox();
        }
    }

    #[cold]
    fn empty_mailbox(&mut self) {
        let Mailbox { events, lost } = self.with_mailbox(mem::take).unwrap_or_default();
        for event in events {
            self.queue.tail().extend_from_slice(&event);
            let (len, charge) = (event.len(), charge_for(event.len()));
            // An event that does not fit is lost, and the queue has noted that.
            let _ = self.queue.offer_from(RDMA_NL_GROUP_NOTIFY, len, charge);
        }
        if lost > 0 {
            self.queue.overrun(lost);
        }
    }

    /// Whether events wait, and whether delivering them would raise an error.
    pub(super) fn foresee_events(&self) -> (bool, bool) {
        if !self.hears_events {
            return (false, false);
        }
        let foresee = |Mailbox { events, .. }: &mut Mailbox| {
            let charges = events.iter().map(|event| charge_for(event.len()));
            (!events.is_empty(), self.queue.would_raise_error(charges))
        };
        self.with_mailbox(foresee).unwrap_or_default()
    }

    /// Tells the provider if the socket has begun or ceased to hear events.
    pub(super) fn update_membership(&mut self) -> Result<(), ProviderError> {
        let groups = self.options.groups.unwrap_or(0);
        let hears = self.bound && groups & group_mask(RDMA_NL_GROUP_NOTIFY) != 0;
        if hears != self.hears_events {
            self.provider.with_listeners(|listeners| match hears {
                true => listeners.join(self.port, self.waker.clone()),
                false => listeners.leave(self.port),
            })?;
            self.hears_events = hears;
        }
        Ok(())
    }

    /// A forked child that cannot take the provider's lock gets no more events.
    fn with_mailbox<T>(&self, work: impl FnOnce(&mut Mailbox) -> T) -> Option<T> {
        let provider = &self.provider;
        (provider.with_listeners(|listeners| listeners.mailbox(self.port).map(work))).ok()?
    }
}
