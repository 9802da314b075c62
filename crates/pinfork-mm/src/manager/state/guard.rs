//! The two rules that keep a device and its guest on the same frames, checked at every change.
//!
//! 1. A pinned private frame is never shared.
//! 2. No page leaves a pinned frame, unless the guest unmaps, replaces, discards or truncates it.
//!
//! The operations plan so as to keep them. But the experiment tries only a sample of what guests
//! do, so each plan must also get past the checks here, which go by the ledger and not by the plan.
//! A change that would break a rule is refused before any table is touched, and the manager loses
//! its evidence for good.

use super::Context;
use super::frames::Frames;
use super::supply::Grant;
use super::table::{EVERYTHING, Table};
use crate::manager::Error;
use crate::manager::address::{Pages, count, moved_to};
use crate::manager::error::Result;

impl Frames {
    /// Plain copy-on-write exists to break the rules, and never earns evidence.
    fn is_guarded(&self) -> bool {
        #[cfg(test)]
        if super::bugs::UNGUARDED.get() {
            return false;
        }
        self.options.early_copy
    }

    fn refuse(&self, change: &'static str) -> Error {
        self.identity.refute();
        let error = Error::Guard(change);
        tracing::error!(%error, "copy-on-fork is withdrawn");
        error
    }

    /// Adds a child's map to the frames of `extents`, or to none.
    pub(super) fn share(&self, extents: &[(Pages, u64)]) -> Result<()> {
        let runs = || extents.iter().map(|(pages, frame)| moved_to(*frame, pages));
        let mut any_pinned = false;
        for frames in runs() {
            any_pinned |= self.hold(frames).pins > 0;
        }
        if any_pinned && self.is_guarded() {
            self.release(runs().collect());
            return Err(self.refuse("a fork would have shared a pinned frame"));
        }
        Ok(())
    }
}

impl Context<'_> {
    /// Adds a pin to the frames of `table`, which are meant to be those of `pages`, or to none.
    pub(super) fn pin_frames(&self, pages: &Pages, table: &Table) -> Result<()> {
        if self.frames.is_guarded() && !self.has_as_its_own(pages, table) {
            let change = "a pin of private memory would have held a frame that is not its page's";
            return Err(self.frames.refuse(change));
        }
        if self.frames.pin(table).maps > 1 && self.frames.is_guarded() {
            self.frames.unpin(table.frames(EVERYTHING).collect());
            return Err(self.frames.refuse("a pin would have held a shared frame"));
        }
        Ok(())
    }

    /// Whether each private page of `pages` has the frame that `table` says, and not a file's.
    fn has_as_its_own(&self, pages: &Pages, table: &Table) -> bool {
        let length_and_frame = |(run, frame): (Pages, Option<u64>)| (count(&run), frame);
        let mut regions = self.space.regions.walk(pages.clone());
        regions.all(|(run, region)| {
            let pinned = table.walk(moved_to(run.start - pages.start, &run));
            let own = self.space.table.walk(run).map(length_and_frame);
            region.is_some_and(|region| region.shared)
                || (own.filter(|(_, frame)| frame.is_some())).eq(pinned.map(length_and_frame))
        })
    }

    /// Lets pages go to the frames of `grants`, or else frees those.
    pub(super) fn allow_moves(&self, grants: &[Grant]) -> Result<()> {
        let leaves_a_pin = |Grant { need, .. }: &Grant| {
            let is_pinned = |frames| self.frames.is_pinned(frames);
            need.file.is_none() && self.space.table.has_any(&need.pages, is_pinned)
        };
        if self.frames.is_guarded() && grants.iter().any(leaves_a_pin) {
            self.frames
                .release(grants.iter().map(Grant::frames).collect());
            return Err(self.frames.refuse("a page would have left a pinned frame"));
        }
        Ok(())
    }
}
