//! Which of the host's events the guest hears, and in what form.

use pinfork_provider::{Errno, GuestMemory};
use zerocopy::{FromZeros, IntoBytes};

use super::abi::{self, event};
use super::host::HostId;
use super::state::{Channel, Id, Subject, Waiting, key_of, number_of};
use crate::Limit;

/// The most events that one call drops. Peers can send requests for ever, and a call must end.
const MAX_DROPPED: u32 = 4 * abi::MAX_BACKLOG;

fn ends_a_resolution(event: &abi::Event) -> bool {
    matches!(
        event.kind,
        event::ADDR_RESOLVED | event::ADDR_ERROR | event::ROUTE_RESOLVED | event::ROUTE_ERROR
    )
}

impl Channel<'_> {
    /// Reads the host's events until one waits for the guest, so that `poll` promises none that is
    /// then dropped. The rest stay with the host, where requests count against the backlog.
    pub(super) fn look_ahead(&mut self) {
        for _ in 0..MAX_DROPPED {
            if !self.waiting().is_empty() {
                break;
            }
            let Ok(event) = self.host.next_event() else {
                break;
            };
            let heard = match event.kind {
                event::CONNECT_REQUEST => self.hear_request(event),
                event::MULTICAST_JOIN | event::MULTICAST_ERROR => self.hear_of_group(event),
                _ => self.hear_of_id(event),
            };
            if let Some(heard) = heard {
                self.queue(heard);
            }
        }
    }

    #[doc(alias = "ucma_get_event")]
    pub(super) fn deliver_event(
        &mut self,
        memory: &impl GuestMemory,
        response: u64,
        len: usize,
    ) -> Result<(), Errno> {
        self.look_ahead();
        let next = self.waiting().pop_front().ok_or(Errno::EAGAIN)?;
        if let Err(error) = memory.write(response, &next.event.as_bytes()[..len]) {
            self.waiting().push_front(next);
            return Err(error);
        }
        self.note_resolution(&next);
        let id = &mut self.state.ids[next.id];
        id.events_read = id.events_read.wrapping_add(1);
        match next.subject {
            Subject::Id => {}
            Subject::Group(key) => {
                let group = &mut self.state.groups[key];
                group.events_read = group.events_read.wrapping_add(1);
            }
            Subject::Request(key) => self.state.ids[key].is_known_to_guest = true,
        }
        Ok(())
    }

    /// Ends a resolution as Linux does when the route leads to no RDMA device.
    pub(super) fn fail_resolution(&mut self, key: usize) {
        let event = abi::Event {
            uid: self.state.ids[key].uid,
            id: number_of(key),
            kind: event::ADDR_ERROR,
            status: -Errno::ENODEV.raw(),
            ..FromZeros::new_zeroed()
        };
        self.queue(Waiting {
            event,
            id: key,
            subject: Subject::Id,
        });
    }

    fn queue(&mut self, event: Waiting) {
        let is_request = matches!(event.subject, Subject::Request(_));
        if is_request || self.state.ids[event.id].uid != 0 {
            self.waiting().push_back(event);
        } else {
            self.note_resolution(&event);
        }
    }

    fn note_resolution(&mut self, gone: &Waiting) {
        if ends_a_resolution(&gone.event) {
            let unread = &mut self.state.ids[gone.id].unread_resolutions;
            *unread = unread.saturating_sub(1);
        }
    }

    /// The key of this file's id for which the host echoes `host_uid`.
    fn owner(&self, host_uid: u64) -> Option<usize> {
        let key = key_of(host_uid)?;
        (self.state.ids.get(key)?.file == self.file).then_some(key)
    }

    fn hear_of_id(&mut self, mut event: abi::Event) -> Option<Waiting> {
        let key = self.owner(event.uid)?;
        if !self.state.ids[key].is_on_visible_device {
            self.locate(key).ok()?;
        }
        event.uid = self.state.ids[key].uid;
        event.id = number_of(key);
        Some(Waiting {
            event,
            id: key,
            subject: Subject::Id,
        })
    }

    fn hear_of_group(&self, mut event: abi::Event) -> Option<Waiting> {
        let key = key_of(event.uid)?;
        let group = self.state.groups.get(key)?;
        event.uid = group.uid;
        event.id = number_of(key);
        Some(Waiting {
            event,
            id: group.id,
            subject: Subject::Group(key),
        })
    }

    fn hear_request(&mut self, event: abi::Event) -> Option<Waiting> {
        let heard = self.adopt_request(event);
        if heard.is_none() {
            tracing::debug!("rejected a request for a connection that the guest may not have");
            // Should this fail, the host's id goes with the file.
            let _ = self.host.destroy(HostId(event.id));
        }
        heard
    }

    fn adopt_request(&mut self, mut event: abi::Event) -> Option<Waiting> {
        let listener = self.owner(event.uid)?;
        let on_host = HostId(event.id);
        let local = self.judge_request(on_host)?;
        let charge = self.shared.budget.charge(Limit::ConnectionIds, 1).ok()?;
        let mut id = Id::new(self.file, on_host, 0, charge);
        id.is_known_to_guest = false;
        id.bound = Some(local);
        id.is_on_visible_device = true;
        let key = self.state.ids.insert(id);
        event.uid = self.state.ids[listener].uid;
        event.id = number_of(key);
        Some(Waiting {
            event,
            id: listener,
            subject: Subject::Request(key),
        })
    }
}
