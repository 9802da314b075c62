//! A mock of Linux's `rdma_cm`, and a guest that reaches it through the proxy.
//!
//! The mock panics at whatever the proxy must not send. Both are written from `rdma_user_cm.h`, and
//! share no definition with the proxy.

#![allow(missing_docs, missing_debug_implementations)]

mod guest;
mod linux;
pub mod network;
mod script;
pub mod wire;

pub use guest::{Event, Guest};
pub use linux::Linux;
pub use script::play;
