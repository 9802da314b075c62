//! Bugs that a test can plant in the real operations, one at a time. Each has a hook in its place.

use std::cell::Cell;

use super::Context;
use super::backing::Segment;
use super::frames::Frames;
use super::region::Region;
use super::supply::Need;
use crate::Access;
use crate::manager::address::Pages;
use crate::manager::sync::lock;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::manager) enum Bug {
    ForkSharesPinsInReadOnlyMappings,
    ForkSharesPinsOnPrivateFiles,
    ForkSharesPinsOfChildren,
    /// As one would that goes by what the CPU has dirtied.
    ForkSharesPinsThatTheCpuLacks,
    ForkSharesPinsBesideDevices,
    ForkSharesPinsWhenMemoryIsShort,
    ForkSharesPinsWhenItRecycles,
    ForkSharesPinsPastTheHundredth,
    /// Its plan is what it would be if the pin of page 0 had come in just after it.
    ForkMissesAPinThatRaced,
    ForkLeavesTheParentWritable,
    ForkLeavesOldBytesInRecycledFrames,
    ReadOnlyPinDoesNotUnshare,
    SystemCallCopiesWhatItStoresTo,
    ProtNoneMovesPages,
    DoForkMovesPages,
    GrowingRemapCopies,
    GatheringMovesPinnedFrames,
    FailedPinReleasesOtherPins,
    UnpinReleasesOverlappingPins,
    DiscardReleasesPins,
    ExitReleasesPins,
    HostAddressIsThatOfTheFirstExtent,
}

thread_local! {
    pub(in crate::manager) static PLANTED: Cell<Option<Bug>> = const { Cell::new(None) };
    /// Turns the guard off, to show what a bug would do.
    pub(in crate::manager) static UNGUARDED: Cell<bool> = const { Cell::new(false) };
}

impl Bug {
    pub(in crate::manager) fn is_planted(self) -> bool {
        PLANTED.get() == Some(self)
    }
}

pub(super) fn takes_for_ready(segments: &[Segment], access: Access) -> bool {
    Bug::ReadOnlyPinDoesNotUnshare.is_planted()
        && access == Access::ReadOnly
        && segments.iter().all(|segment| segment.frame.is_some())
}

impl Frames {
    /// Unpins in the place of the real code, which could not bear the counts that bugs leave.
    pub(super) fn unpins_with_bugs(&self, extents: &[Pages]) -> bool {
        let released = match PLANTED.get() {
            Some(Bug::UnpinReleasesOverlappingPins) => u32::MAX,
            Some(_) => 1,
            None => return false,
        };
        self.release_pins(extents.iter().cloned(), released);
        true
    }

    fn release_pins(&self, extents: impl Iterator<Item = Pages>, released: u32) {
        let mut pinned = Vec::new();
        for frames in extents {
            self.users(frames.clone(), frames.start, |frames, _, users| {
                pinned.extend((users.pins > 0).then_some(frames));
            });
        }
        self.discard(self.update(pinned, |users| {
            users.pins = users.pins.saturating_sub(released)
        }));
    }
}

impl Context<'_> {
    /// Whether a fork takes these pinned pages for unpinned, after it has found `found` runs.
    pub(super) fn overlooks_pin(&self, pages: &Pages, region: &Region, found: usize) -> bool {
        let space = &*self.space;
        match PLANTED.get() {
            Some(Bug::ForkSharesPinsInReadOnlyMappings) => !region
                .protection
                .contains(crate::manager::Protection::WRITE),
            Some(Bug::ForkSharesPinsOnPrivateFiles) => region.file.is_some(),
            Some(Bug::ForkSharesPinsOfChildren) => lock(&space.family).first() != Some(&space.id),
            Some(Bug::ForkSharesPinsThatTheCpuLacks) => !space.cache.shows(pages.start),
            Some(Bug::ForkSharesPinsBesideDevices) => !space.cache.devices.is_empty(),
            Some(Bug::ForkSharesPinsWhenMemoryIsShort) => space.fork_copy_limit.is_some(),
            Some(Bug::ForkSharesPinsWhenItRecycles) => self.frames.options.recycle_limit > 0,
            Some(Bug::ForkSharesPinsPastTheHundredth) => found >= 100,
            Some(Bug::ForkMissesAPinThatRaced) => {
                pages.contains(&crate::manager::tests::page(0).page())
            }
            _ => false,
        }
    }

    /// Copies `pages` to other frames, pinned or not, if `bug` is planted.
    pub(super) fn move_if(&mut self, bug: Bug, pages: &Pages) {
        if bug.is_planted() {
            let moves = self
                .space
                .table
                .within(pages.clone())
                .map(|(pages, frame)| Need {
                    pages,
                    source: Some(frame),
                    ..Need::default()
                });
            self.move_frames(moves.collect());
        }
    }

    /// Takes the pins off the frames of `pages`, if `bug` is planted.
    pub(super) fn unpin_if(&self, bug: Bug, pages: &Pages) {
        if bug.is_planted() {
            (self.frames).release_pins(self.space.table.frames(pages.clone()), u32::MAX);
        }
    }
}
