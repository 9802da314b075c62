//! Builds the frozen programs of `tests/compat/` that need only this crate.

#[path = "../../../tests/compat/strict_evidence.rs"]
mod strict_evidence;
