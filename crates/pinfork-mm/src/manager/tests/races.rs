//! Pins, forks and faults from several threads, under shuttle's schedules.
//!
//! A guest's store takes no manager lock, only that of its page tables, so it can fall between
//! any two platform calls of a fork or a pin.

use std::panic;
use std::sync::Arc;

use shuttle::scheduler::{PctScheduler, RandomScheduler};
use shuttle::{Runner, thread};

use super::cpu::Process;
use super::{assert_nothing_leaked, config, page};
use crate::Access;
use crate::manager::address::BLOCK;
use crate::manager::{
    Address, Advice, Limit, Manager, Mapping, Options, PAGE_SIZE, Pin, Placement, Protection, Remap,
};

/// For each of two schedulers.
const SCHEDULES: usize = 250;

fn explore(options: &Options, race: fn(&Manager)) {
    explore_some(SCHEDULES, options, race);
}

fn explore_some(
    schedules: usize,
    options: &Options,
    race: impl Fn(&Manager) + Clone + Send + Sync + 'static,
) {
    let options = options.clone();
    let body = move || {
        let manager = Manager::new(options.clone()).unwrap();
        race(&manager);
        assert_nothing_leaked(&manager);
    };
    Runner::new(RandomScheduler::new_from_seed(1, schedules), config()).run(body.clone());
    Runner::new(PctScheduler::new_from_seed(1, 4, schedules), config()).run(body);
}

