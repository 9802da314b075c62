//! Pinned pages across fork: an experiment that confirms they stay put, and a memory manager that
//! keeps them so.
//!
//! A device does DMA into pinned pages. If fork makes them copy-on-write, the parent's next store
//! moves it to a new page, the device stays on the old one, and data is lost with no error. Whoever
//! tells a program that fork is safe should therefore know it. [`confirm`] finds out: it pins, forks,
//! stores and compares bytes on any memory manager that implements [`Subject`]. Only a passed
//! experiment yields [`Evidence`], which `pinfork-provider` needs in order to say `COPY_ON_FORK=1`.
//!
//! Evidence names its subject, and says what was assumed. Confirm whatever forks the guest: a
//! sandbox kernel is best confirmed through module `probe`. For a process that the host kernel forks:
//!
//! ```
//! # #[cfg(feature = "host")] {
//! use pinfork_mm::Verdict;
//! use pinfork_mm::host::{self, PinSources};
//!
//! let found = host::confirm(&PinSources::default());
//! for (step, outcome) in found.report().steps() {
//!     println!("{step}: {outcome:?}");
//! }
//! match found.verdict() {
//!     Verdict::Confirmed(evidence) => println!("assumed: {:?}", evidence.assumed()),
//!     // Refuted, with the bytes that differed, or unconfirmed, with what to do about it.
//!     verdict => eprintln!("copy-on-fork is {verdict}"),
//! }
//! # }
//! ```
//!
//! # Features
//!
//! With none, the crate is `no_std` + `alloc` and has no unsafe code. All are on by default. Each
//! brings in those before it, and the last two need `std` and Linux.
//!
//! - `probe`: module `probe`, a guest program through which a sandbox kernel earns its evidence.
//! - `host`: module `host`, the host's long-term pins and the experiment on its kernel.
//! - `manager`: module `manager`, a memory manager for sandbox kernels that passes the experiment.

#![cfg_attr(not(any(feature = "host", test)), no_std)]
#![cfg_attr(not(feature = "probe"), forbid(unsafe_code))]

extern crate alloc;

mod experiment;
#[cfg(feature = "host")]
pub mod host;
#[cfg(feature = "manager")]
pub mod manager;
#[cfg(all(
    feature = "probe",
    target_endian = "little",
    any(target_arch = "x86_64", target_arch = "aarch64")
))]
pub mod probe;
#[cfg(feature = "host")]
mod sys;

pub use experiment::evidence::{Evidence, Gap};
pub use experiment::identity::Identity;
pub use experiment::report::{Obstacle, Outcome, Refutation, Report, Verdict};
pub use experiment::request::{Feature, Request, Storer};
pub use experiment::steps::Step;
pub use experiment::subject::{Access, Backing, Processes, Sharing, Subject};
pub use experiment::{Experiment, confirm};

#[cfg(all(doctest, feature = "host"))]
#[doc = include_str!("../README.md")]
struct Readme;
