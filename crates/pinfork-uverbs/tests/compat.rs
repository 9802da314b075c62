//! Builds the frozen program of `tests/compat/` that uses this crate.

#[path = "../../../tests/compat/uverbs.rs"]
mod uverbs;
