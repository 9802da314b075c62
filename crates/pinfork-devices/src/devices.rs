//! The devices of one provider, and keeping it up to date.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Instant;

use pinfork_provider::{Device, Inventory, Provider};

use crate::cache::{Cache, detail_for};
use crate::filter::Filter;
use crate::host::Host;
use crate::shown::Shown;
use crate::{Detail, Error};

/// The devices that the guests of one [`Provider`] may see.
///
/// Choose among them with [`only`](Self::only) and [`narrow`](Self::narrow), then
/// [`read`](Self::read) them. Hiding is not access control: a guest can still read sysfs, and open
/// any node that it was given.
pub struct Devices {
    /// `None` if they are fixed.
    host: Option<Host>,
    cache: Cache,
    filter: Filter,
    shown: Shown,
    /// Whether the provider has been given the inventory as it is now.
    is_published: bool,
}

impl Devices {
    /// The host's, as the network namespace of the thread that reads has them. None is read yet.
    pub fn host() -> Result<Self, Error> {
        Ok(Self::new(Some(Host::own()?), Inventory::no_devices()))
    }

    /// The host's, as the network namespace `namespace` has them. None is read yet.
    pub fn host_in(namespace: OwnedFd) -> Result<Self, Error> {
        Ok(Self::new(
            Some(Host::of(namespace)?),
            Inventory::no_devices(),
        ))
    }

    /// These, which never change. It lets one piece of code serve a description or the host.
    pub fn fixed(inventory: Inventory) -> Self {
        Self::new(None, inventory)
    }

    fn new(host: Option<Host>, inventory: Inventory) -> Self {
        Self {
            host,
            cache: Cache::new(inventory),
            filter: Filter::default(),
            shown: Shown::default(),
            is_published: false,
        }
    }

    /// Hides the devices that have none of these names. The kernel is asked nothing about them.
    ///
    /// A device that is seen stays so when it is renamed.
    pub fn only<S: Into<String>>(&mut self, names: impl IntoIterator<Item = S>) {
        self.filter.only(names.into_iter().map(S::into).collect());
        self.apply_filter();
    }

    /// Hides the devices that `keep` rejects. It is asked anew at each read.
    ///
    /// It can judge by anything but the ports, which are read only for a device that it accepts.
    pub fn narrow(&mut self, keep: impl Fn(&Device) -> bool + Send + Sync + 'static) {
        self.filter.narrow(Box::new(keep));
        self.apply_filter();
    }

    fn apply_filter(&mut self) {
        self.cache = Cache::new(self.inventory().filter(|d| self.filter.allows(d)));
        self.shown = Shown::default();
        self.is_published = false;
    }

    /// Also tells guests which process owns each resource. Only for guests in our pid namespace.
    pub fn show_owners(&mut self) {
        if let Some(host) = &mut self.host {
            host.shows_owners = true;
        }
    }

    /// Reads the devices, and gives what to make the provider with.
    ///
    /// If sysfs shows a kernel with no RDMA and nothing is to be hidden, the list is empty, and the
    /// kernel is first asked at a [`refresh`](Self::refresh) or an [`update`](Self::update).
    pub fn read(&mut self) -> Result<Inventory, Error> {
        let is_filtered = self.filter.has_names() || self.filter.has_tests();
        // Asking a kernel that has no RDMA makes it run modprobe. That can wait for a request.
        if let Some(host) = &mut self.host
            && (is_filtered || !host.lacks_rdma())
        {
            let read = |detail| host.read(detail, &self.filter);
            self.cache.read(Instant::now(), read)?;
            self.note_read();
        }
        Ok(self.inventory())
    }

    /// The devices as they were last read.
    pub fn inventory(&self) -> Inventory {
        self.cache.inventory().clone()
    }

    /// Brings up to date what `request`, a guest's datagram, can see. Call it before `provider`
    /// sees that.
    ///
    /// It reads only what is more than about a second stale. If that fails it logs a warning, and
    /// the devices stay as they were.
    pub fn refresh(&mut self, provider: &Provider, request: &[u8]) {
        self.bring_up(provider, detail_for(request));
    }

    /// Passes on the host's events, and brings the devices and their ports up to date.
    ///
    /// Call it when [`events`](Self::events) is readable. It also serves in place of
    /// [`refresh`](Self::refresh), but then guests see no counters and no resources.
    pub fn update(&mut self, provider: &Provider) {
        self.bring_up(provider, Detail::Devices);
    }

    /// A descriptor that is readable while events of the host's wait for [`update`](Self::update).
    ///
    /// It is always the same one, and fixed devices have none.
    pub fn events(&self) -> Option<BorrowedFd<'_>> {
        Some(self.host.as_ref()?.monitor.as_fd())
    }

    fn bring_up(&mut self, provider: &Provider, detail: Detail) {
        let mut heard = Vec::new();
        if let Some(host) = &mut self.host {
            let batch = host.monitor.take();
            for event in &batch.events {
                self.filter.note(event);
            }
            let matters = |event| self.shown.may_concern(event, &self.filter);
            if batch.has_gap || batch.events.iter().any(matters) {
                self.cache.expire();
            }
            if batch.has_gap {
                self.shown.open_gap(self.cache.inventory());
            }
            let read = |detail| host.read(detail, &self.filter);
            let was_read = self.cache.refresh(detail, Instant::now(), read);
            let now = self.cache.inventory();
            heard = self.shown.select(batch.events, now, &self.filter);
            if was_read {
                heard.extend(self.shown.close_gap(now));
                self.note_read();
            }
        }
        if !self.is_published || !heard.is_empty() {
            // Only the host's own events, so that guests hear no more than they would on it.
            let published = provider.set_inventory_with_events(self.inventory(), &heard);
            self.is_published = published.is_ok();
        }
    }

    fn note_read(&mut self) {
        let inventory = self.cache.inventory();
        self.filter.follow(inventory.devices());
        if self.host.as_ref().is_some_and(|h| h.monitor.is_listening()) {
            self.shown.add(inventory);
        }
        self.is_published = false;
    }
}

impl fmt::Debug for Devices {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Devices")
            .field("inventory", self.cache.inventory())
            .finish_non_exhaustive()
    }
}
