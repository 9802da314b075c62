//! A user of `pinfork-nldev` and `pinfork-provider` 0.1.0. It must keep compiling and passing.

use std::error::Error;
use std::time::Duration;

use pinfork_nldev::{
    Attribute, AttributeId, AttributeView, Attributes, Command, Header, Message, MessageView,
    Messages, NETLINK_RDMA, Policy, TooLong, Type, Value, Violation, Writer,
};
use pinfork_provider::{
    CharDevice, Detail, Device, Errno, Inventory, InventoryError, MirrorError, NodeType, PhysState,
    Port, PortState, Protocol, Provider, ProviderError, Received, Socket, Transport,
};

const SOCK_RAW: i32 = 3;

fn is_error<E: Error + Send + Sync + Clone + PartialEq + 'static>() {}
fn is_shared<T: Send + Sync + std::fmt::Debug + 'static>() {}

#[test]
fn types_keep_their_traits() {
    is_error::<Errno>();
    is_error::<InventoryError>();
    is_error::<MirrorError<Errno>>();
    is_error::<ProviderError>();
    is_error::<TooLong>();
    is_error::<Violation>();
    is_shared::<(Provider, Socket, Inventory, Received, Message)>();
    assert_eq!(Errno::from(ProviderError::HeldAtFork).raw(), 35);
    let _: fn(&Provider, pinfork_mm::Evidence) -> Result<(), ProviderError> =
        Provider::set_evidence;
}

#[test]
fn messages_are_written_and_read() -> Result<(), Box<dyn Error>> {
    use AttributeId as Id;
    assert_eq!((NETLINK_RDMA, Header::LEN), (20, 16));
    assert_eq!(Command::from_message_type(0x1406), Some(Command::SYS_GET));
    assert_eq!(
        (Command::SET.name(), Command::SET.needs_admin()),
        (Some("SET"), true)
    );
    assert_eq!(
        (Id::new(93), Id::LID.number(), Id::LID.name()),
        (Id::SYS_COPY_ON_FORK, 9, Some("LID"))
    );
    let policy: Policy = Id::DEV_NAME.policy();
    assert_eq!(
        (policy.value_type(), policy.max_len()),
        (Type::String, Some(64))
    );
    assert_eq!(policy.check(b"a"), Err(Violation::Unterminated));
    assert_eq!(Id::LID.policy().check(b"a"), Err(Violation::Length));

    let header = Header::new(Command::GET.message_type(), Header::NLM_F_MULTI, 7, 8);
    let mut bytes = Vec::new();
    let len = Writer::message(&mut bytes, header, |writer| {
        writer.u8(Id::LMC, 1);
        writer.u32(Id::LID, 2);
        writer.u64(Id::NODE_GUID, 3);
        writer.string(Id::DEV_NAME, "a");
        writer.bytes(Id::RES_RAW, &[4]);
        writer.nest(Id::DRIVER, |writer| {
            writer.unmarked_nest(Id::DRIVER_ENTRY, |_| {})
        });
        writer.raw(&[]);
        assert_eq!(writer.written(), 68);
    })?;
    let mut messages = Messages::new(&bytes);
    let view: MessageView<'_> = messages.next().unwrap();
    assert_eq!(
        (
            view.bytes().len(),
            view.status(),
            messages.remainder().len()
        ),
        (len, None, 0)
    );
    let read = view.header();
    assert_eq!(
        (read.command(), read.message_type()),
        (Some(Command::GET), 0x1401)
    );
    assert_eq!((read.flags(), read.sequence(), read.port()), (2, 7, 8));
    let get = |id| -> AttributeView<'_> { view.attributes().get(id).unwrap() };
    assert_eq!(
        (get(Id::LMC).as_u8(), get(Id::LID).as_u32()),
        (Some(1), Some(2))
    );
    assert_eq!(
        (get(Id::NODE_GUID).as_u64(), get(Id::DEV_NAME).as_str()),
        (Some(3), Some("a"))
    );
    assert_eq!(get(Id::RES_RAW).payload(), [4]);
    assert_eq!(
        get(Id::DRIVER).nested().next().unwrap().id(),
        Id::DRIVER_ENTRY
    );

    let (mut copy, mut encoded) = (Vec::new(), Vec::new());
    Writer::attributes(&mut copy, |writer| {
        view.attributes().for_each(|each| writer.copy(each))
    })?;
    assert_eq!(Attributes::new(&copy).remainder(), &bytes[Header::LEN..]);
    let message = Message::decode(view).unwrap();
    Writer::attributes(&mut encoded, |writer| message.encode(writer))?;
    assert_eq!((message.command(), encoded), (Command::GET, copy));
    assert_eq!(
        message.attributes()[0],
        Attribute::new(Id::LMC, Value::U8(1))
    );
    assert_eq!(message.get(Id::LID).and_then(Value::as_u64), Some(2));
    assert_eq!(message.get(Id::DEV_NAME).and_then(Value::as_str), Some("a"));

    let nest = Value::Nest(vec![Attribute::new(Id::DRIVER_S32, Value::S32(-1))]);
    let built = Message::new(Command::GET).with(Id::DRIVER, nest);
    let nest = built.attributes()[0].value();
    assert_eq!(
        (nest.nested()[0].id(), nest.get(Id::DRIVER_S32)),
        (Id::DRIVER_S32, Some(&Value::S32(-1)))
    );
    Ok(())
}

