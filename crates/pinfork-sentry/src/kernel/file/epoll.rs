//! epoll, on one of the host's that watches what each file can be slept on.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{PollFlags, Timespec};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::poll::milliseconds;
use super::{File, OpenFile};
use crate::kernel::Task;
use crate::kernel::abi::{Status, int};
use crate::kernel::errno::{Errno, Result, require};
use crate::kernel::wait::deadline;

/// The most events that one call reports.
const MAX_EVENTS: usize = 1024;
/// The bits of an event that `poll` has too. The others say how it is reported.
const POLL_BITS: u32 = u16::MAX as u32;

/// `struct epoll_event`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
struct Event {
    events: u32,
    data: u64,
}

impl Event {
    fn poll_flags(self) -> PollFlags {
        PollFlags::from_bits_truncate((self.events & POLL_BITS) as u16)
    }
}

struct Epoll(Arc<Interest>);

struct Interest {
    host: OwnedFd,
    /// By the number of each one's own host descriptor.
    registrations: Mutex<BTreeMap<RawFd, Weak<Registration>>>,
}

/// One descriptor in one epoll. Its open file owns it.
pub(super) struct Registration {
    interest: Weak<Interest>,
    open: Weak<OpenFile>,
    /// The guest's descriptor.
    fd: i32,
    /// A descriptor of its own, since the host tells registrations apart by that.
    host: OwnedFd,
    event: Mutex<Event>,
}

impl Drop for Registration {
    fn drop(&mut self) {
        if let Some(interest) = self.interest.upgrade() {
            let _ = epoll::delete(&interest.host, &self.host);
            interest.registrations.lock().remove(&self.host.as_raw_fd());
        }
    }
}

impl Registration {
    /// What the host is to watch for, and to report.
    fn host_event(&self, open: &OpenFile) -> Result<(EventData, EventFlags)> {
        let event = *self.event.lock();
        let watched = open.file.readiness(event.poll_flags())?;
        let events = watched.map_or(0, |(_, events)| events.bits().into());
        let key = EventData::new_u64(self.host.as_raw_fd().unsigned_abs().into());
        Ok((
            key,
            EventFlags::from_bits_retain(events | event.events & !POLL_BITS),
        ))
    }

    fn arm(&self, interest: &Interest, open: &OpenFile) -> Result<()> {
        let (key, flags) = self.host_event(open)?;
        Ok(epoll::modify(&interest.host, &self.host, key, flags)?)
    }
}

impl Interest {
    /// What the guest hears of an event on the host, if anything.
    fn report(&self, on_host: epoll::Event) -> Option<Event> {
        let (key, flags) = (int({ on_host.data }.u64()), on_host.flags);
        let registration = self.registrations.lock().get(&key).cloned();
        let registration = registration?.upgrade()?;
        let (open, event) = (registration.open.upgrade()?, *registration.event.lock());
        if open.file.host().is_some() {
            return Some(Event {
                events: flags.bits(),
                ..event
            });
        }
        // What the host has watched only says that the file may be ready.
        let events = open.file.poll(event.poll_flags()).bits().into();
        if events == 0 && event.events & EventFlags::ONESHOT.bits() != 0 {
            let _ = registration.arm(self, &open);
        }
        (events != 0).then_some(Event { events, ..event })
    }
}

impl File for Epoll {
    fn status(&self) -> Result<Status> {
        Ok(rustix::fs::fstat(&self.0.host)?.into())
    }

    fn host(&self) -> Option<BorrowedFd<'_>> {
        Some(self.0.host.as_fd())
    }
}

impl Task {
    pub(in crate::kernel) fn epoll_create(&self, flags: i32) -> Result {
        require(flags & !libc::EPOLL_CLOEXEC == 0, Errno::EINVAL)?;
        let interest = Interest {
            host: epoll::create(CreateFlags::CLOEXEC)?,
            registrations: Mutex::default(),
        };
        self.install(
            OpenFile::new(Epoll(Arc::new(interest)), libc::O_RDWR),
            flags,
        )
    }

    pub(in crate::kernel) fn epoll_ctl(
        &self,
        epoll_fd: i32,
        operation: i32,
        fd: i32,
        event_at: u64,
    ) -> Result {
        let (epoll, open) = (self.file(epoll_fd)?, self.file(fd)?);
        let (source, _) = open.file.readiness(PollFlags::IN)?.ok_or(Errno::EPERM)?;
        let Epoll(interest) = epoll.as_a().ok_or(Errno::EINVAL)?;
        let mut registrations = open.registrations.lock();
        registrations.retain(|registration| registration.interest.strong_count() > 0);
        let is_it = |registration: &Arc<Registration>| {
            registration.fd == fd && registration.interest.as_ptr() == Arc::as_ptr(interest)
        };
        match (operation, registrations.iter().position(is_it)) {
            (libc::EPOLL_CTL_ADD, None) => {
                let registration = Arc::new(Registration {
                    interest: Arc::downgrade(interest),
                    open: Arc::downgrade(&open),
                    fd,
                    event: Mutex::new(self.read(event_at)?),
                    host: source.try_clone_to_owned()?,
                });
                let number = registration.host.as_raw_fd();
                interest
                    .registrations
                    .lock()
                    .insert(number, Arc::downgrade(&registration));
                let (key, flags) = registration.host_event(&open)?;
                epoll::add(&interest.host, &registration.host, key, flags)?;
                registrations.push(registration);
            }
            (libc::EPOLL_CTL_MOD, Some(index)) => {
                *registrations[index].event.lock() = self.read(event_at)?;
                registrations[index].arm(interest, &open)?;
            }
            (libc::EPOLL_CTL_DEL, Some(index)) => drop(registrations.swap_remove(index)),
            (libc::EPOLL_CTL_ADD, Some(_)) => return Err(Errno::EEXIST),
            (libc::EPOLL_CTL_MOD | libc::EPOLL_CTL_DEL, None) => return Err(Errno::ENOENT),
            _ => return Err(Errno::EINVAL),
        }
        Ok(0)
    }

    /// `epoll_pwait`, and with no mask `epoll_wait`.
    pub(in crate::kernel) fn epoll_pwait(&self, arguments: [u64; 6]) -> Result {
        self.epoll_wait(arguments, milliseconds(int(arguments[3])))
    }

    pub(in crate::kernel) fn epoll_pwait2(&self, arguments: [u64; 6]) -> Result {
        self.epoll_wait(arguments, self.read_timeout(arguments[3])?)
    }

    fn epoll_wait(
        &self,
        [fd, events_at, room, _, mask_at, mask_len]: [u64; 6],
        timeout: Option<Duration>,
    ) -> Result {
        let open = self.file(int(fd))?;
        let Epoll(interest) = open.as_a().ok_or(Errno::EINVAL)?;
        let room = usize::try_from(int(room))
            .ok()
            .filter(|&room| room > 0)
            .ok_or(Errno::EINVAL)?;
        self.wait_with_mask(mask_at, mask_len)?;
        self.wait_for_events(
            &[(Arc::clone(&open), PollFlags::IN)],
            deadline(timeout),
            || {
                let mut on_host = Vec::with_capacity(room.min(MAX_EVENTS));
                epoll::wait(
                    &interest.host,
                    spare_capacity(&mut on_host),
                    Some(&Timespec::default()),
                )?;
                let events: Vec<Event> = on_host
                    .into_iter()
                    .filter_map(|event| interest.report(event))
                    .collect();
                self.write(events_at, &events[..])?;
                Ok(events.len())
            },
        )
    }
}
