//! What gets through, and the errno for what does not.

use std::mem::offset_of;

use pinfork_provider::{Errno, GuestMemory};
use pinfork_uverbs::Proxy;
use zerocopy::IntoBytes;

use crate::mock::client::{By, Command, attribute, command, handle, number};
use crate::mock::guest::{BASE, READ_ONLY};
use crate::mock::linux::FILLING;
use crate::mock::names::*;
use crate::mock::structures::{Attribute, Header, parse};
use crate::mock::{EFA, MLX5, RXE};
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
    let probe = number(invoke_write::WRITE_CMD, u64::from(cmd::QUERY_DEVICE));
    let probe = sandbox.open(RXE).method(invoke_write::METHOD, &[probe]);
    assert_eq!(probe.err(), Some(Errno::ENOSPC));
}

/// The mock panics on a method, an attribute or a command that it does not know to be safe.
#[test]
fn every_other_number_gets_the_errno_for_falling_back() {
    for (driver, methods, commands) in [(RXE, 18, 34), (EFA, 19, 33), (MLX5, 20, 33)] {
        let sandbox = Sandbox::new(Proxy::new());
        let mut client = sandbox.open(driver);
        let ids = || (0..32).chain(DRIVER..DRIVER + 32);
        let mut served = 0;
        for id in ids().flat_map(|object| ids().map(move |method| (object, method))) {
            if id == invoke_write::METHOD
                || client.method(id, &[]).err() == Some(Errno::EPROTONOSUPPORT)
            {
                continue;
            }
            served += 1;
            for (name, len) in ids().flat_map(|name| [0, 8, 16].map(|len| (name, len))) {
                let _ = client.method(id, &[attribute(name, len, BUFFER)]);
            }
        }
        assert_eq!(served, methods);

        let numbers = (0..256).chain(cmd::EXTENDED..cmd::EXTENDED + 256);
        // With no request at all, a command that is served lacks room.
        let mut errno = |number| client.command(&command(number, &[])).err();
        let mut served = 0;
        for number in numbers {
            match errno(number) {
                Some(Errno::ENOSPC) => served += usize::from(cmd::sizes(number).is_some()),
                other => assert_eq!(other, Some(Errno::EOPNOTSUPP), "{number:#x}"),
            }
            assert!(cmd::sizes(number).is_some() || errno(number) == Some(Errno::EOPNOTSUPP));
        }
        assert_eq!(served, commands);
        assert_eq!(errno(0x100 | cmd::REG_MR), Some(Errno::EINVAL));
    }
}

#[test]
fn a_new_object_needs_an_attribute_for_its_handle_whatever_that_holds() {
    let sandbox = Sandbox::new(Proxy::new());
    let mut client = sandbox.open(RXE);
    let cq = [
        handle(create_cq::HANDLE, -1),
        number(create_cq::CQE, 1_u32),
        attribute(UHW_OUT, 16, BUFFER),
    ];
    let refused = client.method(create_cq::METHOD, &cq[1..]);
    assert_eq!(refused.err(), Some(Errno::EINVAL));
    assert_eq!(sandbox.held(), (0, 0));

    let made = client.method(create_cq::METHOD, &cq).unwrap()[0].data;
    assert!(
        sandbox
            .card
            .state()
            .objects
            .contains_key(&(0, made.try_into().unwrap()))
    );
}

#[test]
fn unknown_attribute_is_dropped_if_optional_and_refused_if_mandatory() {
    let sandbox = Sandbox::new(Proxy::new());
    let mut client = sandbox.open(RXE);
    let cq = vec![
        handle(create_cq::HANDLE, 0),
        number(create_cq::CQE, 1_u32),
        attribute(UHW_OUT, 16, BUFFER),
    ];
    let context = vec![attribute(get_context::NUM_COMP_VECTORS, 4, BUFFER)];
    for (method, known, unknown) in [
        (create_cq::METHOD, &cq, number(create_cq::BUFFER_VA, BUFFER)),
        (create_cq::METHOD, &cq, number(create_cq::BUF_UMEM, BUFFER)),
        (
            get_context::METHOD,
            &context,
            number(get_context::FD_ARR, 0_i32),
        ),
    ] {
        let refused = client.method(method, &[&known[..], &[unknown]].concat());
        assert_eq!(refused.err(), Some(Errno::EPROTONOSUPPORT));
        client
            .method(method, &[&known[..], &[optional(unknown)]].concat())
            .unwrap();
        let ids: Vec<_> = known.iter().map(|attribute| attribute.id).collect();
        assert_eq!(sandbox.card.state().last.ids, ids);
    }
}

