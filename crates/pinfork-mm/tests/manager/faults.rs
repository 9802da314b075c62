//! A guest pays for the pages that it wrote, and one that runs straight on takes few faults.

use std::fs::{self, File};
use std::io;

use pinfork_mm::Access;
use pinfork_mm::manager::{
    Address, AddressSpace, Advice, Fault, Manager, Mapping, Options, PAGE_SIZE, Placement,
    Protection,
};

use crate::harness::cpu::Cpu;
use crate::resident_bytes;

const BASE: Address = Address::new(1 << 30);

struct Guest {
    manager: Manager,
    frames: File,
    space: AddressSpace,
    cpu: Cpu,
}

impl Guest {
    fn new(pages: u64, mapping: Mapping<'_>) -> Self {
        let (manager, cpu) = (Manager::new(Options::default()).unwrap(), Cpu::new(None));
        let space = manager.address_space(cpu.clone()).unwrap();
        let (len, protection) = (pages * PAGE_SIZE, Protection::READ_WRITE);
        (space.map(Placement::Fixed(BASE), len, protection, mapping)).unwrap();
        Self {
            frames: File::from(manager.frames().unwrap().try_clone_to_owned().unwrap()),
            manager,
            space,
            cpu,
        }
    }

    fn access(&self, page: u64, byte: u8, fault: Fault) -> u8 {
        let (address, mut bytes) = (BASE + page * PAGE_SIZE, [byte]);
        (self
            .cpu
            .access(&self.frames, &self.space, address, &mut bytes, fault))
        .unwrap();
        bytes[0]
    }

    fn load(&self, page: u64) -> u8 {
        self.access(page, 0xee, Fault::Read)
    }

    fn store(&self, page: u64) {
        self.access(page, 1, Fault::Write);
    }

    /// The frames that it is charged, which are those that the host has allocated.
    fn pages_paid(&self) -> u64 {
        let allocated = self.manager.counters().unwrap().allocated_bytes();
        assert_eq!(resident_bytes(&self.manager), allocated);
        allocated / PAGE_SIZE
    }
}

#[test]
fn sparse_stores_take_a_page_each_before_and_after_a_fork() {
    for stride in [2, 3, 16, 32] {
        let guest = Guest::new(200 * stride, Mapping::Private);
        let store_all = || (0..200).for_each(|index| guest.store(index * stride));
        store_all();
        assert_eq!(guest.pages_paid(), 200);
        let child = guest.space.fork(()).unwrap();
        store_all();
        assert_eq!(guest.pages_paid(), 400);
        drop(child);
        assert_eq!(guest.pages_paid(), 200);
    }
}

#[test]
fn a_store_after_a_fork_copies_one_page_of_a_dense_heap() {
    let guest = Guest::new(2048, Mapping::Private);
    guest.space.write(BASE, &vec![1; 2048 << 12]).unwrap();
    let _child = guest.space.fork(()).unwrap();
    (0..64).for_each(|index| guest.store(index * 32));
    assert_eq!(guest.pages_paid(), 2048 + 64);
}

#[test]
fn rewriting_one_buffer_after_another_earns_a_head_start_that_single_stores_lose() {
    let guest = Guest::new(16_384, Mapping::Private);
    guest.space.write(BASE, &vec![1; 16_384 << 12]).unwrap();
    let _child = guest.space.fork(()).unwrap();
    for buffer in 0..256 {
        (0..16).for_each(|page| guest.store(buffer * 32 + page));
    }
    assert_eq!(guest.pages_paid(), 16_384 + 256 * 16);
    assert!(guest.cpu.faults() < 2 * 256);
    (256..512).for_each(|index| guest.store(index * 32));
    assert!(guest.pages_paid() <= 16_384 + 256 * 16 + 256 + 15 * 15);
}

#[test]
fn memory_that_was_only_read_takes_no_frames() {
    let guest = Guest::new(4096, Mapping::Private);
    (guest.space.advise(BASE, 1024 * PAGE_SIZE, Advice::HugePage)).unwrap();
    assert!((0..4096).all(|page| guest.load(page) == 0));
    assert_eq!(guest.pages_paid(), 0);
    assert!(guest.cpu.faults() <= 8);
    guest.store(2000);
    guest.space.write(BASE + 2002 * PAGE_SIZE, &[2]).unwrap();
    assert_eq!(
        [2000, 2001, 2002, 2512].map(|page| guest.load(page)),
        [1, 0, 2, 0]
    );
    assert_eq!(guest.pages_paid(), 2);
}

