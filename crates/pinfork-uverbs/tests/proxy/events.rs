//! Descriptors, on their way in and out.

use pinfork_provider::Errno;
use pinfork_uverbs::Proxy;
use zerocopy::IntoBytes;

use crate::mock::RXE;
use crate::mock::card::Mood;
use crate::mock::client::{attribute, handle, number};
use crate::mock::guest::{FIRST_DESCRIPTOR, READ_ONLY};
use crate::mock::linux::FILLING;
use crate::mock::names::*;
use crate::mock::structures::{CreateCq, ExCreateCq, zeros};
use crate::{BUFFER, Sandbox, both_ways};

const FIRST: u32 = FIRST_DESCRIPTOR.cast_unsigned();

#[test]
fn guest_gets_its_own_descriptors_and_the_driver_gets_the_hosts() {
    both_ways(|sandbox, mut client| {
        assert_eq!(client.create_plain(cmd::GET_CONTEXT), Ok(FIRST));
        assert_eq!(client.create_plain(cmd::CREATE_COMP_CHANNEL), Ok(FIRST + 1));
        let new = [handle(alloc_async_event::FD_HANDLE, 0)];
        let made = client.method(alloc_async_event::METHOD, &new).unwrap();
        assert_eq!(made[0].data, u64::from(FIRST + 2));

        let used = || sandbox.card.state().last.event_files.clone();
        let (channel, events) = (FIRST_DESCRIPTOR + 1, FIRST_DESCRIPTOR + 2);
        let cq = vec![
            handle(create_cq::HANDLE, 0),
            number(create_cq::CQE, 1_u32),
            handle(create_cq::COMP_CHANNEL, channel),
            handle(create_cq::EVENT_FD, events),
        ];
        let qp = vec![
            handle(create_qp::HANDLE, 0),
            client.input(create_qp::CAP, 0, &[0; 20]),
            number(create_qp::TYPE, u64::from(qp_type::RC)),
            handle(create_qp::EVENT_FD, events),
        ];
        let srq = vec![
            handle(create_srq::HANDLE, 0),
            number(create_srq::TYPE, u64::from(BASIC_SRQ)),
            number(create_srq::MAX_WR, 1_u32),
            number(create_srq::MAX_SGE, 1_u32),
            handle(create_srq::EVENT_FD, events),
        ];
        for (method, attributes, expected) in [
            (create_cq::METHOD, cq, vec![1, 2]),
            (create_qp::METHOD, qp, vec![2]),
            (create_srq::METHOD, srq, vec![2]),
        ] {
            client.queue_by_method(method, attributes, &[]).unwrap();
            assert_eq!(used(), expected);
        }
        for (channel, expected) in [(channel, vec![1]), (-8, vec![])] {
            let plain = CreateCq { channel, ..zeros() };
            client
                .queue_by_command(cmd::CREATE_CQ, plain.as_bytes(), &[])
                .unwrap();
            assert_eq!(used(), expected);
            let extended = ExCreateCq { channel, ..zeros() };
            client
                .queue_by_command(cmd::EX_CREATE_CQ, extended.as_bytes(), &[])
                .unwrap();
            assert_eq!(used(), expected);
        }
    });
}

#[test]
fn command_get_context_opens_on_linux_7_2_and_on_5_3() {
    for is_linux_5_3 in [false, true] {
        both_ways(|sandbox, mut client| {
            sandbox.card.state().is_linux_5_3 = is_linux_5_3;
            client.create_plain(cmd::GET_CONTEXT).unwrap();
            let descriptor_and_vectors = [FIRST.to_ne_bytes(), [FILLING; 4]].concat();
            assert_eq!(client.load(client.output, 8), Ok(descriptor_and_vectors));
        });
    }
}

#[test]
fn number_of_a_host_descriptor_means_nothing() {
    both_ways(|sandbox, mut client| {
        client.create_plain(cmd::CREATE_COMP_CHANNEL).unwrap();
        for channel in 0..200 {
            let by_command =
                client.create(cmd::CREATE_CQ, CreateCq { channel, ..zeros() }.as_bytes());
            let by_method = client.method(
                create_cq::METHOD,
                &[handle(create_cq::COMP_CHANNEL, channel)],
            );
            assert_eq!([by_command.err(), by_method.err()], [Some(Errno::EBADF); 2]);
        }
        let wide = attribute(create_cq::COMP_CHANNEL, 0, 1 << 32 | u64::from(FIRST));
        let wide = client.method(create_cq::METHOD, &[wide]);
        assert_eq!((wide.err(), sandbox.requests()), (Some(Errno::EINVAL), 1));
    });
}

#[test]
fn event_file_that_the_guest_does_not_get_is_closed() {
    both_ways(|sandbox, mut client| {
        client.process.full = true;
        assert_eq!(
            client.create_plain(cmd::CREATE_COMP_CHANNEL),
            Err(Errno::EMFILE)
        );
        client.process.full = false;

        sandbox.card.state().mood = Mood::Failing(Errno::EIO);
        assert_eq!(
            client.create_plain(cmd::CREATE_COMP_CHANNEL),
            Err(Errno::EIO)
        );
        assert_eq!(client.load(client.output, 4), Ok(vec![0; 4]));
        sandbox.card.state().mood = Mood::Well;

        client.output = READ_ONLY;
        assert_eq!(
            client.create_plain(cmd::CREATE_COMP_CHANNEL),
            Err(Errno::EFAULT)
        );
        assert_eq!((client.process.open.len(), sandbox.used()), (0, [1, 0, 0]));
    });
}

#[test]
fn read_says_wait_until_poll_finds_an_event() {
    let sandbox = Sandbox::new(Proxy::new());
    let mut client = sandbox.open(RXE);
    client.create_plain(cmd::CREATE_COMP_CHANNEL).unwrap();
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
