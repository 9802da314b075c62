//! The operations that every step is written in.
//!
//! Processes, areas and pins go by numbers that the script chooses. An operation that names one
//! that does not exist is passed over, so any part of a script is a script.

use core::fmt;
use core::ops::Range;

use crate::{Access, Backing, Sharing};

/// The process that a script starts with.
pub(super) const FIRST: usize = 0;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Op {
    /// Makes an area: the pages, from 0, that later operations name.
    Map(Pages, Layout),
    /// Stores new bytes in the writable ones.
    Store(Pages),
    Load(Pages),
    Pin {
        pin: usize,
        pages: Pages,
        access: Access,
        /// It takes only a few bytes of its first and last page.
        partial: bool,
    },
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
    Replace(Pages),
    Protect(Pages, Access),
    Remap(Pages),
}

impl Op {
    /// Gives process `new` the part of process `old`.
    pub(super) fn rename(&mut self, old: usize, new: usize) {
        let process = match self {
            Self::Map(pages, _)
            | Self::Store(pages)
            | Self::Load(pages)
            | Self::Pin { pages, .. }
            | Self::Replace(pages)
            | Self::Protect(pages, _)
            | Self::Remap(pages) => &mut pages.process,
            Self::Fork { parent, .. } | Self::Exit(parent) => parent,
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
            Self::Replace(pages) => on(pages, "replaces", format_args!("")),
            Self::Remap(pages) => on(pages, "moves", format_args!("")),
            Self::Protect(pages, access) => on(pages, "makes", format_args!(" {}", named(access))),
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
