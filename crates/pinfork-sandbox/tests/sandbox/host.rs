//! A sandbox whose guests the host forks. Here the guest is this process.

use std::process;

use pinfork_mm::host::PinSources;
use pinfork_sandbox::{Access, Devices, Errno, GuestMemory, Host, Sandbox, SimpleTask};

use crate::process::{PAGE, Process, no_devices};

fn this_process(sandbox: &Sandbox<Host>) -> Process<Host> {
    let page = vec![0u8; PAGE.try_into().unwrap()].leak();
    Process {
        guest: sandbox.spawn(process::id()).unwrap(),
        task: SimpleTask::new(process::id()),
        page: page.as_mut_ptr().expose_provenance() as u64,
    }
}

#[test]
fn a_host_process_hears_1_and_a_bad_address_of_its_is_efault() {
    let mut process = this_process(&Sandbox::new(Host::new(), Devices::host().unwrap()).unwrap());
    assert_eq!(process.hears(), 1);
    let constant = b"read-only".as_ptr().expose_provenance() as u64;
    assert_eq!(process.guest.write(constant, b"x"), Err(Errno::EFAULT));
    assert_eq!(process.guest.read(8, &mut [0]), Err(Errno::EFAULT));
    let pinned = process.guest.pin(process.page, 1, Access::ReadOnly);
    assert_eq!(pinned.err(), Some(Errno::EOPNOTSUPP));
}

#[test]
fn a_host_process_hears_0_if_the_experiments_pins_are_refuted() {
    let control = PinSources::default().only(["vmsplice"]).unwrap();
    let sandbox = Sandbox::new(Host::from(control), no_devices()).unwrap();
    assert_eq!(this_process(&sandbox).hears(), 0);
}
