//! What a fork says of itself. tracing's state is the process's, so this test is alone in its own.

use std::fs::{self, File};

use pinfork_mm::Access;
use pinfork_mm::manager::{Manager, Mapping, Options, PAGE_SIZE, Placement, Protection};

#[test]
fn fork_copies_exactly_the_pinned_pages_and_says_so() {
    let folder = pinfork_testkit::scratch();
    let log = folder.path().join("log");
    let subscriber = tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG);
    subscriber.with_writer(File::create(&log).unwrap()).init();

    let manager = Manager::new(Options::default()).unwrap();
    let space = manager.address_space(()).unwrap();
    let (len, protection) = (10 * PAGE_SIZE, Protection::READ_WRITE);
    let base = (space.map(Placement::Anywhere, len, protection, Mapping::Private)).unwrap();
    space.write(base, &[1; 40960]).unwrap();
    let _pins = [(4095, 2), (4096, 8192)]
        .map(|(at, len)| space.pin(base + at, len, Access::ReadOnly).unwrap());
    manager.reserve(PAGE_SIZE).unwrap();
    let _child = space.fork(()).unwrap();

    let now = manager.counters().unwrap();
    let bytes = [
        now.pinned_bytes(),
        now.copied_at_fork_bytes(),
        now.shared_bytes(),
        now.allocated_bytes(),
        now.reserved_bytes(),
    ];
    assert_eq!(bytes.map(|bytes| bytes / PAGE_SIZE), [3, 3, 7, 13, 0]);
    let text = fs::read_to_string(log).unwrap();
    assert!(
        text.contains("shared_bytes=28672 copied_bytes=12288 from_reserve_bytes=4096"),
        "{text}"
    );
}
