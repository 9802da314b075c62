//! Scattered frames, side by side in this process.

use std::io;
use std::ptr::NonNull;
use std::sync::Arc;

use rustix::mm::Advice;

use super::{Memory, bytes, size};
use crate::manager::PAGE_SIZE;
use crate::manager::address::Pages;
use crate::sys::Mapping;

/// A contiguous mapping of some frames, which a forked child does not inherit.
#[derive(Debug)]
pub(in crate::manager) struct View {
    mapping: Mapping,
    memory: Arc<Memory>,
}

impl View {
    /// Maps `pages` pages. Each extent gives some of them, and the first of their frames.
    pub(in crate::manager) fn new(
        memory: &Arc<Memory>,
        pages: u64,
        extents: impl Iterator<Item = (Pages, u64)>,
    ) -> io::Result<Self> {
        let mapping = Mapping::reserve(size(pages))?;
        for (pages, frame) in extents {
            mapping.overlay(bytes(&pages), memory.file(), frame * PAGE_SIZE)?;
        }
        mapping.advise(Advice::LinuxDontFork)?;
        // Only a head start for the driver, which would otherwise take a fault for each page.
        let _ = mapping.advise(Advice::LinuxPopulateRead);
        Ok(Self {
            mapping,
            memory: Arc::clone(memory),
        })
    }

    pub(in crate::manager) fn address(&self) -> NonNull<u8> {
        self.mapping.whole().cast()
    }
}

impl Drop for View {
    fn drop(&mut self) {
        if self.memory.is_inherited() {
            self.mapping.abandon();
        }
    }
}
