//! Why the host's devices could not be read.

use std::io;
use std::path::PathBuf;

use pinfork_provider::InventoryError;

use crate::QueryError;

/// Why the host's devices could not be read. A host that has none is no error.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The network namespace could not be entered, which takes `CAP_SYS_ADMIN`.
    #[error("cannot enter the network namespace")]
    Namespace(#[source] io::Error),
    /// This process is out of descriptors or of memory.
    #[error("cannot open a descriptor")]
    Descriptor(#[source] io::Error),
    /// The kernel stopped answering over netlink, or made no sense.
    #[error(transparent)]
    Netlink(QueryError),
    /// This folder of sysfs could not be listed.
    #[error("cannot list {0}")]
    Sysfs(PathBuf, #[source] io::Error),
    /// sysfs shows what Linux could not have.
    #[error("sysfs describes impossible devices")]
    Invalid(#[source] InventoryError),
}
