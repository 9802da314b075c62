//! Builds the program of `tests/compat/` that was written against the system-call layer.

#[path = "../../../tests/compat/syscall.rs"]
mod syscall;
