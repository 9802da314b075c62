//! A mock driver and a mock guest, which the tests, the benchmark and the fuzz target share.
//!
//! The driver is written from Linux's handlers, and knows nothing of the proxy's tables. It panics
//! on whatever would let a guest harm the host, so each use of it checks the proxy.

#![allow(dead_code, reason = "each user takes a part")]

pub(crate) mod card;
pub(crate) mod client;
mod drivers;
pub(crate) mod guest;
pub(crate) mod linux;
pub(crate) mod names;
pub(crate) mod queues;
pub(crate) mod script;
pub(crate) mod structures;
mod sys;

/// Of `enum rdma_driver_id`.
pub(crate) const MLX5: u32 = 1;
pub(crate) const RXE: u32 = 14;
pub(crate) const EFA: u32 = 17;