fn inventory() -> Result<Inventory, InventoryError> {
    let port = Port::new(1)
        .with_state(PortState::ARMED, PhysState::LINK_UP)
        .with_netdev(4, "ib0")
        .with_lid(7, 0)
        .with_subnet(0xfe80 << 48, 1)
        .with_cap_flags(2)
        .with_umad(CharDevice::new("umad0", 231, 0, 5))
        .with_issm(CharDevice::new("issm0", 231, 64, 5))
        .with_counter("rx", 9);
    let device = Device::new(3, "mlx5_0")
        .with_guids(1, 2)
        .with_cap_flags(3)
        .with_fw_version("1.2")
        .with_node_type(NodeType::CA)
        .with_protocol(Some(Protocol::InfiniBand))
        .with_uverbs(Some(
            CharDevice::new("uverbs0", 231, 192, 1).with_driver_id(1),
        ))
        .with_ports([port]);
    let rdma_cm = CharDevice::new("rdma_cm", 10, 58, 4);
    Ok(Inventory::new([device])?
        .with_rdma_cm(Some(rdma_cm))?
        .with_shared_netns(false))
}

#[test]
fn an_inventory_is_built_and_read_from_a_file() -> Result<(), Box<dyn Error>> {
    let file = br#"{
        "version": 1,
        "system": {"netns_mode": "exclusive", "privileged_qkey_mode": 0, "monitor_mode": 0},
        "rdma_cm": {"abi": 4, "name": "rdma_cm", "major": 10, "minor": 58},
        "devices": [{
            "index": 3, "name": "mlx5_0", "cap_flags": "0x3", "fw_version": "1.2",
            "node_guid": "0000:0000:0000:0001", "sys_image_guid": "0x2", "node_type": "ca",
            "dim": false, "sub_type": 0, "parent": null, "name_assign_type": 0, "protocol": "ib",
            "uverbs": {"driver_id": 1, "abi": 1, "name": "uverbs0", "major": 231, "minor": 192},
            "ports": [{
                "port": 1, "protocol": "ib", "cap_flags": 2, "subnet_prefix": "fe80:0000:0000:0000",
                "lid": 7, "sm_lid": 1, "lmc": 0, "state": "Armed", "phys_state": 5,
                "netdev_index": 4, "netdev_name": "ib0", "umad": {}, "issm": {},
                "counters": {"rx": 9}, "optional_counters": {}
            }],
            "resource_counts": {"pd": 0}, "kernel_objects": {"qp": [], "cq": [], "pd": []}
        }]
    }"#;
    let inventory = inventory()?;
    assert_eq!(Inventory::from_json(file)?, inventory);
    assert_eq!(
        Inventory::from_json(inventory.to_json().as_bytes())?,
        inventory
    );
    assert_eq!(
        (Inventory::MAX_DEVICES, Inventory::MAX_JSON_LEN),
        (4096, 16 << 20)
    );
    assert!(!inventory.has_shared_netns() && inventory.filter(|_| false).devices().is_empty());

    let device = &inventory.devices()[0];
    assert_eq!(
        (device.index(), device.name(), device.node_guid()),
        (3, "mlx5_0", 1)
    );
    assert_eq!(device.protocol().map(Protocol::name), Some("ib"));
    let node = device.uverbs().unwrap();
    assert_eq!(
        (node.name(), node.major(), node.minor()),
        ("uverbs0", 231, 192)
    );
    let port = &device.ports()[0];
    assert_eq!(
        (port.number(), port.lid(), port.netdev_name()),
        (1, Some(7), Some("ib0"))
    );
    assert_eq!(
        (port.state(), port.phys_state().number()),
        (PortState::new(3), 5)
    );
    assert_eq!(port.state().to_string(), "ARMED");
    Ok(())
}

