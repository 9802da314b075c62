//! What gets through, and the errno for what does not.

use pinfork_provider::{Errno, GuestMemory};
use pinfork_uverbs::Proxy;

use crate::mock::client::{
    Attribute, By, Command, EXTENDED, FILLING, VERBS_IOCTL, attribute, command, pair, words,
};
use crate::mock::guest::{BASE, READ_ONLY};
use crate::mock::{EFA, RXE};
use crate::{BUFFER, Sandbox, both_ways};

fn optional(attribute: Attribute) -> Attribute {
    Attribute {
        flags: 0,
        ..attribute
    }
}

#[test]
fn probe_for_commands_in_ioctls_gets_enospc() {
    let sandbox = Sandbox::new(Proxy::new());
    let probe = sandbox.open(RXE).method((0, 0), &[attribute(2, 8, 1)]);
    assert_eq!(probe.err(), Some(Errno::ENOSPC));
}

/// The mock panics on a method, an attribute or a command that it does not know to be safe.
#[test]
fn every_other_number_gets_the_errno_for_falling_back() {
    for (driver, methods, commands) in [(RXE, 16, 33), (EFA, 17, 32)] {
        let sandbox = Sandbox::new(Proxy::new().with_efa());
        let mut client = sandbox.open(driver);
        let ids = || (0..32).chain(0x1000..0x1020);
        let mut served = 0;
        for id in ids().flat_map(|object| ids().map(move |method| (object, method))) {
            if id == (0, 0) || client.method(id, &[]).err() == Some(Errno::EPROTONOSUPPORT) {
                continue;
            }
            served += 1;
            for (name, len) in ids().flat_map(|name| [0, 8, 16].map(|len| (name, len))) {
                let _ = client.method(id, &[attribute(name, len, BUFFER)]);
            }
        }
        assert_eq!(served, methods);

        let numbers = (0..256).chain(EXTENDED..EXTENDED + 256);
        let mut refused = |number| client.command(&command(number, &[0; 128], 512)).err();
        let served = numbers.filter(|&number| refused(number) != Some(Errno::EOPNOTSUPP));
        assert_eq!(served.count(), commands);
        assert_eq!(refused(0x100 | 9), Some(Errno::EINVAL));
    }
}

#[test]
fn unknown_attribute_is_dropped_if_optional_and_refused_if_mandatory() {
    let sandbox = Sandbox::new(Proxy::new());
    let mut client = sandbox.open(RXE);
    // CREATE_CQ_BUFFER_VA, and GET_CONTEXT_FD_ARR.
    for (id, known, unknown) in [
        ((3, 0), attribute(0, 0, 0), attribute(8, 8, BUFFER)),
        ((0, 3), attribute(0, 4, BUFFER), attribute(2, 4, 0)),
    ] {
        let refused = client.method(id, &[known, unknown]);
        assert_eq!(refused.err(), Some(Errno::EPROTONOSUPPORT));
        client.method(id, &[known, optional(unknown)]).unwrap();
        assert_eq!(sandbox.card.state().last.ids, [0]);
    }
}

#[test]
fn guest_gets_new_handles_outputs_and_their_flags() {
    let sandbox = Sandbox::new(Proxy::new());
    let mut client = sandbox.open(RXE);
    client.create(3, &[0; 8], 4).unwrap();
    sandbox.memory.write(BUFFER, &[1; 32]).unwrap();
    let attributes = [
        attribute(0, 0, 77),
        attribute(1, 4, 16),
        attribute(6, 4, BUFFER),
        optional(attribute(0x1001, 24, BUFFER + 4)),
    ];
    let after = client.method((3, 0), &attributes).unwrap();
    let after: Vec<_> = after.iter().map(|a| (a.flags, a.data)).collect();
    assert_eq!(after, [(1, 1), (1, 16), (3, BUFFER), (2, BUFFER + 4)]);
    // The driver is asked for the 16 bytes that the proxy knows, and the rest are zeros.
    let expected = [&[FILLING; 20][..], &[0; 8], &[1; 4]].concat();
    assert_eq!(client.load(BUFFER, 32), Ok(expected));
}

#[test]
fn bytes_past_a_known_structure_must_be_zero_and_are_cut_off() {
    both_ways(|sandbox, mut client| {
        for (core, driver, result) in [
            (0, 0, Ok(())),
            (BUFFER, 0, Err(Errno::EOPNOTSUPP)),
            (0, BUFFER, Err(Errno::EOPNOTSUPP)),
        ] {
            let query = Command {
                driver_input: &words(&[driver]),
                input: &words(&[0, core]),
                ..command(EXTENDED | 1, &[], 304)
            };
            assert_eq!(client.command(&query).map(drop), result);
        }
        let state = sandbox.card.state();
        let sizes = (state.last.core_in.len(), state.last.driver_in.len());
        assert_eq!((state.requests, sizes), (1, (8, 0)));
    });
}

