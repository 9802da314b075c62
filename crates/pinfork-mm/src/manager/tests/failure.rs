//! A fork or a pin that fails, at whichever allocation, leaves everything as it was.

use std::any::Any;

use shuttle::Runner;
use shuttle::scheduler::RoundRobinScheduler;

use super::cpu::Process;
use super::{ALLOCATIONS_LEFT, assert_nothing_leaked, config, page};
use crate::Access;
use crate::manager::address::BLOCK;
use crate::manager::error::Result;
use crate::manager::{
    Advice, Error, Limit, Manager, Mapping, Options, PAGE_SIZE, Pin, Placement, Protection,
};

struct World {
    process: Process,
    pages: u64,
    pins: Vec<Pin>,
    _relatives: Box<dyn Any>,
}

impl World {
    /// A process with every kind of page: untouched, its own, copy-on-write, pinned, shared, in a
    /// file and copied from one, with a reserve too small for a fork.
    fn new(manager: &Manager) -> Result<Self> {
        let process = Process::new(manager)?;
        let file = manager.file()?;
        file.resize(8 * PAGE_SIZE)?;
        file.write(0, &[0xf0; 8192])?;
        let mappings = [
            (0, 20, Mapping::Private),
            (20, 4, Mapping::Shared),
            (24, 4, Mapping::PrivateFile(&file, 0)),
            (28, 2, Mapping::SharedFile(&file, 4 * PAGE_SIZE)),
            (30, 2, Mapping::SharedFile(&file, 4 * PAGE_SIZE)),
        ];
        for (first, pages, mapping) in mappings {
            process.space.map(
                Placement::Fixed(page(first)),
                pages * PAGE_SIZE,
                Protection::READ_WRITE,
                mapping,
            )?;
        }
        for number in [0, 1, 2, 3, 5, 6, 8, 9, 10, 20, 24] {
            process.space.write(page(number.into()), &[number + 1])?;
        }
        let sibling = process.fork()?;
        process.load(page(20), &mut [0])?;
        process.store(page(24), &[0xaa])?;
        let pin = |first, pages| {
            process
                .space
                .pin(page(first), pages * PAGE_SIZE, Access::ReadWrite)
        };
        let pins = vec![pin(1, 2)?, pin(6, 1)?, pin(7, 3)?, pin(24, 2)?];
        manager.reserve(2 * PAGE_SIZE)?;
        Ok(Self {
            process,
            pages: 32,
            pins,
            _relatives: Box::new((sibling, file)),
        })
    }

    /// A process with huge frames: one pinned whole, one in part, one copy-on-write, and one yet to
    /// be touched. Too few frames for a fork have been recycled.
    fn huge(manager: &Manager) -> Result<Self> {
        let (process, len) = (Process::new(manager)?, BLOCK * PAGE_SIZE);
        let (space, rw) = (&process.space, Protection::READ_WRITE);
        space.map(Placement::Fixed(page(0)), 4 * len, rw, Mapping::Private)?;
        space.advise(page(0), 4 * len, Advice::HugePage)?;
        space.write(page(0), &vec![7; usize::try_from(3 * len).unwrap()])?;
        let mut pins = vec![space.pin(page(BLOCK + 3), 40 * PAGE_SIZE, Access::ReadWrite)?];
        let sibling = process.fork()?;
        pins.push(space.pin(page(0), len, Access::ReadWrite)?);
        drop(process.fork()?);
        Ok(Self {
            process,
            pages: 4 * BLOCK,
            pins,
            _relatives: Box::new(sibling),
        })
    }

    /// Every byte that the guest and the devices see.
    fn bytes(&self) -> Vec<Vec<u8>> {
        let mut views = vec![self.bytes_of(&self.process)];
        views.extend(self.pins.iter().map(pinned_bytes));
        views
    }

    fn bytes_of(&self, process: &Process) -> Vec<u8> {
        let mut bytes = vec![0; usize::try_from(self.pages * PAGE_SIZE).unwrap()];
        process.space.read(page(0), &mut bytes).unwrap();
        bytes
    }
}

fn pinned_bytes(pin: &Pin) -> Vec<u8> {
    let mut bytes = vec![0; usize::try_from(pin.size()).unwrap()];
    pin.read(0, &mut bytes).unwrap();
    bytes
}

#[derive(Clone, Copy)]
struct Setting {
    new_world: fn(&Manager) -> Result<World>,
    /// The pages by which the limit on memory is raised each time.
    step: u64,
    /// The most pages that are recycled.
    recycled: u64,
    lends_threads: bool,
}

const SMALL: Setting = Setting {
    new_world: World::new,
    step: 1,
    recycled: 0,
    lends_threads: false,
};
const HUGE: Setting = Setting {
    new_world: World::huge,
    step: BLOCK / 2,
    recycled: 20,
    lends_threads: false,
};
const LENDING: Setting = Setting {
    lends_threads: true,
    ..HUGE
};

/// Returns the bytes that the child or the device sees.
type Operation = fn(&World) -> Result<Vec<u8>>;

const FORK: Operation = |world| Ok(world.bytes_of(&world.process.fork()?));
const PIN: Operation = |world| {
    let pin = (world.process.space).pin(page(0), world.pages * PAGE_SIZE, Access::ReadOnly)?;
    Ok(pinned_bytes(&pin))
};

