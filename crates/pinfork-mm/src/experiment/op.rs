//! The operations that every step is written in.
//!
//! Processes, areas and pins go by numbers that the script chooses. An operation that names one
//! that does not exist is passed over, so any part of a script is a script.

use core::fmt;
use core::ops::Range;

use crate::{Access, Backing, Sharing, Storer};

/// The process that a script starts with.
pub(super) const FIRST: usize = 0;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Op {
    /// Makes an area: the pages, from 0, that later operations name.
    Map(Pages, Layout),
    /// Stores new bytes in the writable ones.
    Store(Pages),
    StoreBy(Pages, Storer),
    Load(Pages),
    Pin {
        pin: usize,
        pages: Pages,
        access: Access,
        /// It takes only a few bytes of its first and last page.
        partial: bool,
    },
    /// Asks for a writable pin on pages of which some are read-only or unmapped.
    FailingPin(Pages),
    Unpin(usize),
    DeviceStore(usize),
    DeviceLoad(usize),
    Fork {
        parent: usize,
        child: usize,
        /// There is memory for only so many pages, so it may fail.
        spare: Option<usize>,
    },
    /// Releases the process's pins first.
    Exit(usize),
    /// The process's pins outlive it, as when a child has inherited the device's file.
    ExitLeavingPins(usize),
    /// Another thread begins the process's next `Fork`.
    StartFork(usize),
    Change(Pages, Change),
    MapDevice(usize),
}

/// What can be done to a mapping. All but the first are the [`Request`](crate::Request) of the name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Change {
    Replace,
    Protect(Access),
    ProtectNone,
    Remap,
    Grow,
    Unmap,
    Discard,
    /// With the store that makes the pages' bytes certain again.
    FreeLazily,
    DontFork,
    DoFork,
}

impl Change {
    pub(super) const READ_ONLY: Self = Self::Protect(Access::ReadOnly);
    pub(super) const WRITABLE: Self = Self::Protect(Access::ReadWrite);

    /// The change that takes this one back.
    pub(super) fn undo(self) -> Option<Self> {
        match self {
            Self::READ_ONLY | Self::ProtectNone => Some(Self::WRITABLE),
            Self::DontFork => Some(Self::DoFork),
            _ => None,
        }
    }
}

impl Op {
    pub(super) fn is_fork(&self) -> bool {
        matches!(self, Self::Fork { .. })
    }

    /// The pages that it names. An operation on a pin names only the pin.
    pub(super) fn pages(&self) -> Option<&Pages> {
        match self {
            Self::Map(pages, _)
            | Self::Store(pages)
            | Self::StoreBy(pages, _)
            | Self::Load(pages)
            | Self::Pin { pages, .. }
            | Self::FailingPin(pages)
            | Self::Change(pages, _) => Some(pages),
            _ => None,
        }
    }

    /// The pin that it takes, uses or releases.
    pub(super) fn pin(&self) -> Option<usize> {
        match *self {
            Self::Pin { pin, .. }
            | Self::Unpin(pin)
            | Self::DeviceStore(pin)
            | Self::DeviceLoad(pin) => Some(pin),
            _ => None,
        }
    }

    /// Gives process `new` the part of process `old`.
    pub(super) fn rename(&mut self, old: usize, new: usize) {
        let process = match self {
            Self::Map(pages, _)
            | Self::Store(pages)
            | Self::Load(pages)
            | Self::Pin { pages, .. }
            | Self::StoreBy(pages, _)
            | Self::FailingPin(pages)
            | Self::Change(pages, _) => &mut pages.process,
            Self::Fork { parent, .. } => parent,
            Self::Exit(process)
            | Self::ExitLeavingPins(process)
            | Self::StartFork(process)
            | Self::MapDevice(process) => process,
            Self::Unpin(_) | Self::DeviceStore(_) | Self::DeviceLoad(_) => return,
        };
        if *process == old {
            *process = new;
        }
    }
}

/// Some pages of an area, in one process.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Pages {
    pub(super) process: usize,
    pub(super) area: usize,
    pub(super) range: Range<usize>,
}

impl Pages {
    pub(super) fn part(&self, range: Range<usize>) -> Self {
        Self { range, ..*self }
    }

    /// Each page by itself.
    pub(super) fn each(&self) -> impl Iterator<Item = Self> {
        self.range.clone().map(|page| self.part(page..page + 1))
    }

