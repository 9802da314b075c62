//! A proxy of Linux's uverbs device for sandbox kernels, whose DMA survives fork.
//!
//! Hand it a guest's calls on `/dev/infiniband/uverbsN`, and it speaks to the host's driver. A
//! registration becomes a pin: the driver gets the host's address, the guest keeps its own as the
//! iova, and the pin is released only after the driver's. Only what an allowlist names gets
//! through, in buffers of the proxy's own, so the host never follows a guest's pointer or sees its
//! descriptor.
//!
//! You supply the guest's memory as a [`PinMemory`], and its descriptors as a [`Caller`].
//!
//! | The guest calls | On the device | On an event file |
//! |---|---|---|
//! | `open` | [`Proxy::open`] | The proxy calls [`Caller::install`] |
//! | `ioctl` | [`DeviceFile::ioctl`] | `ENOTTY` |
//! | `write` | [`DeviceFile::write`] | `EBADF` |
//! | `read` | [`DeviceFile::read`] | [`EventFile::read`] |
//! | `mmap` | [`DeviceFile::mmap`] | `ENODEV` |
//! | `poll` | [`DeviceFile::poll`] | [`EventFile::poll`] |
//! | `dup`, `fork` | `clone` | `clone` |
//! | `close` | `drop` | `drop` |
//!
//! It serves `mlx5`, `efa` and soft-RoCE (`rxe`), on Linux 5.3 or later. The first two were run on
//! Linux's drivers over modelled cards, and never on a card.
//!
//! # Features
//!
//! - `manager`, on by default: an `AddressSpace` of `pinfork-mm` is a [`PinMemory`].

mod abi;
mod allowlist;
mod cm;
mod context;
mod drivers;
mod events;
mod file;
mod guest;
mod guest_request;
mod identity;
mod limits;
mod mappings;
mod pin;
mod privilege;
mod proxy;
mod queue;
mod registration;
mod request;
mod schema;
mod sys;
mod translate;

pub use cm::{Addresses, CmFile, CmHost, CmPointer, RdmaCm};
pub use drivers::Unsupported;
pub use events::EventFile;
pub use file::DeviceFile;
pub use guest::{Caller, PinMemory};
pub use ipnet::IpNet;
pub use limits::Limit;
pub use proxy::Proxy;
pub use sys::{Host, Pinned};
