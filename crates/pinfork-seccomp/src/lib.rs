#![doc = include_str!("../README.md")]

mod answers;
mod call;
mod error;
mod filter;
mod memory;
#[cfg(feature = "oci")]
pub mod oci;
mod paired;
mod procfs;
mod responder;
mod served;
mod sockets;
mod supervisor;
mod sys;
mod trap;
mod virtuals;
mod window;

pub use error::Error;
pub use filter::{install, probe};
pub use procfs::must_be_ancestor;
pub use supervisor::{Stop, Supervisor};
