//! The steps, each a short script aimed at one way in which a memory manager goes wrong.

use core::fmt;

use super::trial::{Operation, Trial, Went};
use crate::{Access, Backing, Subject};

/// One part of the experiment. Displays as the claim that it tests.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Step {
    /// Without any fork, device and CPU see each other's stores. Catches a pin that is a copy.
    NoFork,
    /// Pin, fork, and the parent stores while the child lives. Catches plain copy-on-write.
    ParentWrites,
    /// Pin, fork, and the device or the child stores first. Catches a child that shares the page.
    DeviceWrites,
    /// Fork, then pin. Catches a pin that does not unshare.
    PinAfterFork,
    /// Pin read-only, then fork. Catches a fork that copies only for writable pins.
    ReadOnlyPin,
    /// Fork, then pin read-only. Catches a pin that unshares only for writing.
    ReadOnlyPinAfterFork,
    /// Two children live at once. Catches state that the first fork leaves stale.
    TwoForks,
    /// A pin begins and ends inside pages. Catches rounding the wrong way.
    PartialPin,
    /// One of two overlapping pins is released. Catches a flag where a count is needed.
    OverlappingPins,
    /// A child exits, and another is forked. Catches an exit that undoes its parent's pin.
    ChildExits,
    /// Part of a transparent huge page is pinned.
    TransparentHugePage,
    /// Part of a hugetlb page is pinned. Catches Linux 5.9 to 5.11.
    HugetlbPage,
}

impl Step {
    pub(crate) const ALL: &[Self] = &[
        Self::NoFork,
        Self::ParentWrites,
        Self::DeviceWrites,
        Self::PinAfterFork,
        Self::ReadOnlyPin,
        Self::ReadOnlyPinAfterFork,
        Self::TwoForks,
        Self::PartialPin,
        Self::OverlappingPins,
        Self::ChildExits,
        Self::TransparentHugePage,
        Self::HugetlbPage,
    ];

    /// A name that never changes, such as `parent-writes`.
    pub fn name(self) -> &'static str {
        match self {
            Self::NoFork => "no-fork",
            Self::ParentWrites => "parent-writes",
            Self::DeviceWrites => "device-writes",
            Self::PinAfterFork => "pin-after-fork",
            Self::ReadOnlyPin => "read-only-pin",
            Self::ReadOnlyPinAfterFork => "read-only-pin-after-fork",
            Self::TwoForks => "two-forks",
            Self::PartialPin => "partial-pin",
            Self::OverlappingPins => "overlapping-pins",
            Self::ChildExits => "child-exits",
            Self::TransparentHugePage => "transparent-huge-page",
            Self::HugetlbPage => "hugetlb-page",
        }
    }

    pub(crate) fn backing(self) -> Backing {
        match self {
            Self::TransparentHugePage => Backing::TransparentHuge,
            Self::HugetlbPage => Backing::Hugetlb,
            _ => Backing::Base,
        }
    }

    pub(crate) fn access(self) -> Access {
        match self {
            Self::ReadOnlyPin | Self::ReadOnlyPinAfterFork => Access::ReadOnly,
            _ => Access::ReadWrite,
        }
    }

    pub(crate) fn run<S: Subject + ?Sized>(self, subject: &mut S) -> Went<S> {
        Trial::run(subject, self, |trial| self.script(trial))
    }

    fn script<S: Subject + ?Sized>(self, t: &mut Trial<'_, S>) -> Went<S> {
        let (all, page, access) = (t.all(), t.page, self.access());
        // The last page stays untouched where that matters: a pin must not hold a shared zero page.
        t.fill(match self {
            Self::ReadOnlyPin => 0..2 * page,
            _ => all.clone(),
        })?;
        match self {
            Self::NoFork => {
                t.pin(all, access)?;
                t.parent_writes()?;
                t.device_writes()
            }
            Self::ParentWrites | Self::ReadOnlyPin => {
                t.pin(all, access)?;
                t.fork()?;
                t.parent_writes()?;
                t.check_children(Operation::ParentStore)
            }
            Self::DeviceWrites => {
                t.pin(all, access)?;
                t.fork()?;
                // On one page the child goes first, on the others the device.
                t.children_write(2 * page..3 * page)?;
                t.device_writes()?;
                t.check_children(Operation::DeviceStore)
            }
            Self::PinAfterFork => {
                t.fork()?;
                t.pin(all, access)?;
                both_write(t)
            }
            Self::ReadOnlyPinAfterFork => {
                t.fork()?;
                t.pin(all, access)?;
                t.parent_writes()?;
                t.check_children(Operation::ParentStore)
            }
            Self::TwoForks => {
                t.pin(all, access)?;
                t.fork()?;
                t.device_writes()?;
                t.fork()?;
                both_write(t)
            }
            Self::PartialPin => {
                // Fewer bytes than two pages hold, yet on three pages.
                t.pin(page - 7..2 * page + 9, access)?;
                t.fork()?;
                both_write(t)
            }
            Self::OverlappingPins => {
                t.pin(0..2 * page, access)?;
                t.pin(page..3 * page, access)?;
                t.unpin_oldest()?;
                t.fork()?;
                both_write(t)
            }
            Self::ChildExits => {
                t.pin(all, access)?;
                t.fork()?;
                t.oldest_child_exits()?;
                t.fork()?;
                both_write(t)
            }
            Self::TransparentHugePage | Self::HugetlbPage => {
                t.pin(page..2 * page, access)?;
                t.fork()?;
                both_write(t)
            }
        }
    }
}

/// The device goes first, because the parent's store would end any sharing before it was seen.
fn both_write<S: Subject + ?Sized>(t: &mut Trial<'_, S>) -> Went<S> {
    t.device_writes()?;
    t.parent_writes()?;
    t.check_children(Operation::ParentStore)
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::NoFork => "a device and the CPU see each other's stores",
            Self::ParentWrites => "after a fork, the parent's stores reach the device",
            Self::DeviceWrites => "after a fork, the device's stores miss the child",
            Self::PinAfterFork => "a pin taken after a fork is the parent's alone",
            Self::ReadOnlyPin => "a read-only pin holds across a fork",
            Self::ReadOnlyPinAfterFork => "a read-only pin taken after a fork holds",
            Self::TwoForks => "a pin holds across a second fork",
            Self::PartialPin => "a pin on part of a page holds",
            Self::OverlappingPins => "a pin holds once an overlapping one is released",
            Self::ChildExits => "a pin holds once a child has exited",
            Self::TransparentHugePage => "a pin on a transparent huge page holds",
            Self::HugetlbPage => "a pin on a hugetlb page holds",
        })
    }
}
