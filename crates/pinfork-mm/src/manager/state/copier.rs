//! Copying into frames that the host has yet to allocate, where a fork spends its time.

use std::io;

use crate::manager::address::{BLOCK, Pages, count, in_blocks, moved_to};
use crate::manager::sys::Memory;

/// Collects copies to consecutive frames, so that scattered pins cost few host calls.
///
/// The host spends longer on allocating a small page of a memfd than on filling it, and half as
/// long again as its own fork does on an anonymous one. One huge page in place of 512 wins that back.
pub(super) struct Copier<'a> {
    memory: &'a Memory,
    sources: Vec<Pages>,
    /// Where they go, within one block.
    frames: Pages,
}

impl<'a> Copier<'a> {
    pub(super) fn new(memory: &'a Memory) -> Self {
        Self {
            memory,
            sources: Vec::new(),
            frames: 0..0,
        }
    }

    /// Copies `source` to the frames from `first`, at the latest on [`flush`](Self::flush).
    pub(super) fn add(&mut self, source: Pages, first: u64) -> io::Result<()> {
        for frames in in_blocks(moved_to(first, &source)) {
            if frames.start != self.frames.end || frames.start.is_multiple_of(BLOCK) {
                self.flush()?;
                self.frames.start = frames.start;
            }
            self.frames.end = frames.end;
            let source = moved_to(source.start + (frames.start - first), &frames);
            match self.sources.last_mut() {
                Some(last) if last.end == source.start => last.end = source.end,
                _ => self.sources.push(source),
            }
        }
        Ok(())
    }

    pub(super) fn flush(&mut self) -> io::Result<()> {
        if self.sources.is_empty() {
            return Ok(());
        }
        let mut to = self.frames.start;
        if self.memory.fault_in_huge(&self.frames) {
            for source in &self.sources {
                self.memory.copy(source, to);
                to += count(source);
            }
        } else {
            self.memory.write_from(&self.sources, to)?;
        }
        self.sources.clear();
        Ok(())
    }
}
