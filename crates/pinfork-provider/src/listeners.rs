//! Monitor events on their way to the sockets that have joined the group.
//!
//! A socket belongs to the embedder, so an event waits here until the next call on it. Nothing
//! else changes a socket, so the event then fares as it would have when it was sent.

use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::task::Waker;

use crate::Event;

/// No receive buffer holds more events than this.
pub(crate) const MAX_EVENTS: usize = 512;

/// The events that one socket has yet to take.
#[derive(Clone, Debug, Default)]
pub(crate) struct Mailbox {
    pub(crate) events: Vec<Arc<[u8]>>,
    /// How many came after those, and were not kept.
    pub(crate) lost: u32,
}

#[derive(Debug, Default)]
struct Listener {
    mailbox: Mailbox,
    /// Shared with the socket, so that none of the embedder's code runs under the lock.
    waker: Option<Arc<Waker>>,
}

/// By port.
#[derive(Debug, Default)]
pub(crate) struct Listeners(BTreeMap<u32, Listener>);

impl Listeners {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Adds a listener, or replaces its waker.
    pub(crate) fn join(&mut self, port: u32, waker: Option<Arc<Waker>>) {
        self.0.entry(port).or_default().waker = waker;
    }

    pub(crate) fn leave(&mut self, port: u32) {
        self.0.remove(&port);
    }

    pub(crate) fn mailbox(&mut self, port: u32) -> Option<&mut Mailbox> {
        Some(&mut self.0.get_mut(&port)?.mailbox)
    }

    /// Gives every listener these events, and returns whom to wake.
    pub(crate) fn post(&mut self, events: &[Event]) -> Vec<Arc<Waker>> {
        if events.is_empty() {
            return Vec::new();
        }
        let shared = events.iter().take(MAX_EVENTS);
        let shared: Vec<_> = shared.map(|event| Arc::from(event.datagram())).collect();
        let post = |Listener { mailbox, waker }: &mut Listener| {
            let kept = shared.len().min(MAX_EVENTS - mailbox.events.len());
            mailbox.events.extend_from_slice(&shared[..kept]);
            let lost = (events.len() - kept).try_into().unwrap_or(u32::MAX);
            mailbox.lost = mailbox.lost.saturating_add(lost);
            waker.clone()
        };
        self.0.values_mut().filter_map(post).collect()
    }
}
