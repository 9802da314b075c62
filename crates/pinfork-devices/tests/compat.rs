//! The frozen program that uses this crate.

#[path = "../../../tests/compat/devices.rs"]
mod devices;
