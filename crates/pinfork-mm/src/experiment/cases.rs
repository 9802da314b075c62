//! The cases of [`Step::CrossedCases`](crate::Step::CrossedCases): what can differ from one pin to
//! the next, and which combinations are tried.
//!
//! A fault seldom waits for one thing alone. It takes, say, a read-only pin, in a child, on a page
//! that has only been read. So the ways to differ are crossed, and no case aims at one fault.

use alloc::vec::Vec;

use super::op::{Change, Layout};
use super::pairing::Pairing;
use crate::{Sharing, Storer};

/// One pin, on a block that has a page with each [`Past`].
#[derive(Clone, Copy, Debug)]
pub(super) struct Case {
    pub(super) pinner: Pinner,
    pub(super) memory: Layout,
    pub(super) kind: PinKind,
    /// What happened to the block before any fork.
    pub(super) early_events: [Option<Event>; EARLY_EVENTS_OF_A_CASE],
    pub(super) event: Option<(Event, Moment)>,
    /// The event spares the block's first page, and so cuts through the pin.
    pub(super) spares_a_page: bool,
    /// The past of each page.
    pub(super) pasts: [Past; BLOCK],
    /// The process has loaded what the device stored in that past.
    pub(super) has_read_back: bool,
    /// Each page has a pin of its own. One pin on all of them lies in several extents.
    pub(super) pins_page_by_page: bool,
    pub(super) first_store: FirstStore,
}

/// What had happened to a page before anybody forked or pinned it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Past {
    Untouched,
    Loaded,
    Stored,
    /// Through a pin that has been released since.
    StoredByTheDevice,
}

/// Who pins, and who else has had the pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pinner {
    /// A process that has never forked.
    Alone,
    /// A parent whose child shares them.
    Parent,
    /// A child whose parent shares them.
    Child,
    /// A parent whose child shared them, and has exited.
    Survivor,
    /// A grandchild whose parent shared them, and has exited.
    Orphan,
    /// That orphan, whose grandparent still shares them.
    Grandchild,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PinKind {
    Writable,
    ReadOnly,
    /// Read-only, of pages that the CPU cannot store to either.
    OfReadOnlyPages,
}

/// Something else that happens to the block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Event {
    /// If it can be undone, that waits until the first stores after the fork have been checked.
    Change(Change),
    /// It is undone at once.
    PassingChange(Change),
    Store(Storer),
    /// A pin meets a page that it cannot take, after some that it can.
    FailingPin,
    /// Another pin is taken and released.
    PassingPin,
}

/// When an [`Event`] happens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Moment {
    BeforeThePin,
    BeforeTheFork,
    AfterTheFork,
    /// After the fork, to the child's pages.
    InTheChild,
}

/// Who is the first to store after the fork. That store may end a sharing before others can see it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FirstStore {
    Pinner,
    Device,
    Child,
}

pub(super) const BLOCK: usize = PASTS.len();
const PASTS: [Past; 4] = [
    Past::Untouched,
    Past::Loaded,
    Past::Stored,
    Past::StoredByTheDevice,
];
pub(super) const MEMORIES: [Layout; 3] = [
    Layout::Plain,
    Layout::File(Sharing::Private),
    Layout::File(Sharing::Shared),
];
const PINNERS: [Pinner; 6] = [
    Pinner::Alone,
    Pinner::Parent,
    Pinner::Child,
    Pinner::Survivor,
    Pinner::Orphan,
    Pinner::Grandchild,
];
const OF_THE_FIRST: [Pinner; 3] = [Pinner::Alone, Pinner::Parent, Pinner::Survivor];
const OF_DESCENDANTS: [Pinner; 3] = [Pinner::Child, Pinner::Orphan, Pinner::Grandchild];
const KINDS: [PinKind; 3] = [
    PinKind::Writable,
    PinKind::ReadOnly,
    PinKind::OfReadOnlyPages,
];
const MOMENTS: [Moment; 4] = [
    Moment::BeforeThePin,
    Moment::BeforeTheFork,
    Moment::AfterTheFork,
    Moment::InTheChild,
];
pub(super) const EVENTS: [Event; 17] = [
    Event::Change(Change::READ_ONLY),
    Event::Change(Change::ProtectNone),
    Event::Change(Change::DontFork),
    Event::PassingChange(Change::READ_ONLY),
    Event::PassingChange(Change::ProtectNone),
    Event::PassingChange(Change::DontFork),
    Event::Change(Change::Remap),
    Event::Change(Change::Grow),
    Event::Change(Change::Replace),
    Event::Change(Change::Unmap),
    Event::Change(Change::Discard),
    Event::Change(Change::FreeLazily),
    Event::Store(Storer::Kernel),
    Event::Store(Storer::Thread),
    Event::Store(Storer::VforkChild),
    Event::FailingPin,
    Event::PassingPin,
];

