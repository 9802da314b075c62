//! The probe guest: the easiest way for a sandbox kernel to earn evidence, and the most faithful.
//!
//! It is a tiny Linux [`program`] that maps, loads, stores and forks when told to on its standard
//! input. So the experiment goes through the kernel's own system calls, page faults and page tables.
//! You launch it, carry its input and output, and supply the pin, by implementing [`Runner`] and
//! [`Pinner`]. The bytes are compared outside the guest.
//!
//! ```no_run
//! use pinfork_mm::probe::{self, Pinner, Probe};
//! use pinfork_mm::{Evidence, confirm};
//!
//! fn earn<S: Pinner>(launch: impl FnOnce(&[u8]) -> S) -> Option<Evidence> {
//!     let mut probe = Probe::new(launch(&probe::program())).ok()?;
//!     let report = confirm(&mut probe);
//!     report.verdict().evidence().cloned()
//! }
//! ```
//!
//! The guest needs no C library, stack or file. It calls `read`, `write`, `pipe2`, `getpid`,
//! `clone(SIGCHLD)`, `wait4`, `exit_group`, `mmap` and `munmap`. It maps files from
//! `memfd_create`, with `close`. It also tries `mprotect`, `mremap`, `madvise`, `brk`, and a `clone`
//! that makes a thread or is a `vfork`. It does without any of those that the kernel refuses with
//! `ENOSYS`, `EINVAL`, `EOPNOTSUPP` or `EPERM`.

mod adapter;
mod guest;
mod image;
mod linux;
mod survey;
mod sys;

use core::fmt::Display;

use crate::{Access, Backing, Feature, Identity, Request};

pub use adapter::{Probe, ProbeSpace};
pub use guest::ProbeError;
pub use image::program;

/// A sandbox kernel in which the probe guest has been launched.
///
/// A process is named by the id that the guest knows it by.
pub trait Runner {
    /// Why an operation failed. The text ends up in the report.
    type Error: Display;

    /// Puts `request` on the guest's standard input, and fills `reply` from its standard output.
    ///
    /// All of the guest's processes share those two, which must block. If a process dies of a signal
    /// no reply will come, so fail then, or after a time. Nothing more is asked after a failure,
    /// and what is left of the guest is yours to kill.
    fn exchange(&mut self, request: &[u8], reply: &mut [u8]) -> Result<(), Self::Error>;

    /// Declares that no guest can ever use `feature`, as [`Processes`](crate::Processes::lacks) does.
    ///
    /// This is asked only about `Fork`, `SharedFiles`, `PrivateFiles`, `MemoryLimit` and
    /// `DeviceMappings`. The guest finds out the others for itself.
    fn lacks(&self, feature: Feature) -> bool;

    /// The size of a page, as [`Processes`](crate::Processes::page_size) has it.
    ///
    /// A kernel that refuses `MAP_HUGETLB` need not say so here.
    fn page_size(&self, backing: Backing) -> Option<usize>;

    /// Carries out for process `pid` a request that no system call makes:
    /// [`LimitMemory`](Request::LimitMemory) or [`MapDevice`](Request::MapDevice), unless the kernel
    /// lacks its feature.
    fn request(&mut self, pid: u32, request: Request<'_>) -> Result<u64, Self::Error>;
}

/// The pins of a kernel that runs the probe guest. They are as a [`Subject`](crate::Subject)'s.
pub trait Pinner: Runner {
    /// A long-term pin, as `ibv_reg_mr` takes.
    type Pin;

    /// Whom the evidence will name.
    fn identity(&self) -> Identity;

    /// Pins `len` bytes at `address` in process `pid`, by the code that pins for a real device.
    fn pin(
        &mut self,
        pid: u32,
        address: u64,
        len: usize,
        access: Access,
    ) -> Result<Self::Pin, Self::Error>;

    /// Reads as a device does, from `offset` bytes after the pin's first byte.
    fn device_read(
        &mut self,
        pin: &mut Self::Pin,
        offset: usize,
        bytes: &mut [u8],
    ) -> Result<(), Self::Error>;

    /// Writes as a device does, from `offset` bytes after the pin's first byte.
    fn device_write(
        &mut self,
        pin: &mut Self::Pin,
        offset: usize,
        bytes: &[u8],
    ) -> Result<(), Self::Error>;

    /// Releases a pin.
    fn unpin(&mut self, pin: Self::Pin) -> Result<(), Self::Error>;
}
