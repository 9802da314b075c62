//! The toy's records of its pins, and what its fork makes of them.

use std::ops::Range;

use super::faults::{Fault, IN_UNPIN};
use super::{Kind, PAGE, Process, TABLE, Toy};

/// One pin in a process's books.
#[derive(Clone, Debug)]
pub(super) struct Record {
    pub(super) id: usize,
    pub(super) pages: Range<usize>,
    pub(super) bytes: Range<usize>,
}

impl Record {
    /// Takes this out of the books of a process, or something else instead.
    pub(super) fn strike_out(&self, records: &mut Vec<Self>, fault: Option<Fault>) {
        let mut first = |matches: &dyn Fn(&Range<usize>) -> bool| {
            let index = records.iter().position(|record| matches(&record.pages));
            index.map(|index| records.remove(index));
        };
        let pages = &self.pages;
        match fault {
            Some(Fault::UnpinTakesTheOldestRecord) => {
                first(&|p| p.end > pages.start && p.start < pages.end)
            }
            Some(Fault::UnpinMatchesTheStart) => first(&|p| p.start == pages.start),
            Some(Fault::UnpinMatchesTheEnd) => first(&|p| p.end == pages.end),
            Some(Fault::UnpinMatchesTheLength) => first(&|p| p.len() == pages.len()),
            Some(Fault::UnpinTakesTheNewestRecord) => _ = records.pop(),
            Some(Fault::UnpinTakesAllEqualRecords) => records.retain(|r| r.pages != *pages),
            Some(Fault::UnpinTakesRecordsInsideIt) => records.retain(|r| {
                r.id != self.id && (r.pages.start <= pages.start || r.pages.end >= pages.end)
            }),
            _ => records.retain(|record| record.id != self.id),
        }
    }
}

impl Toy {
    /// The pages of `parent` that its fork takes for pinned.
    pub(super) fn seen_as_pinned(&self, parent: &Process) -> Vec<usize> {
        let is_pinned = |&page: &usize| {
            let frame = parent.pages[page].map(|page| &self.frames[page.frame]);
            frame.is_some_and(|frame| frame.pins > 0)
        };
        let mut pinned: Vec<usize> = match self.ranges_in_the_books(parent) {
            Some(ranges) => ranges.into_iter().flatten().collect(),
            None => (0..parent.pages.len()).filter(is_pinned).collect(),
        };
        let first = pinned.first().and_then(|&page| parent.pages[page]);
        let mut seen = 0;
        pinned.retain(|&number| {
            let (Some(page), Some(fault)) = (parent.pages[number], self.fault) else {
                return parent.pages[number].is_some();
            };
            let frame = &self.frames[page.frame];
            seen += 1;
            match fault {
                Fault::OnlyTheFirstProcessCopies => parent.generation == 0,
                Fault::GrandchildrenDoNotCopy => parent.generation < 2,
                Fault::NinthGenerationDoesNotCopy => parent.generation < 9,
                Fault::OrphansDoNotCopy => !parent.is_orphan,
                Fault::SecondExitForgetsThePins => parent.exits < 2,
                Fault::ForkCounterWraps => parent.forks % 256 != 255,
                Fault::FourthChildGetsNoCopies => parent.forks - parent.exits < 3,
                Fault::RepinnedPageIsNotMarked => !frame.was_unpinned,
                Fault::PinAfterTheLastUnpinIsNotMarked => !parent.had_no_pin_left,
                Fault::PinAfterAnExitLeavesThePageCopyOnWrite => !page.copy_on_write,
                Fault::ForkSharesPinnedZeros => frame.bytes.is_some(),
                Fault::LastEntryOfATableIsMissed => number % TABLE != TABLE - 1,
                Fault::FirstEntryOfATableIsMissed => number % TABLE != 0,
                Fault::OnlyTheFirstPinnedMapping => {
                    first.is_some_and(|p| p.mapping == page.mapping)
                }
                Fault::BitmapOf64Pages => page.kind != Kind::Plain || number - page.mapping < 64,
                Fault::CountWrapsAt256 => !frame.pins.is_multiple_of(256),
                Fault::CountWrapsAt1024 => !frame.pins.is_multiple_of(1024),
                Fault::CopiesAtMost2MiB => seen <= 512,
                Fault::CopiesAtMost16MiB => seen <= 4096,
                Fault::ForkSkipsReadOnlyPages => page.is_writable(),
                Fault::SplitLosesTheMark => !page.was_split_off,
                Fault::ForkSkipsPrivateFiles => page.kind != Kind::PrivateFile,
                Fault::DeviceFollowsAddresses | Fault::PlainCopyOnWrite => false,
                Fault::ForkIgnoresReadOnlyPins => frame.writable_pins > 0,
                Fault::CopiesForOneChildAtATime => self.processes.len() == 1,
                Fault::HugetlbIsAlwaysCopyOnWrite => page.kind != Kind::Hugetlb,
                Fault::LooksOnlyAtTheHeadOfAHugePage => {
                    page.kind != Kind::TransparentHuge || is_pinned(&page.mapping)
                }
                Fault::ForkStopsAfterOnePinnedRange => {
                    let mut earlier = (page.mapping..number).skip_while(|page| !is_pinned(page));
                    earlier.all(|page| is_pinned(&page))
                }
                _ => true,
            }
        });
        if self.has(Fault::TableOf256Mappings) {
            let mapping = |page: usize| parent.pages[page].map(|page| page.mapping);
            let by_mapping = pinned.chunk_by(|&a, &b| mapping(a) == mapping(b));
            pinned = by_mapping.take(256).flatten().copied().collect();
        }
        pinned
    }

