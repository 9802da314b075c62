//! The host's devices, from NETLINK_RDMA or else from sysfs.

use std::fs;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result};
use pinfork_provider::{Detail, Inventory, MirrorError};

use super::mirror::Original;
use super::netlink::Netlink;
use super::sysfs::Sysfs;

/// The real kernel, as one network namespace sees it.
pub(super) struct Host {
    /// `None` for our own.
    namespace: Option<OwnedFd>,
    /// Kept only for another namespace, which we may have no right to enter later.
    socket: Option<Netlink>,
    /// What [`Detail::Resources`] is raised to.
    finest: Detail,
    sysfs: Sysfs,
}

impl Host {
    pub(super) fn own() -> Self {
        Self {
            namespace: None,
            socket: None,
            finest: Detail::Owners,
            sysfs: Sysfs::new("/sys"),
        }
    }

    pub(super) fn of(namespace: OwnedFd) -> Result<Self> {
        let namespace = fs::File::from(namespace);
        let identity = |file: fs::Metadata| (file.dev(), file.ino());
        let own = fs::metadata("/proc/thread-self/ns/net").ok().map(identity);
        let is_own = own == Some(identity(namespace.metadata()?));
        let namespace = (!is_own).then(|| namespace.into());
        Ok(Self {
            namespace,
            finest: Detail::Resources,
            ..Self::own()
        })
    }

    /// False only if sysfs is there, and lists none.
    pub(super) fn may_have_devices(&self) -> bool {
        self.sysfs.has_devices() != Some(false)
    }
}

impl Original for Host {
    fn read(&mut self, detail: Detail) -> Result<Inventory> {
        let detail = if detail == Detail::Resources {
            self.finest
        } else {
            detail
        };
        let socket = match (self.socket.take(), &self.namespace) {
            (Some(socket), _) => Ok(socket),
            (None, None) => Netlink::open(),
            (None, Some(namespace)) => {
                Netlink::open_in(namespace.as_fd()).context("cannot enter the network namespace")?
            }
        };
        let mut socket = match socket {
            Ok(socket) => socket,
            Err(error) if is_shortage(&error) => return Err(error.into()),
            Err(error) => {
                tracing::debug!("no NETLINK_RDMA here ({error}), so reading sysfs");
                return self.sysfs.read(detail);
            }
        };
        match Inventory::mirror(&mut socket, detail) {
            // A sandbox can pass cards through and still answer netlink with an empty list.
            Ok(inventory)
                if detail >= Detail::Devices
                    && inventory.devices().is_empty()
                    && inventory.has_shared_netns()
                    && self.sysfs.has_devices() == Some(true) =>
            {
                self.sysfs.read(detail)
            }
            Ok(inventory) => {
                self.socket = self.namespace.is_some().then_some(socket);
                Ok(inventory)
            }
            // Before Linux 4.14 the socket exists and nldev does not.
            Err(MirrorError::Refused(errno)) => {
                tracing::debug!("NETLINK_RDMA lists no devices (errno {errno}), so reading sysfs");
                self.sysfs.read(detail)
            }
            Err(error) => Err(error.into()),
        }
    }
}

/// Whether an error is about our own resources, and says nothing of the kernel's RDMA.
fn is_shortage(error: &std::io::Error) -> bool {
    use nix::errno::Errno::{self, EMFILE, ENFILE, ENOBUFS, ENOMEM};
    matches!(
        error.raw_os_error().map(Errno::from_raw),
        Some(EMFILE | ENFILE | ENOBUFS | ENOMEM)
    )
}
