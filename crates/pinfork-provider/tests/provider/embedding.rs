//! The embedder's side: evidence, changing devices, limits, threads and allocation.

use std::collections::HashSet;
use std::thread;

use pinfork_mm::Identity;
use pinfork_nldev::{AttributeId as Id, Command, Header, Message};
use pinfork_provider::{Answer, Device, Errno, Inventory, Provider, Sender, Socket};
use pinfork_testkit_netlink::calls::SetUp;

use crate::{KERNEL, PID, cluster, drain, dump, encode, number, open, sender, start_dump, system};

fn numbered(indices: impl IntoIterator<Item = u32>) -> Inventory {
    Inventory::new(
        indices
            .into_iter()
            .map(|index| Device::new(index, format!("d{index}"))),
    )
    .unwrap()
}

fn indices(devices: &[Message]) -> Vec<u64> {
    devices
        .iter()
        .map(|device| number(device, Id::DEV_INDEX))
        .collect()
}

#[test]
fn an_open_socket_says_1_only_while_evidence_stands() {
    let provider = Provider::new(&KERNEL, cluster());
    let mut socket = provider.socket(libc::SOCK_RAW).unwrap();
    let mut answer = || system(&mut socket, Id::SYS_COPY_ON_FORK);
    assert_eq!(answer(), 0);

    let evidence = pinfork_testkit_toy::evidence(&KERNEL);
    provider.set_evidence(evidence.clone()).unwrap();
    provider.set_inventory(Inventory::no_devices()).unwrap();
    assert_eq!(answer(), 1);
    assert_eq!(
        system(&mut open(cluster()), Id::SYS_COPY_ON_FORK),
        0,
        "another provider"
    );

    evidence.withdraw();
    assert_eq!(answer(), 0);
    provider.set_evidence(evidence).unwrap();
    assert_eq!(answer(), 0);
    provider
        .set_evidence(pinfork_testkit_toy::evidence(&KERNEL))
        .unwrap();
    assert_eq!(answer(), 1);
}

/// What the provider says that guests will hear, once a guest has heard just that.
fn answer(provider: &Provider) -> Answer {
    let answer = provider.copy_on_fork().unwrap();
    let socket = &mut provider.socket(libc::SOCK_RAW).unwrap();
    let heard = system(socket, Id::SYS_COPY_ON_FORK);
    assert_eq!(heard, u64::from(answer.is_on()));
    assert!(
        answer
            .to_string()
            .starts_with(&format!("COPY_ON_FORK={heard}"))
    );
    answer
}

#[test]
fn a_provider_says_0_on_evidence_about_another_kernel_and_leaves_it_standing() {
    let provider = Provider::new(&KERNEL, Inventory::no_devices());
    assert_eq!(answer(&provider), Answer::NoEvidence);
    let other = pinfork_testkit_toy::evidence(&Identity::unique());
    provider.set_evidence(other.clone()).unwrap();
    assert_eq!(answer(&provider), Answer::OtherSubject);
    assert!(other.stands());

    let ours = pinfork_testkit_toy::evidence(&KERNEL);
    provider.set_evidence(ours.clone()).unwrap();
    assert_eq!(answer(&provider), Answer::On);
    ours.withdraw();
    assert_eq!(answer(&provider), Answer::Withdrawn);
}

/// What a guest of `forked_by` hears on `socket`.
fn heard_by(forked_by: &Identity, socket: &mut Socket) -> u64 {
    let request = encode(&Message::new(Command::SYS_GET), 0);
    let sender = Sender::new(PID, forked_by);
    socket.send(sender, &request, None, 0).unwrap();
    number(&drain(socket).unwrap()[0], Id::SYS_COPY_ON_FORK)
}

#[test]
fn a_guest_of_another_kernel_hears_0_on_a_socket_that_says_1() {
    let provider = Provider::new(&KERNEL, Inventory::no_devices());
    provider
        .set_evidence(pinfork_testkit_toy::evidence(&KERNEL))
        .unwrap();
    let mut socket = provider.socket(libc::SOCK_RAW).unwrap();
    assert_eq!(heard_by(&KERNEL, &mut socket), 1);
    assert_eq!(heard_by(&Identity::unique(), &mut socket), 0);
    assert_eq!(heard_by(&Identity::HOST, &mut socket), 0);
}

#[test]
fn a_refutation_of_the_subject_withdraws_the_1() {
    let kernel = Identity::unique();
    let provider = Provider::new(&kernel, Inventory::no_devices());
    provider
        .set_evidence(pinfork_testkit_toy::evidence(&kernel))
        .unwrap();
    let mut socket = provider.socket(libc::SOCK_RAW).unwrap();
    assert_eq!(heard_by(&kernel, &mut socket), 1);
    kernel.refute();
    assert_eq!(heard_by(&kernel, &mut socket), 0);
    assert_eq!(provider.copy_on_fork(), Ok(Answer::Withdrawn));
}

