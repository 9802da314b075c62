//! Unsafe code that the host's experiment and the manager share.

#![allow(unsafe_code)]

mod mapping;

pub(crate) use mapping::Mapping;
