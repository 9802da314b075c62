//! A fork or a pin that fails, at whichever allocation, leaves everything as it was.

use std::any::Any;

use shuttle::Runner;
use shuttle::scheduler::RoundRobinScheduler;

use super::{ALLOCATIONS_LEFT, assert_nothing_leaked, config, page};
use crate::Access;
use crate::manager::cpu::Process;
use crate::manager::error::Result;
use crate::manager::{
    Error, Limit, Manager, Mapping, Options, PAGE_SIZE, Pin, Placement, Protection,
};

const PAGES: u64 = 32;

/// A process with every kind of page: untouched, its own, copy-on-write, pinned, shared, in a file
/// and copied from one, with a reserve too small for a fork.
struct World {
    process: Process,
    pins: Vec<Pin>,
    _relatives: Box<dyn Any>,
}

impl World {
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
            pins,
            _relatives: Box::new((sibling, file)),
        })
    }

    /// All of the bookkeeping, what each platform shows, and every byte that guest and device see.
    fn snapshot(&self, manager: &Manager) -> (String, Vec<Vec<u8>>) {
        let buffer = |len| vec![0; usize::try_from(len).unwrap()];
        let mut views = vec![buffer(PAGES * PAGE_SIZE)];
        self.process.space.read(page(0), &mut views[0]).unwrap();
        for pin in &self.pins {
            pin.read(0, views.push_mut(buffer(pin.size()))).unwrap();
        }
        (manager.shared().state().unwrap().books(), views)
    }
}

type Operation = fn(&Process) -> Result<Box<dyn Any>>;

const FORK: Operation = |process| Ok(Box::new(process.fork()?));
const PIN: Operation = |process| {
    Ok(Box::new(process.space.pin(
        page(0),
        PAGES * PAGE_SIZE,
        Access::ReadOnly,
    )?))
};

enum Attempt {
    NoWorld,
    Failed(Error),
    Succeeded,
}

fn attempt(options: Options, host_allocations: Option<u32>, operation: Operation) -> Attempt {
    let manager = Manager::new(options).unwrap();
    let attempt = World::new(&manager).map_or(Attempt::NoWorld, |world| {
        let before = world.snapshot(&manager);
        ALLOCATIONS_LEFT.set(host_allocations);
        let outcome = operation(&world.process);
        ALLOCATIONS_LEFT.set(None);
        let Err(error) = outcome else {
            return Attempt::Succeeded;
        };
        let after = world.snapshot(&manager);
        assert_eq!(before.0, after.0);
        assert!(before.1 == after.1, "bytes changed");
        assert_eq!(error.errno(), libc::ENOMEM);
        Attempt::Failed(error)
    });
    assert_nothing_leaked(&manager);
    attempt
}

/// Allows one more each time until `operation` succeeds, and checks every failure on the way.
fn sweep(operation: Operation, limit: Option<Limit>, at_least: usize) {
    Runner::new(RoundRobinScheduler::new(1), config()).run(move || {
        let mut failures = 0;
        for allowed in 0..1000 {
            let unit = if limit == Some(Limit::Memory) {
                PAGE_SIZE
            } else {
                1
            };
            let outcome = match limit {
                Some(limit) => attempt(
                    Options::default().limit(limit, u64::from(allowed + 1) * unit),
                    None,
                    operation,
                ),
                None => attempt(Options::default(), Some(allowed), operation),
            };
            match (outcome, limit) {
                (Attempt::NoWorld, _) => {}
                (Attempt::Failed(Error::Limit(met)), Some(limit)) if met == limit => failures += 1,
                (Attempt::Failed(Error::Host { .. }), None) => failures += 1,
                (Attempt::Failed(error), _) => panic!("failed for another reason: {error}"),
                (Attempt::Succeeded, _) => {
                    return assert!(failures >= at_least, "only {failures} failed");
                }
            }
        }
        panic!("it never succeeded");
    });
}

#[test]
fn fork_that_lacks_frames_changes_nothing() {
    sweep(FORK, Some(Limit::Memory), 6);
}

#[test]
fn fork_that_lacks_extents_changes_nothing() {
    sweep(FORK, Some(Limit::Extents), 8);
}

#[test]
fn fork_past_the_last_address_space_changes_nothing() {
    sweep(FORK, Some(Limit::AddressSpaces), 1);
}

#[test]
fn fork_whose_copy_the_host_refuses_changes_nothing() {
    sweep(FORK, None, 2);
}

#[test]
fn pin_that_lacks_frames_changes_nothing() {
    sweep(PIN, Some(Limit::Memory), 16);
}

#[test]
fn pin_that_lacks_extents_changes_nothing() {
    sweep(PIN, Some(Limit::Extents), 18);
}

#[test]
fn pin_past_the_last_one_changes_nothing() {
    sweep(PIN, Some(Limit::Pins), 1);
}

#[test]
fn pin_whose_pages_the_host_refuses_changes_nothing() {
    sweep(PIN, None, 6);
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
