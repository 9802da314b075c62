//! A toy memory manager with only the first release's methods, and a bug for each basic step.

use std::collections::BTreeMap;
use std::ops::Range;

use pinfork_mm::{Access, Backing, Feature, Identity, Processes, Request, Step, Subject};

const PAGE: usize = 256;
const HUGE_PAGE: usize = 8 * PAGE;
const START: u64 = 0x10_0000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Bug {
    PinIsACopy,
    PinIsACopyUntilAFork,
    PlainCopyOnWrite,
    ForkSharesEverything,
    ForkSharesUnpinnedPages,
    ForkGivesTheChildZeros,
    ChildSharesUntilTheParentStores,
    CopyWaitsForTheDevice,
    ChildsStoreMakesNoCopy,
    WritablePinDoesNotUnshare,
    ReadOnlyPinDoesNotUnshare,
    ForkIgnoresReadOnlyPins,
    ReadOnlyPinHoldsTheZeroPage,
    CopiesForOneChildAtATime,
    PinCountsPagesFromItsLength,
    PinIsAFlag,
    ForkStopsAfterOnePinnedRange,
    ExitUnpinsTheParent,
    LooksOnlyAtTheHeadOfAHugePage,
    HugetlbIsAlwaysCopyOnWrite,
}

/// For each step, a bug that no other step catches.
pub(crate) const ONLY_CAUGHT_BY: [(Step, Bug); 14] = [
    (Step::NoFork, Bug::PinIsACopyUntilAFork),
    (Step::ParentWrites, Bug::CopyWaitsForTheDevice),
    (Step::DeviceWrites, Bug::ChildsStoreMakesNoCopy),
    (Step::PinAfterFork, Bug::WritablePinDoesNotUnshare),
    (Step::ReadOnlyPin, Bug::ForkIgnoresReadOnlyPins),
    (Step::ReadOnlyPin, Bug::ReadOnlyPinHoldsTheZeroPage),
    (Step::ReadOnlyPinAfterFork, Bug::ReadOnlyPinDoesNotUnshare),
    (Step::TwoForks, Bug::CopiesForOneChildAtATime),
    (Step::PartialPin, Bug::PinCountsPagesFromItsLength),
    (Step::OverlappingPins, Bug::PinIsAFlag),
    (Step::ScatteredPins, Bug::ForkStopsAfterOnePinnedRange),
    (Step::ChildExits, Bug::ExitUnpinsTheParent),
    (
        Step::TransparentHugePage,
        Bug::LooksOnlyAtTheHeadOfAHugePage,
    ),
    (Step::HugetlbPage, Bug::HugetlbIsAlwaysCopyOnWrite),
];

/// The bugs that many steps catch, and the first of those.
pub(crate) const CAUGHT_FIRST_BY: [(Step, Bug); 6] = [
    (Step::NoFork, Bug::PinIsACopy),
    (Step::ParentWrites, Bug::PlainCopyOnWrite),
    (Step::ParentWrites, Bug::ForkSharesEverything),
    (Step::ParentWrites, Bug::ForkGivesTheChildZeros),
    (Step::DeviceWrites, Bug::ChildSharesUntilTheParentStores),
    (Step::PinAfterFork, Bug::ForkSharesUnpinnedPages),
];

#[derive(Default)]
struct Frame {
    bytes: Vec<u8>,
    writable_pins: u32,
    read_only_pins: u32,
}

#[derive(Clone, Copy)]
struct Page {
    frame: usize,
    copy_on_write: bool,
    /// A child's page that is still its parent's pinned frame, and is owed a copy.
    owed: bool,
}

struct Space {
    pages: Vec<Page>,
    /// For each page, its backing and the first page of its mapping.
    layout: Vec<(Backing, usize)>,
    parent: Option<usize>,
    /// The frames that were pinned when it was forked.
    inherited_pins: Vec<usize>,
}

pub(crate) struct Pin {
    frames: Vec<usize>,
    counted: usize,
    skip: usize,
    access: Access,
    /// What the device sees in place of the frames.
    copy: Option<Vec<u8>>,
}

