//! Taking an inventory from kernels that are privileged, old or broken.

use std::collections::VecDeque;
use std::io;

use bytes::BytesMut;
use pinfork_devices::{Detail, QueryError, Transport, query};
use pinfork_nldev::{
    Attribute, AttributeId as Id, Command, Header, Message, Messages, Value, Writer,
};
use pinfork_provider::Inventory;
use pinfork_testkit_netlink::client::{ask, cluster, dump, encode, number, open, request, sender};
use pinfork_testkit_netlink::loopback::{Loopback, as_served};
use serde_json::json;

/// A kernel that gives one reply to each command that it knows, and `EINVAL` to the rest.
struct Scripted {
    replies: Vec<Message>,
    queue: VecDeque<Vec<u8>>,
}

impl Transport for Scripted {
    fn send(&mut self, datagram: &[u8]) -> io::Result<()> {
        let asked = Messages::new(datagram).next().unwrap().header();
        let mut queue = |message_type, fill: &dyn Fn(&mut Writer<'_>)| {
            let mut bytes = Vec::new();
            Writer::message(
                &mut bytes,
                Header::new(message_type, 0, asked.sequence(), 1),
                fill,
            )
            .unwrap();
            self.queue.push_back(bytes);
        };
        match self
            .replies
            .iter()
            .find(|reply| Some(reply.command()) == asked.command())
        {
            Some(reply) => {
                queue(asked.message_type(), &|writer| reply.encode(writer));
                queue(Header::NLMSG_DONE, &|writer| writer.raw(&[0; 4]));
            }
            None => queue(Header::NLMSG_ERROR, &|writer| {
                writer.raw(&(-libc::EINVAL).to_ne_bytes())
            }),
        }
        Ok(())
    }

    fn receive(&mut self, datagram: &mut BytesMut) -> io::Result<()> {
        datagram.extend(self.queue.pop_front().ok_or(io::ErrorKind::WouldBlock)?);
        Ok(())
    }
}

fn query_of(replies: &[Message], detail: Detail) -> Result<Inventory, QueryError> {
    query(
        &mut Scripted {
            replies: replies.into(),
            queue: VecDeque::new(),
        },
        detail,
    )
}

fn device(name: &[u8]) -> Message {
    request(Command::GET, &[(Id::DEV_INDEX, 3), (Id::PORT_INDEX, 2)])
        .with(Id::DEV_NAME, Value::Bytes([name, b"\0"].concat()))
}

#[test]
fn a_query_of_a_provider_is_its_inventory() {
    assert_eq!(as_served(&cluster()), cluster());
}

#[test]
fn keys_are_never_taken_and_owners_only_if_asked_for() {
    let region = [Id::RES_RKEY, Id::RES_LKEY, Id::RES_MRN, Id::RES_PID];
    let entry = Value::Nest(region.map(|id| Attribute::new(id, Value::U32(9))).into());
    let table = Value::Nest(vec![Attribute::new(Id::RES_MR_ENTRY, entry)]);
    let replies = [
        device(b"a"),
        Message::new(Command::RES_MR_GET).with(Id::RES_MR, table),
    ];
    for (detail, shown) in [
        (Detail::Resources, &region[2..3]),
        (Detail::Owners, &region[2..]),
    ] {
        let mut socket = open(query_of(&replies, detail).unwrap());
        let one = request(Command::RES_MR_GET, &[(Id::DEV_INDEX, 3), (Id::RES_MRN, 9)]);
        let reply = ask(&mut socket, &one).unwrap();
        assert_eq!(
            reply.attributes()[2..]
                .iter()
                .map(Attribute::id)
                .collect::<Vec<_>>(),
            shown
        );

        let statistics = request(Command::STAT_GET, &[(Id::DEV_INDEX, 3), (Id::STAT_RES, 40)]);
        let tables = dump(&mut socket, &statistics).unwrap();
        let entry = tables[0]
            .get(Id::RES_MR)
            .unwrap()
            .get(Id::RES_MR_ENTRY)
            .unwrap();
        assert_eq!(entry.nested(), [Attribute::new(Id::RES_MRN, Value::U32(9))]);
    }
}

#[test]
fn a_kernel_that_only_lists_devices_still_yields_them() {
    let inventory = query_of(&[device(b"card\xff")], Detail::Owners).unwrap();
    let [card] = inventory.devices() else {
        panic!("{inventory:?}")
    };
    assert_eq!(
        (card.name(), card.ports().len(), card.uverbs()),
        ("card\u{fffd}", 2, None)
    );
    let mut socket = open(inventory.clone());
    let about = [(Id::DEV_INDEX, 3), (Id::PORT_INDEX, 1)];
    assert_eq!(
        ask(&mut socket, &request(Command::PORT_GET, &about)),
        Err(libc::EINVAL)
    );
}

#[test]
fn a_refused_list_is_an_error_and_never_an_empty_inventory() {
    assert!(matches!(
        query_of(&[], Detail::Devices),
        Err(QueryError::Refused(libc::EINVAL))
    ));
    assert!(matches!(
        query_of(&[device(b"")], Detail::Devices),
        Err(QueryError::Invalid(_))
    ));
}

#[test]
fn guests_get_the_very_bytes_of_any_name_that_linux_allows() {
    for name in [&b"a/b"[..], b"..", b" ", &[0xff; 63]] {
        let mut socket = open(query_of(&[device(name)], Detail::Devices).unwrap());
        let get = encode(&request(Command::GET, &[(Id::DEV_INDEX, 3)]), 0);
        socket.send(sender(), &get, None, 0).unwrap();
        let reply = Messages::new(socket.queued().next().unwrap())
            .next()
            .unwrap();
        let served = reply.attributes().get(Id::DEV_NAME).unwrap();
        assert_eq!(served.payload(), [name, b"\0"].concat());
    }
}

