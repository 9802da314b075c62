//! Scattered frames, side by side in this process.

use std::io;
use std::ptr::NonNull;
use std::sync::Arc;

use super::Memory;
use super::mapping::HostMapping;
use crate::manager::address::Pages;

/// A contiguous mapping of some frames, which a forked child does not inherit.
#[derive(Debug)]
pub(in crate::manager) struct View {
    mapping: HostMapping,
    memory: Arc<Memory>,
}

impl View {
    /// Maps `pages` pages. Each extent gives some of them, and the first of their frames.
    pub(in crate::manager) fn new(
        memory: &Arc<Memory>,
        pages: u64,
        extents: impl Iterator<Item = (Pages, u64)>,
    ) -> io::Result<Self> {
        let mut mapping = HostMapping::reserve(pages)?;
        for (pages, frame) in extents {
            mapping.overlay(&pages, memory.file(), frame)?;
        }
        mapping.advise(&(0..pages), libc::MADV_DONTFORK)?;
        Ok(Self {
            mapping,
            memory: Arc::clone(memory),
        })
    }

    pub(in crate::manager) fn address(&self) -> NonNull<u8> {
        self.mapping.span(&(0..0)).0
    }
}

impl Drop for View {
    fn drop(&mut self) {
        if self.memory.is_inherited() {
            self.mapping.abandon();
        }
    }
}