#[derive(Default)]
pub(crate) struct Model {
    pub(crate) bug: Option<Bug>,
    pub(crate) has_huge_pages: bool,
    /// The number of the one call that fails.
    pub(crate) fail_at: Option<usize>,
    calls: usize,
    pub(crate) live_pins: usize,
    /// Since the last new space.
    forks: usize,
    frames: Vec<Frame>,
    spaces: BTreeMap<usize, Space>,
}

impl Model {
    pub(crate) fn new(bug: Option<Bug>) -> Self {
        Self {
            bug,
            has_huge_pages: true,
            ..Self::default()
        }
    }

    pub(crate) fn live_spaces(&self) -> usize {
        self.spaces.len()
    }

    fn has(&self, bug: Bug) -> bool {
        self.bug == Some(bug)
    }

    fn call(&mut self) -> Result<(), &'static str> {
        self.calls += 1;
        match self.fail_at == Some(self.calls) {
            true => Err("the injected failure"),
            false => Ok(()),
        }
    }

    fn add_space(&mut self, space: Space) -> usize {
        self.spaces.insert(self.calls, space);
        self.calls
    }

    fn page(&mut self, space: usize, index: usize) -> &mut Page {
        &mut self.spaces.get_mut(&space).unwrap().pages[index]
    }

    /// A page of its own, with the bytes of `frame`. Frame 0 is the shared zero page.
    fn copy_of(&mut self, frame: usize) -> Page {
        let bytes = self.frames[frame].bytes.clone();
        self.frames.push(Frame {
            bytes,
            ..Frame::default()
        });
        Page {
            frame: self.frames.len() - 1,
            copy_on_write: false,
            owed: false,
        }
    }

    fn unshare(&mut self, space: usize, index: usize) {
        let page = *self.page(space, index);
        if !page.copy_on_write {
            return;
        }
        let mappers = self.spaces.values().flat_map(|space| &space.pages);
        let shared = page.frame == 0 || mappers.filter(|p| p.frame == page.frame).count() > 1;
        if shared {
            *self.page(space, index) = self.copy_of(page.frame);
        }
        self.page(space, index).copy_on_write = false;
    }

    /// Gives children the copies of `frame` that they are owed, and leaves it to the parent.
    fn settle(&mut self, frame: usize) {
        if self.bug.is_none() {
            return;
        }
        let mut spaces = std::mem::take(&mut self.spaces);
        let pages = spaces.values_mut().flat_map(|space| &mut space.pages);
        for page in pages.filter(|page| page.frame == frame && page.owed) {
            *page = self.copy_of(frame);
        }
        self.spaces = spaces;
    }

    fn fork_sees_a_pin(&self, parent: usize, index: usize) -> bool {
        let space = &self.spaces[&parent];
        let (backing, head) = space.layout[index];
        let index = match backing {
            Backing::TransparentHuge if self.has(Bug::LooksOnlyAtTheHeadOfAHugePage) => head,
            _ => index,
        };
        let frame = &self.frames[space.pages[index].frame];
        let is_pinned = |page: &Page| self.frames[page.frame].writable_pins > 0;
        let mut from_first_pin = space.pages[head.min(index)..index]
            .iter()
            .skip_while(|p| !is_pinned(p));
        match self.bug {
            Some(Bug::PlainCopyOnWrite) => false,
            Some(Bug::ForkStopsAfterOnePinnedRange) if !from_first_pin.all(is_pinned) => false,
            Some(Bug::HugetlbIsAlwaysCopyOnWrite) if backing == Backing::Hugetlb => false,
            Some(Bug::CopiesForOneChildAtATime) if self.spaces.len() > 1 => false,
            Some(Bug::ForkIgnoresReadOnlyPins) => frame.writable_pins > 0,
            _ => frame.writable_pins + frame.read_only_pins > 0,
        }
    }

    /// What the child gets for one page, and whether the parent's becomes copy-on-write.
    fn inherit(&mut self, parent: usize, index: usize) -> (Page, bool) {
        let page = *self.page(parent, index);
        let pinned = self.fork_sees_a_pin(parent, index);
        let writable = self.frames[page.frame].writable_pins > 0;
        let shared = |copy_on_write, owed| Page {
            copy_on_write,
            owed,
            ..page
        };
        match self.bug {
            Some(Bug::ForkSharesEverything) => (page, page.copy_on_write),
            Some(Bug::ForkSharesUnpinnedPages) if !pinned => (page, page.copy_on_write),
            Some(Bug::ForkGivesTheChildZeros) if pinned => (self.copy_of(0), false),
            Some(Bug::CopyWaitsForTheDevice) if writable => (shared(true, true), true),
            Some(Bug::ChildSharesUntilTheParentStores | Bug::ChildsStoreMakesNoCopy)
                if writable =>
            {
                (shared(false, true), false)
            }
            _ if pinned => (self.copy_of(page.frame), page.copy_on_write),
            _ => (shared(true, false), true),
        }
    }

    fn count(&mut self, pin: &Pin, change: impl Fn(u32) -> u32) {
        for &frame in &pin.frames[..pin.counted] {
            let frame = &mut self.frames[frame];
            match pin.access {
                Access::ReadOnly => frame.read_only_pins = change(frame.read_only_pins),
                _ => frame.writable_pins = change(frame.writable_pins),
            }
        }
    }

    fn uses_copy(&self) -> bool {
        self.has(Bug::PinIsACopy) || self.has(Bug::PinIsACopyUntilAFork) && self.forks == 0
    }
}

