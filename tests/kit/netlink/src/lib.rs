//! What the tests, benchmarks and fuzz targets of the socket share.

#![allow(
    missing_docs,
    missing_debug_implementations,
    reason = "only this workspace's tests use it"
)]

pub mod arena;
pub mod calls;
pub mod client;
pub mod events;
pub mod guest;
pub mod loopback;
pub mod recorded;
mod sys;
pub mod wild;

pub use sys::{CountingAllocator, allocations_in};
