//! Encodes and decodes nldev, the protocol that Linux speaks on `NETLINK_RDMA`.
#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod command;
mod header;
mod id;
mod policy;
mod view;
mod writer;

pub use command::Command;
pub use header::Header;
pub use id::AttributeId;
pub use policy::{Policy, Type, Violation};
pub use view::{AttributeView, Attributes, MessageView, Messages};
pub use writer::{TooLong, Writer};