fn offsets(address: u64, len: usize) -> Range<usize> {
    let start = usize::try_from(address - START).unwrap();
    start..start + len
}

impl Processes for Model {
    type Space = usize;
    type Error = &'static str;

    fn page_size(&self, backing: Backing) -> Option<usize> {
        match backing {
            Backing::Base => Some(PAGE),
            _ => self.has_huge_pages.then_some(HUGE_PAGE),
        }
    }

    fn new_space(&mut self) -> Result<usize, Self::Error> {
        self.call()?;
        self.forks = 0;
        self.frames = vec![Frame::default()];
        self.frames[0].bytes = vec![0; PAGE];
        Ok(self.add_space(Space {
            pages: Vec::new(),
            layout: Vec::new(),
            parent: None,
            inherited_pins: Vec::new(),
        }))
    }

    fn map(&mut self, space: &mut usize, len: usize, backing: Backing) -> Result<u64, Self::Error> {
        self.call()?;
        let zero = Page {
            frame: 0,
            copy_on_write: true,
            owed: false,
        };
        let space = self.spaces.get_mut(space).unwrap();
        let head = space.pages.len().next_multiple_of(HUGE_PAGE / PAGE);
        space.pages.resize(head + len / PAGE, zero);
        space.layout.resize(head + len / PAGE, (backing, head));
        Ok(START + (head * PAGE) as u64)
    }

    fn read(&mut self, space: &mut usize, at: u64, bytes: &mut [u8]) -> Result<(), Self::Error> {
        self.call()?;
        for (at, byte) in offsets(at, bytes.len()).zip(bytes) {
            *byte = self.frames[self.spaces[space].pages[at / PAGE].frame].bytes[at % PAGE];
        }
        Ok(())
    }

    fn write(&mut self, space: &mut usize, at: u64, bytes: &[u8]) -> Result<(), Self::Error> {
        self.call()?;
        let is_parent = self.spaces[space].parent.is_none();
        for (at, &byte) in offsets(at, bytes.len()).zip(bytes) {
            self.unshare(*space, at / PAGE);
            let frame = self.page(*space, at / PAGE).frame;
            if is_parent || !self.has(Bug::ChildsStoreMakesNoCopy) {
                self.settle(frame);
            }
            let frame = self.page(*space, at / PAGE).frame;
            self.frames[frame].bytes[at % PAGE] = byte;
        }
        Ok(())
    }

    fn fork(&mut self, parent: &mut usize) -> Result<usize, Self::Error> {
        self.call()?;
        self.forks += 1;
        let (mut pages, mut inherited_pins) = (Vec::new(), Vec::new());
        for index in 0..self.spaces[parent].pages.len() {
            if self.fork_sees_a_pin(*parent, index) {
                inherited_pins.push(self.page(*parent, index).frame);
            }
            let (page, copy_on_write) = self.inherit(*parent, index);
            self.page(*parent, index).copy_on_write = copy_on_write;
            pages.push(page);
        }
        Ok(self.add_space(Space {
            pages,
            layout: self.spaces[parent].layout.clone(),
            parent: Some(*parent),
            inherited_pins,
        }))
    }

