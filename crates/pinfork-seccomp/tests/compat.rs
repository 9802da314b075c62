//! Builds this crate's programs of `tests/compat/`.
#![cfg(feature = "oci")]

#[path = "../../../tests/compat/profile_formats.rs"]
mod profile_formats;

#[path = "../../../tests/compat/own_handshake.rs"]
mod own_handshake;
