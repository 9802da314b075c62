//! The steps, each a short script aimed at one way in which a memory manager goes wrong.

use alloc::vec;
use alloc::vec::Vec;
use core::fmt;
use core::ops::Range;

use crate::{Access, Backing};

/// How many ordinary pages a step works on.
pub(crate) const PAGES: usize = 3;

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
    /// Two pins have an unpinned page between them. Catches a fork that copies only one range.
    ScatteredPins,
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
        Self::ScatteredPins,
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
            Self::ScatteredPins => "scattered-pins",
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

    /// Its moves, where an ordinary page has `page` bytes.
    pub(super) fn script(self, page: usize) -> Vec<Move> {
        use Move::{CheckChildren, ChildrenExit, ChildrenWrite, DeviceWrites, Fill, Fork};
        use Move::{ParentWrites, Pin, UnpinOldest};
        let pages = |first: usize, count: usize| first * page..(first + count) * page;
        let (fill, pin) = (Fill(pages(0, PAGES)), Pin(pages(0, PAGES)));
        // The device goes first, as the parent's store would end any sharing before it was seen.
        let then_both_write = |moves: &[Move]| [moves, &[DeviceWrites, ParentWrites]].concat();
        match self {
            Self::NoFork => vec![fill, pin, ParentWrites, DeviceWrites],
            Self::ParentWrites => vec![fill, pin, Fork, ParentWrites],
            Self::DeviceWrites => {
                // On one page the child goes first, on the others the device.
                let child = ChildrenWrite(pages(2, 1));
                vec![fill, pin, Fork, child, DeviceWrites, CheckChildren]
            }
            Self::PinAfterFork => then_both_write(&[fill, Fork, pin]),
            // The last page is untouched, since a pin must not hold a shared zero page.
            Self::ReadOnlyPin => vec![Fill(pages(0, 2)), pin, Fork, ParentWrites],
            Self::ReadOnlyPinAfterFork => vec![fill, Fork, pin, ParentWrites],
            Self::TwoForks => then_both_write(&[fill, pin, Fork, DeviceWrites, Fork]),
            // Fewer bytes than two pages hold, yet on three pages.
            Self::PartialPin => then_both_write(&[fill, Pin(page - 7..2 * page + 9), Fork]),
            Self::OverlappingPins => {
                then_both_write(&[fill, Pin(pages(0, 2)), Pin(pages(1, 2)), UnpinOldest, Fork])
            }
            Self::ScatteredPins => {
                then_both_write(&[fill, Pin(pages(0, 1)), Pin(pages(2, 1)), Fork])
            }
            Self::ChildExits => then_both_write(&[fill, pin, Fork, ChildrenExit, Fork]),
            Self::TransparentHugePage | Self::HugetlbPage => {
                then_both_write(&[fill, Pin(pages(1, 1)), Fork])
            }
        }
    }
}

/// One line of a step's script. Ranges are offsets into the step's [`PAGES`] pages.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Move {
    /// The parent stores, and nothing is checked.
    Fill(Range<usize>),
    Pin(Range<usize>),
    UnpinOldest,
    /// The child lives on.
    Fork,
    ChildrenExit,
    /// The parent stores everywhere. The device must see it, and each child must be as it was.
    ParentWrites,
    /// The device stores through each pin. The parent must see it.
    DeviceWrites,
    /// The device's store has left each child as it was.
    CheckChildren,
    /// Each child stores. Neither the device nor the parent may see it.
    ChildrenWrite(Range<usize>),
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
            Self::ScatteredPins => "two pins with a gap between them both hold",
            Self::ChildExits => "a pin holds once a child has exited",
            Self::TransparentHugePage => "a pin on a transparent huge page holds",
            Self::HugetlbPage => "a pin on a hugetlb page holds",
        })
    }
}
