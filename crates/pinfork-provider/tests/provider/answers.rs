//! Hardware that could not be recorded. What is expected here is read from Linux 6.12's `nldev.c`.

use libc::{EAGAIN, EINVAL, EMSGSIZE, ENOENT, EOPNOTSUPP};
use pinfork_nldev::{AttributeId as Id, Command, Header, Message, Messages, Value};
use pinfork_provider::{Device, Inventory, Port};

use crate::{ask, cluster, dump, encode, number, open, request, sender};

fn text(text: &str) -> Value {
    Value::String(text.into())
}

fn about(command: Command, device: u32, port: u32) -> Message {
    request(command, &[(Id::DEV_INDEX, device), (Id::PORT_INDEX, port)])
}

#[test]
fn an_infiniband_device_and_its_port_are_described_in_linuxs_order() {
    let mut socket = open(cluster());
    let handle = request(Command::GET, &[(Id::DEV_INDEX, 0)]).with(Id::DEV_NAME, text("mlx5_0"));
    let device = (handle.clone().with(Id::PORT_INDEX, Value::U32(2)))
        .with(Id::CAP_FLAGS, Value::U64(0x2136_1c36))
        .with(Id::FW_VERSION, text("28.39.1002"))
        .with(Id::NODE_GUID, Value::U64(0x0c42_a103_0000_0001))
        .with(Id::SYS_IMAGE_GUID, Value::U64(0x0c42_a103_0000_0001))
        .with(Id::DEV_NODE_TYPE, Value::U8(1))
        .with(Id::DEV_DIM, Value::U8(1))
        .with(Id::NAME_ASSIGN_TYPE, Value::U8(0))
        .with(Id::DEV_PROTOCOL, text("ib"));
    assert_eq!(
        ask(&mut socket, &request(Command::GET, &[(Id::DEV_INDEX, 0)])),
        Ok(device)
    );

    let port = (handle.with(Id::PORT_INDEX, Value::U32(1)))
        .with(Id::CAP_FLAGS, Value::U64(0x32_a751_e848))
        .with(Id::SUBNET_PREFIX, Value::U64(0xfe80 << 48))
        .with(Id::LID, Value::U32(17))
        .with(Id::SM_LID, Value::U32(1))
        .with(Id::LMC, Value::U8(2))
        .with(Id::PORT_STATE, Value::U8(4))
        .with(Id::PORT_PHYS_STATE, Value::U8(5))
        .with(Id::NDEV_INDEX, Value::U32(7))
        .with(Id::NDEV_NAME, text("ib0"));
    assert_eq!(ask(&mut socket, &about(Command::PORT_GET, 0, 1)), Ok(port));
}

#[test]
fn efa_has_no_protocol_a_switch_has_port_0_and_a_sub_device_names_its_parent() {
    let mut socket = open(cluster());
    let devices = dump(&mut socket, &Message::new(Command::GET)).unwrap();
    let [_, switch, smi, efa] = &devices[..] else {
        panic!("{devices:?}")
    };
    assert_eq!(
        (efa.get(Id::DEV_PROTOCOL), number(efa, Id::DEV_NODE_TYPE)),
        (None, 7)
    );
    assert_eq!(
        (number(smi, Id::DEV_TYPE), smi.get(Id::PARENT_NAME)),
        (1, Some(&text("mlx5_0")))
    );
    assert_eq!(number(switch, Id::PORT_INDEX), 0);
    assert!(ask(&mut socket, &about(Command::PORT_GET, 1, 0)).is_ok());
    assert_eq!(
        ask(&mut socket, &about(Command::PORT_GET, 1, 1)),
        Err(EINVAL)
    );
}

#[test]
fn ports_share_a_datagram_as_large_as_the_largest_read() {
    let device = Device::new(0, "a").with_ports((1..=255).map(Port::new));
    let mut socket = open(Inventory::new([device]).unwrap());
    let ports = encode(
        &request(Command::PORT_GET, &[(Id::DEV_INDEX, 0)]),
        Header::NLM_F_DUMP,
    );
    socket.send(sender(), &ports, None, 0).unwrap();
    let mut buffer = vec![0; 32_768];
    let counts = [(); 3].map(|()| {
        let len = socket.receive(&mut buffer, 0).unwrap().copied();
        Messages::new(&buffer[..len]).count()
    });
    // Each takes 56 bytes, and the first datagram has room for 3,776.
    assert_eq!(counts, [67, 188, 1]);
    assert!(!socket.is_dumping());
}

#[test]
fn each_character_device_wants_what_its_driver_wants() {
    let mut socket = open(cluster());
    let mut node = |kind, about: &[(Id, u32)]| {
        let request = request(Command::GET_CHARDEV, about).with(Id::CHARDEV_TYPE, text(kind));
        let reply = ask(&mut socket, &request)?;
        Ok((
            number(&reply, Id::CHARDEV),
            reply.get(Id::UVERBS_DRIVER_ID).and_then(Value::as_u64),
        ))
    };
    let (device, port) = (
        |index| (Id::DEV_INDEX, index),
        |number| (Id::PORT_INDEX, number),
    );
    assert_eq!(
        node("issm", &[device(0), port(1)]),
        Ok((libc::makedev(231, 64), None))
    );
    assert_eq!(node("issm", &[device(0)]), Err(EINVAL));
    assert_eq!(node("umad", &[device(0), port(2)]), Err(EOPNOTSUPP));
    assert_eq!(node("umad", &[device(5)]), Err(EOPNOTSUPP));
    assert_eq!(
        node("uverbs", &[device(5)]),
        Ok((libc::makedev(231, 197), Some(17)))
    );
    assert_eq!(
        node("uverbs", &[device(2)]),
        Ok((libc::makedev(231, 300), None))
    );
    assert_eq!(node("uverbs", &[device(1), port(0)]), Err(EOPNOTSUPP));
}

