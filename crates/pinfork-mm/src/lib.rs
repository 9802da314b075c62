//! Pinned pages across fork: an experiment that confirms they stay put, and a memory manager that keeps them so.

#![cfg_attr(not(any(feature = "host", test)), no_std, forbid(unsafe_code))]

extern crate alloc;
// For the toy memory manager, which unit tests share with `tests/`.
#[cfg(test)]
extern crate self as pinfork_mm;

mod experiment;
#[cfg(feature = "host")]
pub mod host;

pub use experiment::confirm;
pub use experiment::evidence::Evidence;
pub use experiment::report::{Obstacle, Outcome, Refutation, Report, Verdict};
pub use experiment::steps::Step;
pub use experiment::subject::{Access, Backing, Subject};
