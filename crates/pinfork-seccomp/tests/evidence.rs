//! The host kernel forks a seccomp guest, so evidence about anything else must not yield a 1.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::mpsc;
use std::thread;

use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType};
use nix::sys::socket::{recv, send, socket};
use pinfork_mm::manager::{Address, AddressSpace, Cpu, Manager, Options};
use pinfork_mm::{Evidence, Experiment, Identity, host};
use pinfork_provider::{Inventory, Provider};
use pinfork_seccomp::{Supervisor, install};

/// Loads and stores as the manager's own calls do, with no page tables.
struct NoTables;

impl Cpu for NoTables {
    type Platform = ();

    fn platform(&self) {}

    fn load(&mut self, space: &AddressSpace, address: Address, bytes: &mut [u8]) -> io::Result<()> {
        Ok(space.read(address, bytes)?)
    }

    fn store(&mut self, space: &AddressSpace, address: Address, bytes: &[u8]) -> io::Result<()> {
        Ok(space.write(address, bytes)?)
    }
}

fn managers_evidence() -> Evidence {
    let manager = Manager::new(Options::default()).unwrap();
    let report = Experiment::default()
        .brief()
        .run(&mut manager.subject(|| Ok(NoTables)));
    report.verdict().evidence().unwrap().clone()
}

fn heard_under(mut supervisor: Supervisor) -> u8 {
    let (sender, listener) = mpsc::channel();
    let guest = thread::spawn(move || {
        sender.send(install().unwrap()).unwrap();
        let (family, rdma) = (AddressFamily::Netlink, SockProtocol::NetlinkRDMA);
        let link = socket(family, SockType::Raw, SockFlag::SOCK_CLOEXEC, rdma).unwrap();
        let sys_get = [16, 0, 0, 0, 6, 20, 1, 0, 1, 0, 0, 0, 0, 0, 0, 0];
        send(link.as_raw_fd(), &sys_get, MsgFlags::empty()).unwrap();
        let mut reply = [0; 256];
        let len = recv(link.as_raw_fd(), &mut reply, MsgFlags::empty()).unwrap();
        assert_eq!(reply[len - 8..len - 4], [5, 0, 93, 0]);
        reply[len - 4]
    });
    supervisor.add_listener(listener.recv().unwrap());
    supervisor.serve().unwrap();
    guest.join().unwrap()
}

#[test]
fn of_evidence_given_later_only_the_hosts_counts() {
    let report = host::confirm(&host::PinSources::default());
    let hosts = report.verdict().evidence().unwrap().clone();
    for (evidence, answer) in [(hosts, 1), (managers_evidence(), 0)] {
        let provider = Provider::new(&Identity::HOST, Inventory::no_devices());
        let supervisor = Supervisor::new(provider.clone()).unwrap();
        provider.set_evidence(evidence.clone()).unwrap();
        assert_eq!(heard_under(supervisor), answer);
        assert!(evidence.stands(), "others may rightly hold it");
    }
}
