//! The embedded socket beside its baselines: `cargo bench -p pinfork-sandbox`.

mod front_door;

use std::hint::black_box;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsRawFd;
use std::process::{self, Stdio};
use std::sync::{Barrier, LazyLock};
use std::time::Instant;
use std::{env, io, thread};

use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType};
use pinfork_mm::Identity;
use pinfork_nldev::{Command, Header, Writer};
use pinfork_provider::syscall::{Arch, Call, Outcome};
use pinfork_provider::{Device, Inventory, Provider, Sender, Socket};
use pinfork_testkit_netlink::CountingAllocator;
use pinfork_testkit_netlink::arena::Arena;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

/// Each figure is the best of this many rounds, which alternate with the baseline's.
const ROUNDS: usize = 31;
const QUERIES_IN_PARALLEL: u32 = 1_000_000;

static KERNEL: LazyLock<Identity> = LazyLock::new(Identity::unique);

fn message(header: Header, body: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    Writer::message(&mut bytes, header, |writer| writer.raw(body)).unwrap();
    bytes
}

fn provider(devices: u32) -> Provider {
    let devices = (0..devices).map(|index| Device::new(index, format!("mlx5_{index}")));
    let provider = Provider::new(&KERNEL, Inventory::new(devices).unwrap());
    provider
        .set_evidence(pinfork_testkit_toy::evidence(&KERNEL))
        .unwrap();
    provider
}

/// Nanoseconds for each of `count` calls.
fn time(count: u32, mut work: impl FnMut()) -> f64 {
    let start = Instant::now();
    (0..count).for_each(|_| work());
    start.elapsed().as_secs_f64() * 1e9 / f64::from(count)
}

fn best(mut ours: impl FnMut() -> f64, mut baseline: impl FnMut() -> f64) -> (f64, f64) {
    (0..ROUNDS).fold((f64::MAX, f64::MAX), |best, _| {
        (best.0.min(ours()), best.1.min(baseline()))
    })
}

fn sys_get(mut socket: Socket) -> impl FnMut() {
    let sender = Sender::new(1, &KERNEL);
    let request = message(Header::request(Command::SYS_GET, 0, 1), &[]);
    let mut buffer = [0; 4096];
    move || {
        socket.send(sender, black_box(&request), None, 0).unwrap();
        assert_eq!(
            socket.receive(black_box(&mut buffer), 0).unwrap().copied(),
            48
        );
    }
}

/// As libibverbs asks: `sendmsg` and `recvmsg` with an address. Each is a call's number, the place of
/// its `msghdr` in the memory, and its result.
fn query_as_system_calls() -> (Arena, [(i64, u64, u64); 2]) {
    let memory = Arena::new(8192);
    let request = memory.put(&message(Header::request(Command::SYS_GET, 0, 1), &[]));
    let name = memory.put_words(&[16, 0]);
    let header = |buffer| memory.put_words(&[name, 12, memory.put_words(buffer), 1, 0, 0, 0]);
    let calls = [
        (libc::SYS_sendmsg, header(&[request, 16]), 16),
        (libc::SYS_recvmsg, header(&[memory.reserve(4096), 4096]), 48),
    ];
    (memory, calls)
}

fn sys_get_by_system_calls(mut socket: Socket) -> impl FnMut() {
    let sender = Sender::new(1, &KERNEL);
    let (memory, calls) = query_as_system_calls();
    move || {
        for (number, header, len) in black_box(calls) {
            let call = Call::decode(
                Arch::NATIVE,
                number.cast_unsigned(),
                [3, header, 0, 0, 0, 0],
            );
            let outcome = socket.call(&mut call.unwrap(), sender, black_box(&memory));
            assert!(matches!(outcome, Outcome::Done { result, .. } if result == Ok(len)));
        }
    }
}

/// Asks this kernel about the loopback interface.
fn get_link() -> impl FnMut() {
    let (family, protocol) = (AddressFamily::Netlink, SockProtocol::NetlinkRoute);
    let route = socket::socket(family, SockType::Raw, SockFlag::SOCK_CLOEXEC, protocol).unwrap();
    let ifinfomsg = [0, 1, 0, 0].map(i32::to_ne_bytes);
    let header = Header::new(libc::RTM_GETLINK, Header::NLM_F_REQUEST, 1, 0);
    let request = message(header, ifinfomsg.as_flattened());
    let mut buffer = [0; 4096];
    move || {
        socket::send(route.as_raw_fd(), &request, MsgFlags::empty()).unwrap();
        socket::recv(route.as_raw_fd(), &mut buffer, MsgFlags::empty()).unwrap();
        assert_eq!(buffer[4..6], libc::RTM_NEWLINK.to_ne_bytes());
    }
}

