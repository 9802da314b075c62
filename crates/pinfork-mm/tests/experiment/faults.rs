//! The ways in which [`Toy`](crate::toy::Toy) can be broken, and what its fork makes of its pins.

use std::ops::Range;

use crate::toy::{Kind, Process, TABLE, Toy};

macro_rules! faults {
    ($($list:ident: $($fault:ident),+;)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Fault { $($($fault),+),+ }
        $(pub(crate) const $list: &[Fault] = &[$(Fault::$fault),+];)+
    };
}

// All but the last list show through the methods of the first release.
faults! {
    IN_DESCENDANTS: OnlyTheFirstProcessCopies, GrandchildrenDoNotCopy, NinthGenerationDoesNotCopy,
        OrphansDoNotCopy, ChildsPinDoesNotUnshare, ChildsUnpinReachesItsParent,
        ChildsExitUnpinsWhatItPinnedInItsParent, ChildsReadOnlyPinIsIgnored;
    IN_OLD_STATE: PinsAreListedAtTheFirstFork, PinsAreListedWhenTheirNumberChanges,
        PinAfterAnExitLeavesThePageCopyOnWrite, SecondExitForgetsThePins, CopiesAreReused,
        ForkCounterWraps, FourthChildGetsNoCopies, RepinnedPageIsNotMarked,
        PinAfterTheLastUnpinIsNotMarked;
    IN_UNPIN: UnpinTakesTheNewestRecord, UnpinTakesTheOldestRecord, UnpinMatchesTheStart,
        UnpinMatchesTheEnd, UnpinMatchesTheLength, UnpinTakesAllEqualRecords,
        UnpinTakesRecordsInsideIt, PinOverwritesARecordWithItsStart, ReadOnlyUnpinClearsTheCount;
    IN_THE_ZERO_PAGE: WritablePinHoldsTheZeroPage, PinHoldsAZeroPageThatWasRead,
        ChildsPinHoldsTheZeroPage, ForkSharesPinnedZeros, ChildGetsZerosUnlessTheCpuStored;
    IN_POSITION: OnlyThePinsFirstMapping, OnlyThePinsFirstTable, LastEntryOfATableIsMissed,
        FirstEntryOfATableIsMissed, OnlyTheFirstPinnedMapping, OnlyThreeRecords,
        InnerPinEndsTheOuter, RecordsMustBeSorted, BitmapOf64Pages, OnlyThePinsFirstHugePage,
        PinWithinAPageIsEmpty, ChildGetsOnlyThePinnedBytes;
    IN_COUNTS_AND_SIZES: CountWrapsAt256, CountSaturatesAt255, CountWrapsAt1024, TableOf16Pins,
        TableOf1024Pins, TableOf256Mappings, CopiesAtMost2MiB, CopiesAtMost16MiB,
        LargePinDoesNotUnshare, SharersWrapAt256, LastBatchOfALargePinIsDropped;
    IN_NEWER_OPERATIONS: RecordsStayBehindAtRemap, ProtectMakesCopyOnWrite,
        ForkSkipsReadOnlyPages, ReadOnlyPinOfReadOnlyPagesDoesNotUnshare, SplitLosesTheMark,
        ForkCopiesSharedFiles, PinHoldsTheFilesPage, ForkSkipsPrivateFiles, NoMemoryMeansSharing,
        FailedForkLeavesCopyOnWrite, ReplaceFreesPinnedFrames, DeviceFollowsAddresses;
}

/// One pin in a process's books.
#[derive(Clone, Debug)]
pub(crate) struct Record {
    pub(crate) id: usize,
    pub(crate) pages: Range<usize>,
    pub(crate) bytes: Range<usize>,
}

impl Toy {
    /// Takes `gone` out of the books of a process, or something else instead.
    pub(crate) fn strike_out(&self, records: &mut Vec<Record>, gone: &Record) {
        let mut first = |matches: &dyn Fn(&Range<usize>) -> bool| {
            let index = records.iter().position(|record| matches(&record.pages));
            index.map(|index| records.remove(index));
        };
        let pages = &gone.pages;
        match self.fault {
            Some(Fault::UnpinTakesTheOldestRecord) => {
                first(&|p| p.end > pages.start && p.start < pages.end)
            }
            Some(Fault::UnpinMatchesTheStart) => first(&|p| p.start == pages.start),
            Some(Fault::UnpinMatchesTheEnd) => first(&|p| p.end == pages.end),
            Some(Fault::UnpinMatchesTheLength) => first(&|p| p.len() == pages.len()),
            Some(Fault::UnpinTakesTheNewestRecord) => _ = records.pop(),
            Some(Fault::UnpinTakesAllEqualRecords) => records.retain(|r| r.pages != *pages),
            Some(Fault::UnpinTakesRecordsInsideIt) => records.retain(|r| {
                r.id != gone.id && (r.pages.start <= pages.start || r.pages.end >= pages.end)
            }),
            _ => records.retain(|record| record.id != gone.id),
        }
    }

    /// The pages of `parent` that its fork takes for pinned.
    pub(crate) fn seen_as_pinned(&self, parent: &Process) -> Vec<usize> {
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
                Fault::ForkSkipsReadOnlyPages => page.writable,
                Fault::SplitLosesTheMark => !page.was_split_off,
                Fault::ForkSkipsPrivateFiles => page.kind != Kind::PrivateFile,
                Fault::DeviceFollowsAddresses => false,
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
            Fault::OnlyThePinsFirstHugePage => cut(&|pages| match page(pages.start).kind {
                Kind::Huge => (pages.start + 1).next_multiple_of(TABLE),
                _ => pages.end,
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
                ranges.retain(|_| lengths.next() >= Some(4096));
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