#[test]
fn a_guest_that_runs_straight_on_takes_few_faults_and_wastes_little() {
    const PAGES: u64 = 5000;
    let runs: [fn(&Guest, u64); 4] = [
        |guest, turn| guest.store(turn),
        |guest, turn| guest.store(4 * PAGES - 1 - turn),
        |guest, turn| guest.store(turn / 2 + turn % 2 * 2 * PAGES),
        |guest, turn| {
            assert_eq!(guest.load(turn), 0);
            guest.store(turn);
        },
    ];
    for run in runs {
        let guest = Guest::new(4 * PAGES, Mapping::Private);
        (0..PAGES).for_each(|turn| run(&guest, turn));
        assert!(guest.cpu.faults() < 80, "{} faults", guest.cpu.faults());
        assert!(guest.pages_paid() <= PAGES + PAGES / 4);
    }
}

#[test]
fn long_strides_after_a_straight_run_are_not_taken_for_more_of_it() {
    for (stride, mapping) in [
        (2, Mapping::Private),
        (32, Mapping::Private),
        (32, Mapping::Shared),
    ] {
        let guest = Guest::new(16_384, mapping);
        (0..1024).for_each(|page| guest.store(page));
        (0..400).for_each(|index| guest.store(1024 + index * stride));
        assert!(guest.pages_paid() <= 1024 + 256 + 400);
    }
}

#[test]
fn copy_on_write_leaves_the_holes_of_a_huge_frame() {
    let guest = Guest::new(512, Mapping::Private);
    guest.store(0);
    (guest.space.advise(BASE, 512 * PAGE_SIZE, Advice::HugePage)).unwrap();
    let _child = guest.space.fork(()).unwrap();
    guest.store(0);
    assert_eq!(guest.pages_paid(), 2);
}

#[test]
fn a_hosts_file_is_read_only_where_it_is_touched_and_is_never_written() {
    const PAGES: u64 = 1000;
    let mark = |page: u64| (page % 250) as u8 + 2;
    let mut contents: Vec<_> = (0..PAGES).flat_map(|page| [mark(page); 4096]).collect();
    contents.truncate(contents.len() - 4095);
    let folder = pinfork_testkit::scratch();
    let path = folder.path().join("library");
    fs::write(&path, &contents).unwrap();

    let guest = Guest::new(PAGES, Mapping::Private);
    let file = (guest.manager.file_from_host(File::open(&path).unwrap())).unwrap();
    let (space, at) = (&guest.space, |page: u64| BASE + (page - 3) * PAGE_SIZE);
    let (len, mapping) = (
        (PAGES - 3) * PAGE_SIZE,
        Mapping::PrivateFile(&file, 3 * PAGE_SIZE),
    );
    (space.map(Placement::Fixed(BASE), len, Protection::READ_WRITE, mapping)).unwrap();

    let mut seen = [9; 2];
    space.read(at(101) + u64::MAX, &mut seen).unwrap();
    assert_eq!(seen, [mark(100), mark(101)]);
    file.read(200 * PAGE_SIZE - 1, &mut seen).unwrap();
    assert_eq!((seen, guest.pages_paid()), ([mark(199), mark(200)], 0));
    assert_eq!((guest.load(300 - 3), guest.pages_paid()), (mark(300), 16));

    guest.store(400 - 3);
    file.write(500 * PAGE_SIZE, &[1]).unwrap();
    for page in [400, 500] {
        space.read(at(page), &mut seen).unwrap();
        assert_eq!(seen, [1, mark(page)]);
    }
    let pin = space.pin(at(PAGES - 1), 2, Access::ReadOnly).unwrap();
    pin.read(0, &mut seen).unwrap();
    assert_eq!(seen, [mark(PAGES - 1), 0]);
    assert!((501..PAGES).all(|page| guest.load(page - 3) == mark(page)));

    assert_eq!(file.resize(0).unwrap_err().errno(), libc::EPERM);
    assert!(fs::read(&path).unwrap() == contents);
    let refusal = |file: io::Result<File>| guest.manager.file_from_host(file.unwrap()).unwrap_err();
    assert_eq!(refusal(File::open(&folder)).errno(), libc::ENODEV);
    assert_eq!(refusal(File::create(&path)).errno(), libc::EACCES);
}
