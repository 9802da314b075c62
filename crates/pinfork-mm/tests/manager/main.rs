//! The memory manager, through its public API.

#![cfg(feature = "manager")]

mod harness;
mod model;
