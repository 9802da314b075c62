//! A provider with its devices, which it keeps fresh.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Mutex, MutexGuard, PoisonError};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use pinfork_devices::{Devices, Error};
use pinfork_mm::Identity;
use pinfork_provider::{Inventory, Provider};

/// What a sandbox's sockets share. It knows nothing of the kernel, so a file can hold it.
#[derive(Debug)]
pub(crate) struct Responder {
    pub(crate) provider: Provider,
    devices: Mutex<Devices>,
    /// Readable while the host's monitor events wait. Fixed devices have none.
    host_events: Option<OwnedFd>,
}

impl Responder {
    pub(crate) fn new(subject: &Identity, mut devices: Devices) -> Result<Self, Error> {
        let provider = Provider::new(subject, devices.read()?);
        let host_events = devices.events().map(|events| events.try_clone_to_owned());
        Ok(Self {
            provider,
            host_events: host_events.transpose().map_err(Error::Descriptor)?,
            devices: Mutex::new(devices),
        })
    }

    /// Whether the devices are the host's, which can change and can be opened.
    pub(crate) fn has_host_devices(&self) -> bool {
        self.host_events.is_some()
    }

    pub(crate) fn host_events(&self) -> Option<BorrowedFd<'_>> {
        self.host_events.as_ref().map(OwnedFd::as_fd)
    }

    /// Brings up to date what `request`, a guest's datagram, can see.
    pub(crate) fn refresh_for(&self, request: &[u8]) {
        if self.has_host_devices() {
            self.devices().refresh(&self.provider, request);
        }
    }

    /// Passes the host's monitor events on to the sockets that listen.
    pub(crate) fn forward_events(&self) {
        if self.host_events().is_some_and(is_readable) {
            self.devices().update(&self.provider);
        }
    }

    /// The devices and their ports as they are now.
    pub(crate) fn inventory(&self) -> Inventory {
        let mut devices = self.devices();
        if self.has_host_devices() {
            devices.update(&self.provider);
        }
        devices.inventory()
    }

    /// Only an embedder's own filter can panic under this lock, and that leaves the list whole.
    pub(crate) fn devices(&self) -> MutexGuard<'_, Devices> {
        self.devices.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn is_readable(descriptor: BorrowedFd<'_>) -> bool {
    let mut asked = [PollFd::new(descriptor, PollFlags::POLLIN)];
    poll(&mut asked, PollTimeout::ZERO) == Ok(1)
}
