//! Having the host allocate new frames, and copying into them.

use std::io;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

#[cfg(test)]
use super::bugs::Bug;
use super::copier::Copier;
use super::frames::Frames;
use super::supply::{Grant, Origin, Purpose, runs};
use crate::manager::address::{BLOCK, count};
use crate::manager::budget::Budget;

/// The frames that a thread takes on at a time: 32 MiB, or less for the unit tests' small forks.
const SHARE: u64 = if cfg!(test) { BLOCK } else { 16 * BLOCK };

impl Frames {
    /// On an error the reserve's frames are still zeros, unless they were for a host's file.
    pub(super) fn fill_grants(&self, grants: &[Grant], purpose: Purpose) -> io::Result<()> {
        let fork = matches!(purpose, Purpose::Fork { .. });
        for (frames, origin) in runs(grants) {
            match origin {
                // Their last user may never have touched them.
                Origin::Recycled if fork => self.memory.fault_in_for_writing(&frames)?,
                // Only a fork is sure to overwrite every byte.
                Origin::Recycled => self.memory.discard(&frames)?,
                Origin::Free | Origin::Reserve => {}
            }
        }
        let is_allocated = |grant: &Grant| match grant.origin {
            Origin::Free => false,
            Origin::Reserve => true,
            Origin::Recycled => fork,
        };
        let (allocated, holes): (Vec<_>, Vec<_>) = grants.iter().cloned().partition(is_allocated);
        self.in_shares(&holes, fork, |share| self.fill_holes(share, purpose))?;
        self.in_shares(&allocated, fork, |share| {
            for grant in share {
                if let Some(source) = grant.source() {
                    #[cfg(test)]
                    if Bug::ForkLeavesOldBytesInRecycledFrames.is_planted()
                        && source.clone().all(|frame| self.memory.is_zero(frame))
                    {
                        continue;
                    }
                    self.memory.copy(&source, grant.frame);
                }
            }
            Ok(())
        })?;
        for grant in grants {
            if let Some(original) = &grant.need.original {
                original.copy_to(&self.memory, &grant.frames())?;
            }
        }
        Ok(())
    }

    fn fill_holes(&self, grants: &[Grant], purpose: Purpose) -> io::Result<()> {
        let memory = &*self.memory;
        let mut copier = Copier::new(memory);
        // A store would fill a hole without asking, and in a full cgroup that kills the embedder.
        let may_leave_holes = !self.budget.as_ref().is_some_and(Budget::has_cgroup);
        for grant in grants {
            match (grant.source(), purpose) {
                // Much registered memory has never been written, and a hole is a copy of that.
                (Some(source), Purpose::Fork { .. }) if may_leave_holes => (source
                    .zip(grant.frames()))
                .filter(|&(from, _)| !memory.is_zero(from))
                .try_for_each(|(from, to)| copier.add(from..from + 1, to))?,
                (Some(source), _) => copier.add(source, grant.frame)?,
                // A lone page is not worth a page table here, which it may not share with any other.
                (None, Purpose::Access) if count(&grant.need.pages) == 1 => {
                    memory.allocate(&grant.frames())?
                }
                // Mapped here too, or a driver's first pin of them would take a fault for each.
                (None, _) => {
                    memory.fault_in_huge(&grant.frames());
                    memory.fault_in(&grant.frames())?;
                }
            }
        }
        copier.flush()
    }

    /// Does `work` on all of `grants`, until it fails. A large fork shares it among lent threads.
    fn in_shares(
        &self,
        grants: &[Grant],
        fork: bool,
        work: impl Fn(&[Grant]) -> io::Result<()> + Sync,
    ) -> io::Result<()> {
        let total: u64 = grants.iter().map(|grant| count(&grant.need.pages)).sum();
        let Some(lender) = (self.options.lender.as_ref()).filter(|_| fork && total > SHARE) else {
            return work(grants);
        };
        let mut parts = Vec::new();
        for mut rest in grants.iter().cloned() {
            while !rest.need.pages.is_empty() {
                let len = count(&rest.need.pages).min(SHARE - rest.frame % SHARE);
                parts.push(rest.split_off_front(len));
            }
        }
        let shares: Vec<_> = (parts.chunk_by(|a, b| a.frame / SHARE == b.frame / SHARE)).collect();
        let (next, failure) = (AtomicUsize::new(0), OnceLock::new());
        let take_shares = || {
            while failure.get().is_none()
                && let Some(share) = shares.get(next.fetch_add(1, Relaxed))
            {
                if let Err(error) = work(share) {
                    failure.get_or_init(|| error);
                }
            }
        };
        lender.run(&take_shares);
        // The lender may have had no thread to spare.
        take_shares();
        failure.into_inner().map_or(Ok(()), Err)
    }
}
