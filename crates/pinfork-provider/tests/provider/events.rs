//! What a guest hears when an embedder replaces the devices, beside what Linux sent.

use pinfork_nldev::{AttributeId as Id, Messages};
use pinfork_provider::{Device, Inventory, Port};
use pinfork_testkit_netlink::events::{heard_when, steps};

#[test]
fn a_change_of_the_inventory_sends_the_bytes_that_linux_sent() {
    let mut steps = steps("7.2");
    // Devices came and went within this step, which no two inventories show.
    assert_eq!(steps.remove(10).datagrams.len(), 6);
    for [before, step] in steps.array_windows() {
        let heard = heard_when(before.inventory.clone(), step.inventory.clone());
        assert_eq!(heard, step.datagrams);
    }
}

/// Soft-RoCE never changes its interface, so this is read from `ib_device_set_netdev`.
#[test]
fn an_interface_is_attached_replaced_and_detached_and_an_unlisted_device_is_never_heard_of() {
    let with = |port| Inventory::new([Device::new(0, "a").with_ports([port])]).unwrap();
    let on = |index| with(Port::new(1).with_netdev(index, "eth"));
    let outline = |old, new| -> Vec<_> {
        let outline = |datagram: &Vec<u8>| {
            let attributes = Messages::new(datagram).next().unwrap().attributes();
            let number = |id| attributes.get(id)?.as_u32();
            let kind = attributes.get(Id::EVENT_TYPE).unwrap().as_u8().unwrap();
            (kind, number(Id::PORT_INDEX), number(Id::NDEV_INDEX))
        };
        heard_when(old, new).iter().map(outline).collect()
    };
    assert_eq!(outline(with(Port::new(1)), on(2)), [(2, Some(1), Some(2))]);
    assert_eq!(outline(on(2), on(3)), [(2, Some(1), Some(3))]);
    assert_eq!(outline(on(3), with(Port::new(1))), [(3, Some(1), None)]);
    assert_eq!(outline(Inventory::unlisted(), on(2).into_unlisted()), []);
}
