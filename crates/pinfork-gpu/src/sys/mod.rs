//! CUDA, GDRCopy and fork, behind guards that release only in the process that made them.

#![allow(unsafe_code)]

mod child;
mod cuda;
mod gdr;
#[cfg(test)]
mod headers;
mod library;
mod memory;

pub(crate) use child::Child;
pub(crate) use cuda::Context;
pub(crate) use gdr::{Gdr, PinCall};
pub(crate) use memory::Memory;

use crate::{PinError, PinErrorKind};

/// GDRCopy pins whole pages of the GPU. Host pages are no larger.
const GPU_PAGE_SIZE: usize = 1 << 16;

pub(crate) fn failed(why: impl Into<String>) -> PinError {
    PinError::new(PinErrorKind::Failed, why)
}
