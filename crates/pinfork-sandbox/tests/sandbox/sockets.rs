//! Calls, waits and limits.

use std::thread;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use pinfork_nldev::Command;
use pinfork_sandbox::{
    Access, Call, Devices, Errno, File, Guest, GuestMemory, Host, Interpreter, Inventory, Managed,
    Options, Outcome, Sandbox, Task, manager,
};

use crate::process::{PAGE, Process, call, managed, no_devices, sound_sandbox};

fn would_wake_a_sleeper(file: &File) -> bool {
    let mut asked = [PollFd::new(file.readiness().unwrap(), PollFlags::POLLIN)];
    poll(&mut asked, PollTimeout::ZERO).unwrap() == 1
}

#[test]
fn threads_can_share_sandboxes_guests_and_files() {
    fn is_shared<T: Send + Sync + Clone + 'static>() {}
    is_shared::<(Sandbox<Managed<Interpreter>>, Guest<Host>, File, Call)>();
}

#[test]
fn other_calls_sockets_and_descriptors_are_left_to_the_kernel() {
    let mut process = Process::spawn(&sound_sandbox());
    let socket = process.socket();
    for mut call in [
        call(libc::SYS_getpid, &[]),
        call(libc::SYS_socket, &[libc::AF_INET as u64, 1, 0]),
        call(libc::SYS_read, &[socket + 1, process.page, 1]),
        call(libc::SYS_close, &[socket]),
    ] {
        assert!(matches!(process.run(&mut call), Outcome::NotOurs));
    }
    let file = process.file(socket);
    assert_eq!(file.mode(), libc::S_IFSOCK | 0o777);
    assert!(file.node().is_none());
}

#[test]
fn a_sleeper_would_wake_exactly_while_the_socket_has_input() {
    let mut process = Process::spawn(&sound_sandbox());
    let [asked_early, asked_late] = [process.socket(), process.socket()];
    assert!(!would_wake_a_sleeper(&process.file(asked_early)));
    for socket in [asked_early, asked_late] {
        let file = process.file(socket);
        process.send(socket, Command::SYS_GET);
        process.send(socket, Command::SYS_GET);
        for _ in 0..2 {
            assert!(would_wake_a_sleeper(&file) && file.poll() & libc::POLLIN != 0);
            let read = process.syscall(libc::SYS_read, &[socket, process.page, PAGE]);
            assert_eq!(read, Ok(48));
        }
        assert!(!would_wake_a_sleeper(&file) && file.poll() & libc::POLLIN == 0);
    }
}

#[test]
fn a_blocked_read_ends_when_another_process_sends_on_the_socket() {
    let mut parent = Process::spawn(&sound_sandbox());
    let socket = parent.socket();
    let mut child = parent.fork();
    let mut read = call(libc::SYS_read, &[socket, parent.page, PAGE]);
    let Outcome::Wait { file, timeout } = parent.run(&mut read) else {
        panic!("there is nothing to read");
    };
    assert_eq!((timeout, read.interrupted()), (None, Err(Errno::EINTR)));
    let sender = thread::spawn(move || child.send(socket, Command::SYS_GET));
    file.wait(None).unwrap();
    assert!(matches!(parent.run(&mut read), Outcome::Done(Ok(48))));
    sender.join().unwrap();
}

#[test]
fn a_call_keeps_its_own_time_and_gives_up_at_the_sockets_timeout() {
    const TIMEOUT: Duration = Duration::from_millis(20);
    let mut process = Process::spawn(&sound_sandbox());
    let (socket, page) = (process.socket(), process.page);
    let timeval = [0, TIMEOUT.subsec_micros().into()].map(u64::to_ne_bytes);
    process.guest.write(page, timeval.as_flattened()).unwrap();
    let (level, option) = (libc::SOL_SOCKET as u64, libc::SO_RCVTIMEO as u64);
    let set = process.syscall(libc::SYS_setsockopt, &[socket, level, option, page, 16]);
    assert_eq!(set, Ok(0));

    let mut read = call(libc::SYS_read, &[socket, page, PAGE]);
    let Outcome::Wait { file, timeout } = process.run(&mut read) else {
        panic!("there is nothing to read");
    };
    assert_eq!(timeout, Some(TIMEOUT));
    file.wait(timeout).unwrap();
    let outcome = process.run(&mut read);
    assert!(matches!(outcome, Outcome::Done(Err(Errno::EAGAIN))));
}

#[test]
fn a_socket_past_the_limit_is_enfile_until_one_is_closed() {
    let kernel = managed(manager::Options::default());
    let options = Options::default().lazy().socket_limit(2);
    let mut process =
        Process::spawn(&Sandbox::with_options(kernel, no_devices(), options).unwrap());
    let first = process.socket();
    process.socket();
    assert_eq!(process.try_socket(), Err(Errno::ENFILE));
    process.task.close(first.try_into().unwrap());
    assert_eq!(process.try_socket(), Ok(first));
}

#[test]
fn described_devices_are_listed_and_cannot_be_opened() {
    let inventory = Inventory::from_json(br#"{"devices": [{"name": "rxe0"}]}"#).unwrap();
    let (kernel, lazy) = (
        managed(manager::Options::default()),
        Options::default().lazy(),
    );
    let sandbox = Sandbox::with_options(kernel, Devices::fixed(inventory.clone()), lazy).unwrap();
    assert_eq!((sandbox.inventory(), sandbox.nodes()), (inventory, vec![]));
    let Process {
        guest, mut task, ..
    } = Process::spawn(&sandbox);
    for name in ["uverbs0", "../null", ""] {
        let opened = guest.open_device(name, libc::O_RDWR, &mut task);
        assert_eq!(opened, Err(Errno::ENOENT));
    }
}

#[test]
fn a_pin_for_another_device_is_bounded_and_stays_with_the_parent() {
    let parent = Process::spawn(&sound_sandbox());
    let (guest, page) = (&parent.guest, parent.page);
    for (address, len) in [(page, 0), (u64::MAX, 2)] {
        let pinned = guest.pin(address, len, Access::ReadOnly);
        assert_eq!(pinned.err(), Some(Errno::EINVAL));
    }
    let mut read_only = guest.pin(page, 3, Access::ReadOnly).unwrap();
    assert_eq!(read_only.write(0, b"x"), Err(Errno::EFAULT));

    let mut pinned = guest.pin(page, 3, Access::ReadWrite).unwrap();
    assert_eq!(pinned.read(1, &mut [0; 3]), Err(Errno::EFAULT));
    let child = parent.fork();
    pinned.write(0, b"dma").unwrap();
    let seen = [guest, &child.guest].map(|guest| {
        let mut seen = [0; 3];
        guest.read(page, &mut seen).unwrap();
        seen
    });
    assert_eq!(seen, [*b"dma", [0; 3]]);
}
