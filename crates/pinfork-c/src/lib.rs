//! pinfork for sandbox kernels written in C. `include/pinfork.h` is the interface, and `install`
//! builds and installs the library. Rust programs use `pinfork-sandbox` instead.
//!
//! Module `sys` is the boundary. Behind it lies `pinfork-sandbox`, or without `std` module `bare`,
//! which makes a sandbox of the same shape from the provider and the experiment alone.

#![no_std]

extern crate alloc;
#[cfg(feature = "std")]
extern crate std;

/// cbindgen:ignore
#[cfg(not(feature = "std"))]
mod bare;
mod failure;
mod handles;
/// cbindgen:ignore
#[cfg(feature = "std")]
mod hosted;
mod processes;
mod sys;

#[cfg(not(feature = "std"))]
use self::bare as backend;
pub use self::handles::{File, Guest, Mapping, Sandbox};
#[cfg(feature = "std")]
use self::hosted as backend;
pub use self::sys::calls::*;
pub use self::sys::devices::*;
pub use self::sys::files::*;
pub use self::sys::guests::*;
pub use self::sys::kernel::*;
pub use self::sys::paths::*;
pub use self::sys::pointers::PINFORK_MESSAGE_SIZE;
pub use self::sys::requests::*;
pub use self::sys::sandboxes::*;
pub use self::sys::task::Task;