struct Client(Socket);

impl Transport for Client {
    type Error = Errno;

    fn send(&mut self, datagram: &[u8]) -> Result<(), Errno> {
        self.0.send(1, datagram, None, 0).map(drop)
    }

    fn receive(&mut self, buffer: &mut [u8]) -> Result<usize, Errno> {
        self.0.receive(buffer, 0).map(|received| received.copied())
    }
}

#[test]
fn a_socket_is_served() -> Result<(), Box<dyn Error>> {
    let provider = Provider::new(Inventory::default());
    provider.clone().set_inventory(inventory()?)?;
    provider.set_socket_limit(Provider::DEFAULT_SOCKET_LIMIT);
    assert!(provider.evidence()?.is_none());
    assert_eq!(provider.socket(1).err(), Some(Errno::ESOCKTNOSUPPORT));

    let mut socket = provider.socket(SOCK_RAW)?;
    let kernel: [u8; 12] = socket.peer_address();
    socket.bind(42, &kernel)?;
    socket.connect(42, &kernel)?;
    assert_eq!(
        (socket.port(), &socket.local_address()[4..8]),
        (Some(42), &42u32.to_ne_bytes()[..])
    );
    socket.set_option(1, 20, [2u64, 0].map(u64::to_ne_bytes).as_flattened())?;
    assert_eq!(socket.receive_timeout(), Some(Duration::from_secs(2)));
    assert_eq!(socket.get_option(1, 3, &mut [0; 8])?, 4);
    assert_eq!(
        socket.check_send(Socket::MAX_REQUEST + 1, None, 0),
        Err(Errno::EMSGSIZE)
    );

    let mut request = Vec::new();
    let header = Header::request(Command::GET, Header::NLM_F_DUMP | Header::NLM_F_ACK, 1);
    Writer::message(&mut request, header, |_| {})?;
    assert_eq!(socket.send(42, &request, Some(&kernel), 0)?, 16);
    assert!(socket.is_dumping() && socket.poll() & 1 != 0);
    let len = socket.queued().next().unwrap().len();
    let mut received = socket.receive(&mut [0; 16], 0)?;
    assert_eq!(
        (
            received.copied(),
            received.return_value(),
            received.full_len()
        ),
        (16, 16, len)
    );
    assert_eq!(
        (received.write_control(&mut [0; 64]), received.flags()),
        (0, 0x20)
    );
    assert!(
        received.source() == kernel && !received.has_packet_info() && !received.has_credentials()
    );

    let mut client = Client(provider.socket(SOCK_RAW)?);
    let counts = [Detail::Settings, Detail::Devices, Detail::Resources]
        .map(|detail| Inventory::mirror(&mut client, detail).map(|mirror| mirror.devices().len()));
    assert_eq!(counts, [Ok(0), Ok(1), Ok(1)]);
    assert_eq!(
        Inventory::mirror(&mut client, Detail::Owners)?,
        inventory()?
    );
    Ok(())
}
