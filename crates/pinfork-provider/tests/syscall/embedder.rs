//! Decoding, waiting, waking and allocation, which no guest can see directly.

use std::fs;
use std::process::Command;
use std::time::Duration;

use pinfork_mm::Identity;
use pinfork_provider::syscall::{Arch, Call, Outcome};
use pinfork_provider::{Device, Errno, GuestMemory, Inventory, Provider, Socket};
use pinfork_testkit::{Need, require, run, scratch};
use pinfork_testkit_netlink::calls::SetUp;

use crate::{SENDER, decode, done, sys_get};
use pinfork_testkit_netlink::arena::Arena;

const READABLE: i16 = libc::POLLIN | libc::POLLRDNORM;

fn open() -> (Socket, Arena) {
    let socket = Provider::new(&Identity::HOST, Inventory::no_devices()).socket(libc::SOCK_RAW);
    (socket.unwrap(), Arena::new(32 << 10))
}

fn ask(socket: &mut Socket, memory: &Arena) -> (Result<u64, Errno>, i16) {
    let write = &mut decode(libc::SYS_write, &[memory.put(&sys_get()), 16]);
    done(socket, write, memory)
}

#[track_caller]
fn waits(socket: &mut Socket, call: &mut Call, memory: &Arena) -> Option<Duration> {
    match socket.call(call, SENDER, memory) {
        Outcome::Wait { timeout, .. } => timeout,
        outcome => panic!("{outcome:?}"),
    }
}

/// So many `mmsghdr`s, all with the same buffer.
fn headers(memory: &Arena, count: usize) -> u64 {
    let vector = memory.put_words(&[memory.reserve(64), 64]);
    memory.put_words(&[0, 0, vector, 1, 0, 0, 0, 0].repeat(count))
}

fn set_timeout(socket: &mut Socket, seconds: u64) {
    let timeval = [seconds, 0].map(u64::to_ne_bytes);
    let set = socket.set_option(libc::SOL_SOCKET, libc::SO_RCVTIMEO, timeval.as_flattened());
    set.unwrap();
}

#[test]
#[cfg(target_arch = "x86_64")]
fn aarch64_numbers_are_those_of_linuxs_headers() {
    require!(Need::Program("cc"));
    let folder = scratch();
    let preprocess = |option: &str, text: String| {
        let source = folder.path().join("numbers.c");
        fs::write(&source, text).unwrap();
        run(Command::new("cc").args(["-E", option]).arg(source)).success()
    };
    let macros = preprocess("-dM", "#include <asm/unistd.h>".into());
    let name = |number| {
        let line = |line| str::strip_prefix(line, "#define __NR_")?.split_once(' ');
        let mut calls = macros.lines().filter_map(line);
        calls.find(|call| call.1.parse() == Ok(number)).unwrap().0
    };
    let names = Arch::X86_64.numbers().iter().map(|&number| name(number));
    let names: String = names.map(|name| format!("__NR_{name}\n")).collect();
    let generic = preprocess("-P", format!("#include <asm-generic/unistd.h>\n{names}"));
    let generic: Vec<u64> = generic.split_whitespace().flat_map(str::parse).collect();
    assert_eq!(Arch::Aarch64.numbers(), generic);
}

#[test]
fn an_aarch64_guest_has_its_own_flags_and_tagged_pointers() {
    struct Untagged(Arena);
    impl GuestMemory for Untagged {
        fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), Errno> {
            self.0.read(address << 8 >> 8, bytes)
        }

        fn write(&self, address: u64, bytes: &[u8]) -> Result<(), Errno> {
            self.0.write(address << 8 >> 8, bytes)
        }
    }
    let (mut socket, memory) = open();
    let (tagged, memory) = (0xb4 << 56 | memory.put(&sys_get()), Untagged(memory));
    let mut call = |arch, number, a, b| {
        let call = &mut Call::decode(arch, number, [3, a, b, 0, 0, 0]).unwrap();
        done(&mut socket, call, &memory).0
    };
    assert_eq!(call(Arch::Aarch64, 64, tagged, 16), Ok(16));
    assert_eq!(call(Arch::X86_64, 1, tagged, 16), Err(Errno::EFAULT));
    // F_SETFL with O_DIRECT, and with what is O_DIRECT on x86-64.
    assert_eq!(call(Arch::Aarch64, 25, 4, 0o200000), Err(Errno::EINVAL));
    assert_eq!(call(Arch::Aarch64, 25, 4, 0o40000), Ok(0));
}

