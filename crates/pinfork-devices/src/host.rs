//! The host's devices, from `NETLINK_RDMA` or else from sysfs.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;

use nix::errno::Errno;
use pinfork_provider::Inventory;

use crate::filter::Filter;
use crate::monitor::Monitor;
use crate::netlink::Netlink;
use crate::query::{QueryError, query_some};
use crate::sysfs::Sysfs;
use crate::{Detail, Error};

/// The real kernel, as one network namespace sees it.
pub(crate) struct Host {
    /// `None` for our own.
    namespace: Option<OwnedFd>,
    /// Kept only for another namespace, which we may have no right to enter later.
    socket: Option<Netlink>,
    pub(crate) monitor: Monitor,
    pub(crate) shows_owners: bool,
    sysfs: Sysfs,
    has_warned_of_sysfs: bool,
}

impl Host {
    pub(crate) fn own() -> Result<Self, Error> {
        Ok(Self {
            namespace: None,
            socket: None,
            monitor: Monitor::new().map_err(Error::Descriptor)?,
            shows_owners: false,
            sysfs: Sysfs::new("/sys"),
            has_warned_of_sysfs: false,
        })
    }

    pub(crate) fn of(namespace: OwnedFd) -> Result<Self, Error> {
        let namespace = File::from(namespace);
        let identity = |file: fs::Metadata| (file.dev(), file.ino());
        let own = fs::metadata("/proc/thread-self/ns/net").ok().map(identity);
        let is_own = own == Some(identity(namespace.metadata().map_err(Error::Namespace)?));
        Ok(Self {
            namespace: (!is_own).then(|| namespace.into()),
            ..Self::own()?
        })
    }

    /// Whether sysfs shows that this kernel has no RDMA, or has not loaded it.
    pub(crate) fn lacks_rdma(&self) -> bool {
        self.namespace.is_none() && self.sysfs.lacks_rdma()
    }

    pub(crate) fn read(&mut self, detail: Detail, filter: &Filter) -> Result<Inventory, Error> {
        let socket = match self.socket.take() {
            Some(socket) => Some(socket),
            None => self.open()?,
        };
        let Some(mut socket) = socket else {
            return self.read_sysfs(detail, filter);
        };
        // First, so that no change falls between the read and the events.
        if !self.monitor.is_listening()
            && let Ok(Some(listener)) = self.open()
            && let Err(error) = self.monitor.listen(listener)
        {
            tracing::debug!("cannot hear the host's monitor events: {error}");
        }

        let detail = match detail {
            Detail::Resources if self.shows_owners => Detail::Owners,
            _ => detail,
        };
        let mut is_empty = detail >= Detail::Devices;
        let by_name = |device: &_| {
            is_empty = false;
            filter.by_name(device)
        };
        match query_some(&mut socket, detail, by_name, |d| filter.by_tests(d)) {
            // A sandbox can pass cards through and still answer netlink with an empty list.
            Ok(inventory)
                if is_empty && inventory.has_shared_netns() && self.sysfs.has_devices() =>
            {
                self.read_sysfs(detail, filter)
            }
            Ok(inventory) => {
                self.socket = self.namespace.is_some().then_some(socket);
                Ok(match self.monitor.is_listening() {
                    true => inventory,
                    false => inventory.with_monitor_mode(false),
                })
            }
            // Before Linux 4.14 the socket exists and nldev does not.
            Err(QueryError::Refused(errno)) => {
                tracing::debug!("NETLINK_RDMA lists no devices (errno {errno}), so reading sysfs");
                self.read_sysfs(detail, filter)
            }
            Err(error) => Err(Error::Netlink(error)),
        }
    }

    /// `None` if the kernel has no such socket for us.
    fn open(&self) -> Result<Option<Netlink>, Error> {
        let opened = match &self.namespace {
            Some(namespace) => {
                Netlink::enter_and_open(namespace.as_fd()).map_err(Error::Namespace)?
            }
            None => Netlink::open(),
        };
        match opened {
            Ok(socket) => Ok(Some(socket)),
            Err(error) if is_shortage(&error) => Err(Error::Descriptor(error)),
            Err(error) => {
                tracing::debug!("no NETLINK_RDMA here ({error}), so reading sysfs");
                Ok(None)
            }
        }
    }

    fn read_sysfs(&mut self, detail: Detail, filter: &Filter) -> Result<Inventory, Error> {
        let mut hides_some = false;
        let by_name = |name: &str| {
            hides_some |= !filter.allows_name(name);
            filter.allows_name(name)
        };
        let inventory = self.sysfs.read(detail, by_name)?;
        let inventory = inventory.filter(|device| filter.by_tests(device));
        // An empty list needs no index, and lets the `rdma` tool start.
        if inventory.devices().is_empty() {
            return Ok(inventory);
        }
        if !hides_some {
            return Ok(inventory.into_unlisted());
        }
        // Only a list of ours can hide a card, since libibverbs would find them all in sysfs.
        if !std::mem::replace(&mut self.has_warned_of_sysfs, true) {
            tracing::warn!(
                "only sysfs lists the devices here, so those that are not hidden get guessed \
                 indices, and librdmacm may not find them. If the job needs it, hide a device by \
                 not giving the guest its node under /dev/infiniband, and not by name"
            );
        }
        Ok(inventory)
    }
}

/// Whether an error is about our own resources, and says nothing of the kernel's RDMA.
fn is_shortage(error: &io::Error) -> bool {
    matches!(
        error.raw_os_error().map(Errno::from_raw),
        Some(Errno::EMFILE | Errno::ENFILE | Errno::ENOBUFS | Errno::ENOMEM)
    )
}
