//! The profile merge, against a model and against the real libseccomp, and the handshake.

mod handshake;
mod libseccomp;
mod model;
mod profile;
mod property;
#[allow(dead_code, reason = "the tests need only the table")]
#[path = "../../src/trap.rs"]
mod trap;
mod typed;
mod upgrade;
mod warnings;