#[test]
fn other_sockets_and_the_descriptor_table_are_the_embedders() {
    let siocgifindex = 0x8933;
    for (number, arguments) in [
        (libc::SYS_socket, [2, 3, 20]),
        (libc::SYS_socket, [16, 3, 0]),
        (libc::SYS_close, [3, 0, 0]),
        (libc::SYS_fcntl, [3, libc::F_DUPFD.try_into().unwrap(), 0]),
        (libc::SYS_ioctl, [3, libc::FIOCLEX, 0]),
        (libc::SYS_ioctl, [3, siocgifindex, 0]),
    ] {
        let [a, b, c] = arguments;
        let call = Call::decode(Arch::NATIVE, number.cast_unsigned(), [a, b, c, 0, 0, 0]);
        assert_eq!(call, None);
    }
}

#[test]
fn a_call_given_to_the_wrong_function_is_einval() {
    let (mut socket, memory) = open();
    let number = libc::SYS_socket.cast_unsigned();
    let new = &mut Call::decode(Arch::NATIVE, number, [16, 3, 20, 0, 0, 0]).unwrap();
    assert_eq!(done(&mut socket, new, &memory).0, Err(Errno::EINVAL));
    let opened =
        Provider::new(&Identity::HOST, Inventory::no_devices()).open(&decode(libc::SYS_read, &[3]));
    assert_eq!(opened.err(), Some(Errno::EINVAL));
}

#[test]
fn each_reply_wakes_readers_and_a_lost_one_wakes_for_the_error() {
    let (mut socket, memory) = open();
    let read = &mut decode(libc::SYS_read, &[memory.reserve(64), 64]);
    assert_eq!(waits(&mut socket, read, &memory), None);
    assert_eq!(ask(&mut socket, &memory), (Ok(16), READABLE));
    assert_eq!(ask(&mut socket, &memory), (Ok(16), READABLE));
    assert_eq!(done(&mut socket, read, &memory), (Ok(48), 0));

    (socket.set_option(libc::SOL_SOCKET, libc::SO_RCVBUF, &[0; 4])).unwrap();
    let wakes = [(); 3].map(|()| ask(&mut socket, &memory).1);
    assert_eq!(wakes, [READABLE, libc::POLLERR, 0]);
}

#[test]
fn a_timeout_is_spent_over_several_sleeps() {
    let (mut socket, memory) = open();
    set_timeout(&mut socket, 5);
    let read = &mut decode(libc::SYS_read, &[memory.reserve(64), 64]);
    for left in [5, 3, 1].map(Duration::from_secs) {
        assert_eq!(waits(&mut socket, read, &memory), Some(left));
        assert_eq!(read.interrupted(), Err(Errno::EINTR));
        read.waited(Duration::from_secs(2));
    }
    assert_eq!(done(&mut socket, read, &memory).0, Err(Errno::EAGAIN));
}

#[test]
fn recvmmsg_keeps_what_it_has_across_sleeps_until_its_own_time_is_up() {
    let (mut socket, memory) = open();
    set_timeout(&mut socket, 5);
    let timeout = memory.put_words(&[7, 0]);
    let call = &mut decode(libc::SYS_recvmmsg, &[headers(&memory, 4), 4, 0, timeout]);
    for received in [Err(Errno::EINTR), Ok(1)] {
        let anew = waits(&mut socket, call, &memory);
        assert_eq!(
            (anew, call.interrupted()),
            (Some(Duration::from_secs(5)), received)
        );
        call.waited(Duration::from_secs(4));
        ask(&mut socket, &memory).0.unwrap();
    }
    assert_eq!(done(&mut socket, call, &memory).0, Ok(2));
    assert_eq!(memory.get(timeout, 16), [0; 16]);
}

#[test]
fn one_call_moves_at_most_1024_datagrams() {
    let (mut socket, memory) = (open().0, Arena::new(80 << 10));
    ask(&mut socket, &memory).0.unwrap();
    let peek = libc::MSG_PEEK.try_into().unwrap();
    let headers = headers(&memory, 1025);
    for number in [libc::SYS_recvmmsg, libc::SYS_sendmmsg] {
        let call = &mut decode(number, &[headers, 1025, peek]);
        assert_eq!(done(&mut socket, call, &memory).0, Ok(1024));
    }
}

