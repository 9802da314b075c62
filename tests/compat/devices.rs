//! An embedder that serves the host's devices, or described ones, through `pinfork-devices`.

use std::error::Error;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use pinfork_devices::{Devices, Netlink};
use pinfork_nldev::{Command, Header, Messages, Writer};
use pinfork_provider::{
    Detail, Device, Event, Inventory, MirrorError, PhysState, Port, Provider, Transport,
};

fn described() -> Result<Inventory, Box<dyn Error>> {
    let json = br#"{"devices": [
        {"name": "rxe0"},
        {"name": "efa_0", "ports": [{"netdev_name": "eth0", "netdev_index": 7}]},
        {"name": "hfi1_0", "sub_type": "smi", "cap_flags": ["XRC"],
         "ports": [{"phys_state": "OPA_OFFLINE"}, {"phys_state": "OPA_TEST"}, {"query_error": 5}]}
    ]}"#;
    Ok(Inventory::from_json(json)?)
}

#[test]
fn described_devices_are_filtered_and_served() -> Result<(), Box<dyn Error>> {
    let mut devices = Devices::fixed(described()?);
    devices.only(["efa_0", "rxe0"]);
    devices.narrow(|device| device.uverbs().and_then(|node| node.driver_id()) == Some(17));
    let provider = Provider::new(devices.read()?);
    devices.update(&provider);
    assert!(devices.events().is_none());

    let inventory = devices.inventory();
    let [efa] = inventory.devices() else {
        panic!("{devices:?}")
    };
    assert_eq!(efa.uverbs().map(|node| node.abi()), Some(1));
    assert_eq!(efa.ports()[0].netdev_index(), Some(7));

    let states = described()?.devices()[2].ports().to_vec();
    assert_eq!(
        states.iter().map(Port::phys_state).collect::<Vec<_>>(),
        [PhysState::OPA_OFFLINE, PhysState::OPA_TEST, PhysState::NOP]
    );
    Ok(())
}

#[test]
fn the_hosts_devices_are_served_and_hidden() -> Result<(), Box<dyn Error>> {
    fn is_shared<T: Send + Sync + 'static>(_: &T) {}
    fn explain(error: pinfork_devices::Error) -> String {
        use pinfork_devices::Error::{Descriptor, Invalid, Namespace, Netlink, Sysfs};
        is_shared(&error);
        match error {
            Namespace(cause) | Descriptor(cause) => cause.to_string(),
            Sysfs(folder, cause) => format!("{}: {cause}", folder.display()),
            Netlink(cause) => cause.to_string(),
            Invalid(cause) => cause.to_string(),
            other => other.to_string(),
        }
    }

    let mut request = Vec::new();
    let list = Header::request(Command::GET, Header::NLM_F_DUMP, 1);
    Writer::message(&mut request, list, |_| {})?;
    let namespace = File::open("/proc/self/ns/net")?;
    for mut devices in [Devices::host()?, Devices::host_in(namespace.into())?] {
        is_shared(&devices);
        devices.show_owners();
        devices.only([String::from("no such device")]);
        let provider = Provider::new(devices.read().map_err(explain)?);
        devices.refresh(&provider, &request);
        let events: Option<BorrowedFd<'_>> = devices.events();
        assert!(events.is_some() && devices.inventory().devices().is_empty());
    }
    Ok(())
}

#[test]
fn the_kernel_is_asked_directly() -> io::Result<()> {
    let namespace = File::open("/proc/self/ns/net")?;
    // Neither need open: the kernel may have no RDMA, and entering takes a capability.
    for mut socket in [Netlink::open(), Netlink::open_in(namespace.as_fd())]
        .into_iter()
        .flatten()
    {
        let answer: Option<bool> = socket.copy_on_fork()?;
        assert_eq!(socket.copy_on_fork()?, answer);
        let none = Inventory::mirror_some(&mut socket, Detail::Devices, |_| false, |_| true);
        assert!(none.map_or(true, |none| none.devices().is_empty()));
    }
    Ok(())
}

#[test]
fn a_silent_transport_is_an_error() {
    struct Silent;
    impl Transport for Silent {
        type Error = ();
        fn send(&mut self, _: &[u8]) -> Result<(), ()> {
            Ok(())
        }
        fn receive(&mut self, _: &mut [u8]) -> Result<usize, ()> {
            Ok(0)
        }
    }
    let any = |_: &Device| true;
    let mirrored = Inventory::mirror_some(&mut Silent, Detail::Devices, any, any);
    assert_eq!(mirrored, Err(MirrorError::Unfinished));
}

#[test]
fn events_are_made_and_passed_on() -> Result<(), Box<dyn Error>> {
    let (old, new) = (Inventory::unlisted(), described()?.with_monitor_mode(true));
    assert!(!old.is_listed() && new.is_listed() && !new.clone().into_unlisted().is_listed());
    let events: Vec<Event> = Event::between(&old, &new);

    let provider = Provider::new(old);
    let mut socket = provider.socket(3)?;
    socket.bind(1, &[16, 0, 0, 0, 0, 0, 0, 0, 8, 0, 0, 0])?;
    provider.set_inventory_with_events(new, &events)?;
    let mut buffer = [0; 4096];
    let len = socket.receive(&mut buffer, 0)?.copied();
    let first = Messages::new(&buffer[..len]).next().ok_or("no event")?;
    assert_eq!(Event::from_message(&first).as_ref(), events.first());
    Ok(())
}
