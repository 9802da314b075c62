//! Any bytes in any order of socket calls, and any inventory through the file and the wire.

use pinfork_nldev::{AttributeId as Id, Header, Writer};
use pinfork_provider::{
    CharDevice, Device, Inventory, NodeType, PhysState, Port, PortState, Protocol,
};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};

use crate::cluster;
use pinfork_testkit_netlink::guest::{Action, Guest};
use pinfork_testkit_netlink::loopback::as_served;

fn bytes(max: usize) -> impl Strategy<Value = Vec<u8>> {
    vec(any::<u8>(), 0..max)
}

/// Mostly a sensible request, since random bytes seldom get past the header.
fn message() -> impl Strategy<Value = Vec<u8>> {
    let message_type = prop_oneof![8 => 0x1400..0x1420u16, 3 => Just(0x1406), 1 => any::<u16>()];
    let flags = prop_oneof![4 => select(&[1, 5, 0x301]), 1 => any::<u16>()];
    let numbers = vec(
        (
            select(&[1, 1, 3, 21, 60, 74, 75]),
            select(&[0u32, 0, 1, 1, 2, 19, 70]),
        ),
        0..4,
    );
    let odd = proptest::option::weighted(0.2, (0..110u16, bytes(12)));
    (message_type, flags, numbers, odd).prop_map(|(message_type, flags, numbers, odd)| {
        let mut message = Vec::new();
        let fill = |writer: &mut Writer<'_>| {
            numbers
                .iter()
                .for_each(|&(id, number)| writer.u32(Id::new(id), number));
            odd.iter()
                .for_each(|(id, payload)| writer.bytes(Id::new(*id), payload));
        };
        Writer::message(&mut message, Header::new(message_type, flags, 1, 0), fill).unwrap();
        message
    })
}

fn datagram() -> impl Strategy<Value = Vec<u8>> {
    let messages = || vec(message(), 1..6).prop_map(|messages| messages.concat());
    let damaged = (messages(), any::<usize>(), any::<u8>()).prop_map(|(mut datagram, at, byte)| {
        let at = at % datagram.len();
        datagram[at] = byte;
        datagram
    });
    prop_oneof![4 => messages(), 2 => damaged, 1 => bytes(64)]
}

fn address() -> impl Strategy<Value = Vec<u8>> {
    let sensible = (0..9u32, 0..2u32).prop_map(|(port, groups)| {
        [
            16u16.to_ne_bytes().as_slice(),
            &[0; 2],
            &port.to_ne_bytes(),
            &groups.to_ne_bytes(),
        ]
        .concat()
    });
    prop_oneof![3 => sensible, 1 => bytes(140)]
}

fn call() -> impl Strategy<Value = Action> {
    let flags = || prop_oneof![6 => select(&[0, 0, 2, 0x20]), 1 => any::<i32>()];
    let option = || prop_oneof![(Just(1), 0..82), (Just(270), -1..14), any::<(i32, i32)>()];
    let destination = proptest::option::weighted(0.1, address());
    prop_oneof![
        20 => (datagram(), destination, flags()).prop_map(|(data, to, flags)| Action::Send(data, to, flags)),
        15 => (select(&[0, 20, 4096, 40_000]), flags()).prop_map(|(room, flags)| Action::Receive(room, flags)),
        6 => (option(), bytes(20)).prop_map(|((level, name), value)| Action::SetOption(level, name, value)),
        2 => Just(Action::SetOption(libc::SOL_SOCKET, libc::SO_RCVBUF, vec![0; 4])),
        2 => (option(), 0..40usize).prop_map(|((level, name), room)| Action::GetOption(level, name, room)),
        2 => address().prop_map(Action::Bind),
        1 => address().prop_map(Action::Connect),
        1 => any::<u8>().prop_map(Action::KeepDevices),
        1 => select(&[Action::Reopen, Action::GiveEvidence, Action::WithdrawEvidence]),
    ]
}

const NAME: &str = "[a-z_é\"\\\\][a-z0-9_.-]{0,12}";

fn node() -> impl Strategy<Value = CharDevice> {
    (NAME, 0..4096u32, 0..1u32 << 20, any::<u64>())
        .prop_map(|(name, major, minor, abi)| CharDevice::new(name, major, minor, abi))
}

fn port(number: u32) -> impl Strategy<Value = Port> {
    let subnet = any::<Option<(u32, u8, u64, u32, u64)>>();
    let netdev = proptest::option::of((any::<u32>(), NAME));
    let counters = proptest::collection::btree_map(NAME, any::<u64>(), 0..4);
    (any::<[u8; 2]>(), subnet, netdev, counters).prop_map(
        move |(states, subnet, netdev, counters)| {
            let mut port =
                Port::new(number).with_state(PortState::new(states[0]), PhysState::new(states[1]));
            if let Some((lid, lmc, prefix, sm_lid, flags)) = subnet {
                port = port
                    .with_lid(lid, lmc)
                    .with_subnet(prefix, sm_lid)
                    .with_cap_flags(flags);
            }
            if let Some((index, name)) = netdev {
                port = port.with_netdev(index, name);
            }
            counters
                .into_iter()
                .fold(port, |port, (name, value)| port.with_counter(name, value))
        },
    )
}

fn inventory() -> impl Strategy<Value = Inventory> {
    let protocol = proptest::option::of(select(&[
        Protocol::InfiniBand,
        Protocol::Roce,
        Protocol::Iwarp,
    ]));
    let ports = (1..4u32).prop_flat_map(|count| (1..=count).map(port).collect::<Vec<_>>());
    let uverbs = proptest::option::of((node(), any::<Option<u32>>()));
    let device = (
        NAME,
        any::<[u64; 3]>(),
        any::<u8>(),
        "[0-9.]{0,31}",
        protocol,
        uverbs,
        ports,
    );
    let devices = proptest::collection::btree_map(any::<u32>(), device, 0..4);
    (devices, proptest::option::of(node()), any::<bool>()).prop_map(|(devices, rdma_cm, shared)| {
        let devices = devices.into_iter().map(|(index, facts)| {
            let (name, [guid, image, flags], node_type, firmware, protocol, uverbs, ports) = facts;
            Device::new(index, format!("{name}#{index}"))
                .with_guids(guid, image)
                .with_cap_flags(flags)
                .with_node_type(NodeType::new(node_type))
                .with_fw_version(firmware)
                .with_protocol(protocol)
                .with_uverbs(
                    uverbs.map(|(node, id)| id.into_iter().fold(node, CharDevice::with_driver_id)),
                )
                .with_ports(ports)
        });
        Inventory::new(devices)
            .unwrap()
            .with_rdma_cm(rdma_cm)
            .unwrap()
            .with_shared_netns(shared)
    })
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_calls_keep_the_sockets_sound(calls in vec((0..3usize, call()), 0..60)) {
        let mut guest = Guest::new(cluster(), pinfork_testkit_toy::evidence);
        calls.iter().for_each(|(socket, call)| guest.call(*socket, call));
        guest.finish();
    }

    #[test]
    fn an_inventory_survives_the_file_and_the_wire(inventory in inventory()) {
        prop_assert_eq!(Inventory::from_json(inventory.to_json().as_bytes()), Ok(inventory.clone()));
        prop_assert_eq!(as_served(&inventory), inventory);
    }
}
