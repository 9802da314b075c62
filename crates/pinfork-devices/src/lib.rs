//! The host's RDMA devices, as an inventory that stays fresh.
//!
//! [`Devices`] reads them over netlink, with the kernel's own indices, and keeps a
//! [`Provider`](pinfork_provider::Provider) up to date. It starts no thread that outlives a call:
//! it works when a guest sends a request, and when the host's kernel sends an event.
//!
//! ```
//! use pinfork_devices::Devices;
//! use pinfork_provider::Provider;
//!
//! let mut devices = Devices::host()?;
//! let provider = Provider::new(&pinfork_mm::Identity::HOST, devices.read()?);
//!
//! // Before the provider sees a datagram of a guest's:
//! # let request = [];
//! devices.refresh(&provider, &request);
//!
//! // Whenever `devices.events()` is readable:
//! devices.update(&provider);
//! # Ok::<(), pinfork_devices::Error>(())
//! ```
//!
//! Where only sysfs shows the cards, no index is known. The inventory is then
//! [unlisted](pinfork_provider::Inventory::unlisted), and the guests' libibverbs reads sysfs too.
//! But if [`Devices::only`] hides a card there, the others are listed with guessed indices.
//!
//! [`Netlink`] asks the host's kernel directly, for example what it says of copy-on-fork, and
//! [`query`] takes an inventory through it.

#![forbid(unsafe_code)]

mod cache;
mod devices;
mod error;
mod filter;
mod host;
mod monitor;
mod netlink;
mod query;
mod shown;
mod sysfs;
mod tree;

pub use devices::Devices;
pub use error::Error;
pub use netlink::Netlink;
pub use query::{Detail, QueryError, Transport, query};
pub use tree::{SysfsEntry, SysfsKind, SysfsOptions, SysfsTree};

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
