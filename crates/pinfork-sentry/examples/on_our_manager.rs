//! A sandbox kernel that takes its memory manager from pinfork.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, MutexGuard};

use pinfork_devices::Devices;
use pinfork_mm::Access;
use pinfork_mm::manager::{
    Address, AddressSpace, Cpu, Fault, Manager, Mapping, Options, PAGE_SIZE, Placement, Platform,
    Protection,
};
use pinfork_provider::Provider;
use pinfork_provider::syscall::{Arch, Call, Outcome};

/// Stands in for your platform: for each page, its place in the frames and its protection.
#[derive(Clone, Default)]
struct PageTables(Arc<Mutex<BTreeMap<u64, (u64, Protection)>>>);

impl PageTables {
    fn entries(&self) -> MutexGuard<'_, BTreeMap<u64, (u64, Protection)>> {
        self.0.lock().expect("no thread panics with the lock")
    }
}

impl Platform for PageTables {
    fn map(
        &mut self,
        range: Range<Address>,
        offset: u64,
        protection: Protection,
    ) -> io::Result<()> {
        let pages = range.start.get() / PAGE_SIZE..range.end.get() / PAGE_SIZE;
        let frames = (0..).map(|index| (offset + index * PAGE_SIZE, protection));
        self.entries().extend(pages.zip(frames));
        Ok(())
    }

    fn unmap(&mut self, range: Range<Address>) -> io::Result<()> {
        let pages = range.start.get() / PAGE_SIZE..range.end.get() / PAGE_SIZE;
        self.entries().extract_if(pages, |_, _| true).for_each(drop);
        Ok(())
    }

    fn clear(&mut self) {
        self.entries().clear();
    }
}

/// Stands in for your guests' CPU: it reaches memory only through those page tables.
struct ToyCpu {
    tables: PageTables,
    frames: File,
}

impl ToyCpu {
    fn new(manager: &Manager) -> io::Result<Self> {
        let frames = manager.frames()?.try_clone_to_owned()?.into();
        Ok(Self {
            tables: PageTables::default(),
            frames,
        })
    }

    /// Calls `transfer` for each page's part of the bytes, with its place in the frames.
    fn access(
        &self,
        space: &AddressSpace,
        (start, len): (Address, usize),
        (fault, needed): (Fault, Protection),
        mut transfer: impl FnMut(Range<usize>, u64) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut done = 0;
        while done < len {
            let address = start + done as u64;
            let (page, within) = (address.get() / PAGE_SIZE, address.get() % PAGE_SIZE);
            let entry = self.tables.entries().get(&page).copied();
            let Some((frame, _)) = entry.filter(|(_, allowed)| allowed.contains(needed)) else {
                space.fault(address, fault)?;
                continue;
            };
            let end = len.min(done + usize::try_from(PAGE_SIZE - within).expect("a page at most"));
            transfer(done..end, frame + within)?;
            done = end;
        }
        Ok(())
    }
}

impl Cpu for ToyCpu {
    type Platform = PageTables;

    fn platform(&self) -> PageTables {
        self.tables.clone()
    }

    fn load(&mut self, space: &AddressSpace, address: Address, bytes: &mut [u8]) -> io::Result<()> {
        self.access(
            space,
            (address, bytes.len()),
            (Fault::Read, Protection::READ),
            |part, offset| self.frames.read_exact_at(&mut bytes[part], offset),
        )
    }

    fn store(&mut self, space: &AddressSpace, address: Address, bytes: &[u8]) -> io::Result<()> {
        self.access(
            space,
            (address, bytes.len()),
            (Fault::Write, Protection::WRITE),
            |part, offset| self.frames.write_all_at(&bytes[part], offset),
        )
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // Once for each sandbox. The provider says 1 only on complete evidence about this manager.
    let manager = Manager::new(Options::default())?;
    let provider = Provider::new(Devices::host()?.read()?);
    provider.tie_to(manager.identity())?;
    provider.require_complete_evidence()?;
    let report = pinfork_mm::confirm(&mut manager.subject(|| ToyCpu::new(&manager)));
    let evidence = report.verdict().evidence();
    provider.set_evidence(evidence.ok_or(report.verdict().to_string())?.clone())?;

    // exec, mmap and ibv_reg_mr.
    let parent = manager.address_space(PageTables::default())?;
    let (anywhere, writable) = (Placement::Anywhere, Protection::READ_WRITE);
    let buffer = parent.map(anywhere, 4096, writable, Mapping::Private)?;
    let pin = parent.pin(buffer, 4096, Access::ReadWrite)?;

    // After a fork, DMA reaches the parent and not the child.
    let child = parent.fork(PageTables::default())?;
    pin.write(0, b"dma")?;
    let mut seen = [0; 3];
    parent.read(buffer, &mut seen)?;
    assert_eq!(&seen, b"dma");
    child.read(buffer, &mut seen)?;
    assert_eq!(seen, [0; 3]);

    // The guest's socket, write and read: its SYS_GET is answered with COPY_ON_FORK=1.
    let decode =
        |number, [a, b, c]: [u64; 3]| Call::decode(Arch::X86_64, number, [a, b, c, 0, 0, 0]);
    let mut socket = provider.open(&decode(41, [16, 3, 20]).ok_or("not for pinfork")?)?;
    parent.write(buffer, &[16, 0, 0, 0, 6, 20, 1, 0, 1, 0, 0, 0, 0, 0, 0, 0])?;
    for (number, len) in [(1, 16), (0, 256)] {
        let mut call = decode(number, [3, buffer.get(), len]).ok_or("not for pinfork")?;
        let outcome = socket.call(&mut call, 1, &parent);
        assert!(matches!(outcome, Outcome::Done { result: Ok(_), .. }));
    }
    let mut reply = [0; 256];
    parent.read(buffer, &mut reply)?;
    assert!(reply.windows(5).any(|bytes| bytes == [5, 0, 93, 0, 1]));
    println!("{}", report.verdict());
    Ok(())
}

#[test]
fn runs() {
    main().unwrap();
}
