//! A mock driver and a mock guest, which the tests, the benchmark and the fuzz target share.
//!
//! The driver is written from Linux's handlers, and knows nothing of the proxy's tables. It panics
//! on whatever would let a guest harm the host, so each use of it checks the proxy.

#![allow(
    missing_docs,
    missing_debug_implementations,
    reason = "most items are Linux's names"
)]

pub mod card;
pub mod client;
mod drivers;
pub mod guest;
pub mod linux;
pub mod names;
pub mod queues;
pub mod script;
pub mod structures;
mod sys;

/// Of `enum rdma_driver_id`.
pub const MLX5: u32 = 1;
pub const RXE: u32 = 14;
pub const EFA: u32 = 17;
