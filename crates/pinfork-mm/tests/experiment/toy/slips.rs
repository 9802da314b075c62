//! Faults that are made to order: the toy slips whenever some facts hold together.
//!
//! They stand for the broken managers that nobody has thought of.

use std::fmt;

use super::faults::Fault;
use super::{Kind, Page, Process, Toy};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Slip {
    /// A pin takes a copy-on-write page as it is.
    PinDoesNotUnshare,
    /// A fork makes a pinned page copy-on-write.
    ForkShares,
}

macro_rules! facts {
    ($($fact:ident),+) => {
        /// Something that is so of a page, its process or its pin.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Fact { $($fact),+ }
        const ALL: &[Fact] = &[$(Fact::$fact),+];
    };
}

facts! {
    InAChild, InAGrandchild, InAnOrphan, HasForked, HasLostAChild, HasADevice,
    Anonymous, OnTheHeap, OfAPrivateFile, IsReadOnly, IsInaccessible,
    PinIsReadOnly, PinIsWritable, PinIsOnePage, HeadsItsPin, WasUntouched, WasShared,
    WasLoaded, WasStoredByTheDevice, WasStoredByTheKernel, WasStoredByAThread, WasStoredInAVfork,
    WasProtected, WasInaccessible, WasKeptFromChildren, WasMoved, WasGrown, WasDiscarded,
    WasFreedLazily, WasInAFailedPin
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Facts(u64);

impl Facts {
    pub(super) fn set(&mut self, fact: Fact, holds: bool) {
        self.0 |= u64::from(holds) << fact as u32;
    }

    pub(super) fn has(self, fact: Fact) -> bool {
        self.0 >> fact as u32 & 1 == 1
    }

    pub(super) fn and(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    fn list(self) -> impl Iterator<Item = Fact> {
        ALL.iter().copied().filter(move |&fact| self.has(fact))
    }

    /// Each of them alone.
    fn singles(self) -> impl Iterator<Item = Self> {
        self.list().map(|fact| Self(1 << fact as u32))
    }

    /// Each of them alone, and each two of them.
    pub(crate) fn pairs(self) -> impl Iterator<Item = Self> {
        self.singles()
            .flat_map(move |one| self.singles().map(move |other| one.and(other)))
    }
}

impl fmt::Debug for Facts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.list()).finish()
    }
}

/// What is so of `page` and of `process` just now.
pub(super) fn facts_about(process: &Process, page: &Page) -> Facts {
    let mut facts = page.past;
    facts.set(Fact::InAChild, process.generation > 0);
    facts.set(Fact::InAGrandchild, process.generation > 1);
    facts.set(Fact::InAnOrphan, process.is_orphan);
    facts.set(Fact::HasForked, process.forks > 0);
    facts.set(Fact::HasLostAChild, process.exits > 0);
    facts.set(Fact::HasADevice, process.has_device);
    facts.set(Fact::Anonymous, page.kind != Kind::PrivateFile);
    facts.set(Fact::OnTheHeap, page.kind == Kind::Heap);
    facts.set(Fact::OfAPrivateFile, page.kind == Kind::PrivateFile);
    facts.set(Fact::IsReadOnly, !page.is_writable());
    facts.set(Fact::IsInaccessible, page.access.is_none());
    facts
}

impl Toy {
    /// Takes note of the chance, and says whether this toy takes it.
    pub(super) fn slips(&mut self, slip: Slip, facts: Facts) -> bool {
        self.chances.insert((slip, facts));
        matches!(self.fault, Some(Fault::When(its, needed)) if its == slip && facts.and(needed) == facts)
    }
}
