//! Each limit holds over all of a guest's files, and what is released can be taken again.

use pinfork_provider::Errno;
use pinfork_uverbs::{Limit, Proxy};

use crate::mock::RXE;
use crate::mock::client::attribute;
use crate::{BUFFER, Sandbox};

#[test]
fn objects() {
    let sandbox = Sandbox::new(Proxy::new().with_limit(Limit::Objects, 2));
    let (mut first, mut second) = (sandbox.open(RXE), sandbox.open(RXE));
    let mr = first.register(BUFFER, 1, 0).unwrap();
    second.create(3, &[0; 8], 4).unwrap();
    let cq = [attribute(0, 0, 0)];
    assert_eq!(second.method((3, 0), &cq).err(), Some(Errno::ENOMEM));
    assert_eq!(second.register(BUFFER, 1, 0), Err(Errno::ENOMEM));
    assert_eq!((sandbox.requests(), sandbox.held()), (2, (2, 1)));
    first.deregister(mr).unwrap();
    second.method((3, 0), &cq).unwrap();
}

#[test]
fn pinned_bytes() {
    let sandbox = Sandbox::new(Proxy::new().with_limit(Limit::PinnedBytes, 3 * 4096));
    let (mut first, mut second) = (sandbox.open(RXE), sandbox.open(RXE));
    first.register(BUFFER + 4095, 2, 0).unwrap();
    assert_eq!(second.register(BUFFER, 4097, 0), Err(Errno::ENOMEM));
    assert_eq!(second.register(0, u64::MAX - 4095, 0), Err(Errno::ENOMEM));
    second.register(BUFFER, 4096, 0).unwrap();
    drop(first);
    second.register(BUFFER, 4097, 0).unwrap();
}

#[test]
fn files() {
    let sandbox = Sandbox::new(Proxy::new().with_limit(Limit::Files, 2));
    let mut client = sandbox.open(RXE);
    client.create(17, &[0; 8], 4).unwrap();
    assert_eq!(client.create(17, &[0; 8], 4), Err(Errno::ENFILE));
    let (host, node) = sandbox.card.open(RXE);
    let another = sandbox.proxy.open_on(host, &node, &client.process);
    assert_eq!(
        (another.err(), sandbox.requests()),
        (Some(Errno::ENFILE), 1)
    );
    client.process.open.clear();
    client.create(17, &[0; 8], 4).unwrap();
}

#[test]
fn request_bytes() {
    let sandbox = Sandbox::new(Proxy::new().with_limit(Limit::RequestBytes, 1032));
    let mut client = sandbox.open(RXE);
    let mut table = |len| client.method((0, 5), &[attribute(0, 8, 32), attribute(2, len, BUFFER)]);
    assert_eq!(table(1025).err(), Some(Errno::E2BIG));
    table(1024).unwrap();
}
