//! Descriptors, on their way in and out.

use pinfork_provider::Errno;
use pinfork_uverbs::Proxy;

use crate::mock::RXE;
use crate::mock::card::Mood;
use crate::mock::client::{EXTENDED, attribute, pair, words};
use crate::mock::guest::{FIRST_DESCRIPTOR, READ_ONLY};
use crate::{BUFFER, Sandbox, both_ways};

const FIRST: u32 = FIRST_DESCRIPTOR.cast_unsigned();

#[test]
fn guest_gets_its_own_descriptors_and_the_driver_gets_the_hosts() {
    both_ways(|sandbox, mut client| {
        assert_eq!(client.create(0, &[0; 8], 8), Ok(FIRST));
        assert_eq!(client.create(17, &[0; 8], 4), Ok(FIRST + 1));
        let made = client.method((16, 0), &[attribute(0, 0, 0)]).unwrap();
        assert_eq!(made[0].data, u64::from(FIRST + 2));

        let used = || sandbox.card.state().last.event_files.clone();
        let [handle, channel, events] = [0, FIRST + 1, FIRST + 2].map(u64::from);
        for (id, descriptors, expected) in [
            ((3, 0), vec![(3, channel), (7, events)], vec![1, 2]),
            ((4, 0), vec![(12, events)], vec![2]),
            ((5, 0), vec![(10, events)], vec![2]),
        ] {
            let all = [(0, handle)].into_iter().chain(descriptors);
            let all: Vec<_> = all.map(|(id, data)| attribute(id, 0, data)).collect();
            client.method(id, &all).unwrap();
            assert_eq!(used(), expected);
        }
        for (channel, expected) in [(FIRST + 1, vec![1]), (u32::MAX - 7, vec![])] {
            let channel = pair(channel, 0);
            client.create(18, &words(&[0, 0, 0, channel]), 8).unwrap();
            assert_eq!(used(), expected);
            let extended = words(&[0, 0, channel, 0]);
            client.create(EXTENDED | 18, &extended, 16).unwrap();
            assert_eq!(used(), expected);
        }
    });
}

#[test]
fn number_of_a_host_descriptor_means_nothing() {
    both_ways(|sandbox, mut client| {
        client.create(17, &[0; 8], 4).unwrap();
        for number in 0..200 {
            let by_command = client.create(18, &words(&[0, 0, 0, pair(number, 0)]), 8);
            let by_method = client.method((3, 0), &[attribute(3, 0, number.into())]);
            assert_eq!([by_command.err(), by_method.err()], [Some(Errno::EBADF); 2]);
        }
        let wide = client.method((3, 0), &[attribute(3, 0, 1 << 32 | u64::from(FIRST))]);
        assert_eq!((wide.err(), sandbox.requests()), (Some(Errno::EINVAL), 1));
    });
}

#[test]
fn event_file_that_the_guest_does_not_get_is_closed() {
    both_ways(|sandbox, mut client| {
        client.process.full = true;
        assert_eq!(client.create(17, &[0; 8], 4), Err(Errno::EMFILE));
        client.process.full = false;

        sandbox.card.state().mood = Mood::Failing(Errno::EIO);
        assert_eq!(client.create(17, &[0; 8], 4), Err(Errno::EIO));
        assert_eq!(client.load(client.output, 4), Ok(vec![0; 4]));
        sandbox.card.state().mood = Mood::Well;

        client.output = READ_ONLY;
        assert_eq!(client.create(17, &[0; 8], 4), Err(Errno::EFAULT));
        assert_eq!((client.process.open.len(), sandbox.used()), (0, [1, 0, 0]));
    });
}

#[test]
fn read_says_wait_until_poll_finds_an_event() {
    let sandbox = Sandbox::new(Proxy::new());
    let mut client = sandbox.open(RXE);
    client.create(17, &[0; 8], 4).unwrap();
    let channel = &client.process.open[&FIRST_DESCRIPTOR];
    let read = |address| channel.read(&sandbox.memory, address, u64::MAX);
    assert_eq!((read(BUFFER), channel.poll()), (Err(Errno::EAGAIN), Ok(0)));

    sandbox.card.raise(0, b"an event");
    assert_eq!(channel.poll(), Ok(libc::POLLIN | libc::POLLRDNORM));
    assert_eq!(read(BUFFER), Ok(8));
    assert_eq!(client.load(BUFFER, 9).unwrap(), b"an event\0");

    sandbox.card.raise(0, b"one more");
    assert_eq!(read(READ_ONLY), Err(Errno::EFAULT));
    assert_eq!(read(BUFFER), Err(Errno::EAGAIN));
}
