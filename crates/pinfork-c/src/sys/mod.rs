//! The boundary with C. Its comments on public items become the header's, in this order.

#![allow(unsafe_code)]
// The header says once, for all functions, what their pointers must be.
#![allow(clippy::missing_safety_doc)]

pub(crate) mod sandboxes;

pub(crate) mod devices;

pub(crate) mod kernel;
pub(crate) mod requests;

pub(crate) mod guests;

pub(crate) mod calls;
pub(crate) mod task;

pub(crate) mod files;
pub(crate) mod paths;

pub(crate) mod callbacks;
pub(crate) mod pin;
pub(crate) mod pointers;
#[cfg(not(feature = "std"))]
pub(crate) mod runtime;