    /// For a fork that goes by the process's records, and not by the frames' counts.
    fn ranges_in_the_books(&self, parent: &Process) -> Option<Vec<Range<usize>>> {
        let fault = self.fault?;
        let records = match fault {
            Fault::PinsAreListedAtTheFirstFork | Fault::PinsAreListedWhenTheirNumberChanges => {
                parent.listed.as_ref()?
            }
            _ => &parent.records,
        };
        let mut ranges: Vec<_> = records.iter().map(|r| r.pages.clone()).collect();
        let mut cut = |end: &dyn Fn(&Range<usize>) -> usize| {
            (ranges.iter_mut()).for_each(|pages| pages.end = pages.end.min(end(pages)));
        };
        let page = |number: usize| parent.pages[number].expect("a page that is mapped");
        match fault {
            Fault::OnlyThePinsFirstMapping => cut(&|pages| {
                let same = |&n: &usize| page(n).mapping == page(pages.start).mapping;
                pages.start + pages.clone().take_while(same).count()
            }),
            Fault::OnlyThePinsFirstTable => cut(&|pages| (pages.start + 1).next_multiple_of(TABLE)),
            Fault::OnlyThePinsFirstHugePage => cut(&|pages| {
                if page(pages.start).is_huge() {
                    (pages.start + 1).next_multiple_of(TABLE)
                } else {
                    pages.end
                }
            }),
            Fault::LastBatchOfALargePinIsDropped => cut(&|pages| match pages.len() {
                ..512 => pages.end,
                len => pages.end - len % 512,
            }),
            Fault::InnerPinEndsTheOuter => cut(&|outer| {
                let inner = records.iter().filter(|r| r.pages.start > outer.start);
                inner.map(|r| r.pages.end).min().unwrap_or(outer.end)
            }),
            Fault::RecordsMustBeSorted => {
                let mut cursor = 0;
                ranges.retain(|pages| std::mem::replace(&mut cursor, pages.start) <= pages.start);
            }
            Fault::PinWithinAPageIsEmpty => {
                let mut lengths = records.iter().map(|record| record.bytes.len());
                ranges.retain(|_| lengths.next() >= Some(PAGE));
            }
            Fault::OnlyThreeRecords => ranges.truncate(3),
            Fault::TableOf16Pins => ranges.truncate(16),
            Fault::TableOf1024Pins => ranges.truncate(1024),
            Fault::PinsAreListedAtTheFirstFork
            | Fault::PinsAreListedWhenTheirNumberChanges
            | Fault::ChildsUnpinReachesItsParent
            | Fault::ChildsExitUnpinsWhatItPinnedInItsParent
            | Fault::ChildsReadOnlyPinIsIgnored
            | Fault::RecordsStayBehindAtRemap => {}
            Fault::ReadOnlyUnpinClearsTheCount => return None,
            _ if IN_UNPIN.contains(&fault) => {}
            _ => return None,
        }
        Some(ranges)
    }
}
