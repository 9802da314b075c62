//! What contents cannot show: how much a fork copies, what it records, and what it earns.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};

use pinfork_mm::manager::{Manager, Mirror, Options, PAGE_SIZE};
use pinfork_mm::{Access, Verdict};

use crate::sys::swap_on_host;
use crate::{byte, host_pins, process};

#[test]
fn the_experiment_confirms_the_manager_and_refutes_plain_copy_on_write() {
    let manager = Manager::new(Options::default()).unwrap();
    assert!(
        !manager
            .confirm()
            .verdict()
            .evidence()
            .unwrap()
            .is_about_host()
    );
    assert_eq!(manager.counters().unwrap().allocated_bytes(), 0);
    let broken = Manager::new(Options::default().plain_copy_on_write()).unwrap();
    assert!(matches!(broken.confirm().verdict(), Verdict::Refuted(_)));
}

#[test]
fn fork_copies_exactly_the_pinned_pages_and_says_so() {
    let (manager, space, base) = process(Options::default(), 10);
    space.write(base, &[1; 40960]).unwrap();
    let _pins = [(4095, 2), (4096, 8192)]
        .map(|(at, len)| space.pin(base + at, len, Access::ReadOnly).unwrap());
    manager.reserve(PAGE_SIZE).unwrap();
    let log = tempfile();
    let subscriber = tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG);
    let subscriber = subscriber.with_writer(log.try_clone().unwrap()).finish();
    // With one subscriber, tracing asks only the first thread that reaches an event whether it cares.
    let _second = tracing::Dispatch::new(tracing_subscriber::registry());
    let _child = tracing::subscriber::with_default(subscriber, || {
        drop(process(Options::default(), 1).1.fork(()));
        tracing::callsite::rebuild_interest_cache();
        space.fork(()).unwrap()
    });

    let now = manager.counters().unwrap();
    let bytes = [
        now.pinned_bytes(),
        now.copied_at_fork_bytes(),
        now.shared_bytes(),
        now.allocated_bytes(),
        now.reserved_bytes(),
    ];
    assert_eq!(bytes.map(|bytes| bytes / PAGE_SIZE), [3, 3, 7, 13, 0]);
    let mut text = [0; 1024];
    let len = log.read_at(&mut text, 0).unwrap();
    let text = String::from_utf8_lossy(&text[..len]);
    assert!(
        text.contains("shared_bytes=28672 copied_bytes=12288 from_reserve_bytes=4096"),
        "{text}"
    );
}

fn tempfile() -> File {
    File::create_new(pinfork_testkit::scratch().path().join("log")).unwrap()
}

#[test]
fn a_large_copy_is_exact_and_its_zero_pages_cost_nothing() {
    let (manager, space, base) = process(Options::default(), 3000);
    let frames = File::from(manager.frames().unwrap().try_clone_to_owned().unwrap());
    let mark = |page: u64| {
        if page < 2000 {
            (page % 255) as u8 + 1
        } else {
            0
        }
    };
    let last_byte = |page| base + page * PAGE_SIZE + (PAGE_SIZE - 1);
    // Backwards, so that no two frames are consecutive.
    (0..3000)
        .rev()
        .for_each(|page| space.write(last_byte(page), &[mark(page)]).unwrap());
    let _pin = space
        .pin(base, 3000 * PAGE_SIZE, Access::ReadWrite)
        .unwrap();
    let before = frames.metadata().unwrap().blocks();
    let child = space.fork(()).unwrap();
    assert_eq!(
        (frames.metadata().unwrap().blocks() - before) * 512,
        2000 * PAGE_SIZE
    );
    assert!((0..3000).all(|page| byte(&child, last_byte(page)) == mark(page)));
}

#[test]
fn records_grow_with_extents_and_not_with_pages() {
    let (manager, space, base) = process(Options::default(), (1 << 40) / PAGE_SIZE);
    let extents = || manager.counters().unwrap().extents();
    space.write(base + (1 << 39), &vec![1; 200 << 12]).unwrap();
    assert_eq!(extents(), 2);
    let pin = |index: u64| {
        space
            .pin(
                base + (1 << 39) + 2 * index * PAGE_SIZE,
                1,
                Access::ReadWrite,
            )
            .unwrap()
    };
    let pins: Vec<_> = (0..100).map(pin).collect();
    assert_eq!(
        extents(),
        2 + 100,
        "a pin splits neither the mapping nor its extent"
    );
    drop((space.fork(()).unwrap(), pins));
    let _child = space.fork(()).unwrap();
    assert_eq!(extents(), 4);
}

#[test]
fn host_address_is_contiguous_over_scattered_frames() {
    let (_, space, base) = process(Options::default(), 2);
    space.write(base + PAGE_SIZE, &[2]).unwrap();
    space.write(base + (PAGE_SIZE - 1), &[1]).unwrap();
    let [scattered, whole] = [2, 1].map(|len| {
        space
            .pin(base + (PAGE_SIZE - 1), len, Access::ReadWrite)
            .unwrap()
    });
    assert_eq!(
        [
            swap_on_host(&scattered, 0, 3),
            swap_on_host(&scattered, 1, 4)
        ],
        [1, 2]
    );
    assert_eq!(
        (swap_on_host(&whole, 0, 5), byte(&space, base + PAGE_SIZE)),
        (3, 4)
    );
}

#[test]
fn real_dma_reaches_the_parent_after_fork_and_outlives_it() {
    let Some(sources) = host_pins() else { return };
    let (manager, space, base) = process(Options::default(), 2);
    space.write(base + PAGE_SIZE, &[1]).unwrap();
    let pin = space
        .pin(base + (PAGE_SIZE - 1), 2, Access::ReadWrite)
        .unwrap();
    let mut mirror = Mirror::new(pin, &sources).unwrap();
    assert!(!mirror.provenance().is_degraded());
    let child = space.fork(()).unwrap();
    space.write(base + (PAGE_SIZE - 1), &[2]).unwrap();
    mirror.write(1, &[3]).unwrap();
    assert_eq!(
        [&space, &child].map(|space| byte(space, base + PAGE_SIZE)),
        [3, 1]
    );
    drop((space, child));
    let mut seen = [0; 2];
    mirror.read(0, &mut seen).unwrap();
    assert_eq!(seen, [2, 3]);
    drop(mirror);
    assert_eq!(manager.counters().unwrap().allocated_bytes(), 0);
}
