//! Pinned pages across fork: an experiment that confirms they stay put, and a memory manager that keeps them so.

#![cfg_attr(not(feature = "host"), no_std, forbid(unsafe_code))]

extern crate alloc;

mod experiment;
#[cfg(feature = "host")]
pub mod host;

pub use experiment::confirm;
pub use experiment::evidence::Evidence;
pub use experiment::report::{Obstacle, Outcome, Refutation, Report, Verdict};
pub use experiment::steps::Step;
pub use experiment::subject::{Access, Backing, Subject};
