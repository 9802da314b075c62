//! Any bytes as an inventory file. An error must be short and printable. An inventory must
//! survive being written and read again, be served whole, and never say 1.

#![no_main]

use pinfork_mm::Identity;
use pinfork_nldev::{AttributeId, Command, Header, Messages, Writer};
use pinfork_provider::Sender;
use pinfork_provider::{Device, Inventory, Provider};

fn copy_on_fork(inventory: Inventory) -> Option<u8> {
    let mut request = Vec::new();
    Writer::message(
        &mut request,
        Header::request(Command::SYS_GET, 0, 1),
        |_| {},
    )
    .unwrap();
    let mut socket = Provider::new(&Identity::HOST, inventory).socket(3).unwrap();
    socket
        .send(Sender::new(1, &Identity::HOST), &request, None, 0)
        .unwrap();
    let reply = Messages::new(socket.queued().next()?).next()?;
    reply
        .attributes()
        .get(AttributeId::SYS_COPY_ON_FORK)?
        .as_u8()
}

fn outline(device: &Device) -> impl PartialEq + std::fmt::Debug {
    let ports = device
        .ports()
        .iter()
        .map(|port| (port.number(), port.state(), port.lid()));
    let ports: Vec<_> = ports.collect();
    (
        device.index(),
        device.name(),
        device.node_guid(),
        device.uverbs(),
        ports,
    )
}

libfuzzer_sys::fuzz_target!(|json: &[u8]| {
    match Inventory::from_json(json) {
        Err(error) => {
            let text = error.to_string();
            assert!(!text.contains(char::is_control), "{text:?}");
            assert!((1..2000).contains(&text.chars().count()), "{text:?}");
        }
        Ok(inventory) => {
            assert_eq!(
                Inventory::from_json(inventory.to_json().as_bytes()).as_ref(),
                Ok(&inventory)
            );
            let served = pinfork_testkit_netlink::loopback::as_served(&inventory);
            assert!(
                served
                    .devices()
                    .iter()
                    .map(outline)
                    .eq(inventory.devices().iter().map(outline))
            );
            assert_eq!(copy_on_fork(inventory), Some(0));
        }
    }
});