/// A process with a block of memory, whose first two pages start with a 1.
fn process(manager: &Manager, mapping: Mapping<'_>) -> Arc<Process> {
    let process = Process::new(manager).unwrap();
    process
        .space
        .map(
            Placement::Fixed(page(0)),
            BLOCK * PAGE_SIZE,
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
fn device_and_parent_agree_on_huge_frames_however_they_interleave() {
    explore_some(
        SCHEDULES / 5,
        &Options::default().huge_frames(),
        pin_against_fork_against_fault,
    );
}

#[test]
fn the_schedules_of_pin_fork_and_fault_catch_plain_copy_on_write() {
    let broken = Options::default().plain_copy_on_write();
    let caught = panic::catch_unwind(|| explore(&broken, pin_against_fork_against_fault));
    let message = caught.unwrap_err().downcast::<String>().unwrap();
    assert!(message.contains("the device is stale"), "{message}");
}

#[test]
fn unpin_exit_and_refill_race_with_fork() {
    explore(&Options::default().recycle(4 * PAGE_SIZE), |manager| {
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

#[test]
fn relatives_that_fork_store_and_exit_at_once_see_only_their_own_bytes() {
    explore(&Options::default().recycle(32 * PAGE_SIZE), |manager| {
        let parent = process(manager, Mapping::Private);
        let live = |process: Arc<Process>, byte: u8| {
            thread::spawn(move || {
                assert_eq!(load(&process, page(1)), 1);
                process.store(page(1), &[byte]).unwrap();
                let pin = pin_first_page(&process);
                pin.write(0, &[byte]).unwrap();
                let child = process.fork().unwrap();
                for process in [&child, &process] {
                    let seen = [0, 1, 2].map(|number| load(process, page(number)));
                    assert_eq!(seen, [byte, byte, 0]);
                }
            })
        };
        let child = Arc::new(parent.fork().unwrap());
        for relative in [live(parent, 2), live(child, 3)] {
            relative.join().unwrap();
        }
    });
}

#[test]
fn mappers_that_fill_one_hole_at_once_get_one_frame() {
    explore(&Options::default(), |manager| {
        let parent = process(manager, Mapping::Shared);
        let child = Arc::new(parent.fork().unwrap());
        let storing = spawn(&child, |child| child.store(page(100) + 1, &[2]).unwrap());
        let pin = parent.space.pin(page(100), 2, Access::ReadWrite).unwrap();
        pin.write(0, &[3]).unwrap();
        storing.join().unwrap();
        assert_eq!(
            [load(&child, page(100)), load(&parent, page(100) + 1)],
            [3, 2]
        );
    });
}

#[test]
fn truncation_reaches_a_child_that_is_forked_meanwhile() {
    explore(&Options::default(), |manager| {
        let file = manager.file().unwrap();
        file.resize(2 * PAGE_SIZE).unwrap();
        let parent = process(manager, Mapping::PrivateFile(&file, 0));
        let forking = spawn(&parent, |parent| parent.fork().unwrap());
        let pinning = spawn(&parent, |parent| {
            parent.space.pin(page(1), 1, Access::ReadWrite)
        });
        file.resize(0).unwrap();
        let (child, _pin) = (forking.join().unwrap(), pinning.join().unwrap());
        file.resize(2 * PAGE_SIZE).unwrap();
        for process in [&child, &parent] {
            assert_eq!([load(process, page(0)), load(process, page(1))], [0, 0]);
        }
    });
}

#[test]
fn no_store_is_lost_while_frames_are_gathered_and_a_child_makes_way() {
    explore(
        &Options::default().limit(Limit::HostMappings, 1),
        |manager| {
            let parent = process(manager, Mapping::Private);
            let _first = pin_first_page(&parent);
            let child = Arc::new(parent.fork().unwrap());
            // The parent moves, as it does when a child has remapped the page.
            let (here, away) = (page(1), page(2 * BLOCK));
            (child.space.remap(here, 1, 1, Remap::To(away))).unwrap();
            parent.store(here, &[2]).unwrap();
            (child.space.remap(away, 1, 1, Remap::To(here))).unwrap();
            let count_up = |process: &Process| {
                for byte in 3..6 {
                    process.store(page(1), &[byte]).unwrap();
                    assert_eq!(load(process, page(1)), byte, "a store was lost");
                }
            };
            let storing = [spawn(&parent, count_up), spawn(&child, count_up)];
            let both = (parent.space).pin(page(0), 2 * PAGE_SIZE, Access::ReadWrite);
            storing
                .into_iter()
                .for_each(|thread| thread.join().unwrap());
            // A child that was busy has kept its place, and the pin was refused.
            let both =
                both.or_else(|_| parent.space.pin(page(0), 2 * PAGE_SIZE, Access::ReadWrite));
            both.unwrap().write(PAGE_SIZE, &[9]).unwrap();
            assert_eq!([load(&parent, page(1)), load(&child, page(1))], [9, 5]);
        },
    );
}

/// A process with one huge frame's worth of memory, whose faults are filled without the lock.
fn huge_process(manager: &Manager, mapping: Mapping<'_>) -> Arc<Process> {
    let (process, len) = (Process::new(manager).unwrap(), BLOCK * PAGE_SIZE);
    let (placement, protection) = (Placement::Fixed(page(0)), Protection::READ_WRITE);
    process
        .space
        .map(placement, len, protection, mapping)
        .unwrap();
    process
        .space
        .advise(page(0), len, Advice::HugePage)
        .unwrap();
    Arc::new(process)
}

#[test]
fn threads_that_fault_in_one_window_fill_it_once() {
    explore_some(SCHEDULES / 10, &Options::default(), |manager| {
        let process = huge_process(manager, Mapping::Private);
        let other = spawn(&process, |process| process.store(page(1), &[2]).unwrap());
        process.store(page(0), &[3]).unwrap();
        other.join().unwrap();
        assert_eq!([load(&process, page(0)), load(&process, page(1))], [3, 2]);
        assert_eq!(manager.counters().unwrap().allocated, BLOCK);
    });
}

#[test]
fn a_window_that_is_filled_late_never_replaces_what_came_meanwhile() {
    let race = |manager: &Manager, mapping| {
        let process = huge_process(manager, mapping);
        let faulting = spawn(&process, |process| process.store(page(0), &[2]).unwrap());
        let replacing = spawn(&process, |process| {
            let (placement, protection) = (Placement::Fixed(page(9)), Protection::READ_WRITE);
            (process.space.map(placement, 1, protection, Mapping::Shared)).unwrap();
            process.fork().unwrap().store(page(9), &[9]).unwrap();
        });
        let pin = process.space.pin(page(1), 1, Access::ReadWrite).unwrap();
        pin.write(0, &[3]).unwrap();
        faulting.join().unwrap();
        replacing.join().unwrap();
        assert_eq!(
            [0, 1, 9].map(|number| load(&process, page(number))),
            [2, 3, 9]
        );
    };
    explore_some(SCHEDULES / 10, &Options::default(), move |manager| {
        race(manager, Mapping::Private)
    });
    explore_some(SCHEDULES / 10, &Options::default(), move |manager| {
        race(manager, Mapping::Shared)
    });
}

#[test]
fn a_copy_made_without_the_lock_loses_no_store_when_the_other_sharer_exits() {
    explore_some(SCHEDULES / 5, &Options::default(), |manager| {
        let parent = huge_process(manager, Mapping::Private);
        parent.store(page(0), &[1]).unwrap();
        let child = Arc::new(parent.fork().unwrap());
        let faulting = spawn(&child, |child| child.store(page(1), &[2]).unwrap());
        drop(parent);
        child.space.write(page(0), &vec![3; 4096]).unwrap();
        child.space.write(page(2), &vec![4; 510 << 12]).unwrap();
        faulting.join().unwrap();
        assert_eq!(
            [0, 1, 2].map(|number| load(&child, page(number))),
            [3, 2, 4]
        );
    });
}

#[test]
fn children_that_make_way_for_their_parent_keep_their_bytes() {
    explore(&Options::default(), |manager| {
        let parent = process(manager, Mapping::Private);
        let [reader, forker] = [(); 2].map(|()| Arc::new(parent.fork().unwrap()));
        let reading = spawn(&reader, |child| [(); 3].map(|()| load(child, page(0))));
        let forking = spawn(&forker, |child| child.fork().unwrap());
        parent.store(page(0), &[2]).unwrap();
        let pin = parent.space.pin(page(1), 1, Access::ReadWrite).unwrap();
        pin.write(0, &[3]).unwrap();
        assert_eq!(reading.join().unwrap(), [1; 3]);
        for relative in [&*reader, &*forker, &forking.join().unwrap()] {
            assert_eq!([load(relative, page(0)), load(relative, page(1))], [1, 1]);
        }
        assert_eq!([load(&parent, page(0)), load(&parent, page(1))], [2, 3]);
    });
}
