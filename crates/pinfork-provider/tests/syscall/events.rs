//! How monitor events reach sockets, and whom they wake.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::Wake;

use pinfork_mm::Identity;
use pinfork_provider::{Device, Errno, Inventory, Provider, Socket};
use pinfork_testkit_netlink::calls::{KERNEL_ADDRESS, SetUp};

use crate::{SENDER, decode, done, sys_get};
use pinfork_testkit_netlink::arena::Arena;

const GROUP: [u8; 4] = 4u32.to_ne_bytes();

#[derive(Default)]
struct Wakes(AtomicUsize);

impl Wake for Wakes {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Relaxed);
    }
}

fn set_devices(provider: &Provider, count: u32) {
    let devices = (0..count).map(|index| Device::new(index, format!("d{index}")));
    provider
        .set_inventory(Inventory::new(devices).unwrap())
        .unwrap();
}

fn set(socket: &mut Socket, netlink_option: i32, value: &[u8]) {
    (socket.set_option(libc::SOL_NETLINK, netlink_option, value)).unwrap();
}

fn member(provider: &Provider) -> (Socket, Arc<Wakes>) {
    let (mut socket, wakes) = (
        provider.socket(libc::SOCK_RAW).unwrap(),
        Arc::<Wakes>::default(),
    );
    socket.set_waker(wakes.clone().into()).unwrap();
    set(&mut socket, libc::NETLINK_ADD_MEMBERSHIP, &GROUP);
    (socket, wakes)
}

fn listener(provider: &Provider) -> (Socket, Arc<Wakes>) {
    let (mut socket, wakes) = member(provider);
    socket.connect(&KERNEL_ADDRESS).unwrap();
    (socket, wakes)
}

fn count_to_end(socket: &mut Socket) -> usize {
    std::iter::from_fn(|| socket.receive(&mut [], 0).ok()).count()
}

#[test]
fn only_members_with_a_port_hear_and_are_woken() {
    let provider = Provider::new(&Identity::HOST, Inventory::no_devices());
    let unbound = member(&provider);
    let (hearing, mut left) = (listener(&provider), listener(&provider));
    set(&mut left.0, libc::NETLINK_DROP_MEMBERSHIP, &GROUP);
    let hear = [&hearing, &unbound, &left].map(|each| each.0.hears_events());
    assert_eq!(hear, [true, false, false]);
    set_devices(&provider, 2);
    set_devices(&provider, 2);
    let found = [hearing, unbound, left].map(|(mut socket, wakes)| {
        let readable = socket.poll() & libc::POLLIN != 0;
        (readable, count_to_end(&mut socket), wakes.0.load(Relaxed))
    });
    assert_eq!(found, [(true, 2, 1), (false, 0, 0), (false, 0, 0)]);
}

#[test]
fn an_event_names_its_group_and_keeps_its_place_among_replies() {
    let provider = Provider::new(&Identity::HOST, Inventory::no_devices());
    let (mut socket, memory) = (listener(&provider).0, Arena::new(4096));
    set(&mut socket, libc::NETLINK_PKTINFO, &GROUP);
    socket.send(SENDER, &sys_get(), None, 0).unwrap();
    set_devices(&provider, 1);
    socket.send(SENDER, &sys_get(), None, 0).unwrap();
    // What came while it was a member stays.
    set_devices(&provider, 0);
    set(&mut socket, libc::NETLINK_DROP_MEMBERSHIP, &GROUP);
    let groups = [(); 4].map(|()| {
        let (name, control) = (memory.reserve(12), memory.reserve(24));
        let header = memory.put_words(&[name, 12, 0, 0, control, 24, 0]);
        let received = done(
            &mut socket,
            &mut decode(libc::SYS_recvmsg, &[header]),
            &memory,
        );
        assert_eq!(received, (Ok(0), 0));
        assert_eq!(memory.get(name, 8), KERNEL_ADDRESS[..8]);
        [name + 8, control + 16].map(|at| memory.get(at, 1)[0])
    });
    assert_eq!(groups, [[0, 0], [8, 4], [0, 0], [8, 4]]);
}

#[test]
fn a_listener_that_never_reads_keeps_the_first_events_and_is_told_of_the_rest() {
    for (buffer, devices, kept) in [
        (0, 2, 2),
        (0, 3, 2),
        (i32::MAX, 443, 443),
        (i32::MAX, 4096, 443),
    ] {
        let provider = Provider::new(&Identity::HOST, Inventory::no_devices());
        let mut socket = listener(&provider).0;
        (socket.set_option(libc::SOL_SOCKET, libc::SO_RCVBUF, &buffer.to_ne_bytes())).unwrap();
        set_devices(&provider, devices);
        let (foreseen, lost) = (socket.poll(), devices - kept);
        socket.deliver_events();
        assert_eq!(
            (socket.poll(), foreseen & libc::POLLERR != 0),
            (foreseen, lost > 0)
        );

        let mut info = [0; 36];
        (socket.get_option(libc::SOL_SOCKET, libc::SO_MEMINFO, &mut info)).unwrap();
        assert_eq!(info[32..], lost.to_ne_bytes());
        let first = socket.receive(&mut [], libc::MSG_PEEK).err();
        assert_eq!(first, (lost > 0).then_some(Errno::ENOBUFS));
        assert_eq!(count_to_end(&mut socket), kept as usize);
        set_devices(&provider, devices - 1);
        assert_eq!(count_to_end(&mut socket), 1);
    }
}

#[test]
fn a_waker_may_call_the_provider() {
    struct Asks(Provider, AtomicUsize);
    impl Wake for Asks {
        fn wake(self: Arc<Self>) {
            self.0.copy_on_fork().unwrap();
            self.1.fetch_add(1, Relaxed);
        }
    }
    let provider = Provider::new(&Identity::HOST, Inventory::no_devices());
    let (mut socket, asks) = (
        listener(&provider).0,
        Arc::new(Asks(provider.clone(), 0.into())),
    );
    socket.set_waker(asks.clone().into()).unwrap();
    set_devices(&provider, 1);
    assert_eq!(asks.1.load(Relaxed), 1);
}