#[test]
fn guest_gets_new_handles_outputs_and_their_flags() {
    let sandbox = Sandbox::new(Proxy::new());
    let mut client = sandbox.open(RXE);
    client.create_plain(cmd::ALLOC_PD).unwrap();
    sandbox.memory.write(BUFFER, &[1; 32]).unwrap();
    let attributes = [
        handle(create_cq::HANDLE, 77),
        number(create_cq::CQE, 16_u32),
        attribute(create_cq::RESP_CQE, 4, BUFFER),
        optional(attribute(UHW_OUT, 24, BUFFER + 4)),
    ];
    let after = client.method(create_cq::METHOD, &attributes).unwrap();
    let after: Vec<_> = after.iter().map(|a| (a.flags, a.data)).collect();
    let expected = [
        (MANDATORY, 1),
        (MANDATORY, 16),
        (MANDATORY | VALID_OUTPUT, BUFFER),
        (VALID_OUTPUT, BUFFER + 4),
    ];
    assert_eq!(after, expected);
    // The driver is asked for the 16 bytes that the proxy knows, and the rest are zeros.
    let key = sandbox.object(1).key;
    let expected = [
        &[FILLING; 4],
        key.as_bytes(),
        &[FILLING; 8],
        &[0; 8],
        &[1; 4],
    ]
    .concat();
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
            let input = [0, core];
            let query = Command {
                driver_input: driver.as_bytes(),
                ..command(cmd::EX_QUERY_DEVICE, input.as_bytes())
            };
            assert_eq!(client.command(&query).map(drop), result);
        }
        let state = sandbox.card.state();
        let sizes = (state.last.core_in.len(), state.last.driver_in.len());
        assert_eq!((state.requests, sizes), (1, (8, 0)));
    });
}

#[test]
fn on_demand_paging_tag_matching_and_device_memory_are_not_offered() {
    let (odp_caps, tm_caps, max_dm_size, xrc_odp_caps) = (184..208, 256..280, 288..296, 296..300);
    let mut expected = vec![FILLING; 304];
    for hidden in [odp_caps, tm_caps, max_dm_size, xrc_odp_caps] {
        expected[hidden].fill(0);
    }
    both_ways(|_, mut client| {
        let query = command(cmd::EX_QUERY_DEVICE, &[0; 8]);
        assert_eq!(client.command(&query), Ok(expected.clone()));
    });
}

