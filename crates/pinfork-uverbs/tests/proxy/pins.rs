//! A pin lasts as long as its registration, and no longer.

use std::thread;

use pinfork_mm::Access;
use pinfork_provider::{Errno, GuestMemory};
use pinfork_uverbs::{Limit, PinMemory, Pinned, Proxy};
use zerocopy::IntoBytes;

use crate::mock::RXE;
use crate::mock::card::{Extent, Mood};
use crate::mock::client::{Client, attribute, command, region};
use crate::mock::guest::{BASE, HOST_BASE, Memory, READ_ONLY};
use crate::mock::names::access::*;
use crate::mock::names::{cmd, destroy_mr, rereg};
use crate::mock::queues::{Way, rc_pair};
use crate::mock::structures::{RegMr, ReregMr, zeros};
use crate::{BUFFER, Sandbox, both_ways};

#[test]
fn driver_gets_the_host_address_and_the_guests_iova() {
    both_ways(|sandbox, mut client| {
        let asked = region(BUFFER + 5, 5000, LOCAL_WRITE);
        let by_command = client.create(cmd::REG_MR, asked.as_bytes()).unwrap();
        let by_method = client.register_by_method(asked).unwrap();
        let expected = Extent {
            address: BUFFER + 5 - BASE + HOST_BASE,
            len: 5000,
            writable: true,
        };
        assert_eq!((sandbox.held(), sandbox.used()), ((2, 2), [1, 2, 4 * 4096]));
        for mr in [by_command, by_method] {
            let region = sandbox.object(mr);
            assert_eq!((region.memory, region.iova), (Some(expected), BUFFER + 5));
            client.deregister(mr).unwrap();
        }
        assert_eq!((sandbox.held(), sandbox.used()), ((0, 0), [1, 0, 0]));
    });
}

#[test]
fn bad_registration_gets_linuxs_errno_and_never_reaches_the_driver() {
    both_ways(|sandbox, mut client| {
        for (request, errno) in [
            (region(BUFFER, 0, 0), Errno::EINVAL),
            (region(BUFFER, u64::MAX, 0), Errno::EINVAL),
            (region(u64::MAX - 10, 5, 0), Errno::EINVAL),
            (region(BUFFER, 1, UNKNOWN), Errno::EINVAL),
            (
                RegMr {
                    iova: BUFFER + 1,
                    ..region(BUFFER, 1, 0)
                },
                Errno::EINVAL,
            ),
            (region(BUFFER, 1, ON_DEMAND), Errno::EOPNOTSUPP),
            (region(0, u64::MAX, ON_DEMAND), Errno::EOPNOTSUPP),
            (region(HOST_BASE, 1, 0), Errno::EFAULT),
            (region(READ_ONLY, 4097, 0), Errno::EFAULT),
        ] {
            let by_command = client.create(cmd::REG_MR, request.as_bytes());
            assert_eq!(
                [by_command, client.register_by_method(request)],
                [Err(errno); 2],
                "{request:x?}"
            );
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
        let read_only = client.register(READ_ONLY, 4096, REMOTE_READ).unwrap();
        let writable = client.register(BUFFER, 4096, LOCAL_WRITE).unwrap();
        let reregister = |client: &mut Client<'_, Memory>, mr, flags, access| {
            let (start, length, iova) = (BUFFER, 1, BUFFER);
            let change = ReregMr {
                mr,
                flags,
                start,
                length,
                iova,
                access,
                ..zeros()
            };
            client.create(cmd::REREG_MR, change.as_bytes()).map(drop)
        };
        for access in [LOCAL_WRITE, REMOTE_WRITE, REMOTE_ATOMIC, MW_BIND] {
            assert_eq!(client.register(READ_ONLY, 1, access), Err(Errno::EFAULT));
            let refused = reregister(&mut client, read_only, rereg::ACCESS, access);
            assert_eq!(refused, Err(Errno::EACCES));
            reregister(&mut client, writable, rereg::ACCESS, 0).unwrap();
            reregister(&mut client, writable, rereg::ACCESS, access).unwrap();
        }
        reregister(&mut client, read_only, rereg::ACCESS, 0).unwrap();
        let on_demand = reregister(&mut client, writable, rereg::ACCESS, ON_DEMAND);
        let moved = reregister(&mut client, writable, rereg::TRANSLATION, 0);
        assert_eq!([on_demand, moved], [Err(Errno::EOPNOTSUPP); 2]);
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
        let as_domain = client.command(&command(cmd::DEALLOC_PD, mr.as_bytes()));
        assert_eq!(as_domain, Err(Errno::EINVAL));
        let wide = attribute(destroy_mr::HANDLE, 0, 1 << 32 | u64::from(mr));
        let wide = client.method(destroy_mr::METHOD, &[wide]);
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
        assert_eq!(client.create_plain(cmd::ALLOC_PD), Ok(regions[0]));
        assert_eq!(sandbox.held(), (1, 1));
        drop(client);
        assert_eq!((sandbox.held(), sandbox.used()), ((0, 0), [0; 3]));
    });
}

#[test]
fn last_close_destroys_each_kind_of_object_and_a_window_before_its_region() {
    both_ways(|sandbox, mut client| {
        let mr = client.register(BUFFER, 1, 0).unwrap();
        let mw = client.create_plain(cmd::ALLOC_MW).unwrap();
        client.create_plain(cmd::ALLOC_PD).unwrap();
        client.create_plain(cmd::CREATE_AH).unwrap();
        client.create_cq(Way::Command, 1, &[]).unwrap();
        client.create_qp(Way::Command, rc_pair(), &[]).unwrap();
        client.create_srq(Way::Command, 1, 1, &[]).unwrap();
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
fn last_close_takes_a_queue_pair_out_of_its_multicast_groups_first() {
    both_ways(|sandbox, mut client| {
        let qp = client.create_qp(Way::Method, rc_pair(), &[]).unwrap();
        for mlid in [1, 2, 2, 3] {
            client.multicast(cmd::ATTACH_MCAST, qp, mlid).unwrap();
        }
        client.multicast(cmd::DETACH_MCAST, qp, 3).unwrap();
        assert_eq!(client.destroy_queue(cmd::DESTROY_QP, qp), Err(Errno::EBUSY));
        assert_eq!(sandbox.used(), [1, 3, 0]);
        drop(client);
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
        client.create_plain(cmd::CREATE_COMP_CHANNEL).unwrap();
        assert_eq!(
            client.file.mmap(libc::MAP_PRIVATE, 0).err(),
            Some(Errno::EINVAL)
        );
        let queue = client
            .file
            .mmap(libc::MAP_SHARED | libc::MAP_FIXED, 0)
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
    let map = || client.file.mmap(libc::MAP_SHARED, 0);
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
