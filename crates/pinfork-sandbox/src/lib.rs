//! All that a sandbox kernel adds so that unmodified RDMA programs can use a real card and fork.
//!
//! A card does DMA into pinned pages. If `fork` makes them copy-on-write, the parent's next store
//! moves it off the page that the card still uses. So RDMA libraries ask the kernel, over
//! `NETLINK_RDMA`, whether its fork copies pinned pages. A [`Sandbox`] answers for your kernel, and
//! says 1 only after an experiment on that kernel has shown it to be true. It also proxies the
//! host's cards, through the very pin that the experiment tried.
//!
//! ```
#![doc = include_str!("../examples/embed.rs")]
//! ```
//!
//! | What forks your guests | Its [`Kernel`] | You write |
//! |---|---|---|
//! | pinfork's memory manager | [`Managed`] | A [`Machine`], unless [`Interpreter`] fits |
//! | A manager of your own | Yours | [`Kernel`] |
//! | The host | [`Host`] | Nothing |
//!
//! Each process is a [`Guest`], which takes its system calls. You keep its descriptors, as a
//! [`Task`], and some of them are pinfork's [`File`]s. `docs/embedding.md` is a tutorial.
//!
//! # What cannot be written
//!
//! A guest comes only from its sandbox,
//!
//! ```compile_fail,E0624
//! # use pinfork_sandbox::{Guest, Kernel, Sandbox};
//! fn adopt<K: Kernel>(sandbox: Sandbox<K>, foreign: K::Space) -> Guest<K> {
//!     Guest::new(sandbox, foreign)
//! }
//! ```
//!
//! no evidence can be brought in from elsewhere,
//!
//! ```compile_fail,E0308
//! # use pinfork_sandbox::{Report, TrialResult};
//! fn borrow_evidence(about_another_kernel: Report) -> TrialResult {
//!     about_another_kernel
//! }
//! ```
//!
//! and guests run on no other page tables than those that were tried:
//!
//! ```compile_fail,E0308
//! # use pinfork_sandbox::{Interpreter, Managed, Sandbox, manager::Platform};
//! fn run_on(sandbox: &Sandbox<Managed<Interpreter>>, untried: impl Platform) {
//!     sandbox.spawn(untried);
//! }
//! ```

#![forbid(unsafe_code)]

mod answer;
mod call;
mod experiment;
mod file;
mod guest;
mod host;
mod kernel;
mod managed;
mod options;
mod responder;
mod sandbox;
mod sysfs;
mod task;

pub use pinfork_devices::{
    Devices, Error as DevicesError, SysfsEntry, SysfsKind, SysfsOptions, SysfsTree,
};
pub use pinfork_mm::{
    Access, Backing, Experiment, Feature, Processes, Report, Request, Sharing, Verdict, manager,
};
#[cfg(feature = "vm-memory")]
pub use pinfork_provider::VmMemory;
pub use pinfork_provider::syscall::Arch;
pub use pinfork_provider::{CharDevice, Errno, GuestMemory, Inventory};
pub use pinfork_uverbs::{Addresses, IpNet, Limit, Pinned, Proxy};

pub use self::answer::Answer;
pub use self::call::{Call, Outcome};
pub use self::experiment::{Pipes, Trial, TrialResult};
pub use self::file::File;
pub use self::guest::Guest;
pub use self::host::Host;
pub use self::kernel::Kernel;
pub use self::managed::{Interpreter, Machine, Managed};
pub use self::options::Options;
pub use self::sandbox::Sandbox;
pub use self::task::{SimpleTask, Task};
