//! pinfork for sandbox kernels written in C. `include/pinfork.h` is the interface, and `install`
//! builds and installs the library. Rust programs use `pinfork-provider` instead.

#![no_std]

extern crate alloc;
#[cfg(feature = "std")]
extern crate std;

mod failure;
mod provider;
mod sys;

pub use provider::{Provider, Socket};
pub use sys::calls::*;
pub use sys::manager::*;
pub use sys::pointers::PINFORK_MESSAGE_SIZE;
pub use sys::providers::*;
