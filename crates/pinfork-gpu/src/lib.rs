//! A buffer that the CPU and a GPU can both touch, and an experiment on what fork does to such
//! memory. CUDA and GDRCopy are loaded at run time, so nobody needs them to build or to start.
//!
//! ```
//! use pinfork_gpu::Gpu;
//!
//! match Gpu::open(0).and_then(|gpu| gpu.or_host_memory().buffer(4096)) {
//!     Ok(mut buffer) => {
//!         buffer.write(0, b"ready")?;
//!         let source = buffer.provenance().source();
//!         println!("{:#x}, from {source:?}", buffer.device_address()?);
//!     }
//!     Err(error) => println!("{error}"),
//! }
//! # Ok::<(), pinfork_gpu::PinError>(())
//! ```
//!
//! Nothing here is evidence for `COPY_ON_FORK`. The CUDA part has run on one GPU, and GDRCopy's
//! mappings only on stand-ins.

mod buffer;
mod chain;
mod fork;
mod sys;

pub use buffer::Buffer;
pub use chain::Gpu;
pub use fork::{AfterFork, ChildGets, MemoryKind};
#[doc(no_inline)]
pub use pinfork_mm::host::{PinError, PinErrorKind, Property, Provenance};

type Result<T> = std::result::Result<T, PinError>;
