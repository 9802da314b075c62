//! A mock driver and a mock guest, which the tests, the benchmark and the fuzz target share.
//!
//! The driver is written from Linux's handlers, and knows nothing of the proxy's tables. It panics
//! on whatever would let a guest harm the host, so each use of it checks the proxy.

#![allow(dead_code, reason = "each user takes a part")]

pub(crate) mod card;
pub(crate) mod client;
pub(crate) mod guest;
mod linux;
pub(crate) mod script;
mod sys;

pub(crate) const RXE: u32 = 14;
pub(crate) const EFA: u32 = 17;

pub(crate) fn u32_at(bytes: &[u8], offset: usize) -> u32 {
    u32::from_ne_bytes(*bytes[offset..].first_chunk().unwrap())
}

pub(crate) fn u64_at(bytes: &[u8], offset: usize) -> u64 {
    u64::from_ne_bytes(*bytes[offset..].first_chunk().unwrap())
}
