//! Each bug that is planted in the real manager loses data, unless the guard stops it first or the
//! brief experiment refutes it at start-up.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use shuttle::Runner;
use shuttle::scheduler::RoundRobinScheduler;

use super::cpu::{Process, SoftwareCpu};
use super::{config, page};
use crate::manager::error::Result;
use crate::manager::state::bugs::{Bug, PLANTED, UNGUARDED};
use crate::manager::{
    Address, Advice, Error, Manager, Mapping, Options, PAGE_SIZE, Pin, Placement, Protection, Remap,
};
use crate::{Access, Experiment, Report, Verdict};

const PAGES: u64 = 256;
const RW: Protection = Protection::READ_WRITE;

/// A process whose page 0 starts with a 1, and those who must not be parted from it or joined to it.
struct Scene {
    manager: Manager,
    owner: Process,
    /// Each with the offset in it of page 0.
    pins: Vec<(Pin, u64)>,
    /// Pins of pages that the owner does not have at page 0, each with its first byte.
    other_pins: Vec<(Pin, u8)>,
    /// Each with the byte that it has at page 0.
    relatives: Vec<(Process, u8)>,
}

impl Scene {
    fn new(manager: &Manager) -> Result<Self> {
        let scene = Self {
            manager: manager.clone(),
            owner: Process::new(manager)?,
            pins: Vec::new(),
            other_pins: Vec::new(),
            relatives: Vec::new(),
        };
        scene.map(below(PAGES), 2 * PAGES, Mapping::Private)?;
        scene.owner.store(page(0), &[1])?;
        Ok(scene)
    }

    fn map(&self, address: Address, pages: u64, mapping: Mapping<'_>) -> Result<()> {
        let placement = Placement::Fixed(address);
        (self
            .owner
            .space
            .map(placement, pages * PAGE_SIZE, RW, mapping))
        .map(drop)
    }

    fn pin(&mut self, access: Access) -> Result<()> {
        self.pins
            .push((self.owner.space.pin(page(0), 1, access)?, 0));
        Ok(())
    }

    fn fork(&mut self) -> Result<()> {
        let mut byte = [0];
        self.owner.space.read(page(0), &mut byte)?;
        self.relatives.push((self.owner.fork()?, byte[0]));
        Ok(())
    }

    fn pin_and_fork(&mut self) -> Result<()> {
        self.pin(Access::ReadWrite)?;
        self.fork()
    }

    /// Goes on in a child of the owner.
    fn descend(&mut self) -> Result<()> {
        self.fork()?;
        let (child, _) = self.relatives.last_mut().unwrap();
        std::mem::swap(&mut self.owner, child);
        Ok(())
    }

