//! The crate's unsafe code: where pointers and descriptors pass between this process and a driver.

#![allow(unsafe_code)]

mod host;
mod pinned;

pub use host::Host;
pub(crate) use host::{Node, open_node, submit};
pub use pinned::Pinned;

use pinfork_provider::Errno;

pub(crate) fn errno(error: rustix::io::Errno) -> Errno {
    Errno::from_raw(error.raw_os_error())
}