fn dump(devices: u32) -> impl FnMut() {
    let sender = Sender::new(1, &KERNEL);
    let mut socket = provider(devices).socket(libc::SOCK_RAW).unwrap();
    let request = message(Header::request(Command::GET, Header::NLM_F_DUMP, 1), &[]);
    let mut buffer = vec![0; 32_768];
    move || {
        socket.send(sender, &request, None, 0).unwrap();
        let datagrams = (0..).take_while(|_| socket.receive(black_box(&mut buffer), 0).is_ok());
        assert_eq!(datagrams.last(), Some(devices));
    }
}

/// The slower of two threads that share a provider.
fn two_threads(provider: &Provider) -> f64 {
    let barrier = Barrier::new(2);
    let work = || {
        let query = sys_get(provider.socket(libc::SOCK_RAW).unwrap());
        barrier.wait();
        time(QUERIES_IN_PARALLEL, query)
    };
    thread::scope(|scope| {
        let [a, b] = [(); 2]
            .map(|()| scope.spawn(work))
            .map(|thread| thread.join().unwrap());
        a.max(b)
    })
}

/// The slower of two processes, which start when their input is closed.
fn two_processes() -> f64 {
    let mut workers = [(); 2].map(|()| {
        let mut command = process::Command::new(env::current_exe().unwrap());
        command
            .arg("worker")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        lines.next();
        (child, lines)
    });
    workers
        .iter_mut()
        .for_each(|(child, _)| drop(child.stdin.take()));
    let [a, b] = workers.map(|(mut child, mut lines)| {
        child.wait().unwrap();
        lines.next().unwrap().unwrap().parse::<f64>().unwrap()
    });
    a.max(b)
}

fn worker() {
    let query = sys_get(provider(0).socket(libc::SOCK_RAW).unwrap());
    println!("ready");
    io::stdout().flush().unwrap();
    io::stdin().lines().next();
    println!("{}", time(QUERIES_IN_PARALLEL, query));
}

fn row(work: &str, (ours, baseline): (f64, f64), ratio: f64, target: &str, holds: bool) {
    let verdict = if holds { "holds" } else { "MISSED" };
    println!("{work:<52}{ours:>11.1}{baseline:>13.1}{ratio:>8.2}  {target:<22}{verdict}");
}

/// Prints its row, and returns how often 1,000 more queries allocate.
fn beside_kernel(name: &str, target: u8, mut ours: impl FnMut()) -> usize {
    let mut kernel = get_link();
    let times = best(|| time(100_000, &mut ours), || time(3_000, &mut kernel));
    let (work, ratio) = (format!("{name}, beside RTM_GETLINK"), times.1 / times.0);
    let holds = ratio >= target.into();
    row(&work, times, ratio, &format!("{target}x faster"), holds);
    pinfork_testkit_netlink::allocations_in(|| (0..1000).for_each(|_| ours()))
}

fn main() {
    if env::args().any(|argument| argument == "worker") {
        return worker();
    }
    println!(
        "{:<52}{:>11}{:>13}{:>8}  target",
        "work, beside its baseline", "ours, ns", "baseline, ns", "ratio"
    );
    let shared = provider(0);

    let open = || shared.socket(libc::SOCK_RAW).unwrap();
    let allocations = beside_kernel("SYS_GET", 30, sys_get(open()))
        + beside_kernel(
            "SYS_GET by system calls",
            30,
            sys_get_by_system_calls(open()),
        )
        + beside_kernel("SYS_GET through a Guest", 20, front_door::sys_get());

    let times = best(|| two_threads(&shared), two_processes);
    let ratio = times.1 / times.0;
    row(
        "SYS_GET in 2 threads, beside 2 processes",
        times,
        ratio,
        "0.9x the throughput",
        ratio >= 0.9,
    );

    let (mut large, mut small) = (dump(4000), dump(400));
    let times = best(|| time(20, &mut large), || time(200, &mut small));
    let ratio = times.0 / times.1;
    row(
        "Dump of 4,000 devices, beside 400",
        times,
        ratio,
        "at most 11x the time",
        ratio <= 11.0,
    );

    println!("Allocations in 1,000 warm SYS_GETs of each kind: {allocations} (target 0)");
}