    /// Does what brings out `bug`.
    fn provoke(&mut self, bug: Bug) -> Result<()> {
        match bug {
            Bug::ForkSharesPinsInReadOnlyMappings => {
                self.owner.space.protect(page(0), 1, Protection::READ)?;
                self.pin(Access::ReadOnly)?;
                self.fork()
            }
            Bug::ForkSharesPinsOnPrivateFiles => {
                let file = self.manager.file()?;
                file.write(0, &[1])?;
                self.map(page(0), 1, Mapping::PrivateFile(&file, 0))?;
                self.pin_and_fork()
            }
            Bug::ForkSharesPinsOfChildren => {
                self.descend()?;
                self.pin_and_fork()
            }
            Bug::ForkSharesPinsThatTheCpuLacks => {
                self.map(page(0), 1, Mapping::Private)?;
                self.pin_and_fork()
            }
            Bug::ForkSharesPinsBesideDevices => {
                let queue = Arc::new(io::stdin());
                (self.owner.space).map_device(Placement::Anywhere, 1, RW, queue, 0)?;
                self.pin_and_fork()
            }
            Bug::ForkSharesPinsWhenMemoryIsShort => {
                self.owner.space.set_fork_copy_limit(Some(0))?;
                self.pin_and_fork()
            }
            Bug::ForkSharesPinsPastTheHundredth => {
                for index in 1..=100 {
                    let pin = (self.owner.space).pin(below(2 * index), 1, Access::ReadWrite)?;
                    self.other_pins.push((pin, 0));
                }
                self.pin_and_fork()
            }
            Bug::ForkSharesPinsWhenItRecycles | Bug::ForkMissesAPinThatRaced => self.pin_and_fork(),
            Bug::ForkLeavesTheParentWritable => {
                self.fork()?;
                self.owner.store(page(0), &[2])
            }
            Bug::ForkLeavesOldBytesInRecycledFrames => {
                self.pin(Access::ReadWrite)?;
                drop(self.owner.fork()?);
                self.owner.store(page(0), &[0])?;
                self.fork()
            }
            Bug::ReadOnlyPinDoesNotUnshare => {
                self.descend()?;
                self.pin(Access::ReadOnly)
            }
            Bug::SystemCallCopiesWhatItStoresTo => {
                self.pin(Access::ReadWrite)?;
                self.owner.space.write(page(0), &[1; 4096])
            }
            Bug::ProtNoneMovesPages => {
                self.pin(Access::ReadWrite)?;
                self.owner.space.protect(page(0), 1, Protection::NONE)
            }
            Bug::DoForkMovesPages => {
                self.pin(Access::ReadWrite)?;
                self.owner.space.advise(page(0), 1, Advice::DoFork)
            }
            Bug::GrowingRemapCopies => {
                self.pin(Access::ReadWrite)?;
                let space = &self.owner.space;
                let grown = space.remap(page(0), 1, 2 * PAGE_SIZE, Remap::MayMove)?;
                space.remap(grown, 1, 1, Remap::To(page(0))).map(drop)
            }
            Bug::GatheringMovesPinnedFrames => {
                self.pin(Access::ReadWrite)?;
                self.map(page(1), 1, Mapping::Shared)?;
                (self
                    .owner
                    .space
                    .pin(page(0), 2 * PAGE_SIZE, Access::ReadWrite))
                .map(drop)
            }
            Bug::FailedPinReleasesOtherPins => {
                self.pin(Access::ReadWrite)?;
                self.owner.space.unmap(page(1), 1)?;
                let failed = (self.owner.space).pin(page(0), 2 * PAGE_SIZE, Access::ReadWrite);
                assert!(failed.is_err());
                self.fork()
            }
            Bug::UnpinReleasesOverlappingPins => {
                self.pin(Access::ReadWrite)?;
                drop(self.owner.space.pin(page(0), 1, Access::ReadWrite)?);
                self.fork()
            }
            Bug::DiscardReleasesPins => {
                let pin = self.owner.space.pin(page(0), 1, Access::ReadWrite)?;
                self.other_pins.push((pin, 1));
                self.owner.space.advise(page(0), 1, Advice::DontNeed)
            }
            Bug::ExitReleasesPins => {
                let child = self.owner.fork()?;
                child.store(page(0), &[2])?;
                self.other_pins
                    .push((child.space.pin(page(0), 1, Access::ReadWrite)?, 2));
                drop(child);
                self.manager.trim()
            }
            Bug::HostAddressIsThatOfTheFirstExtent => {
                // An old pin keeps the place next to page 0, and pinned frames cannot be gathered.
                for _ in 0..2 {
                    self.map(below(1), 1, Mapping::Private)?;
                    let pin = self.owner.space.pin(below(1), 1, Access::ReadWrite)?;
                    self.other_pins.push((pin, 0));
                }
                self.pin(Access::ReadWrite)?;
                let pin = (self.owner.space).pin(below(1), 2 * PAGE_SIZE, Access::ReadWrite)?;
                self.pins.push((pin, PAGE_SIZE));
                Ok(())
            }
        }
    }

    /// Whether the owner and its devices see each other's stores, and nobody else does.
    fn is_sound(&self) -> bool {
        let load = |process: &Process| {
            let mut byte = [0];
            process.load(page(0), &mut byte).unwrap();
            byte[0]
        };
        self.owner.space.protect(page(0), 1, RW).unwrap();
        let mut sound = (self.other_pins.iter()).all(|(pin, byte)| device_load(pin, 0) == *byte);
        for (pin, offset) in &self.pins {
            sound &= pin.write(*offset, &[0xd1]).is_err() || load(&self.owner) == 0xd1;
        }
        for (relative, byte) in &self.relatives {
            sound &= load(relative) == *byte;
            // So that it cannot make way, and it is the owner that moves if they share a frame.
            (relative
                .space
                .remap(page(0), 1, 1, Remap::To(page(2 * PAGES))))
            .unwrap();
        }
        self.owner.store(page(0), &[0xc1]).unwrap();
        sound && (self.pins.iter()).all(|(pin, offset)| device_load(pin, *offset) == 0xc1)
    }
}

