//! `Supervisor::watch` and `Supervisor::step_aside`, as an outside program uses them.

use std::io::{Read, Write};
use std::process::Command;
use std::sync::mpsc;
use std::{io, thread};

use pinfork_mm::Identity;
use pinfork_provider::{Device, Inventory, Provider};
use pinfork_seccomp::{Supervisor, install};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// What a guest prints, under a supervisor whose watched pipe has asked for a new device.
fn devices_seen(prepare: impl FnOnce(&mut Supervisor)) -> Result<String> {
    let mut supervisor = Supervisor::new(Provider::new(&Identity::HOST, Inventory::no_devices()))?;
    let (mut changes, mut changer) = io::pipe()?;
    supervisor.watch(changes.try_clone()?.into(), move |provider: &Provider| {
        changes.read_exact(&mut [0]).unwrap();
        let inventory = Inventory::new([Device::new(1, "watched0")]).unwrap();
        provider.set_inventory(inventory).unwrap();
    })?;
    changer.write_all(b"!")?;
    prepare(&mut supervisor);

    let (sender, listener) = mpsc::channel();
    let guest = thread::spawn(move || {
        sender.send(install()).unwrap();
        let mut query = Command::new(env!("CARGO_BIN_EXE_pinfork"));
        query.arg("query").output()
    });
    supervisor.add_listener(listener.recv()??);
    supervisor.serve()?;
    Ok(String::from_utf8(guest.join().unwrap()?.stdout)?)
}

#[test]
fn a_watched_descriptor_changes_the_devices() -> Result<()> {
    assert!(devices_seen(|_| {})?.contains("watched0"));
    Ok(())
}

#[test]
fn a_supervisor_that_steps_aside_answers_nothing() -> Result<()> {
    assert!(!devices_seen(Supervisor::step_aside)?.contains("watched0"));
    Ok(())
}