#[test]
fn malformed_ioctl_gets_linuxs_errno() {
    let sandbox = Sandbox::new(Proxy::new());
    let mut client = sandbox.open(RXE);
    let port = number(query_port::PORT_NUM, 1_u64);
    let reply = attribute(query_port::RESP, 48, BUFFER);
    for (offset, errno) in [
        (offset_of!(Header, length), Errno::EINVAL),
        (offset_of!(Header, count), Errno::EINVAL),
        (offset_of!(Header, reserved1), Errno::EPROTONOSUPPORT),
        (offset_of!(Header, driver), Errno::EINVAL),
        (offset_of!(Header, reserved2), Errno::EPROTONOSUPPORT),
        (HEADER + offset_of!(Attribute, reserved), Errno::EINVAL),
    ] {
        client.lay_out(query_port::METHOD, &[port, reply]);
        sandbox.memory.write(BASE + offset as u64, &[9]).unwrap();
        assert_eq!(client.ioctl(), Err(errno), "byte {offset}");
    }
    let long_port = attribute(query_port::PORT_NUM, 9, BUFFER);
    let more_than_a_page = vec![optional(handle(99, 0)); 255];
    let handle_with_length = number(destroy_mr::HANDLE, 0_u32);
    let bad_pointer = attribute(create_qp::CAP, 20, u64::MAX);
    let wide_command = number(invoke_write::WRITE_CMD, 1 << 32 | u64::from(cmd::ALLOC_PD));
    for (id, attributes, errno) in [
        (query_port::METHOD, vec![port, port, reply], Errno::EINVAL),
        (query_port::METHOD, vec![long_port, reply], Errno::EINVAL),
        (query_port::METHOD, more_than_a_page, Errno::EINVAL),
        (destroy_mr::METHOD, vec![handle_with_length], Errno::EINVAL),
        (destroy_mr::METHOD, vec![], Errno::EINVAL),
        (create_qp::METHOD, vec![bad_pointer], Errno::EFAULT),
        (invoke_write::METHOD, vec![], Errno::EINVAL),
        (invoke_write::METHOD, vec![wide_command], Errno::EINVAL),
    ] {
        let result = client.method(id, &attributes);
        assert_eq!(result.err(), Some(errno), "{attributes:?}");
    }
    let mut ioctl = |request, argument| {
        (client.file).ioctl(&sandbox.memory, &mut client.process, request, argument)
    };
    assert_eq!(ioctl(VERBS_IOCTL, u64::MAX), Err(Errno::EFAULT));
    assert_eq!(
        ioctl(libc::TCGETS.try_into().unwrap(), BASE),
        Err(Errno::ENOTTY)
    );
    assert_eq!(sandbox.requests(), 0);

    let unwritable = attribute(query_port::RESP, 48, READ_ONLY);
    let unwritable = client.method(query_port::METHOD, &[port, unwritable]);
    assert_eq!(unwritable.err(), Some(Errno::EFAULT));
    assert_eq!(client.file.read(), Errno::EINVAL);
}

#[test]
fn malformed_write_gets_linuxs_errno() {
    let sandbox = Sandbox::new(Proxy::new());
    let mut client = sandbox.open(RXE);
    // A command's header, with the lengths of its request and its response in words.
    let header =
        |number, input: u32, output: u32| parse::<u64>([number, input | output << 16].as_bytes());
    let alloc_pd = |input, output| header(cmd::ALLOC_PD, input, output);
    let open_xrcd = header(cmd::OPEN_XRCD, 6, 1);
    let query = |input, output| header(cmd::EX_QUERY_DEVICE, input, output);
    let reserved = parse([0_u32, 1].as_bytes());
    for (request, len, errno) in [
        (vec![alloc_pd(4, 1), BUFFER], 7, Errno::EINVAL),
        (vec![alloc_pd(4, 1), BUFFER], 20, Errno::EINVAL),
        (vec![alloc_pd(3, 1), BUFFER], 12, Errno::ENOSPC),
        (vec![alloc_pd(4, 0), BUFFER], 16, Errno::ENOSPC),
        (vec![alloc_pd(4, 0xffff), BUFFER], 16, Errno::E2BIG),
        (vec![open_xrcd, BUFFER, 0], 24, Errno::EOPNOTSUPP),
        (vec![query(1, 38), BUFFER, 0, 0], 16, Errno::EINVAL),
        (vec![query(1, 38), BUFFER, 0, 0], 40, Errno::EINVAL),
        (vec![query(1, 38), BUFFER, reserved, 0], 32, Errno::EINVAL),
        (vec![query(1, 38), 0, 0, 0], 32, Errno::EINVAL),
        (vec![query(1, 0), BUFFER, 0, 0], 32, Errno::EINVAL),
        (vec![query(1, 22), BUFFER, 0, 0], 32, Errno::ENOSPC),
        (vec![query(0, 38), BUFFER, 0], 24, Errno::ENOSPC),
    ] {
        sandbox.memory.write(BASE, request.as_bytes()).unwrap();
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
        assert_eq!(client.create_plain(cmd::ALLOC_PD).err(), refused);
    });
}
