//! Monitor events reach a guest that waits for them, with threads or without.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::thread;

use pinfork_mm::Identity;
use pinfork_provider::{Device, Inventory, Provider};
use pinfork_seccomp::{Supervisor, install};
use pinfork_testkit::{Need, require};

const LISTENER: &str = "
import select, signal, socket, sys, threading
signal.alarm(120)
if sys.argv[1] == 'threaded':
    threading.Thread(target=threading.Event().wait, daemon=True).start()
link = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 20)
link.bind((0, 8))
watcher = select.epoll()
watcher.register(link, select.EPOLLIN)
for name, wait in [(b'first0', tuple), (b'second0', watcher.poll)]:
    print('ready', flush=True)
    wait()
    event, sender = link.recvfrom(4096)
    assert name in event and sender == (0, 8), (event, sender)
";

#[test]
fn a_listener_hears_devices_come() {
    require!(Need::Program("python3"));
    for threads in ["alone", "threaded"] {
        let inventory = |devices| Inventory::new(devices).unwrap().with_monitor_mode(true);
        let provider = Provider::new(&Identity::HOST, inventory(Vec::new()));
        let mut supervisor = Supervisor::new(provider.clone()).unwrap();
        let (sender, listener) = mpsc::channel();
        let guest = thread::spawn(move || {
            sender.send(install().unwrap()).unwrap();
            let mut python = Command::new("python3");
            let python = python.args(["-c", LISTENER, threads]);
            let mut python = python.stdout(Stdio::piped()).spawn().unwrap();
            let readiness = BufReader::new(python.stdout.take().unwrap()).lines();
            let mut devices = Vec::new();
            for (device, _) in [(1, "first0"), (2, "second0")].into_iter().zip(readiness) {
                devices.push(Device::new(device.0, device.1));
                provider.set_inventory(inventory(devices.clone())).unwrap();
            }
            python.wait().unwrap()
        });
        supervisor.add_listener(listener.recv().unwrap());
        supervisor.serve().unwrap();
        assert!(guest.join().unwrap().success(), "{threads}");
    }
}
