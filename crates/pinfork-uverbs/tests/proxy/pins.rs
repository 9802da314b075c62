//! A pin lasts as long as its registration, and no longer.

use std::thread;

use pinfork_mm::Access;
use pinfork_provider::{Errno, GuestMemory};
use pinfork_uverbs::{Limit, PinMemory, Pinned, Proxy};

use crate::mock::RXE;
use crate::mock::card::{Extent, Mood};
use crate::mock::client::{Client, attribute, command, pair, reg_mr, words};
use crate::mock::guest::{BASE, HOST_BASE, Memory, READ_ONLY};
use crate::{BUFFER, LOCAL_WRITE, Sandbox, both_ways};

#[test]
fn driver_gets_the_host_address_and_the_guests_iova() {
    both_ways(|sandbox, mut client| {
        let mr = client.register(BUFFER + 5, 5000, LOCAL_WRITE).unwrap();
        let expected = Extent {
            address: BUFFER + 5 - BASE + HOST_BASE,
            len: 5000,
            writable: true,
        };
        let region = sandbox.card.state().objects[&(0, mr)].region;
        assert_eq!(region, Some((expected, BUFFER + 5)));
        assert_eq!((sandbox.held(), sandbox.used()), ((1, 1), [1, 1, 8192]));

        client.deregister(mr).unwrap();
        assert_eq!((sandbox.held(), sandbox.used()), ((0, 0), [1, 0, 0]));
    });
}

#[test]
fn bad_registration_gets_linuxs_errno_and_never_reaches_the_driver() {
    both_ways(|sandbox, mut client| {
        for (request, errno) in [
            (reg_mr(BUFFER, 0, 0), Errno::EINVAL),
            (reg_mr(BUFFER, u64::MAX, 0), Errno::EINVAL),
            (reg_mr(u64::MAX - 10, 5, 0), Errno::EINVAL),
            (reg_mr(BUFFER, 1, 1 << 15), Errno::EINVAL),
            (words(&[0, BUFFER, 1, BUFFER + 1, 0]), Errno::EINVAL),
            (reg_mr(BUFFER, 1, 1 << 6), Errno::EOPNOTSUPP),
            (reg_mr(0, u64::MAX, 1 << 6), Errno::EOPNOTSUPP),
            (reg_mr(HOST_BASE, 1, 0), Errno::EFAULT),
            (reg_mr(READ_ONLY, 4097, 0), Errno::EFAULT),
        ] {
            assert_eq!(client.create(9, &request, 12), Err(errno), "{request:x?}");
        }
        assert_eq!((sandbox.requests(), sandbox.used()), (0, [1, 0, 0]));
    });
}

#[test]
fn no_bytes_at_an_unaligned_address_pin_that_page() {
    both_ways(|sandbox, mut client| {
        client.register(BUFFER + 1, 0, 0).unwrap();
        assert_eq!(sandbox.used(), [1, 1, 4096]);
    });
}

#[test]
fn device_never_writes_what_the_guest_cannot() {
    both_ways(|_, mut client| {
        let reregister = |mr, access| words(&[0, pair(mr, 4), BUFFER, 1, BUFFER, pair(0, access)]);
        let read_only = client.register(READ_ONLY, 4096, 1 << 2).unwrap();
        let writable = client.register(BUFFER, 4096, LOCAL_WRITE).unwrap();
        for access in [LOCAL_WRITE, 1 << 1, 1 << 3, 1 << 4] {
            assert_eq!(client.register(READ_ONLY, 1, access), Err(Errno::EFAULT));
            let refused = client.create(11, &reregister(read_only, access), 8);
            assert_eq!(refused, Err(Errno::EACCES));
            client.create(11, &reregister(writable, 0), 8).unwrap();
            client.create(11, &reregister(writable, access), 8).unwrap();
        }
        client.create(11, &reregister(read_only, 0), 8).unwrap();
        let on_demand = client.create(11, &reregister(writable, 1 << 6), 8);
        assert_eq!(on_demand, Err(Errno::EOPNOTSUPP));
        let moved = words(&[0, pair(writable, 1), BUFFER, 1, BUFFER, 0]);
        assert_eq!(client.create(11, &moved, 8), Err(Errno::EOPNOTSUPP));
    });
}

