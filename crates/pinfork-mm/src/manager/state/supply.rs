//! New frames for a fault, a pin or a fork: all that it needs, filled, or none.
//!
//! Everything that can fail happens here, before any table changes.

use super::copier::Copier;
use super::frames::Frames;
use super::region::FileId;
use crate::manager::address::{Pages, count, moved_to};
use crate::manager::error::Result;
use crate::manager::sys::Memory;
use crate::manager::{Error, Limit};

/// Pages that need frames of their own.
#[derive(Clone, Debug)]
pub(super) struct Need {
    /// The file whose pages they are, or `None` for the address space's.
    pub(super) file: Option<FileId>,
    pub(super) pages: Pages,
    /// The first of the frames to copy, or `None` for zeros.
    pub(super) source: Option<u64>,
}

/// A need, or part of one, with the first of its frames. They have one map, to be entered in a table.
#[derive(Debug)]
pub(super) struct Grant {
    pub(super) need: Need,
    pub(super) frame: u64,
    pub(super) from_reserve: bool,
}

impl Grant {
    /// The frames to copy, and the first to copy them to.
    fn copy(&self) -> Option<(Pages, u64)> {
        Some((moved_to(self.need.source?, &self.need.pages), self.frame))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    /// The host may allocate the frames when they are first touched.
    Access,
    /// The host must allocate them now.
    Pin,
    /// The sources are pinned, and the reserve is for this.
    Fork,
}

impl Frames {
    /// Meets every need, if `other_extents` can also be recorded.
    pub(super) fn supply(
        &mut self,
        needs: Vec<Need>,
        other_extents: usize,
        purpose: Purpose,
    ) -> Result<Vec<Grant>> {
        let total: u64 = needs.iter().map(|need| count(&need.pages)).sum();
        if total > self.free.frames() + self.reserve.frames() {
            return Err(Error::Limit(Limit::Memory));
        }
        let from_reserve = match purpose {
            Purpose::Fork => total.min(self.reserve.frames()),
            Purpose::Access | Purpose::Pin => total.saturating_sub(self.free.frames()),
        };
        let warm = self.reserve.take(from_reserve);
        let cold = self.free.take(total - from_reserve);
        let grants = distribute(needs, &warm, &cold);

        // A grant can cut an extent in two, and a pin records each once more.
        let each = if purpose == Purpose::Fork {
            1
        } else {
            2 + usize::from(purpose == Purpose::Pin)
        };
        let ready = self.allow_extents(each * grants.len() + other_extents);
        if let Err(error) = ready.and_then(|()| fill_cold(&self.memory, &grants, &cold, purpose)) {
            warm.into_iter()
                .for_each(|frames| self.reserve.give(frames));
            cold.into_iter().for_each(|frames| self.discard(frames));
            return Err(error);
        }
        // This cannot fail, so it comes last: the reserve must only ever get zeros back.
        let copies = grants
            .iter()
            .filter(|grant| grant.from_reserve)
            .filter_map(Grant::copy);
        copies.for_each(|(source, first)| self.memory.copy(&source, first));
        warm.into_iter()
            .chain(cold)
            .for_each(|frames| self.hold(frames));
        Ok(grants)
    }
}

/// Deals the runs out to the needs, in order. There are exactly enough.
fn distribute(needs: Vec<Need>, warm: &[Pages], cold: &[Pages]) -> Vec<Grant> {
    let warm = warm.iter().map(|run| (run.clone(), true));
    let mut runs = warm
        .chain(cold.iter().map(|run| (run.clone(), false)))
        .peekable();
    let mut grants = Vec::with_capacity(needs.len());
    for mut need in needs {
        while !need.pages.is_empty()
            && let Some((run, from_reserve)) = runs.peek_mut()
        {
            let len = count(run).min(count(&need.pages));
            let pages = need.pages.start..need.pages.start + len;
            grants.push(Grant {
                need: Need { pages, ..need },
                frame: run.start,
                from_reserve: *from_reserve,
            });
            run.start += len;
            need.pages.start += len;
            need.source = need.source.map(|source| source + len);
            runs.next_if(|(run, _)| run.is_empty());
        }
    }
    grants
}

fn fill_cold(memory: &Memory, grants: &[Grant], cold: &[Pages], purpose: Purpose) -> Result<()> {
    let mut copier = Copier::new(memory, purpose == Purpose::Fork);
    let mut copies = grants
        .iter()
        .filter(|grant| !grant.from_reserve)
        .filter_map(Grant::copy);
    let copied = copies.try_for_each(|(source, first)| match purpose {
        // Much registered memory has never been written, and a hole is a copy of that.
        Purpose::Fork => (source.zip(first..))
            .filter(|&(from, _)| !memory.is_zero(from))
            .try_for_each(|(from, to)| copier.add(from..from + 1, to)),
        Purpose::Access | Purpose::Pin => copier.add(source, first),
    });
    copied
        .and_then(|()| copier.flush())
        .map_err(Error::host("copy pages"))?;
    if purpose == Purpose::Pin {
        cold.iter()
            .try_for_each(|frames| fault_in(memory, frames))?;
    }
    Ok(())
}

/// Has the host allocate frames that are about to be pinned.
pub(super) fn fault_in(memory: &Memory, frames: &Pages) -> Result<()> {
    memory
        .fault_in(frames)
        .map_err(Error::host("allocate pages to pin"))
}
