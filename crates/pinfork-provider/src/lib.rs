//! A `NETLINK_RDMA` socket for sandbox kernels to embed, which answers as Linux 6.12 does.
//!
//! Bytes go in and bytes come out: there is no I/O, thread or global here. Make one [`Provider`]
//! for each network namespace from an [`Inventory`] of devices, and put a [`Socket`] behind each
//! `socket(AF_NETLINK, _, NETLINK_RDMA)` of a guest. Module [`syscall`] takes the guest's raw
//! system calls. Its mistakes come back as Linux's [`Errno`].
//!
//! A kernel that has `std` should add `pinfork-sandbox` instead, which does all of this for it.
//!
//! libibverbs asks this socket whether fork copies pinned pages, and stops protecting them if it
//! hears 1. The provider says 1 only while it holds [`Evidence`](pinfork_mm::Evidence), which only
//! a passed [experiment](pinfork_mm::confirm) on the guest's memory manager yields.
//!
//! ```
//! use pinfork_mm::Identity;
//! use pinfork_nldev::{AttributeId, Command, Header, Messages, Writer};
//! use pinfork_provider::{Device, Inventory, Provider, Sender};
//!
//! const SOCK_RAW: i32 = 3;
//! let kernel = Identity::unique();
//! let provider = Provider::new(&kernel, Inventory::new([Device::new(0, "mlx5_0")])?);
//! let mut socket = provider.socket(SOCK_RAW)?;
//!
//! // What `ibv_is_fork_initialized` sends, from a guest whose process id is 42.
//! let mut request = Vec::new();
//! Writer::message(&mut request, Header::request(Command::SYS_GET, 0, 1), |_| {})?;
//! socket.send(Sender::new(42, &kernel), &request, None, 0)?;
//!
//! let mut buffer = [0; 4096];
//! let received = socket.receive(&mut buffer, 0)?;
//! let reply = Messages::new(&buffer[..received.copied()]).next().unwrap();
//! let answer = reply.attributes().get(AttributeId::SYS_COPY_ON_FORK).unwrap();
//! // It would be 1 after `provider.set_evidence(..)`.
//! assert_eq!(answer.as_u8(), Some(0));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # Limits
//!
//! | What | Limit | Past it |
//! |---|---|---|
//! | Sockets of one provider | [`Provider::DEFAULT_SOCKET_LIMIT`], or what the embedder sets | `ENFILE` |
//! | One request | `SO_SNDBUF` less 32 bytes, at most [`Socket::MAX_REQUEST`] | `EMSGSIZE` |
//! | Replies queued on one socket | `SO_RCVBUF`, at most 416 KiB, and one datagram | `ENOBUFS` |
//! | Monitor events on their way to one socket | 512, which is more than `SO_RCVBUF` holds | `ENOBUFS` |
//! | Dumps on one socket | one | `EBUSY` |
//!
//! # Features
//!
//! With none, the crate is `no_std` + `alloc`. The first two are on by default.
//!
//! - `std`: the provider's lock sleeps, and a forked child cannot hang on it.
//! - `json`: `Inventory::from_json` and `Inventory::to_json`, for the inventory file.
//! - `manager`: an address space of `pinfork_mm::manager` is a [`GuestMemory`].
//! - `vm-memory`: `VmMemory` makes one of any guest memory of rust-vmm's `vm-memory`.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;
#[cfg(feature = "std")]
extern crate std;

mod errno;
mod facts;
mod inventory;
mod listeners;
mod lock;
mod memory;
mod nldev;
mod provider;
mod sender;
mod socket;
#[cfg(target_pointer_width = "64")]
pub mod syscall;

pub use errno::Errno;
pub use facts::Answer;
pub use inventory::{
    CharDevice, Device, Event, EventKind, Inventory, InventoryError, NodeType, PhysState, Port,
    PortState, Protocol, reported,
};
pub use memory::GuestMemory;
#[cfg(feature = "vm-memory")]
pub use memory::VmMemory;
pub use provider::{Provider, ProviderError};
pub use sender::Sender;
pub use socket::{Received, Socket};

#[cfg(all(doctest, feature = "json"))]
#[doc = include_str!("../README.md")]
struct Readme;