/// Pins one byte for reading, whatever is asked.
struct Stingy<'a>(&'a Memory);

impl GuestMemory for Stingy<'_> {
    fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), Errno> {
        self.0.read(address, bytes)
    }

    fn write(&self, address: u64, bytes: &[u8]) -> Result<(), Errno> {
        self.0.write(address, bytes)
    }
}

impl PinMemory for Stingy<'_> {
    fn pin(&self, address: u64, _: u64, _: Access) -> Result<Pinned, Errno> {
        self.0.pin(address, 1, Access::ReadOnly)
    }
}

#[test]
fn pin_that_is_less_than_was_asked_for_is_not_used() {
    let sandbox = Sandbox::new(Proxy::new());
    let memory = Stingy(&sandbox.memory);
    let mut client = Client::open(&sandbox.proxy, &sandbox.card, RXE, &memory, BASE);
    assert_eq!(client.register(BUFFER, 2, 0), Err(Errno::EFAULT));
    assert_eq!(client.register(BUFFER, 1, LOCAL_WRITE), Err(Errno::EFAULT));
    assert_eq!(client.register(BUFFER, 1, 0), Ok(0));
}

#[test]
fn registration_that_the_driver_refuses_is_unpinned() {
    both_ways(|sandbox, mut client| {
        sandbox.card.state().mood = Mood::Failing(Errno::ENOMEM);
        assert_eq!(client.register(BUFFER, 1, 0), Err(Errno::ENOMEM));
        assert_eq!((sandbox.held(), sandbox.used()), ((0, 0), [1, 0, 0]));
    });
}

#[test]
fn registration_that_the_guest_cannot_be_told_of_is_undone() {
    both_ways(|sandbox, mut client| {
        client.output = READ_ONLY;
        assert_eq!(client.register(BUFFER, 1, 0), Err(Errno::EFAULT));
        assert_eq!((sandbox.requests(), sandbox.held()), (2, (0, 0)));
    });
}

#[test]
fn failed_destroy_keeps_the_pin() {
    both_ways(|sandbox, mut client| {
        let mr = client.register(BUFFER, 1, 0).unwrap();
        for errno in [Errno::EBUSY, Errno::EIO, Errno::EINTR] {
            sandbox.card.state().mood = Mood::Failing(errno);
            assert_eq!(client.deregister(mr), Err(errno));
        }
        sandbox.card.state().mood = Mood::Well;
        // The same number as another kind of object, and with bits that a cast would drop.
        let as_domain = client.command(&command(4, &mr.to_ne_bytes(), 0));
        assert_eq!(as_domain, Err(Errno::EINVAL));
        let wide = client.method((7, 1), &[attribute(0, 0, 1 << 32 | u64::from(mr))]);
        assert_eq!(wide.err(), Some(Errno::ENOENT));
        assert_eq!(sandbox.held(), (1, 1));
    });
}

#[test]
fn pin_of_a_destroy_that_worked_and_failed_goes_when_the_handle_is_seen_to_be_free() {
    both_ways(|sandbox, mut client| {
        let regions = [(); 2].map(|()| client.register(BUFFER, 1, 0).unwrap());
        sandbox.card.state().mood = Mood::FailingLate(Errno::EIO);
        assert_eq!(
            regions.map(|mr| client.deregister(mr)),
            [Err(Errno::EIO); 2]
        );
        assert_eq!(sandbox.held(), (0, 2));

        sandbox.card.state().mood = Mood::Well;
        assert_eq!(client.create(3, &[0; 8], 4), Ok(regions[0]));
        assert_eq!(sandbox.held(), (1, 1));
        drop(client);
        assert_eq!((sandbox.held(), sandbox.used()), ((0, 0), [0; 3]));
    });
}

