//! The boundary with C. Its comments on public items become the header's.

#![allow(unsafe_code)]
// The header says once, for all functions, what their pointers must be.
#![allow(clippy::missing_safety_doc)]

pub(crate) mod calls;
pub(crate) mod manager;
pub(crate) mod pointers;
pub(crate) mod providers;
#[cfg(not(feature = "std"))]
mod runtime;
