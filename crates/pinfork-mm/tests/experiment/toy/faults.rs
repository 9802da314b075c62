//! The ways in which [`Toy`](super::Toy) can be broken.

use super::slips::{Facts, Slip};

macro_rules! faults {
    ($($list:ident: $($fault:ident),+;)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Fault {
            $($($fault),+),+,
            /// It slips whenever all of the facts hold.
            When(Slip, Facts),
        }
        $(pub(crate) const $list: &[Fault] = &[$(Fault::$fault),+];)+
    };
}

// All but the last two lists show in a kernel that has nothing but fork.
faults! {
    CLASSIC: PinIsACopy, PinIsACopyUntilAFork, PlainCopyOnWrite, ForkSharesEverything,
        ForkSharesUnpinnedPages, ForkGivesTheChildZeros, ChildSharesUntilTheParentStores,
        CopyWaitsForTheDevice, ChildsStoreMakesNoCopy, WritablePinDoesNotUnshare,
        ReadOnlyPinDoesNotUnshare, ForkIgnoresReadOnlyPins, ReadOnlyPinHoldsTheZeroPage,
        CopiesForOneChildAtATime, PinCountsPagesFromItsLength, PinIsAFlag,
        ForkStopsAfterOnePinnedRange, ExitUnpinsTheParent, LooksOnlyAtTheHeadOfAHugePage,
        HugetlbIsAlwaysCopyOnWrite, DeviceFollowsAddresses, ReplaceFreesPinnedFrames;
    IN_DESCENDANTS: OnlyTheFirstProcessCopies, GrandchildrenDoNotCopy, NinthGenerationDoesNotCopy,
        OrphansDoNotCopy, ChildsPinDoesNotUnshare, ChildsUnpinReachesItsParent,
        ChildsExitUnpinsWhatItPinnedInItsParent, ChildsReadOnlyPinIsIgnored, ExitFreesPinnedFrames;
    IN_OLD_STATE: PinsAreListedAtTheFirstFork, PinsAreListedWhenTheirNumberChanges,
        PinAfterAnExitLeavesThePageCopyOnWrite, SecondExitForgetsThePins, CopiesAreReused,
        FourthChildGetsNoCopies, RepinnedPageIsNotMarked, PinAfterTheLastUnpinIsNotMarked;
    IN_UNPIN: UnpinTakesTheNewestRecord, UnpinTakesTheOldestRecord, UnpinMatchesTheStart,
        UnpinMatchesTheEnd, UnpinMatchesTheLength, UnpinTakesAllEqualRecords,
        UnpinTakesRecordsInsideIt, PinOverwritesARecordWithItsStart, ReadOnlyUnpinClearsTheCount;
    IN_THE_ZERO_PAGE: WritablePinHoldsTheZeroPage, PinHoldsAZeroPageThatWasRead,
        ChildsPinHoldsTheZeroPage, ForkSharesPinnedZeros, ChildGetsZerosUnlessTheCpuStored;
    IN_POSITION: OnlyThePinsFirstMapping, OnlyThePinsFirstTable, LastEntryOfATableIsMissed,
        FirstEntryOfATableIsMissed, OnlyTheFirstPinnedMapping, OnlyThreeRecords,
        InnerPinEndsTheOuter, RecordsMustBeSorted, BitmapOf64Pages, OnlyThePinsFirstHugePage,
        PinWithinAPageIsEmpty, ChildGetsOnlyThePinnedBytes, DeviceTakesThePinForOneExtent;
    IN_COUNTS_AND_SIZES: CountWrapsAt256, CountSaturatesAt255, TableOf16Pins, CopiesAtMost2MiB,
        LastBatchOfALargePinIsDropped;
    IN_LARGE_COUNTS_AND_SIZES: CountWrapsAt1024, TableOf1024Pins, TableOf256Mappings,
        CopiesAtMost16MiB, LargePinDoesNotUnshare, SharersWrapAt256, ForkCounterWraps;
    IN_OTHER_CALLS: RecordsStayBehindAtRemap, ProtectMakesCopyOnWrite, ForkSkipsReadOnlyPages,
        ReadOnlyPinOfReadOnlyPagesDoesNotUnshare, SplitLosesTheMark, ForkCopiesSharedFiles,
        PinHoldsTheFilesPage, ForkSkipsPrivateFiles, NoMemoryMeansSharing,
        FailedForkLeavesCopyOnWrite, FailedPinReleasesPagesThatItNeverTook,
        FailedPinClearsWhatItTook, UnmapFreesPinnedFrames, DiscardFreesPinnedFrames, GrowCopies,
        KernelStoreCopies, KernelStoreDoesNotUnshare, ThreadsExitUnpins, VforkChildsExitUnpins;
    IN_RACES: PinGetsInDuringAFork, StoreDuringAForkIsLost;
}
