//! Copying into frames that the host has yet to allocate, where a fork spends its time.

use std::io;

use crate::manager::address::{BLOCK, Pages, count, in_blocks, moved_to, whole_blocks};
use crate::manager::sys::Memory;

/// Collects copies to consecutive frames, so that scattered pins cost few host calls.
///
/// The host spends longer on allocating a small page of a memfd than on filling it, and half as
/// long again as its own fork does on an anonymous one. One huge page in place of 512 wins that back.
pub(super) struct Copier<'a> {
    memory: &'a Memory,
    /// Each source, with the first of its frames. Those lie within one block.
    copies: Vec<(Pages, u64)>,
    /// Where they all go.
    frames: Pages,
}

impl<'a> Copier<'a> {
    pub(super) fn new(memory: &'a Memory) -> Self {
        Self {
            memory,
            copies: Vec::new(),
            frames: 0..0,
        }
    }

    /// Copies `source` to the frames from `first`, at the latest on [`flush`](Self::flush).
    pub(super) fn add(&mut self, source: Pages, first: u64) -> io::Result<()> {
        if first != self.frames.end {
            self.flush()?;
            self.frames = first..first;
        }
        self.frames.end += count(&source);
        for frames in in_blocks(moved_to(first, &source)) {
            let source = moved_to(source.start + (frames.start - first), &frames);
            match self.copies.last_mut() {
                Some((last, to))
                    if last.end == source.start && *to / BLOCK == frames.start / BLOCK =>
                {
                    last.end = source.end;
                }
                _ => self.copies.push((source, frames.start)),
            }
        }
        Ok(())
    }

    pub(super) fn flush(&mut self) -> io::Result<()> {
        let blocks = whole_blocks(&self.frames);
        let huge = self.memory.fault_in_huge(&blocks);
        for copies in self.copies.chunk_by(|a, b| a.1 / BLOCK == b.1 / BLOCK) {
            let first = copies[0].1;
            if huge && blocks.contains(&first) {
                (copies.iter()).for_each(|(source, to)| self.memory.copy(source, *to));
            } else {
                (self.memory).write_from(copies.iter().map(|(source, _)| source), first)?;
            }
        }
        self.copies.clear();
        Ok(())
    }
}
