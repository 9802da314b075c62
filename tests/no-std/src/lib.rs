//! A sandbox kernel's use of pinfork, without std. It has its own panic handler, so it fails to
//! link if std slips into any of the three crates.

#![no_std]
#![deny(unsafe_code)]

extern crate alloc;

mod sys;

use alloc::vec::Vec;

use pinfork_mm::Identity;
use pinfork_nldev::{AttributeId, Command, Header, Messages, Writer};
use pinfork_provider::{Device, Inventory, Provider, Sender, Socket};

fn copy_on_fork(socket: &mut Socket, kernel: &Identity) -> Option<u8> {
    let mut request = Vec::new();
    Writer::message(
        &mut request,
        Header::request(Command::SYS_GET, 0, 1),
        |_| {},
    )
    .ok()?;
    socket
        .send(Sender::new(1, kernel), &request, None, 0)
        .ok()?;
    let mut buffer = [0; 64];
    let len = socket.receive(&mut buffer, 0).ok()?.copied();
    let reply = Messages::new(&buffer[..len]).next()?;
    reply
        .attributes()
        .get(AttributeId::SYS_COPY_ON_FORK)?
        .as_u8()
}

/// Whether a guest hears 0, then 1 once the experiment has passed, then 0 once that is withdrawn.
fn answer_follows_evidence() -> Option<bool> {
    let kernel = Identity::unique();
    let provider = Provider::new(&kernel, Inventory::new([Device::new(0, "mlx5_0")]).ok()?);
    let mut socket = provider.socket(3).ok()?;
    let before = copy_on_fork(&mut socket, &kernel)?;
    let evidence = pinfork_testkit_toy::evidence(&kernel);
    provider.set_evidence(evidence.clone()).ok()?;
    let with = copy_on_fork(&mut socket, &kernel)?;
    evidence.withdraw();
    Some([before, with, copy_on_fork(&mut socket, &kernel)?] == [0, 1, 0])
}