#[test]
fn last_close_destroys_each_kind_of_object_and_a_window_before_its_region() {
    both_ways(|sandbox, mut client| {
        let mr = client.register(BUFFER, 1, 0).unwrap();
        let mw = client.create(14, &[0; 16], 8).unwrap();
        let no_channel = words(&[0, 0, 0, pair(u32::MAX, 0)]);
        client.create(18, &no_channel, 8).unwrap();
        for (number, input, output) in [(3, 8, 4), (5, 56, 4), (24, 56, 32), (32, 32, 16)] {
            client.create(number, &vec![0; input], output).unwrap();
        }
        let mut state = sandbox.card.state();
        state.objects.get_mut(&(0, mw)).unwrap().bound_to = Some(mr);
        drop(state);
        assert_eq!(client.deregister(mr), Err(Errno::EINVAL));

        let child = client.file.clone();
        drop(client);
        assert_eq!(sandbox.held(), (7, 1));
        drop(child);
        assert_eq!((sandbox.held(), sandbox.used()), ((0, 0), [0; 3]));
    });
}

#[test]
fn region_that_the_driver_keeps_at_close_stays_pinned_and_charged() {
    both_ways(|sandbox, mut client| {
        client.register(BUFFER, 1, 0).unwrap();
        sandbox.card.state().mood = Mood::Failing(Errno::EIO);
        drop(client);
        assert_eq!((sandbox.held(), sandbox.used()), ((1, 1), [0, 0, 4096]));
    });
}

#[test]
fn forked_copy_of_the_embedder_destroys_nothing() {
    let sandbox = Sandbox::new(Proxy::new());
    let mut client = sandbox.open(RXE);
    client.register(BUFFER, 1, 0).unwrap();
    assert!(crate::sys::in_child(|| {
        drop(client);
        (sandbox.requests(), sandbox.held()) == (1, (1, 1))
    }));
    assert_eq!(sandbox.held(), (0, 0));
}

#[test]
fn mapping_keeps_the_pins_after_close_and_an_event_file_does_not() {
    both_ways(|sandbox, mut client| {
        client.register(BUFFER, 1, 0).unwrap();
        client.create(17, &[0; 8], 4).unwrap();
        assert_eq!(
            client.file.mmap(libc::MAP_PRIVATE).err(),
            Some(Errno::EINVAL)
        );
        let queue = client
            .file
            .mmap(libc::MAP_SHARED | libc::MAP_FIXED)
            .unwrap();
        let descriptors = client.process.clone();
        drop(client);
        assert_eq!(sandbox.held(), (1, 1));
        drop(queue);
        assert_eq!((sandbox.held(), descriptors.open.len()), ((0, 0), 1));
    });
}

#[test]
fn a_mapping_counts_as_an_object_for_as_long_as_it_lives() {
    let sandbox = Sandbox::new(Proxy::new().with_limit(Limit::Objects, 3));
    let client = sandbox.open(RXE);
    let map = || client.file.mmap(libc::MAP_SHARED);
    let mut queues: Vec<_> = (0..4).map_while(|_| map().ok()).collect();
    assert_eq!(map().err(), Some(Errno::ENOMEM));
    queues.pop().unwrap();
    assert!(map().is_ok());
}

#[test]
fn threads_that_destroy_each_others_handles_lose_no_pin() {
    let sandbox = Sandbox::new(Proxy::new());
    let client = sandbox.open(RXE);
    thread::scope(|scope| {
        for number in 0..4 {
            let mut client = client.thread(BASE + number * 3 * 4096);
            scope.spawn(move || {
                for round in 0..1000 {
                    let len = 1 + number * 1000 + round;
                    client.register(BUFFER, len, LOCAL_WRITE).unwrap();
                    // The lowest handles are freed and taken again all the time.
                    assert!((0..4).cycle().any(|mr| client.deregister(mr).is_ok()));
                }
            });
        }
    });
    assert_eq!((sandbox.held(), sandbox.used()), ((0, 0), [1, 0, 0]));
}

#[test]
#[should_panic = "the driver has"]
fn mock_notices_a_pin_that_goes_first() {
    let sandbox = Sandbox::new(Proxy::new());
    let mut client = std::mem::ManuallyDrop::new(sandbox.open(RXE));
    client.register(BUFFER, 1, 0).unwrap();
    let spare = sandbox.memory.pin(BUFFER, 1, Access::ReadOnly);
    sandbox.card.state().pins.as_mut().unwrap().pop();
    drop(spare);
}