/// Stores the byte that is there to a copy-on-write huge frame and to an untouched one.
const FAULT: Operation = |world| {
    world.process.store(page(2 * BLOCK), &[7])?;
    world.process.store(page(3 * BLOCK), &[0])?;
    Ok(world.bytes_of(&world.process))
};

enum Attempt {
    NoWorld,
    Failed(Error),
    /// The host refused something, such as a huge page, that the operation can do without.
    Recovered,
    Succeeded,
}

fn attempt(
    mut options: Options,
    host_allocations: Option<u32>,
    Setting {
        new_world,
        recycled,
        lends_threads,
        ..
    }: Setting,
    operation: Operation,
) -> Attempt {
    if lends_threads {
        // The failures are counted for each thread, so this one stands in for two.
        options = options.lend_threads(|copy| (0..2).for_each(|_| copy()));
    }
    let manager = Manager::new(options.recycle(recycled * PAGE_SIZE)).unwrap();
    let attempt = new_world(&manager).map_or(Attempt::NoWorld, |world| {
        // These include what each platform shows.
        let books = || manager.shared().state().unwrap().books();
        let (books_before, bytes_before) = (books(), world.bytes());
        ALLOCATIONS_LEFT.set(host_allocations);
        let outcome = operation(&world);
        let refused = ALLOCATIONS_LEFT.take().is_none() && host_allocations.is_some();
        assert!(world.bytes() == bytes_before, "bytes changed");
        match outcome {
            Ok(seen) => {
                assert!(seen == bytes_before[0], "the copy differs");
                if refused {
                    Attempt::Recovered
                } else {
                    Attempt::Succeeded
                }
            }
            Err(error) => {
                assert_eq!((books(), error.errno()), (books_before, libc::ENOMEM));
                Attempt::Failed(error)
            }
        }
    });
    assert_nothing_leaked(&manager);
    attempt
}

/// Allows one more each time until `operation` succeeds, and checks every refusal on the way.
fn sweep(setting: Setting, operation: Operation, limit: Option<Limit>, at_least: usize) {
    Runner::new(RoundRobinScheduler::new(1), config()).run(move || {
        let mut refusals = 0;
        for allowed in 0..1000 {
            let unit = match limit {
                Some(Limit::Memory) => setting.step * PAGE_SIZE,
                _ => 1,
            };
            let (options, allocations) = match limit {
                Some(limit) => (
                    Options::default().limit(limit, u64::from(allowed + 1) * unit),
                    None,
                ),
                None => (Options::default(), Some(allowed)),
            };
            match (attempt(options, allocations, setting, operation), limit) {
                (Attempt::NoWorld, _) => {}
                (Attempt::Failed(Error::Limit(met)), Some(limit)) if met == limit => refusals += 1,
                (Attempt::Failed(Error::Host { .. }), None) | (Attempt::Recovered, _) => {
                    refusals += 1
                }
                (Attempt::Failed(error), _) => panic!("failed for another reason: {error}"),
                (Attempt::Succeeded, _) => {
                    return assert!(refusals >= at_least, "only {refusals} were refused");
                }
            }
        }
        panic!("it never succeeded");
    });
}

#[test]
fn fork_that_lacks_frames_changes_nothing() {
    sweep(SMALL, FORK, Some(Limit::Memory), 6);
}

#[test]
fn fork_that_lacks_extents_changes_nothing() {
    sweep(SMALL, FORK, Some(Limit::Extents), 6);
}

#[test]
fn fork_past_the_last_address_space_changes_nothing() {
    sweep(SMALL, FORK, Some(Limit::AddressSpaces), 1);
}

#[test]
fn fork_whose_copy_the_host_refuses_changes_nothing() {
    sweep(SMALL, FORK, None, 2);
    sweep(HUGE, FORK, None, 3);
    sweep(LENDING, FORK, None, 3);
}

#[test]
fn pin_that_lacks_frames_changes_nothing() {
    sweep(SMALL, PIN, Some(Limit::Memory), 16);
    sweep(HUGE, PIN, Some(Limit::Memory), 2);
}

#[test]
fn pin_that_lacks_extents_changes_nothing() {
    sweep(SMALL, PIN, Some(Limit::Extents), 18);
}

#[test]
fn pin_past_the_last_one_changes_nothing() {
    sweep(SMALL, PIN, Some(Limit::Pins), 1);
}

#[test]
fn pin_whose_pages_the_host_refuses_changes_nothing() {
    sweep(SMALL, PIN, None, 6);
    sweep(HUGE, PIN, None, 3);
}

#[test]
fn fault_whose_window_the_host_refuses_gets_its_page() {
    sweep(HUGE, FAULT, None, 3);
}

#[test]
fn reserve_that_the_host_refuses_changes_nothing() {
    Runner::new(RoundRobinScheduler::new(1), config()).run(|| {
        let manager = Manager::new(Options::default()).unwrap();
        let before = manager.shared().state().unwrap().books();
        ALLOCATIONS_LEFT.set(Some(0));
        assert!(matches!(
            manager.reserve(PAGE_SIZE),
            Err(Error::Host { .. })
        ));
        assert_eq!(before, manager.shared().state().unwrap().books());
    });
}
