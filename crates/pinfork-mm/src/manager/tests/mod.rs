//! The tests that need the manager's insides: failing host calls, and a scheduler for its locks.

mod cpu;
mod failure;
mod planted;
mod races;

use std::cell::Cell;
use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;

use super::{Address, Manager, PAGE_SIZE};

thread_local! {
    /// How many more host allocations succeed before one fails.
    static ALLOCATIONS_LEFT: Cell<Option<u32>> = const { Cell::new(None) };
}

/// Called wherever the host allocates memory for frames.
pub(super) fn host_allocation() -> io::Result<()> {
    let left = ALLOCATIONS_LEFT.get();
    ALLOCATIONS_LEFT.set(left.and_then(|left| left.checked_sub(1)));
    match left {
        Some(0) => Err(io::Error::from_raw_os_error(libc::ENOMEM)),
        _ => Ok(()),
    }
}

pub(super) fn page(number: u64) -> Address {
    Address::new(0x1000_0000 + number * PAGE_SIZE)
}

fn config() -> shuttle::Config {
    let mut config = shuttle::Config::new();
    config.max_steps = shuttle::MaxSteps::None;
    config.stack_size = 1 << 20;
    config.failure_persistence = shuttle::FailurePersistence::Print;
    config
}

/// With every other handle dropped, neither the books nor the host have a frame in use.
#[track_caller]
fn assert_nothing_leaked(manager: &Manager) {
    manager.trim().unwrap();
    let counters = manager.counters().unwrap();
    assert_eq!(
        (
            counters.allocated,
            counters.pinned,
            counters.shared,
            counters.extents
        ),
        (0, 0, 0, 0)
    );
    let frames = File::from(manager.frames().unwrap().try_clone_to_owned().unwrap());
    assert_eq!(frames.metadata().unwrap().blocks(), 0);
}
