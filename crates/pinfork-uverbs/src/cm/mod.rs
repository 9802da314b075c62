//! A proxy of `/dev/infiniband/rdma_cm`, through which librdmacm sets up connections.
//!
//! The host has one such node for all devices, and its kernel chooses the device by address. So
//! the proxy asks where each id has landed, and keeps three promises:
//!
//! - No command works on an id, and no event of it is heard, unless it is on a visible device or
//!   on none (`confine.rs`, `events.rs`).
//! - An id binds, resolves, joins and hears only what [`Addresses`] allows.
//! - Ids, backlogs and unread events are bounded.
//!
//! The guest's numbers for ids are the proxy's own, and so are the user ids that the host echoes.
//! The proxy also counts the events that the guest has read, which librdmacm waits for.

mod abi;
mod addresses;
mod allowlist;
mod commands;
mod confine;
mod events;
mod file;
mod host;
mod state;
mod sys;

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pinfork_provider::{Errno, Inventory};

pub use addresses::Addresses;
pub use file::CmFile;
pub use host::{CmHost, CmPointer};

use crate::Proxy;
use crate::limits::Budget;
use state::State;

/// Opens `/dev/infiniband/rdma_cm` for one guest, and confines all of its ids.
///
/// ```no_run
/// use pinfork_provider::Inventory;
/// use pinfork_uverbs::{Addresses, Proxy, RdmaCm};
///
/// # fn serve(visible: Inventory, pid: u64) -> Result<(), pinfork_provider::Errno> {
/// let proxy = Proxy::new();
/// let rdma_cm = RdmaCm::new(&proxy, Addresses::any(), move || visible.clone());
/// let file = rdma_cm.open(pid)?;
/// # Ok(()) }
/// ```
///
/// Addresses are those of the network namespace of the threads that call it. Linux takes commands
/// only with the credentials that opened the node, so change none while a file is open. It needs
/// Linux 5.9, which first says which device an id is on: before that every device seems hidden.
#[derive(Clone)]
pub struct RdmaCm(Arc<Shared>);

/// What all files of one guest share.
struct Shared {
    addresses: Addresses,
    visible: Box<dyn Fn() -> Inventory + Send + Sync>,
    budget: Budget,
    /// Held for a whole command, none of which waits for the network.
    state: Mutex<State>,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl RdmaCm {
    /// For the guest of `proxy`, under its limits.
    ///
    /// `visible` gives the devices that the guest sees at that moment, with the host's indices. It
    /// is called with a lock held that dropping a [`CmFile`] takes.
    pub fn new(
        proxy: &Proxy,
        addresses: Addresses,
        visible: impl Fn() -> Inventory + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(Shared {
            addresses,
            visible: Box::new(visible),
            budget: proxy.budget().clone(),
            state: Mutex::default(),
        }))
    }

    /// The guest's `open`. `opener` is a number that the threads of the calling process share, and
    /// that differs after a fork or a change of credentials.
    ///
    /// It gives `ENOENT` if the inventory has no such node.
    pub fn open(&self, opener: u64) -> Result<CmFile, Errno> {
        let inventory = (self.0.visible)();
        let node = inventory.rdma_cm().ok_or(Errno::ENOENT)?;
        self.open_on(sys::Node::open(node)?, opener)
    }

    /// As [`open`](Self::open), on a file that you have just opened.
    pub fn open_on(&self, host: impl CmHost, opener: u64) -> Result<CmFile, Errno> {
        CmFile::new(Arc::clone(&self.0), Box::new(host), opener)
    }
}

impl fmt::Debug for RdmaCm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RdmaCm")
            .field("addresses", &self.0.addresses)
            .finish_non_exhaustive()
    }
}
