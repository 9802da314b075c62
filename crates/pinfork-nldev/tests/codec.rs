//! Round trips: of Linux's own replies, of generated messages, and beside an independent walker.

use std::fs;

use netlink_packet_core::{Emitable, NetlinkMessage, NetlinkPayload};
use netlink_packet_utils::nla::NlasIterator;
use pinfork_nldev::{
    Attribute, AttributeId as Id, Attributes, Command, Header, Message, Messages, Type, Value,
    Writer,
};
use pinfork_testkit::fixture;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

fn encode(header: Header, message: &Message) -> Vec<u8> {
    let mut bytes = Vec::new();
    Writer::message(&mut bytes, header, |writer| message.encode(writer)).unwrap();
    bytes
}

fn decode(bytes: &[u8]) -> Message {
    Message::decode(Messages::new(bytes).next().unwrap()).unwrap()
}

fn is_typed(attributes: &[Attribute]) -> bool {
    let is_typed = |value: &Value| !matches!(value, Value::Bytes(_)) && is_typed(value.nested());
    attributes.iter().map(Attribute::value).all(is_typed)
}

#[test]
fn every_recorded_reply_is_fully_typed_and_encodes_to_the_same_bytes() {
    let cases = fs::read_to_string(fixture("recordings/linux-nldev/cases.jsonl")).unwrap();
    let mut replies = 0;
    for line in cases.lines() {
        let case: serde_json::Value = serde_json::from_str(line).unwrap();
        let drains = case["steps"]
            .as_array()
            .unwrap()
            .iter()
            .filter_map(|s| s["want"].as_array());
        for hex in drains
            .flatten()
            .filter_map(|result| result["data"].as_str())
        {
            let hex = hex.replace('P', "0");
            let byte = |at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
            let datagram: Vec<u8> = (0..hex.len()).step_by(2).map(byte).collect();
            for view in Messages::new(&datagram) {
                if let Some(message) = Message::decode(view) {
                    assert!(is_typed(message.attributes()), "{message:?}");
                    assert_eq!(encode(view.header(), &message), view.bytes());
                    replies += 1;
                }
            }
        }
    }
    assert!(replies > 150, "only {replies} replies");
}

#[test]
fn the_tables_have_all_of_linux_6_12() {
    let command = |operation| Command::from_message_type(5 << 10 | operation).unwrap();
    let unnamed: Vec<u16> = (0..30).filter(|&n| command(n).name().is_none()).collect();
    assert_eq!(unnamed, [0, 8, 29]);
    let unnamed: Vec<u16> = (0..105).filter(|&n| Id::new(n).name().is_none()).collect();
    assert_eq!(unnamed, [0, 104]);
}

#[test]
fn an_attribute_past_16_bits_is_an_error_that_leaves_the_buffer_alone() {
    for (len, fits) in [(65_531, true), (65_532, false)] {
        let mut buffer = vec![1];
        let written = Writer::attributes(&mut buffer, |w| w.bytes(Id::RES_RAW, &vec![0; len]));
        assert_eq!(
            (written.is_ok(), buffer.len()),
            (fits, if fits { 65_537 } else { 1 })
        );

        let message = Message::new(Command::GET).with(Id::RES_RAW, Value::Bytes(vec![0; len]));
        assert_eq!(
            NetlinkMessage::from(message).emit(&mut buffer).is_ok(),
            fits
        );
    }
}

#[test]
fn the_deepest_possible_nest_round_trips_on_a_small_stack() {
    let mut nests = Vec::new();
    for len in (1..=16_383u16).rev().map(|level| 4 * level) {
        nests.extend(
            [len, Id::RES_QP.number()]
                .map(u16::to_ne_bytes)
                .as_flattened(),
        );
    }
    let (header, mut bytes) = (Header::request(Command::GET, 0, 0), Vec::new());
    Writer::message(&mut bytes, header, |writer| writer.raw(&nests)).unwrap();
    let round_trip = move || assert_eq!(encode(header, &decode(&bytes)), bytes);
    let thread = std::thread::Builder::new()
        .stack_size(256 << 10)
        .spawn(round_trip);
    thread.unwrap().join().unwrap();
}

/// An attribute, known or not, with a value of its type.
fn attribute(depth: u32) -> BoxedStrategy<Attribute> {
    let with_value = move |id: Id| {
        let value = match id.policy().value_type() {
            Type::U8 => any::<u8>().prop_map(Value::U8).boxed(),
            Type::U32 => any::<u32>().prop_map(Value::U32).boxed(),
            Type::U64 => any::<u64>().prop_map(Value::U64).boxed(),
            Type::S32 => any::<i32>().prop_map(Value::S32).boxed(),
            Type::S64 => any::<i64>().prop_map(Value::S64).boxed(),
            Type::String => "[a-z0-9_é]{0,9}".prop_map(Value::String).boxed(),
            Type::Nest if depth == 0 => Just(Value::Nest(Vec::new())).boxed(),
            Type::Nest => vec(attribute(depth - 1), 0..4)
                .prop_map(Value::Nest)
                .boxed(),
            _ => vec(any::<u8>(), 0..9).prop_map(Value::Bytes).boxed(),
        };
        value.prop_map(move |value| Attribute::new(id, value))
    };
    (0..120u16)
        .prop_map(Id::new)
        .prop_flat_map(with_value)
        .boxed()
}