#[test]
fn the_longest_names_that_are_not_utf_8_can_be_recorded_and_replayed() {
    let port = request(
        Command::PORT_GET,
        &[(Id::PORT_INDEX, 1), (Id::NDEV_INDEX, 2)],
    );
    let port = port.with(Id::NDEV_NAME, Value::Bytes(b"r\xe9seau-interne0\0".into()));
    let recording = query_of(&[device(&[0xff; 63]), port], Detail::Devices).unwrap();
    let replayed = Inventory::from_json(recording.to_json().as_bytes()).unwrap();
    let card = &replayed.devices()[0];
    assert_eq!(card.name(), "?".repeat(63));
    assert_eq!(card.ports()[0].netdev_name(), Some("r?seau-interne0"));
}

#[test]
fn two_counters_of_one_name_keep_their_places_and_can_still_be_recorded() {
    let entry = |value| {
        let name = Attribute::new(Id::STAT_HWCOUNTER_ENTRY_NAME, Value::String("rx/tx".into()));
        let value = Attribute::new(Id::STAT_HWCOUNTER_ENTRY_VALUE, Value::U64(value));
        Attribute::new(Id::STAT_HWCOUNTER_ENTRY, Value::Nest(vec![name, value]))
    };
    let table = Value::Nest(vec![entry(1), entry(2)]);
    let counters = Message::new(Command::STAT_GET).with(Id::STAT_HWCOUNTERS, table.clone());
    let inventory = query_of(&[device(b"a"), counters], Detail::Resources).unwrap();
    Inventory::from_json(inventory.to_json().as_bytes()).unwrap();
    let about = [(Id::DEV_INDEX, 3), (Id::PORT_INDEX, 1)];
    let reply = ask(&mut open(inventory), &request(Command::STAT_GET, &about)).unwrap();
    assert_eq!(reply.get(Id::STAT_HWCOUNTERS), Some(&table));
}

fn described(devices: serde_json::Value) -> Inventory {
    Inventory::from_json(json!({"devices": devices}).to_string().as_bytes()).unwrap()
}

#[test]
fn every_port_of_a_switch_and_the_nodes_of_a_sub_device_are_taken() {
    let inventory = described(json!([
        {"name": "mlx5_0", "ports": vec![json!({}); 300]},
        {"name": "smi0", "sub_type": "smi", "parent": "mlx5_0", "protocol": null, "node_type": "ca",
         "uverbs": null, "ports": vec![json!({"umad": {}, "issm": {}}); 4]},
    ]));
    assert_eq!(inventory.devices()[0].ports().len(), 300);
    assert_eq!(as_served(&inventory), inventory);
}

#[test]
fn a_port_whose_query_fails_ends_the_dump_and_fails_alone() {
    let inventory = described(json!([{"name": "ib0", "ports": [{}, {"query_error": 110}, {}]}]));
    let taken = as_served(&inventory);
    assert_eq!(
        Inventory::from_json(taken.to_json().as_bytes()),
        Ok(inventory)
    );
    let mut socket = open(taken);
    let dumped = dump(
        &mut socket,
        &request(Command::PORT_GET, &[(Id::DEV_INDEX, 0)]),
    );
    assert_eq!(dumped.unwrap().len(), 1);
    let states = [1, 2, 3].map(|port| {
        let one = request(
            Command::PORT_GET,
            &[(Id::DEV_INDEX, 0), (Id::PORT_INDEX, port)],
        );
        ask(&mut socket, &one).map(|reply| number(&reply, Id::PORT_STATE))
    });
    assert_eq!(states, [Ok(4), Err(libc::ETIMEDOUT), Ok(4)]);
}

/// A provider that gives the datagram numbered `at` for ever, cut to `len` bytes.
struct Stuck {
    kernel: Loopback,
    at: usize,
    len: usize,
    last: Vec<u8>,
}

impl Transport for Stuck {
    fn send(&mut self, datagram: &[u8]) -> io::Result<()> {
        // Once it is stuck, the provider's queue is no longer read.
        let _ = self.kernel.send(datagram);
        Ok(())
    }

    fn receive(&mut self, datagram: &mut BytesMut) -> io::Result<()> {
        if let Some(left) = self.at.checked_sub(1) {
            self.kernel.receive(datagram)?;
            (self.at, self.last) = (left, datagram.to_vec());
        } else {
            datagram.extend(self.last.iter().take(self.len));
        }
        Ok(())
    }
}

#[test]
fn a_kernel_that_repeats_itself_or_says_nothing_is_given_up_on() {
    let json = json!([{"name": "a", "kernel_objects": {"pd": [{"pdn": 1}]}}]);
    for len in [0, usize::MAX] {
        let stuck_at = |at| {
            let (kernel, last) = (Loopback(open(described(json.clone()))), Vec::new());
            query(
                &mut Stuck {
                    kernel,
                    at,
                    len,
                    last,
                },
                Detail::Owners,
            )
        };
        let errors: Vec<_> = (0..).map_while(|at| stuck_at(at).err()).collect();
        assert!(errors.len() > 15, "{errors:?}");
        assert!(
            errors
                .iter()
                .all(|error| matches!(error, QueryError::Unfinished))
        );
    }
}

#[test]
fn a_count_of_ports_that_no_device_has_is_an_error_and_not_cut() {
    let huge = request(Command::GET, &[(Id::PORT_INDEX, u32::MAX)]);
    let huge = huge.with(Id::DEV_NAME, Value::String("a".into()));
    let error = query_of(&[huge], Detail::Devices).unwrap_err().to_string();
    assert!(
        error.ends_with("1 to 65536 ports, not 4294967295"),
        "{error}"
    );
}