#[test]
fn queue_pairs_are_found_by_port() {
    let mut socket = open(cluster());
    let mut find = |port, id| {
        let request = about(Command::RES_QP_GET, 0, port).with(Id::RES_LQPN, Value::U32(id));
        ask(&mut socket, &request).map(|reply| number(&reply, Id::RES_LQPN))
    };
    assert_eq!([find(1, 70), find(2, 70)], [Ok(70), Err(EAGAIN)]);
    assert_eq!([find(2, 1), find(2, 0x200_0001)], [Err(ENOENT), Ok(1)]);

    let tables = dump(&mut socket, &about(Command::RES_QP_GET, 0, 1)).unwrap();
    let entries = tables
        .iter()
        .flat_map(|table| table.get(Id::RES_QP).unwrap().nested());
    let numbers: Vec<_> = entries
        .map(|entry| entry.value().get(Id::RES_LQPN).cloned())
        .collect();
    assert_eq!(numbers, [70, 1].map(|number| Some(Value::U32(number))));
}

#[test]
fn many_resources_span_datagrams_and_each_comes_once() {
    let domains: Vec<_> = (0..1000)
        .map(|pdn| serde_json::json!({"pdn": pdn}))
        .collect();
    let json = serde_json::json!({"devices": [{"name": "a", "kernel_objects": {"pd": domains}}]});
    let mut socket = open(Inventory::from_json(json.to_string().as_bytes()).unwrap());
    let tables = dump(
        &mut socket,
        &request(Command::RES_PD_GET, &[(Id::DEV_INDEX, 0)]),
    )
    .unwrap();
    let entries = tables
        .iter()
        .flat_map(|table| table.get(Id::RES_PD).unwrap().nested());
    let numbers = entries.map(|entry| entry.value().get(Id::RES_PDN).unwrap().as_u64().unwrap());
    assert!(numbers.eq(0..1000));
    // Each takes 36 bytes: 103 fit in the first datagram, and 112 in those sized to the reader.
    assert_eq!(tables.len(), 1 + (1000usize - 103).div_ceil(112));
}

#[test]
fn a_counter_that_is_off_has_a_status_and_no_value() {
    let mut socket = open(cluster());
    let mut column = |command, port, id| -> Result<Vec<Option<u64>>, i32> {
        let reply = ask(&mut socket, &about(command, 0, port))?;
        let entries = reply.get(Id::STAT_HWCOUNTERS).unwrap().nested().iter();
        Ok(entries
            .map(|entry| entry.value().get(id).and_then(Value::as_u64))
            .collect())
    };
    let (value, dynamic) = (Id::STAT_HWCOUNTER_ENTRY_VALUE, Id::STAT_HWCOUNTER_DYNAMIC);
    assert_eq!(
        column(Command::STAT_GET, 1, value),
        Ok(vec![Some(12), Some(3)])
    );
    assert_eq!(
        column(Command::STAT_GET_STATUS, 1, dynamic),
        Ok(vec![None, Some(1), Some(0)])
    );
    assert_eq!(column(Command::STAT_GET, 2, value), Err(EINVAL));
}

#[test]
fn counters_that_overflow_a_reply_are_emsgsize() {
    let port = (0..200).fold(Port::new(1), |port, n| {
        port.with_counter(format!("counter_{n}"), n)
    });
    let mut socket = open(Inventory::new([Device::new(0, "a").with_ports([port])]).unwrap());
    assert_eq!(
        ask(&mut socket, &about(Command::STAT_GET, 0, 1)),
        Err(EMSGSIZE)
    );
}

#[test]
fn no_command_tells_a_hidden_device_from_one_that_does_not_exist() {
    let mut socket = open(cluster().filter(|device| device.name() == "rdmap16s27"));
    for command in (0..30).filter_map(|operation| Command::from_message_type(5 << 10 | operation)) {
        let [hidden, absent] = [0, 99].map(|index| {
            let request = about(command, index, 1)
                .with(Id::CHARDEV_TYPE, text("umad"))
                .with(Id::RES_LQPN, Value::U32(70));
            (ask(&mut socket, &request), dump(&mut socket, &request))
        });
        assert_eq!(hidden, absent, "{command:?}");
        assert!(!format!("{hidden:?}").contains("mlx5_0"), "{command:?}");
    }
}

#[test]
fn an_unlisted_inventory_refuses_the_list_with_an_error_and_still_answers_about_fork() {
    let mut socket = open(cluster().into_unlisted());
    let list = encode(&Message::new(Command::GET), Header::NLM_F_DUMP);
    socket.send(sender(), &list, None, 0).unwrap();
    let mut buffer = [0; 4096];
    let len = socket.receive(&mut buffer, 0).unwrap().copied();
    let reply = Messages::new(&buffer[..len]).next().unwrap();
    assert_eq!(
        (reply.header().message_type(), reply.status()),
        (Header::NLMSG_ERROR, Some(EOPNOTSUPP))
    );
    assert_eq!(
        ask(&mut socket, &about(Command::PORT_GET, 0, 1)),
        Err(EINVAL)
    );
    let system = ask(&mut socket, &Message::new(Command::SYS_GET)).unwrap();
    assert_eq!(number(&system, Id::SYS_COPY_ON_FORK), 0);
}