#[test]
fn a_request_is_answered_from_what_the_hook_has_just_set() {
    let provider = Provider::new(&Identity::HOST, Inventory::no_devices());
    let (mut socket, memory) = (provider.socket(libc::SOCK_RAW).unwrap(), open().1);
    let request = memory.put(&sys_get());
    let call = &mut decode(
        libc::SYS_writev,
        &[memory.put_words(&[request, 5, request + 5, 11]), 2],
    );
    let _ = socket.call_with(call, SENDER, &memory, |seen| {
        assert_eq!(seen, sys_get());
        let inventory = Inventory::new([Device::new(0, "d")]).unwrap();
        (provider.set_inventory(inventory.with_shared_netns(false))).unwrap();
    });
    let reply = socket.queued().next().unwrap();
    assert_eq!(reply[16..21], [5, 0, 66, 0, 0], "SYS_NETNS_MODE");
}

#[test]
fn a_warm_sys_get_allocates_nothing_in_any_form() {
    let (mut socket, memory) = open();
    let (request, reply) = (memory.put(&sys_get()), memory.reserve(4096));
    let name = memory.put_words(&[16, 0]);
    let header = |vector: &[u64], control: [u64; 2]| {
        let (count, vector) = (vector.len() as u64 / 2, memory.put_words(vector));
        memory.put_words(&[name, 12, vector, count, control[0], control[1], 0, 0])
    };
    let to_send = header(&[request, 8, request + 8, 8], [0, 0]);
    let to_receive = header(&[reply, 4096], [memory.reserve(64), 64]);
    let mut serve = || {
        for (number, arguments, result) in [
            (libc::SYS_write, &[request, 16][..], 16),
            (libc::SYS_read, &[reply, 4096], 48),
            (libc::SYS_sendto, &[request, 16, 0, name, 12], 16),
            (libc::SYS_recvfrom, &[reply, 4096], 48),
            (libc::SYS_sendmsg, &[to_send], 16),
            (libc::SYS_recvmsg, &[to_receive], 48),
            (libc::SYS_sendmmsg, &[to_send, 1], 1),
            (libc::SYS_recvmmsg, &[to_receive, 1], 1),
        ] {
            let call = &mut decode(number, arguments);
            assert_eq!(done(&mut socket, call, &memory).0, Ok(result));
        }
    };
    assert_ne!(pinfork_testkit_netlink::allocations_in(&mut serve), 0);
    assert_eq!(pinfork_testkit_netlink::allocations_in(serve), 0);
}

#[test]
fn errnos_convert_both_ways_and_none_means_success() {
    let error = std::io::Error::from(Errno::ENOBUFS);
    assert_eq!(error.raw_os_error(), Some(libc::ENOBUFS));
    assert_eq!(Errno::from(error), Errno::ENOBUFS);
    assert_eq!(Errno::from(std::io::Error::other("ours")), Errno::EIO);
    let raw = [14, -14, 133, 0, 4096, i32::MIN].map(|number| Errno::from_raw(number).raw());
    assert_eq!(raw, [14, 14, 133, 5, 5, 5]);
    for number in 1..200 {
        let name = format!("{:?}", Errno::from_raw(number));
        let theirs = format!("{:?}", nix::errno::Errno::from_raw(number));
        assert!(
            name == theirs || name == format!("Errno({number})"),
            "{name}"
        );
    }
}

#[test]
#[cfg(feature = "vm-memory")]
fn vm_memory_serves_as_guest_memory() {
    use vm_memory::{GuestAddress, GuestMemoryMmap};

    let regions = [0x1000, 0x2000].map(|start| (GuestAddress(start), 0x1000));
    let memory = GuestMemoryMmap::<()>::from_ranges(&regions).unwrap();
    let (memory, mut socket) = (pinfork_provider::VmMemory::new(&memory), open().0);
    memory.write(0x1ff8, &sys_get()).unwrap();
    let mut call =
        |number, address, len| done(&mut socket, &mut decode(number, &[address, len]), &memory).0;
    assert_eq!(call(libc::SYS_write, 0x2ff8, 16), Err(Errno::EFAULT));
    assert_eq!(call(libc::SYS_write, 0x1ff8, 16), Ok(16));
    assert_eq!(call(libc::SYS_read, 0x1ff0, 64), Ok(48));
    let mut len = [0; 4];
    memory.read(0x1ff0, &mut len).unwrap();
    assert_eq!(u32::from_ne_bytes(len), 48);
}
