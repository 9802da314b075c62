//! An embedder of the system-call layer, with ties and monitor events.

use std::cell::RefCell;
use std::error::Error;
use std::io;
use std::task::Waker;
use std::time::Duration;

use pinfork_mm::Identity;
use pinfork_nldev::{Command, Header, Writer};
use pinfork_provider::syscall::{Arch, Call, Outcome, Transfer};
use pinfork_provider::{
    Answer, Device, Errno, Event, GuestMemory, Inventory, Provider, Socket, VmMemory,
};

struct Flat(RefCell<[u8; 256]>);

impl GuestMemory for Flat {
    fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), Errno> {
        let (all, start) = (self.0.borrow(), usize::try_from(address).unwrap());
        bytes.copy_from_slice(all.get(start..start + bytes.len()).ok_or(Errno::EFAULT)?);
        Ok(())
    }

    fn write(&self, address: u64, bytes: &[u8]) -> Result<(), Errno> {
        let (mut all, start) = (self.0.borrow_mut(), usize::try_from(address).unwrap());
        let part = all.get_mut(start..start + bytes.len());
        part.ok_or(Errno::EFAULT)?.copy_from_slice(bytes);
        Ok(())
    }
}

fn is_plain<T: Clone + std::fmt::Debug + Send + Sync + 'static>() {}

#[test]
fn its_types_keep_their_traits() {
    is_plain::<(Arch, Call, Outcome, Transfer, Answer)>();
    assert!(Arch::NATIVE == Arch::X86_64 || Arch::NATIVE == Arch::Aarch64);
    assert!(Arch::Aarch64.numbers().contains(&198));
    assert_eq!(
        Errno::from(io::Error::from(Errno::from_raw(-25))),
        Errno::ENOTTY
    );

    let ranges = [(vm_memory::GuestAddress(0), 4096)];
    let memory = vm_memory::GuestMemoryMmap::<()>::from_ranges(&ranges).unwrap();
    assert_eq!(VmMemory::new(&memory).write(4096, &[1]), Err(Errno::EFAULT));
}

#[test]
fn a_guest_waits_asks_and_hears() -> Result<(), Box<dyn Error>> {
    let decode =
        |number, [a, b, c]: [u64; 3]| Call::decode(Arch::X86_64, number, [a, b, c, 0, 0, 0]);
    let provider = Provider::new(Inventory::unlisted());
    provider.tie_to(&Identity::HOST)?;
    provider.require_complete_evidence()?;
    let answer: Answer = provider.copy_on_fork()?;
    assert!(answer == Answer::NoEvidence && !answer.is_on() && !answer.to_string().is_empty());
    assert!(
        ![
            Answer::On,
            Answer::Withdrawn,
            Answer::OtherSubject,
            Answer::Incomplete
        ]
        .contains(&answer)
    );

    let new = decode(41, [16, 0o2004003, 20]).unwrap();
    assert_eq!((new.descriptor(), new.closes_on_exec()), (None, true));
    let mut socket: Socket = provider.open(&new)?;
    assert!(socket.is_nonblocking());
    socket.set_nonblocking(false);

    let memory: &dyn GuestMemory = &Flat(RefCell::new([0; 256]));
    let mut read = decode(0, [3, 64, 128]).unwrap();
    match socket.call(&mut read, 1, memory) {
        Outcome::Wait { timeout, .. } => assert_eq!(timeout, None::<Duration>),
        Outcome::Done { .. } => panic!("there is nothing to read"),
    }
    read.waited(Duration::from_secs(1));
    assert_eq!(read.interrupted(), Err::<u64, _>(Errno::EINTR));

    let mut request = bytes::BytesMut::new();
    Writer::message_into(
        &mut request,
        Header::request(Command::SYS_GET, 0, 1),
        |_| {},
    )?;
    assert_eq!(Writer::attributes_into(&mut request, |_| {}), Ok(0));
    memory.write(8, &request)?;
    let mut write = decode(1, [3, 8, 16]).unwrap();
    let transfer: Transfer = write.transfer(memory)?.unwrap();
    assert_eq!(
        (transfer.is_send(), transfer.size(), transfer.flags()),
        (true, 16usize, 0i32)
    );
    assert_eq!(
        (transfer.destination(), transfer.source_at()),
        (None::<&[u8]>, None::<(u64, u64)>)
    );
    let mut gathered = [0; 16];
    transfer.gather(memory, &mut gathered)?;

    let mut seen = Vec::new();
    let outcome = socket.call_with(&mut write, 1, memory, |bytes: &[u8]| seen = bytes.into());
    assert!(matches!(
        outcome,
        Outcome::Done {
            result: Ok(16u64),
            wake: 0x41i16,
            ..
        }
    ));
    assert_eq!(seen, gathered);
    assert!(matches!(
        socket.call(&mut read, 1, memory),
        Outcome::Done { result: Ok(48), .. }
    ));
    Ok(())
}

#[test]
fn a_listener_hears_of_a_new_device() -> Result<(), Box<dyn Error>> {
    let (none, one) = (
        Inventory::default(),
        Inventory::new([Device::new(0, "mlx5_0")])?,
    );
    let provider = Provider::new(none.clone());
    let mut socket = provider.socket(3)?;
    socket.set_waker(Waker::noop().clone())?;
    socket.bind(1, &[16, 0, 0, 0, 0, 0, 0, 0, 8, 0, 0, 0])?;
    assert!(socket.hears_events());
    provider.set_inventory_with_events(one.clone(), &Event::between(&none, &one))?;
    socket.deliver_events();
    assert_eq!((socket.queued().count(), socket.next_source()[8]), (1, 8));
    Ok(())
}
