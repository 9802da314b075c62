//! Serving OCI containers: the profile that makes a runtime hand over a container's seccomp
//! listener, and the handshake in which it does.
//!
//! ```
//! use pinfork_seccomp::oci::Profile;
//!
//! let base = Profile::from_json(br#"{
//!     "defaultAction": "SCMP_ACT_ALLOW",
//!     "syscalls": [{"names": ["kexec_load"], "action": "SCMP_ACT_ERRNO"}]
//! }"#)?;
//! let merged = base.merge("/run/pinfork/agent.sock")?;
//! assert!(merged.to_string().contains("SCMP_ACT_NOTIFY"));
//! assert_eq!(merged.merge("/run/pinfork/agent.sock")?, merged);
//! # Ok::<(), pinfork_seccomp::oci::ProfileError>(())
//! ```
//!
//! A runtime that is given that profile connects to the path for each process that it starts in the
//! container. Read the connection with a [`HandshakeReader`], and give the [`Handshake`]'s listener
//! to the container's supervisor. That can serve it only if [`Handshake::has_current_profile`].

mod error;
mod format;
mod handshake;
mod json;
mod keys;
mod length;
mod merge;
mod pattern;
mod profile;
mod rule;
mod typos;
mod unique_keys;
mod upgrade;
mod warnings;

pub use error::ProfileError;
pub use handshake::{Handshake, HandshakeError, HandshakeReader};
pub use profile::Profile;
