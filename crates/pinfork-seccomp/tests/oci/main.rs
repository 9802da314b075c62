//! The profile merge, against a model and against the real libseccomp, and the handshake.

mod handshake;
mod libseccomp;
mod model;
mod profile;
mod property;
mod traps;
mod typed;
mod upgrade;
mod warnings;
