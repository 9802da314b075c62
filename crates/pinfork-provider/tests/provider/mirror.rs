//! `Inventory::mirror`, against kernels that are privileged, old or broken.

use std::collections::VecDeque;

use pinfork_nldev::{
    Attribute, AttributeId as Id, Command, Header, Message, Messages, Value, Writer,
};
use pinfork_provider::{Detail, Inventory, MirrorError, Transport};

use crate::loopback::as_served;
use crate::{ask, cluster, dump, open, request};

/// A kernel that gives one reply to each command that it knows, and `EINVAL` to the rest.
struct Scripted {
    replies: Vec<Message>,
    queue: VecDeque<Vec<u8>>,
}

impl Transport for Scripted {
    type Error = &'static str;

    fn send(&mut self, datagram: &[u8]) -> Result<(), Self::Error> {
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

    fn receive(&mut self, buffer: &mut [u8]) -> Result<usize, Self::Error> {
        let datagram = self.queue.pop_front().ok_or("nothing is queued")?;
        buffer[..datagram.len()].copy_from_slice(&datagram);
        Ok(datagram.len())
    }
}

fn mirror(replies: &[Message], detail: Detail) -> Result<Inventory, MirrorError<&'static str>> {
    Inventory::mirror(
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
fn a_mirror_of_a_provider_is_its_inventory() {
    assert_eq!(as_served(&cluster()), cluster());
}

#[test]
fn keys_are_never_mirrored_and_owners_only_if_asked_for() {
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
        let mut socket = open(mirror(&replies, detail).unwrap());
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
    let inventory = mirror(&[device(b"card\xff")], Detail::Owners).unwrap();
    let [card] = inventory.devices() else {
        panic!("{inventory:?}")
    };
    assert_eq!(
        (card.name(), card.ports().len(), card.uverbs()),
        ("card?", 2, None)
    );
}

#[test]
fn a_refused_list_is_an_error_and_never_an_empty_inventory() {
    assert_eq!(
        mirror(&[], Detail::Devices),
        Err(MirrorError::Refused(libc::EINVAL))
    );
    assert!(matches!(
        mirror(&[device(b"")], Detail::Devices),
        Err(MirrorError::Invalid(_))
    ));
}
