//! Pins, forks and faults from several threads, under shuttle's schedules.
//!
//! A guest's store takes no manager lock, only that of its page tables, so it can fall between
//! any two platform calls of a fork or a pin.

use std::panic;
use std::sync::Arc;

use shuttle::scheduler::{PctScheduler, RandomScheduler};
use shuttle::{Runner, thread};

use super::{assert_nothing_leaked, config, page};
use crate::Access;
use crate::manager::cpu::Process;
use crate::manager::{
    Address, Advice, Manager, Mapping, Options, PAGE_SIZE, Pin, Placement, Protection,
};

const SCHEDULES: usize = 500;

fn explore(options: &Options, race: fn(&Manager)) {
    let options = options.clone();
    let body = move || {
        let manager = Manager::new(options.clone()).unwrap();
        race(&manager);
        assert_nothing_leaked(&manager);
    };
    Runner::new(RandomScheduler::new_from_seed(1, SCHEDULES), config()).run(body.clone());
    Runner::new(PctScheduler::new_from_seed(1, 4, SCHEDULES), config()).run(body);
}

/// A process with two pages that start with a 1.
fn process(manager: &Manager, mapping: Mapping<'_>) -> Arc<Process> {
    let process = Process::new(manager).unwrap();
    process
        .space
        .map(
            Placement::Fixed(page(0)),
            2 * PAGE_SIZE,
            Protection::READ_WRITE,
            mapping,
        )
        .unwrap();
    process.store(page(0), &[1]).unwrap();
    process.store(page(1), &[1]).unwrap();
    Arc::new(process)
}

fn spawn<T: Send + 'static>(
    process: &Arc<Process>,
    work: fn(&Process) -> T,
) -> thread::JoinHandle<T> {
    let process = Arc::clone(process);
    thread::spawn(move || work(&process))
}

fn load(process: &Process, address: Address) -> u8 {
    let mut byte = [0];
    process.load(address, &mut byte).unwrap();
    byte[0]
}

fn device_load(pin: &Pin) -> u8 {
    let mut byte = [0];
    pin.read(0, &mut byte).unwrap();
    byte[0]
}

fn pin_first_page(process: &Process) -> Pin {
    process.space.pin(page(0), 1, Access::ReadWrite).unwrap()
}

fn pin_against_fork_against_fault(manager: &Manager) {
    let parent = process(manager, Mapping::Private);
    let elder = parent.fork().unwrap();
    let pinning = spawn(&parent, pin_first_page);
    let forking = spawn(&parent, |parent| {
        let child = parent.fork().unwrap();
        let at_birth = [load(&child, page(0)), load(&child, page(1))];
        (child, at_birth)
    });
    let storing = spawn(&parent, |parent| {
        for (number, byte) in [(0, 2), (1, 2), (0, 3), (1, 3)] {
            parent.store(page(number), &[byte]).unwrap();
            assert_eq!(load(parent, page(number)), byte, "a store was lost");
        }
    });
    let (pin, (child, at_birth)) = (pinning.join().unwrap(), forking.join().unwrap());
    storing.join().unwrap();

    assert_eq!(device_load(&pin), 3, "the device is stale");
    parent.store(page(0), &[4]).unwrap();
    assert_eq!(device_load(&pin), 4, "the device is stale");
    pin.write(0, &[5]).unwrap();
    assert_eq!(load(&parent, page(0)), 5);
    assert_eq!([load(&child, page(0)), load(&child, page(1))], at_birth);
    assert_eq!([load(&elder, page(0)), load(&elder, page(1))], [1, 1]);
}

#[test]
fn device_and_parent_agree_however_pin_fork_and_fault_interleave() {
    explore(&Options::default(), pin_against_fork_against_fault);
}

#[test]
fn the_same_schedules_catch_plain_copy_on_write() {
    let broken = Options::default().plain_copy_on_write();
    let caught = panic::catch_unwind(|| explore(&broken, pin_against_fork_against_fault));
    let message = caught.unwrap_err().downcast::<String>().unwrap();
    assert!(message.contains("the device is stale"), "{message}");
}

#[test]
fn unpin_exit_and_refill_race_with_fork() {
    explore(&Options::default(), |manager| {
        let parent = process(manager, Mapping::Private);
        let (elder, pin) = (parent.fork().unwrap(), pin_first_page(&parent));
        let manager = manager.clone();
        let others = [
            thread::spawn(move || drop(pin)),
            thread::spawn(move || drop(elder)),
            thread::spawn(move || manager.reserve(PAGE_SIZE).unwrap()),
            spawn(&parent, |parent| parent.store(page(1), &[2]).unwrap()),
        ];
        let child = parent.fork().unwrap();
        child.store(page(1), &[9]).unwrap();
        parent.store(page(0), &[2]).unwrap();
        others.into_iter().for_each(|other| other.join().unwrap());
        assert_eq!([load(&parent, page(0)), load(&parent, page(1))], [2, 2]);
        assert_eq!([load(&child, page(0)), load(&child, page(1))], [1, 9]);
    });
}

#[test]
fn store_never_lands_in_a_frame_that_was_freed_under_it() {
    explore(&Options::default(), |manager| {
        let parent = process(manager, Mapping::Shared);
        let child = Arc::new(parent.fork().unwrap());
        let stranger = process(manager, Mapping::Private);
        let storing = spawn(&child, |child| {
            (2..5).for_each(|byte| child.store(page(0), &[byte]).unwrap())
        });
        let removing = spawn(&parent, |parent| {
            parent
                .space
                .advise(page(0), 2 * PAGE_SIZE, Advice::Remove)
                .unwrap()
        });
        stranger
            .space
            .advise(page(0), PAGE_SIZE, Advice::DontNeed)
            .unwrap();
        let pin = pin_first_page(&stranger);
        storing.join().unwrap();
        removing.join().unwrap();
        assert_eq!(device_load(&pin), 0);
        assert_eq!(load(&parent, page(0)), load(&child, page(0)));
    });
}
