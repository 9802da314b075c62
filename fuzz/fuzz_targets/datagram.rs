//! One datagram of any bytes. Its replies must decode, stay in bounds and never say 1, and its
//! messages must survive the codec.

#![no_main]

use std::sync::LazyLock;

use pinfork_nldev::{Message, Messages, Writer};
use pinfork_provider::Inventory;
use pinfork_testkit_netlink::guest::{Action, Guest};

const SOL_NETLINK: i32 = 270;
const NETLINK_CAP_ACK: i32 = 10;
const NETLINK_EXT_ACK: i32 = 11;

static INVENTORY: LazyLock<Inventory> = LazyLock::new(|| {
    let json = include_bytes!("../../tests/kit/netlink/cluster.json");
    Inventory::from_json(json).unwrap()
});

libfuzzer_sys::fuzz_target!(|datagram: &[u8]| {
    // Socket 0 is plain, 1 has extended acknowledgements, and 2 has them capped.
    let mut guest = Guest::new(INVENTORY.clone(), |_| unreachable!());
    for (socket, option) in [
        (1, NETLINK_EXT_ACK),
        (2, NETLINK_EXT_ACK),
        (2, NETLINK_CAP_ACK),
    ] {
        guest.call(
            socket,
            &Action::SetOption(SOL_NETLINK, option, 1i32.to_ne_bytes().into()),
        );
    }
    let send = Action::Send(datagram.into(), None, 0);
    (0..3).for_each(|socket| guest.call(socket, &send));
    guest.finish();

    for view in Messages::new(datagram) {
        if let Some(message) = Message::decode(view) {
            let mut bytes = Vec::new();
            Writer::message(&mut bytes, view.header(), |writer| message.encode(writer)).unwrap();
            assert_eq!(
                Messages::new(&bytes).next().and_then(Message::decode),
                Some(message)
            );
        }
    }
});