/// With so many, every two early events meet in several cases, since one case may hide their fault.
const EARLY_EVENTS_OF_A_CASE: usize = 4;
/// Those after which the block can still be pinned, and is still inherited.
const EARLY_EVENTS: [Event; 11] = [
    Event::PassingChange(Change::READ_ONLY),
    Event::PassingChange(Change::ProtectNone),
    Event::PassingChange(Change::DontFork),
    Event::Change(Change::Remap),
    Event::Change(Change::Grow),
    Event::Change(Change::Discard),
    Event::Change(Change::FreeLazily),
    Event::Store(Storer::Kernel),
    Event::Store(Storer::Thread),
    Event::Store(Storer::VforkChild),
    Event::FailingPin,
];

pub(super) fn all() -> Vec<Case> {
    let mut cases = uneventful();
    cases.extend(eventful());
    cases
}

/// Every pinner with every memory and every kind of pin.
fn uneventful() -> Vec<Case> {
    let (mut cases, mut pairing) = (Vec::new(), Pairing::default());
    for pinner in PINNERS {
        for memory in MEMORIES {
            for kind in KINDS {
                pairing.start_row();
                pairing.fix(&PINNERS, pinner);
                pairing.fix(&MEMORIES, memory);
                pairing.fix(&KINDS, kind);
                cases.push(Case::new(pinner, memory, kind, &mut pairing));
            }
        }
    }
    cases
}

/// Every event at every moment, in the first process and in a descendant. One of those two is on
/// anonymous memory and the other on a file. Every pinner also forks with each protection in force.
fn eventful() -> Vec<Case> {
    let (mut cases, mut choices) = (Vec::new(), Choices::default());
    for (row, event) in EVENTS.into_iter().enumerate() {
        for (column, moment) in MOMENTS.into_iter().enumerate() {
            for (side, pinners) in [OF_THE_FIRST, OF_DESCENDANTS].iter().enumerate() {
                let is_anonymous = !(row + column + side).is_multiple_of(2);
                cases.push(choices.case((event, moment), pinners, is_anonymous));
            }
        }
    }
    for change in [Change::READ_ONLY, Change::ProtectNone] {
        for pinner in PINNERS {
            let event = (Event::Change(change), Moment::BeforeTheFork);
            cases.push(choices.case(event, &[pinner], true));
        }
    }
    cases
}

/// Chooses the rest of each case with an event, so that every two values meet.
#[derive(Default)]
struct Choices {
    /// A fault in the pin or in the fork can depend only on events that come before those.
    before_the_fork: Pairing,
    after_the_fork: Pairing,
}

impl Choices {
    fn case(
        &mut self,
        (event, moment): (Event, Moment),
        pinners: &[Pinner],
        is_anonymous: bool,
    ) -> Case {
        let pairing = match moment.is_after_the_fork() {
            true => &mut self.after_the_fork,
            false => &mut self.before_the_fork,
        };
        pairing.start_row();
        pairing.fix(&EVENTS, event);
        pairing.fix(&MOMENTS, moment);
        let pinner = pairing.choose_if(&PINNERS, |pinner| pinners.contains(&pinner));
        // A shared page is never copied, so what happens to it before the fork matters little.
        let memory = pairing.choose_if(&MEMORIES, |memory| match memory {
            Layout::File(Sharing::Shared) => !is_anonymous && moment.is_after_the_fork(),
            Layout::File(_) => !is_anonymous,
            _ => is_anonymous,
        });
        let kind = pairing.choose(&KINDS);
        let mut early_events = [None; EARLY_EVENTS_OF_A_CASE];
        for index in 0..EARLY_EVENTS_OF_A_CASE {
            early_events[index] = Some(pairing.choose_if(&EARLY_EVENTS, |early| {
                let can_happen = is_anonymous || early != Event::Change(Change::FreeLazily);
                can_happen && !early_events.contains(&Some(early))
            }));
        }
        Case {
            early_events,
            event: Some((event, moment)),
            spares_a_page: pairing.choose(&[false, true]),
            ..Case::new(pinner, memory, kind, pairing)
        }
    }
}

impl Case {
    /// One with no event. `pairing` makes the smaller choices.
    fn new(pinner: Pinner, memory: Layout, kind: PinKind, pairing: &mut Pairing) -> Self {
        let mut pasts = PASTS;
        pasts.rotate_left(pairing.choose(&[0, 1, 2, 3]));
        let first_stores = [FirstStore::Pinner, FirstStore::Device, FirstStore::Child];
        Self {
            pinner,
            memory,
            kind,
            early_events: [None; _],
            event: None,
            spares_a_page: false,
            pasts,
            has_read_back: pairing.choose(&[false, true]),
            // One case in four, which keeps the pins few.
            pins_page_by_page: pairing.choose(&[false, false, false, true]),
            first_store: pairing.choose_if(&first_stores, |first| {
                first != FirstStore::Device || kind == PinKind::Writable
            }),
        }
    }
}

impl Moment {
    fn is_after_the_fork(self) -> bool {
        matches!(self, Self::AfterTheFork | Self::InTheChild)
    }
}