#[test]
fn on_demand_paging_is_not_offered() {
    both_ways(|_, mut client| {
        let mut expected = vec![FILLING; 304];
        expected[184..208].fill(0);
        expected[296..300].fill(0);
        let query = command(EXTENDED | 1, &[0; 8], 304);
        assert_eq!(client.command(&query), Ok(expected));
    });
}

#[test]
fn malformed_ioctl_gets_linuxs_errno() {
    let sandbox = Sandbox::new(Proxy::new());
    let mut client = sandbox.open(RXE);
    let (port, reply) = (attribute(0, 8, 1), attribute(1, 48, BUFFER));
    for (offset, errno) in [
        (0, Errno::EINVAL),
        (6, Errno::EINVAL),
        (8, Errno::EPROTONOSUPPORT),
        (16, Errno::EINVAL),
        (20, Errno::EPROTONOSUPPORT),
        (24 + 6, Errno::EINVAL),
    ] {
        client.lay_out((0, 2), &[port, reply]);
        sandbox.memory.write(BASE + offset, &[9]).unwrap();
        assert_eq!(client.ioctl(), Err(errno), "byte {offset}");
    }
    for (id, attributes, errno) in [
        ((0, 2), vec![port, port, reply], Errno::EINVAL),
        ((0, 2), vec![attribute(0, 9, BUFFER), reply], Errno::EINVAL),
        (
            (0, 2),
            vec![optional(attribute(99, 0, 0)); 255],
            Errno::EINVAL,
        ),
        ((7, 1), vec![attribute(0, 4, 0)], Errno::EINVAL),
        ((7, 1), vec![], Errno::EINVAL),
        ((4, 0), vec![attribute(8, 20, u64::MAX)], Errno::EFAULT),
        ((0, 0), vec![], Errno::EINVAL),
        ((0, 0), vec![attribute(2, 8, 1 << 32 | 3)], Errno::EINVAL),
    ] {
        let result = client.method(id, &attributes);
        assert_eq!(result.err(), Some(errno), "{attributes:?}");
    }
    let mut ioctl = |request, argument| {
        (client.file).ioctl(&sandbox.memory, &mut client.process, request, argument)
    };
    assert_eq!(ioctl(VERBS_IOCTL, u64::MAX), Err(Errno::EFAULT));
    assert_eq!(ioctl(0x5401, BASE), Err(Errno::ENOTTY));
    assert_eq!(sandbox.requests(), 0);

    let unwritable = client.method((0, 2), &[port, attribute(1, 48, READ_ONLY)]);
    assert_eq!(unwritable.err(), Some(Errno::EFAULT));
    assert_eq!(client.file.read(), Errno::EINVAL);
}

#[test]
fn malformed_write_gets_linuxs_errno() {
    let sandbox = Sandbox::new(Proxy::new());
    let mut client = sandbox.open(RXE);
    let header = |number, input: u32, output: u32| pair(number, input | output << 16);
    let query = |input, output| header(EXTENDED | 1, input, output);
    for (request, len, errno) in [
        (vec![header(3, 4, 1), BUFFER], 7, Errno::EINVAL),
        (vec![header(3, 4, 1), BUFFER], 20, Errno::EINVAL),
        (vec![header(3, 3, 1), BUFFER], 12, Errno::ENOSPC),
        (vec![header(3, 4, 0), BUFFER], 16, Errno::ENOSPC),
        (vec![header(3, 4, 0xffff), BUFFER], 16, Errno::E2BIG),
        (vec![header(37, 6, 1), BUFFER, 0], 24, Errno::EOPNOTSUPP),
        (vec![query(1, 38), BUFFER, 0, 0], 16, Errno::EINVAL),
        (vec![query(1, 38), BUFFER, 0, 0], 40, Errno::EINVAL),
        (vec![query(1, 38), BUFFER, pair(0, 1), 0], 32, Errno::EINVAL),
        (vec![query(1, 38), 0, 0, 0], 32, Errno::EINVAL),
        (vec![query(1, 0), BUFFER, 0, 0], 32, Errno::EINVAL),
        (vec![query(1, 22), BUFFER, 0, 0], 32, Errno::ENOSPC),
        (vec![query(0, 38), BUFFER, 0], 24, Errno::ENOSPC),
    ] {
        sandbox.memory.write(BASE, &words(&request)).unwrap();
        let result = (client.file).write(&sandbox.memory, &mut client.process, BASE, len);
        assert_eq!(result, Err(errno), "{request:x?}");
    }
    assert_eq!(sandbox.requests(), 0);
}

#[test]
fn forked_child_may_use_ioctl_and_not_write() {
    both_ways(|_, mut client| {
        client.process.id += 1;
        let refused = (client.by == By::Write).then_some(Errno::EACCES);
        assert_eq!(client.create(3, &[0; 8], 4).err(), refused);
    });
}