    pub(super) fn halves(&self) -> [Self; 2] {
        let Range { start, end } = self.range;
        let middle = start.midpoint(end);
        [self.part(start..middle), self.part(middle..end)]
    }

    pub(super) fn of(&self, process: usize) -> Self {
        Self {
            process,
            ..self.clone()
        }
    }
}

/// What memory an area is made of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Layout {
    Plain,
    /// Loads and stores reach only the pages at which implementations tend to go wrong.
    Large,
    /// Two mappings, which many subjects put side by side.
    Pair,
    /// The middle of the area is where one page table ends and the next begins.
    AcrossTables,
    /// The last pages of a huge page, since a fork that looks only at its head would miss them.
    EndOfHugePage(Backing),
    /// The middle of the area is where one huge page ends and the next begins.
    AcrossHugePages(Backing),
    File(Sharing),
    Heap,
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut on = |pages: &Pages, verb: &str, rest: fmt::Arguments<'_>| {
            let (process, area, range) = (pages.process, pages.area, &pages.range);
            write!(
                f,
                "process {process} {verb} pages {range:?} of area {area}{rest}"
            )
        };
        let named = |access: &Access| match access {
            Access::ReadOnly => "read-only",
            Access::ReadWrite => "writable",
        };
        match self {
            Self::Map(pages, layout) => on(pages, "maps", format_args!("{layout}")),
            Self::Store(pages) => on(pages, "stores to", format_args!("")),
            Self::Load(pages) => on(pages, "loads", format_args!("")),
            Self::StoreBy(pages, storer) => {
                let who = match storer {
                    Storer::Kernel => "a system call",
                    Storer::Thread => "a new thread",
                    Storer::VforkChild => "a vfork child",
                };
                on(pages, "stores to", format_args!(" through {who}"))
            }
            Self::FailingPin(pages) => on(pages, "fails to pin", format_args!("")),
            Self::Change(pages, change) => {
                let (verb, rest) = match change {
                    Change::Replace => ("replaces", ""),
                    Change::Protect(Access::ReadOnly) => ("makes", " read-only"),
                    Change::Protect(Access::ReadWrite) => ("makes", " writable"),
                    Change::ProtectNone => ("makes", " inaccessible"),
                    Change::Remap => ("moves", ""),
                    Change::Grow => ("makes room behind", ""),
                    Change::Unmap => ("unmaps", ""),
                    Change::Discard => ("discards", ""),
                    Change::FreeLazily => ("lazily frees", ", and stores to them"),
                    Change::DontFork => ("keeps", " from children"),
                    Change::DoFork => ("lets children have", ""),
                };
                on(pages, verb, format_args!("{rest}"))
            }
            Self::Pin {
                pin,
                pages,
                access,
                partial,
            } => {
                let verb = if *partial { "pins part of" } else { "pins" };
                on(pages, verb, format_args!(" as {} pin {pin}", named(access)))
            }
            Self::Unpin(pin) => write!(f, "pin {pin} is released"),
            Self::DeviceStore(pin) => write!(f, "the device stores through pin {pin}"),
            Self::DeviceLoad(pin) => write!(f, "the device loads through pin {pin}"),
            Self::Exit(process) => write!(f, "process {process} exits"),
            Self::ExitLeavingPins(process) => {
                write!(f, "process {process} exits, and its pins stay")
            }
            Self::StartFork(process) => {
                write!(f, "another thread of process {process} begins a fork")
            }
            Self::MapDevice(process) => write!(f, "process {process} maps a device's memory"),
            Self::Fork {
                parent,
                child,
                spare,
            } => {
                write!(f, "process {parent} forks process {child}")?;
                spare.map_or(Ok(()), |pages| write!(f, " with {pages} pages to spare"))
            }
        }
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Plain | Self::Large => "",
            Self::Heap => " on the heap",
            Self::Pair => " as two mappings",
            Self::AcrossTables => " across two page tables",
            Self::EndOfHugePage(Backing::Hugetlb) => " at the end of a hugetlb page",
            Self::EndOfHugePage(_) => " at the end of a transparent huge page",
            Self::AcrossHugePages(Backing::Hugetlb) => " across two hugetlb pages",
            Self::AcrossHugePages(_) => " across two transparent huge pages",
            Self::File(Sharing::Private) => " from a file, privately",
            Self::File(Sharing::Shared) => " from a file, shared",
        })
    }
}
