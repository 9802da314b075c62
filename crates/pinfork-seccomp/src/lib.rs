#![doc = include_str!("../README.md")]

mod call;
mod channel;
mod emulate;
mod error;
mod filter;
#[cfg(feature = "oci")]
pub mod oci;
mod pair;
mod procfs;
mod receive;
mod responder;
mod sockets;
mod supervisor;
mod sys;
mod trap;

pub use error::Error;
pub use filter::{install, probe};
pub use procfs::must_be_ancestor;
pub use supervisor::{Stop, Supervisor};