fn message() -> impl Strategy<Value = Message> {
    (0..40u16, vec(attribute(3), 0..8)).prop_map(|(operation, attributes)| {
        let empty = Message::new(Command::from_message_type(5 << 10 | operation).unwrap());
        attributes.iter().fold(empty, |message, each| {
            message.with(each.id(), each.value().clone())
        })
    })
}

/// Attributes whose payloads ignore their types, and whose lengths are sometimes wrong.
fn wild_attributes() -> impl Strategy<Value = Vec<u8>> {
    let error = prop_oneof![9 => Just(0), 1 => -6..6i16];
    let one = (0..110u16, 0..4u16, vec(0..3u8, 0..13), error);
    vec(one, 0..8).prop_map(|attributes| {
        let mut bytes = Vec::new();
        for (number, flags, payload, error) in attributes {
            let len = u16::try_from(4 + payload.len())
                .unwrap()
                .saturating_add_signed(error);
            bytes.extend(
                [len, number | flags << 14]
                    .map(u16::to_ne_bytes)
                    .as_flattened(),
            );
            bytes.extend(payload);
            bytes.resize(bytes.len().next_multiple_of(4), 0);
        }
        bytes
    })
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_message_survives_a_round_trip(message in message(), flags: u16, sequence: u32, port: u32) {
        let header = Header::new(message.command().message_type(), flags, sequence, port);
        let bytes = encode(header, &message);
        prop_assert_eq!(Messages::new(&bytes).next().unwrap().header(), header);
        prop_assert_eq!(decode(&bytes), message);
    }

    #[test]
    fn netlink_packet_core_reads_and_writes_the_same_bytes(message in message()) {
        let ours = encode(Header::new(message.command().message_type(), 0, 0, 0), &message);
        let mut theirs = Vec::new();
        NetlinkMessage::from(message.clone()).emit(&mut theirs).unwrap();
        prop_assert_eq!(&theirs, &ours);
        let read = NetlinkMessage::deserialize(&ours).unwrap().payload;
        prop_assert_eq!(read, NetlinkPayload::InnerMessage(message));
    }

    #[test]
    fn a_bytes_mut_gets_what_a_vector_gets(message in message(), flags: u16) {
        let header = Header::request(message.command(), flags, 1);
        let (wanted, mut buffer) = (encode(header, &message), bytes::BytesMut::from("old"));
        let whole = Writer::message(&mut buffer, header, |writer| message.encode(writer));
        let too_long = |writer: &mut Writer<'_>| writer.bytes(Id::DEV_NAME, &[0; 65_532]);
        prop_assert!(Writer::message(&mut buffer, header, too_long).is_err());
        let body = Writer::attributes(&mut buffer, |writer| message.encode(writer));
        prop_assert_eq!((whole, body), (Ok(wanted.len()), Ok(wanted.len() - Header::LEN)));
        prop_assert_eq!(buffer, [b"old", &wanted[..], &wanted[Header::LEN..]].concat());
    }

    #[test]
    fn odd_and_unknown_attributes_survive_a_round_trip(attributes in wild_attributes()) {
        let (header, mut bytes) = (Header::request(Command::GET, 0, 0), Vec::new());
        Writer::message(&mut bytes, header, |writer| writer.raw(&attributes)).unwrap();
        let again = encode(header, &decode(&bytes));
        let before: Vec<_> = Attributes::new(&attributes).collect();
        let after: Vec<_> = Attributes::new(&again[Header::LEN..]).collect();
        prop_assert_eq!(before, after);
    }

    #[test]
    fn our_walker_finds_what_netlink_packet_utils_finds(bytes in wild_attributes()) {
        let ours: Vec<_> = Attributes::new(&bytes).map(|a| (a.id().number(), a.payload().to_vec())).collect();
        let theirs: Vec<_> = NlasIterator::new(&bytes[..])
            .map_while(Result::ok)
            .map(|nla| (nla.kind(), nla.value().to_vec()))
            .collect();
        prop_assert_eq!(ours, theirs);
    }

    #[test]
    fn any_bytes_are_walked_within_their_bounds(mut bytes in vec(any::<u8>(), 4..200), len in 0..220u32) {
        bytes[..4].copy_from_slice(&len.to_ne_bytes());
        let mut messages = Messages::new(&bytes);
        let walked: usize = messages.by_ref().map(|m| m.bytes().len().next_multiple_of(4)).sum();
        prop_assert_eq!(walked.min(bytes.len()) + messages.remainder().len(), bytes.len());
        prop_assert_eq!(walked > 0, (16..=bytes.len()).contains(&(len as usize)));
    }
}