fn below(pages: u64) -> Address {
    Address::new(page(0).get() - pages * PAGE_SIZE)
}

/// Reads where a driver would.
fn device_load(pin: &Pin, offset: u64) -> u8 {
    let (address, mut byte) = (pin.host_address().unwrap().addr().get() as u64, [0]);
    let memory = File::open("/proc/self/mem").unwrap();
    memory.read_exact_at(&mut byte, address + offset).unwrap();
    byte[0]
}

fn new_manager() -> Manager {
    Manager::new(Options::default().recycle(64 * PAGE_SIZE)).unwrap()
}

/// Provokes `bug`. Returns whether all was sound afterwards, and whether the evidence was withdrawn.
fn provoke(bug: Bug, planted: bool, guarded: bool) -> (bool, bool) {
    PLANTED.set(planted.then_some(bug));
    UNGUARDED.set(!guarded);
    let manager = new_manager();
    let mut scene = Scene::new(&manager).unwrap();
    match scene.provoke(bug) {
        Ok(()) | Err(Error::Guard(_)) => {}
        Err(Error::Limit(_)) if bug == Bug::ForkSharesPinsWhenMemoryIsShort => {}
        Err(error) => panic!("{bug:?}: {error}"),
    }
    (scene.is_sound(), manager.identity().is_refuted())
}

fn start_up(bug: Option<Bug>) -> Report {
    PLANTED.set(bug);
    UNGUARDED.set(false);
    let manager = new_manager();
    let mut subject = manager.subject(|| Ok(SoftwareCpu::new(&manager)));
    Experiment::default().brief().run(&mut subject)
}

/// Shows that each of `bugs` is what loses the data, and then that it is `caught`.
fn assert_caught(bugs: &'static [Bug], caught: fn(Bug) -> bool) {
    Runner::new(RoundRobinScheduler::new(1), config()).run(move || {
        for &bug in bugs {
            assert_eq!(provoke(bug, false, true), (true, false), "without {bug:?}");
            assert_eq!(provoke(bug, true, false), (false, false), "{bug:?}");
        }
        let missed: Vec<_> = bugs.iter().filter(|&&bug| !caught(bug)).collect();
        assert!(missed.is_empty(), "missed: {missed:?}");
    });
}

#[test]
fn the_guard_stops_every_bug_that_shares_or_moves_a_pinned_frame_before_a_byte_is_lost() {
    const BUGS: &[Bug] = &[
        Bug::ForkSharesPinsInReadOnlyMappings,
        Bug::ForkSharesPinsOnPrivateFiles,
        Bug::ForkSharesPinsOfChildren,
        Bug::ForkSharesPinsThatTheCpuLacks,
        Bug::ForkSharesPinsBesideDevices,
        Bug::ForkSharesPinsWhenMemoryIsShort,
        Bug::ForkSharesPinsWhenItRecycles,
        Bug::ForkSharesPinsPastTheHundredth,
        Bug::ForkMissesAPinThatRaced,
        Bug::ReadOnlyPinDoesNotUnshare,
        Bug::SystemCallCopiesWhatItStoresTo,
        Bug::ProtNoneMovesPages,
        Bug::DoForkMovesPages,
        Bug::GrowingRemapCopies,
        Bug::GatheringMovesPinnedFrames,
    ];
    assert_caught(BUGS, |bug| provoke(bug, true, true) == (true, true));
}

#[test]
fn the_brief_experiment_refutes_every_bug_that_the_guard_cannot_see() {
    const BUGS: &[Bug] = &[
        Bug::ForkLeavesTheParentWritable,
        Bug::ForkLeavesOldBytesInRecycledFrames,
        Bug::FailedPinReleasesOtherPins,
        Bug::UnpinReleasesOverlappingPins,
        Bug::DiscardReleasesPins,
        Bug::ExitReleasesPins,
        Bug::HostAddressIsThatOfTheFirstExtent,
    ];
    assert_caught(BUGS, |bug| {
        matches!(start_up(Some(bug)).verdict(), Verdict::Refuted(_))
    });
}

#[test]
fn with_no_bug_planted_the_brief_experiment_confirms() {
    Runner::new(RoundRobinScheduler::new(1), config()).run(|| {
        let report = start_up(None);
        assert!(
            report.verdict().evidence().is_some(),
            "{}",
            report.verdict()
        );
    });
}