#[test]
fn a_dump_goes_on_in_the_new_inventory() {
    let provider = Provider::new(&KERNEL, numbered(0..3));
    let mut socket = provider.socket(libc::SOCK_RAW).unwrap();
    start_dump(&mut socket, &Message::new(Command::GET));
    provider.set_inventory(numbered([0, 7])).unwrap();
    assert_eq!(indices(&drain(&mut socket).unwrap()), [0, 7]);
}

#[test]
fn a_dump_of_the_most_devices_queues_one_datagram_at_a_time() {
    let mut socket = open(numbered(0..4096));
    start_dump(&mut socket, &Message::new(Command::GET));
    assert_eq!(socket.queued().count(), 1);
    assert!(
        indices(&drain(&mut socket).unwrap())
            .into_iter()
            .eq(0..4096)
    );
}

#[test]
fn sockets_past_the_limit_are_enfile_until_one_is_closed() {
    let provider = Provider::new(&KERNEL, Inventory::no_devices());
    let open = || provider.socket(libc::SOCK_RAW);
    let mut sockets: Vec<Socket> = std::iter::from_fn(|| open().ok()).take(5000).collect();
    assert_eq!(
        (sockets.len(), open().err()),
        (Provider::DEFAULT_SOCKET_LIMIT, Some(Errno::ENFILE))
    );
    sockets.pop();
    assert!(open().is_ok());
    provider.set_socket_limit(1);
    assert_eq!(open().err(), Some(Errno::ENFILE));
}

#[test]
fn a_guest_that_never_reads_fills_only_its_own_buffer() {
    let provider = Provider::new(&KERNEL, cluster());
    let [mut flooder, mut other] = [(); 2].map(|()| provider.socket(libc::SOCK_RAW).unwrap());
    for option in [libc::SO_RCVBUF, libc::SO_SNDBUF] {
        flooder
            .set_option(libc::SOL_SOCKET, option, &i32::MAX.to_ne_bytes())
            .unwrap();
    }
    assert_eq!(
        flooder.send(sender(), &vec![0; Socket::MAX_REQUEST + 1], None, 0),
        Err(Errno::EMSGSIZE)
    );
    let flood = encode(&Message::new(Command::SYS_GET), 0).repeat(Socket::MAX_REQUEST / 16);
    assert_eq!(
        flooder.send(sender(), &flood, None, 0),
        Ok(Socket::MAX_REQUEST)
    );
    assert_eq!(flooder.queued().count(), 425_984 / 960);
    assert_eq!(flooder.receive(&mut [], 0).err(), Some(Errno::ENOBUFS));
    assert_eq!(system(&mut other, Id::SYS_NETNS_MODE), 1);
}

#[test]
fn threads_get_their_own_ports_and_whole_answers_while_the_devices_change() {
    let provider = Provider::new(&KERNEL, numbered(0..4));
    let guest = || {
        let mut kept = Vec::new();
        for _ in 0..200 {
            let mut socket = provider.socket(libc::SOCK_RAW).unwrap();
            let listed = indices(&dump(&mut socket, &Message::new(Command::GET)).unwrap());
            assert!(
                listed.starts_with(&[0, 1, 2, 3]) && listed.len() <= 5,
                "{listed:?}"
            );
            kept.push(socket);
        }
        kept
    };
    let sockets: Vec<Socket> = thread::scope(|scope| {
        let guests = [(); 8].map(|()| scope.spawn(guest));
        (0..500).for_each(|round| provider.set_inventory(numbered(0..4 + round % 2)).unwrap());
        guests
            .into_iter()
            .flat_map(|guest| guest.join().unwrap())
            .collect()
    });
    assert_eq!(
        sockets
            .iter()
            .filter_map(Socket::port)
            .collect::<HashSet<_>>()
            .len(),
        1600
    );
}

#[test]
fn a_warm_socket_allocates_nothing() {
    let provider = Provider::new(&KERNEL, cluster());
    provider
        .set_evidence(pinfork_testkit_toy::evidence(&KERNEL))
        .unwrap();
    let mut socket = provider.socket(libc::SOCK_RAW).unwrap();
    let query = encode(&Message::new(Command::SYS_GET), Header::NLM_F_ACK);
    let devices = encode(&Message::new(Command::GET), Header::NLM_F_DUMP);
    let mut serve = || {
        for request in [&query, &devices] {
            socket.send(sender(), request, None, 0).unwrap();
            while socket.receive(&mut [0; 4096], 0).is_ok() {}
        }
    };
    assert_ne!(pinfork_testkit_netlink::allocations_in(&mut serve), 0);
    assert_eq!(
        pinfork_testkit_netlink::allocations_in(|| (0..100).for_each(|_| serve())),
        0
    );
}

#[test]
fn a_locked_filter_cannot_be_detached() {
    let mut socket = open(Inventory::no_devices());
    let mut set = |option| socket.set_option(libc::SOL_SOCKET, option, &1i32.to_ne_bytes());
    set(libc::SO_LOCK_FILTER).unwrap();
    let detached = [libc::SO_DETACH_FILTER, libc::SO_DETACH_REUSEPORT_BPF].map(set);
    assert_eq!(detached, [Err(Errno::EPERM); 2]);
}
