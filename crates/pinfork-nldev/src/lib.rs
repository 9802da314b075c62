//! Encodes and decodes nldev, the protocol that Linux speaks on `NETLINK_RDMA`.
//!
//! It knows every [`Command`] and every [`AttributeId`] of Linux 6.12, with the [`Policy`] that
//! Linux holds requests to, and it carries unknown ones unchanged. There are two layers:
//!
//! - [`Messages`], [`Attributes`] and [`Writer`] borrow their bytes and allocate nothing. They
//!   accept what Linux accepts, and no input makes them panic. A server wants these.
//! - [`Message`] owns typed [`Value`]s. A client wants this.
//!
//! ```
//! use pinfork_nldev::{AttributeId, Command, Header, Message, Messages, Value, Writer};
//!
//! // The request that libibverbs sends to find a device's node.
//! let mut datagram = Vec::new();
//! Writer::message(&mut datagram, Header::request(Command::GET_CHARDEV, 0, 1), |writer| {
//!     writer.u32(AttributeId::DEV_INDEX, 0);
//!     writer.string(AttributeId::CHARDEV_TYPE, "uverbs");
//! })?;
//!
//! let view = Messages::new(&datagram).next().unwrap();
//! let kind = view.attributes().get(AttributeId::CHARDEV_TYPE).unwrap();
//! assert_eq!(kind.as_str(), Some("uverbs"));
//!
//! let typed = Message::new(Command::GET_CHARDEV)
//!     .with(AttributeId::DEV_INDEX, Value::U32(0))
//!     .with(AttributeId::CHARDEV_TYPE, Value::String("uverbs".into()));
//! assert_eq!(Message::decode(view), Some(typed));
//! # Ok::<(), pinfork_nldev::TooLong>(())
//! ```
//!
//! With the default feature `netlink-packet-core`, [`Message`] implements that crate's traits;
//! `examples/devices.rs` uses it with `netlink-sys` to list a real kernel's devices. Without the
//! feature, this crate is `no_std` + `alloc`. With the default feature `bytes`, [`Writer`] also
//! fills a `BytesMut`.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod buffer;
mod command;
mod header;
mod id;
mod message;
#[cfg(feature = "netlink-packet-core")]
mod packet_core;
mod policy;
mod view;
mod writer;

pub use command::Command;
pub use header::Header;
pub use id::AttributeId;
pub use message::{Attribute, Message, Value};
pub use policy::{Policy, Type, Violation};
pub use view::{AttributeView, Attributes, MessageView, Messages};
pub use writer::{TooLong, Writer};

/// The protocol to open a netlink socket with.
pub const NETLINK_RDMA: i32 = 20;

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