    fn exit(&mut self, space: usize) -> Result<(), Self::Error> {
        let space = self.spaces.remove(&space).unwrap();
        if self.has(Bug::ExitUnpinsTheParent) {
            for frame in space.inherited_pins {
                self.frames[frame].writable_pins = 0;
            }
        }
        self.call()
    }

    fn lacks(&self, feature: Feature) -> bool {
        feature != Feature::Fork
    }

    fn replace(&mut self, space: &mut usize, at: u64, len: usize) -> Result<(), Self::Error> {
        self.call()?;
        for at in offsets(at, len).step_by(PAGE) {
            *self.page(*space, at / PAGE) = self.copy_of(0);
        }
        Ok(())
    }

    fn request(&mut self, _: &mut usize, _: Request<'_>) -> Result<u64, Self::Error> {
        Err("no such request")
    }
}

impl Subject for Model {
    type Pin = Pin;

    fn identity(&self) -> Identity {
        Identity::unique()
    }

    fn pin(
        &mut self,
        space: &mut usize,
        at: u64,
        len: usize,
        access: Access,
    ) -> Result<Pin, Self::Error> {
        self.call()?;
        let range = offsets(at, len);
        let mut frames = Vec::new();
        for index in range.start / PAGE..range.end.div_ceil(PAGE) {
            let is_zero = self.page(*space, index).frame == 0;
            let stays_shared = match access {
                Access::ReadOnly if is_zero => self.has(Bug::ReadOnlyPinHoldsTheZeroPage),
                Access::ReadOnly => self.has(Bug::ReadOnlyPinDoesNotUnshare),
                _ => self.has(Bug::WritablePinDoesNotUnshare),
            };
            if !stays_shared {
                self.unshare(*space, index);
            }
            frames.push(self.page(*space, index).frame);
        }
        let bytes = frames.iter().flat_map(|&f| &self.frames[f].bytes);
        let pin = Pin {
            copy: self.uses_copy().then(|| bytes.copied().collect()),
            counted: match self.bug {
                Some(Bug::PinCountsPagesFromItsLength) => len.div_ceil(PAGE),
                _ => frames.len(),
            },
            frames,
            skip: range.start % PAGE,
            access,
        };
        self.count(&pin, |pins| pins + 1);
        self.live_pins += 1;
        Ok(pin)
    }

    fn device_read(
        &mut self,
        pin: &mut Pin,
        at: usize,
        bytes: &mut [u8],
    ) -> Result<(), Self::Error> {
        self.call()?;
        for (at, byte) in (pin.skip + at..).zip(bytes) {
            *byte = match &pin.copy {
                Some(copy) if self.uses_copy() => copy[at],
                _ => self.frames[pin.frames[at / PAGE]].bytes[at % PAGE],
            };
        }
        Ok(())
    }

    fn device_write(&mut self, pin: &mut Pin, at: usize, bytes: &[u8]) -> Result<(), Self::Error> {
        self.call()?;
        assert_eq!(pin.access, Access::ReadWrite);
        for (at, &byte) in (pin.skip + at..).zip(bytes) {
            let frame = pin.frames[at / PAGE];
            if !self.has(Bug::ChildSharesUntilTheParentStores) {
                self.settle(frame);
            }
            match &mut pin.copy {
                Some(copy) if self.uses_copy() => copy[at] = byte,
                _ => self.frames[frame].bytes[at % PAGE] = byte,
            }
        }
        Ok(())
    }

    fn unpin(&mut self, pin: Pin) -> Result<(), Self::Error> {
        match self.bug {
            Some(Bug::PinIsAFlag) => self.count(&pin, |_| 0),
            _ => self.count(&pin, |pins| pins.saturating_sub(1)),
        }
        self.live_pins -= 1;
        self.call()
    }
}
