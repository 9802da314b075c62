//! The probe guest: the easiest way for a sandbox kernel to earn evidence, and the most faithful.
//!
//! It is a tiny Linux [`program`] that maps, loads, stores and forks when told to on its standard
//! input. So the experiment goes through the kernel's own system calls, page faults and page tables.
//! You launch it, carry its input and output, and supply the pin, by implementing [`Sandbox`]. The
//! bytes are compared outside the guest.
//!
//! ```no_run
//! use pinfork_mm::probe::{self, Probe, Sandbox};
//! use pinfork_mm::{Evidence, confirm};
//!
//! fn earn<S: Sandbox>(launch: impl FnOnce(&[u8]) -> S) -> Option<Evidence> {
//!     let mut probe = Probe::new(launch(&probe::program())).ok()?;
//!     let report = confirm(&mut probe);
//!     report.verdict().evidence().filter(|evidence| evidence.is_complete()).cloned()
//! }
//! ```
//!
//! The guest needs no C library, stack or file. It calls `read`, `write`, `pipe2`, `getpid`,
//! `clone(SIGCHLD)`, `wait4`, `exit_group`, `mmap` and `munmap`. It also tries `mprotect`, `mremap`,
//! `madvise`, and `memfd_create` with `close`, any of which may give `ENOSYS`.

mod adapter;
mod guest;
mod image;
mod sys;

use core::fmt::Display;

use crate::{Access, Backing, Feature, Identity};

pub use adapter::{Probe, Process};
pub use guest::ProbeError;
pub use image::program;

/// A sandbox kernel in which the probe guest has been launched.
///
/// The methods that [`Subject`](crate::Subject) has too mean what they do there. A process is
/// named by the id that the guest knows it by.
pub trait Sandbox {
    /// A long-term pin, as `ibv_reg_mr` takes.
    type Pin;
    /// Why an operation failed. The text ends up in the report.
    type Error: Display;

    /// Puts `request` on the guest's standard input, and fills `reply` from its standard output.
    ///
    /// All of the guest's processes share those two, which must block. If a process dies of a signal
    /// no reply will come, so fail then, or after a time. Nothing more is asked after a failure,
    /// and what is left of the guest is yours to kill.
    fn exchange(&mut self, request: &[u8], reply: &mut [u8]) -> Result<(), Self::Error>;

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

    /// Releases a pin. The default drops it.
    fn unpin(&mut self, pin: Self::Pin) -> Result<(), Self::Error> {
        drop(pin);
        Ok(())
    }

    /// Whom the evidence will name.
    fn identity(&self) -> Option<Identity> {
        None
    }

    /// The size of a page. The default is 4 KiB, and 2 MiB for a huge one.
    ///
    /// A kernel that refuses `MAP_HUGETLB` need not say so here. One that ignores it saves some steps
    /// with `None`.
    fn page_size(&self, backing: Backing) -> Option<usize> {
        Some(match backing {
            Backing::Base => 4 << 10,
            Backing::TransparentHuge | Backing::Hugetlb => 2 << 20,
        })
    }

    /// Declares that no guest can ever use `feature`.
    fn lacks(&self, feature: Feature) -> bool {
        let _ = feature;
        false
    }

    /// Leaves a fork of `pid` the memory for only so many `pages`, until it is called with `None`.
    ///
    /// The guest cannot arrange that. For complete evidence, either write this method, or declare
    /// that the kernel lacks [`Feature::MemoryLimit`].
    fn limit_memory(&mut self, pid: u32, pages: Option<usize>) -> Result<Option<()>, Self::Error> {
        let _ = (pid, pages);
        Ok(None)
    }
}
