//! The steps: their names, and what each claims.

use core::fmt;

use crate::{Access, Backing};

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
    /// A child and a grandchild each pin and fork. Catches state that a fork does not pass on.
    PinsInChildren,
    /// New pages are mapped over a pin. Catches a "device" that follows addresses.
    ReplacedPages,
    /// Pinned pages are made read-only and writable again, without a fork and across one.
    /// Catches Linux 5.10.
    Protect,
    /// A mapping is split under a pin. Catches a mark that only one part keeps.
    SplitMapping,
    /// Pinned pages move to another address. Catches pins that are recorded by address.
    Remap,
    /// A shared mapping of a file is pinned. Catches a fork that copies what it should share.
    SharedFile,
    /// A private mapping of a file is pinned. Catches a pin on the file's own page.
    PrivateFile,
    /// A fork has no memory for the copy. Catches one that shares the page instead of failing.
    ForkWithoutMemory,
    /// Two pins lie to each other in every way, and pins lie across borders in memory.
    PinShapes,
    /// A page's past, its kind of memory, who pins it and how, and what else happens to it and when,
    /// are crossed with each other.
    CrossedCases,
    /// A seeded sequence of all the operations, across children and grandchildren.
    Walk,
    /// Up to 1,030 pins on one page, on scattered pages and in many mappings.
    ManyPins,
    /// Pins of up to 17 MiB, across page tables.
    LargePins,
    /// Up to 260 children, at once and in turn, and 18 generations.
    ManyForks,
    /// One thread pins and stores while another forks. Only the whole experiment runs it.
    Races,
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
        Self::PinsInChildren,
        Self::ReplacedPages,
        Self::Protect,
        Self::SplitMapping,
        Self::Remap,
        Self::SharedFile,
        Self::PrivateFile,
        Self::ForkWithoutMemory,
        Self::PinShapes,
        Self::CrossedCases,
        Self::Walk,
        Self::ManyPins,
        Self::LargePins,
        Self::ManyForks,
        Self::Races,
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
            Self::PinsInChildren => "pins-in-children",
            Self::ReplacedPages => "replaced-pages",
            Self::Protect => "protect",
            Self::SplitMapping => "split-mapping",
            Self::Remap => "remap",
            Self::SharedFile => "shared-file",
            Self::PrivateFile => "private-file",
            Self::ForkWithoutMemory => "fork-without-memory",
            Self::ManyPins => "many-pins",
            Self::LargePins => "large-pins",
            Self::ManyForks => "many-forks",
            Self::Walk => "walk",
            Self::PinShapes => "pin-shapes",
            Self::CrossedCases => "crossed-cases",
            Self::Races => "races",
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

    /// Whether every subject must get through it, whatever its limits.
    pub(crate) fn is_basic(self) -> bool {
        self as usize <= Self::HugetlbPage as usize
    }

    /// Whether it asks for so much that a sound subject may well refuse.
    pub(crate) fn seeks_limits(self) -> bool {
        matches!(self, Self::ManyPins | Self::LargePins | Self::ManyForks)
    }

    pub(crate) fn is_long(self) -> bool {
        self.seeks_limits()
            || matches!(
                self,
                Self::PinShapes | Self::CrossedCases | Self::Walk | Self::Races
            )
    }

    /// A hugetlb pool with just one free page would fail everyone's fork.
    pub(super) fn can_share_forks(self) -> bool {
        let alone = [
            Self::HugetlbPage,
            Self::PinsInChildren,
            Self::ForkWithoutMemory,
        ];
        !self.is_long() && !alone.contains(&self)
    }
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
            Self::PinsInChildren => "pins hold in a child and in a grandchild",
            Self::ReplacedPages => "a pin keeps its pages when others replace them",
            Self::Protect => "a pin holds when its pages are read-only for a while",
            Self::SplitMapping => "a pin holds when its mapping is split",
            Self::Remap => "a pin holds when its pages move to another address",
            Self::SharedFile => "a pinned page of a shared file stays shared with the child",
            Self::PrivateFile => "a pin on a private mapping of a file holds",
            Self::ForkWithoutMemory => {
                "a fork with no memory for the copy leaves the pin as it was"
            }
            Self::ManyPins => "many pins hold",
            Self::LargePins => "large pins hold",
            Self::ManyForks => "a pin holds across many forks",
            Self::PinShapes => "pins hold however they lie to each other",
            Self::CrossedCases => "a pin holds whatever its pages have been through",
            Self::Races => "pins and stores hold when they race with a fork",
            Self::Walk => "random operations give the bytes that a model predicts",
        })
    }
}
