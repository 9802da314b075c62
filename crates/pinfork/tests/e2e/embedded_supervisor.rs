//! `pinfork_seccomp`'s supervisor in a program of one's own, with the command as its guest.

use std::cell::Cell;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::rc::Rc;
use std::sync::mpsc;
use std::thread;

use pinfork_mm::Identity;
use pinfork_provider::{Device, Inventory, Provider};
use pinfork_seccomp::{Error, Stop, Supervisor, install};
use pinfork_testkit::run;

use crate::pinfork;

/// What a guest prints, and how many requests it made, under a supervisor whose watched pipe has
/// asked for a new device.
fn query_under(prepare: impl FnOnce(&mut Supervisor)) -> (String, u32) {
    let provider = Provider::new(&Identity::HOST, Inventory::no_devices());
    let mut supervisor = Supervisor::new(provider).unwrap();
    let (mut changes, mut changer) = io::pipe().unwrap();
    let source = changes.try_clone().unwrap().into();
    let add_device = move |provider: &Provider| {
        changes.read_exact(&mut [0]).unwrap();
        let inventory = Inventory::new([Device::new(1, "watched0")]).unwrap();
        provider.set_inventory(inventory).unwrap();
    };
    supervisor.watch(source, add_device).unwrap();
    changer.write_all(b"!").unwrap();
    let requests = Rc::new(Cell::new(0));
    let counter = requests.clone();
    supervisor.before_request(move |_, _| counter.set(counter.get() + 1));
    prepare(&mut supervisor);

    let (sender, listener) = mpsc::channel();
    let guest = thread::spawn(move || {
        sender.send(install()).unwrap();
        assert!(matches!(install(), Err(Error::ListenerInUse)));
        run(&mut pinfork(&["query"])).stdout
    });
    supervisor.add_listener(listener.recv().unwrap().unwrap());
    let (silent, _writer) = io::pipe().unwrap();
    let stop = supervisor.serve_until(silent.as_fd()).unwrap();
    assert_eq!(stop, Stop::HungUp);
    (guest.join().unwrap(), requests.get())
}

#[test]
fn a_watched_descriptor_changes_the_devices_and_a_hook_sees_requests() {
    let (output, requests) = query_under(|_| {});
    assert!(output.contains("watched0") && requests > 0, "{output}");
}

#[test]
fn a_supervisor_that_steps_aside_answers_nothing() {
    let (output, requests) = query_under(Supervisor::step_aside);
    assert!(!output.contains("watched0") && requests == 0, "{output}");
}
