#![doc = include_str!("../README.md")]

mod calls;
mod channel;
mod error;
mod filter;
mod memory;
mod notification;
#[cfg(feature = "oci")]
pub mod oci;
mod pair;
mod place;
mod procfs;
mod responder;
mod sockets;
mod supervisor;
mod sys;
mod trap;

pub use error::{Emulator, Error};
pub use filter::{install, probe};
pub use procfs::must_be_ancestor;
pub use supervisor::{Stop, Supervisor};
