//! `pinfork_seccomp`'s filter and supervisor, as an outside program uses them.

use std::cell::Cell;
use std::io::Write;
use std::os::fd::AsFd;
use std::process::Command;
use std::rc::Rc;
use std::sync::mpsc;
use std::{io, thread};

use pinfork_mm::host::{self, PinSources};
use pinfork_provider::{Inventory, Provider};
use pinfork_seccomp::{Error, Stop, Supervisor, install, must_be_ancestor, probe};

#[test]
fn a_thread_and_its_children_are_served() -> Result<(), Box<dyn std::error::Error>> {
    probe()?;
    let _: bool = must_be_ancestor();
    let provider = Provider::new(Inventory::default());
    let report = host::confirm(&PinSources::default());
    provider.set_evidence(report.verdict().evidence().ok_or("no evidence")?.clone())?;
    let mut supervisor = Supervisor::new(provider)?;
    let requests = Rc::new(Cell::new(0));
    let counter = requests.clone();
    supervisor.before_request(move |_: &Provider, _: &[u8]| counter.set(counter.get() + 1));

    let (sender, listener) = mpsc::channel();
    let (wake, mut waker) = io::pipe()?;
    let guest = thread::spawn(move || {
        sender.send(install()).unwrap();
        assert!(matches!(install(), Err(Error::ListenerInUse)));
        let output = Command::new(env!("CARGO_BIN_EXE_pinfork"))
            .arg("query")
            .output();
        waker.write_all(b"!").and(output)
    });
    supervisor.add_listener(listener.recv()??);
    let stop: Stop = supervisor.serve_until(wake.as_fd())?;
    assert!(matches!(stop, Stop::Readable | Stop::HungUp));
    supervisor.serve()?;
    assert_eq!(supervisor.serve_until(wake.as_fd())?, Stop::HungUp);
    assert!(String::from_utf8(guest.join().unwrap()?.stdout)?.contains("COPY_ON_FORK=1"));
    assert!(requests.get() > 0);
    Ok(())
}

#[test]
fn errors_can_be_told_apart() {
    let is_environment = |error: &Error| match error {
        Error::ListenerInUse | Error::Unsupported | Error::ForeignProc | Error::NoMemoryAccess => {
            true
        }
        Error::System { action, source, .. } => {
            !action.is_empty() && source.raw_os_error().is_some()
        }
        _ => false,
    };
    assert!(is_environment(&Error::Unsupported) && !is_environment(&Error::WrongSubject));
}
