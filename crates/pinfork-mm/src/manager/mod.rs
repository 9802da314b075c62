//! A memory manager for sandbox kernels whose fork copies pinned pages, as Linux's does.
//!
//! A [`Manager`] keeps a sandbox's memory in one sparse memfd. Each guest process has an
//! [`AddressSpace`], which takes its `mmap`, `munmap`, `mprotect`, `mremap`, `madvise`, `fork` and
//! page faults, and shows the result through your [`Platform`]. A device holds memory by a [`Pin`].
//!
//! ```
//! use pinfork_mm::Access;
//! use pinfork_mm::manager::{Manager, Mapping, Options, Placement, Protection};
//!
//! let manager = Manager::new(Options::default())?;
//! let parent = manager.address_space(())?;
//! let buffer = parent.map(Placement::Anywhere, 8192, Protection::READ_WRITE, Mapping::Private)?;
//! parent.write(buffer, b"old")?;
//! let pin = parent.pin(buffer, 3, Access::ReadWrite)?;
//!
//! let child = parent.fork(())?;
//! parent.write(buffer, b"new")?;
//!
//! let mut seen = [0; 3];
//! pin.read(0, &mut seen)?;
//! assert_eq!(&seen, b"new");
//! child.read(buffer, &mut seen)?;
//! assert_eq!(&seen, b"old");
//! # Ok::<(), pinfork_mm::manager::Error>(())
//! ```
//!
//! Everything here is `Send` and `Sync`, and there is no thread or global state. If your own
//! process forks, the child gets [`Error::Inherited`] from whatever it inherited, and dropping
//! those handles releases nothing of the parent's.

mod address;
mod budget;
mod counters;
mod cpu;
mod error;
mod file;
mod handle;
mod listing;
mod mirror;
mod options;
mod pin;
mod platform;
mod request;
mod shared;
mod space;
mod state;
mod subject;
mod sync;
mod sys;
#[cfg(test)]
mod tests;

pub use address::{Address, PAGE_SIZE};
pub use counters::Counters;
pub use cpu::Cpu;
pub use error::Error;
pub use file::MemoryFile;
pub use handle::Manager;
pub use listing::Region;
pub use mirror::Mirror;
pub use options::{Limit, Options};
pub use pin::Pin;
pub use platform::{DeviceMapping, DevicePlatform, Platform};
pub use request::{Advice, Fault, Mapping, Placement, Protection, Remap};
pub use space::AddressSpace;
pub use subject::{CpuSpace, OnCpus};
