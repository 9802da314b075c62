//! A sandbox kernel that takes its memory manager from pinfork.

use pinfork_mm::Access;
use pinfork_mm::manager::{Manager, Mapping, Options, Placement, Protection};
use pinfork_provider::{Inventory, Provider};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // Once for each sandbox. Without evidence, the provider says 0.
    let manager = Manager::new(Options::default())?;
    let provider = Provider::new(Inventory::default());
    let report = manager.confirm();
    let evidence = report.verdict().evidence();
    provider.set_evidence(evidence.ok_or(report.verdict().to_string())?.clone())?;

    // exec, mmap and ibv_reg_mr. Pass your `Platform` in place of `()`.
    let parent = manager.address_space(())?;
    let (anywhere, writable) = (Placement::Anywhere, Protection::READ_WRITE);
    let buffer = parent.map(anywhere, 4096, writable, Mapping::Private)?;
    let pin = parent.pin(buffer, 4096, Access::ReadWrite)?;

    // After a fork, DMA reaches the parent and not the child.
    let child = parent.fork(())?;
    pin.write(0, b"dma")?;
    let mut seen = [0; 3];
    parent.read(buffer, &mut seen)?;
    assert_eq!(&seen, b"dma");
    child.read(buffer, &mut seen)?;
    assert_eq!(seen, [0; 3]);

    // socket, sendmsg and recvmsg: the guest's SYS_GET is answered with COPY_ON_FORK=1.
    let mut socket = provider.socket(libc::SOCK_RAW)?;
    let request = [16, 0, 0, 0, 6, 20, 1, 0, 1, 0, 0, 0, 0, 0, 0, 0];
    socket.send(1, &request, None, 0)?;
    let mut reply = [0; 256];
    socket.receive(&mut reply, 0)?;
    assert!(reply.windows(5).any(|bytes| bytes == [5, 0, 93, 0, 1]));
    Ok(())
}

#[test]
fn runs() {
    main().unwrap();
}
