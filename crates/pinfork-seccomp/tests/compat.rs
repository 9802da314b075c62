//! Builds this crate's program of `tests/compat/`.
#![cfg(feature = "oci")]

#[path = "../../../tests/compat/profile_formats.rs"]
mod profile_formats;
