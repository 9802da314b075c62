//! The manager as a subject of the experiment.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};

use rustix::fs::{MemfdFlags, memfd_create};

use super::{
    Address, AddressSpace, Advice, Cpu, Error, Manager, Mapping, PAGE_SIZE, Pin, Placement,
    Platform, Protection, Remap,
};
use crate::{Access, Backing, Feature, Identity, Processes, Request, Sharing, Storer, Subject};

/// What a guest gets for [`Advice::HugePage`].
const HUGE_PAGE_SIZE: u64 = 2 << 20;

impl Manager {
    /// This manager on your platform, for [`confirm`](crate::confirm). Each of the experiment's
    /// address spaces runs on a CPU from `new_cpu`.
    pub fn subject<C: Cpu, F: FnMut() -> io::Result<C>>(&self, mut new_cpu: F) -> OnCpus<'_, F> {
        // The manager's options may leave no guest room for one. That there is no address space to
        // spare just now proves nothing.
        let space = self.address_space(()).ok();
        OnCpus {
            manager: self,
            has_huge_pages: space.is_none_or(|space| map_huge(&space, HUGE_PAGE_SIZE).is_ok()),
            has_devices: new_cpu().map_or(true, |cpu| cpu.platform().devices().is_some()),
            new_cpu,
        }
    }
}

/// A manager on an embedder's CPUs, from [`Manager::subject`].
#[derive(Debug)]
pub struct OnCpus<'a, F> {
    manager: &'a Manager,
    has_huge_pages: bool,
    has_devices: bool,
    new_cpu: F,
}

/// One of the experiment's address spaces, with the CPU that runs it.
#[derive(Debug)]
pub struct CpuSpace<C> {
    /// It comes first, so that it is gone before its CPU.
    space: Arc<AddressSpace>,
    cpu: C,
    /// A fork that is under way, and the CPU for its child.
    forking: Option<(JoinHandle<Result<AddressSpace, Error>>, C)>,
}

impl<C> CpuSpace<C> {
    fn new(space: AddressSpace, cpu: C) -> Self {
        Self {
            space: Arc::new(space),
            cpu,
            forking: None,
        }
    }

    /// The address space, for whoever supplies pins of their own.
    pub fn address_space(&self) -> &AddressSpace {
        &self.space
    }

    fn map(&self, placement: Placement, len: u64, mapping: Mapping<'_>) -> io::Result<Address> {
        let mapped = (self.space).map(placement, len, Protection::READ_WRITE, mapping);
        Ok(mapped?)
    }

    fn map_file(
        &self,
        manager: &Manager,
        contents: &[u8],
        sharing: Sharing,
    ) -> io::Result<Address> {
        let file = manager.file()?;
        file.write(0, contents)?;
        let mapping = match sharing {
            Sharing::Private => Mapping::PrivateFile(&file, 0),
            Sharing::Shared => Mapping::SharedFile(&file, 0),
        };
        self.map(Placement::Anywhere, contents.len() as u64, mapping)
    }

    /// Returns once another thread is about to fork.
    fn start_fork(&mut self, childs_cpu: C) -> io::Result<()>
    where
        C: Cpu,
    {
        let (space, platform) = (Arc::clone(&self.space), childs_cpu.platform());
        let has_begun = Arc::new(AtomicBool::new(false));
        let begins = Arc::clone(&has_begun);
        let thread = thread::Builder::new().spawn(move || {
            begins.store(true, Ordering::Release);
            space.fork(platform)
        })?;
        // A fork is over in less time than it takes to wake a thread that sleeps.
        while !has_begun.load(Ordering::Acquire) {
            thread::yield_now();
        }
        self.forking = Some((thread, childs_cpu));
        Ok(())
    }
}

/// What the manager makes of `MADV_FREE`, if anything.
fn lazy_free() -> Option<Advice> {
    Advice::from_number(libc::MADV_FREE)
}

fn map_huge(space: &AddressSpace, len: u64) -> Result<Address, Error> {
    let (room, protection) = (len + HUGE_PAGE_SIZE, Protection::READ_WRITE);
    let room = space.map(Placement::Anywhere, room, protection, Mapping::Private)?;
    let start = Address::new(room.get().next_multiple_of(HUGE_PAGE_SIZE));
    space.advise(start, len, Advice::HugePage)?;
    Ok(start)
}

impl AddressSpace {
    /// Carries out one of the experiment's requests that no system call makes, for a
    /// [`Runner`](crate::probe::Runner::request).
    ///
    /// A memfd stands in for a device, and is mapped by the path that a card's queues take.
    pub fn arrange(&self, request: Request<'_>) -> io::Result<u64> {
        match request {
            Request::LimitMemory { pages } => {
                self.set_fork_copy_limit(pages.map(|pages| pages as u64 * PAGE_SIZE))?;
                Ok(0)
            }
            Request::MapDevice { len } => {
                let (len, protection) = (len as u64, Protection::READ_WRITE);
                let file = File::from(memfd_create("pinfork-experiment", MemfdFlags::CLOEXEC)?);
                file.set_len(len)?;
                Ok(self
                    .map_device(Placement::Anywhere, len, protection, Arc::new(file), 0)?
                    .get())
            }
            _ => Err(io::ErrorKind::Unsupported.into()),
        }
    }
}

impl<C: Cpu, F: FnMut() -> io::Result<C>> Processes for OnCpus<'_, F> {
    type Space = CpuSpace<C>;
    type Error = io::Error;

    fn page_size(&self, backing: Backing) -> Option<usize> {
        match backing {
            Backing::Base => PAGE_SIZE.try_into().ok(),
            Backing::TransparentHuge if self.has_huge_pages => HUGE_PAGE_SIZE.try_into().ok(),
            Backing::TransparentHuge | Backing::Hugetlb => None,
        }
    }

    fn new_space(&mut self) -> io::Result<CpuSpace<C>> {
        let cpu = (self.new_cpu)()?;
        let space = self.manager.address_space(cpu.platform())?;
        Ok(CpuSpace::new(space, cpu))
    }

    fn map(&mut self, process: &mut CpuSpace<C>, len: usize, backing: Backing) -> io::Result<u64> {
        let address = match backing {
            Backing::Base => process.map(Placement::Anywhere, len as u64, Mapping::Private)?,
            _ => map_huge(&process.space, len as u64)?,
        };
        Ok(address.get())
    }

    fn read(
        &mut self,
        process: &mut CpuSpace<C>,
        address: u64,
        bytes: &mut [u8],
    ) -> io::Result<()> {
        (process.cpu).load(&process.space, Address::new(address), bytes)
    }

    fn write(&mut self, process: &mut CpuSpace<C>, address: u64, bytes: &[u8]) -> io::Result<()> {
        (process.cpu).store(&process.space, Address::new(address), bytes)
    }

    fn fork(&mut self, parent: &mut CpuSpace<C>) -> io::Result<CpuSpace<C>> {
        if let Some((thread, cpu)) = parent.forking.take() {
            let forked = thread
                .join()
                .map_err(|_| io::Error::other("the fork panicked"))?;
            return Ok(CpuSpace::new(forked?, cpu));
        }
        let cpu = (self.new_cpu)()?;
        let space = parent.space.fork(cpu.platform())?;
        Ok(CpuSpace::new(space, cpu))
    }

    fn lacks(&self, feature: Feature) -> bool {
        match feature {
            Feature::DeviceMappings => !self.has_devices,
            Feature::FreeLazily => lazy_free().is_none(),
            _ => false,
        }
    }

    fn exit(&mut self, process: CpuSpace<C>) -> io::Result<()> {
        drop(process);
        Ok(())
    }

    fn replace(&mut self, process: &mut CpuSpace<C>, address: u64, len: usize) -> io::Result<()> {
        let placement = Placement::Fixed(Address::new(address));
        process.map(placement, len as u64, Mapping::Private)?;
        Ok(())
    }

    fn request(&mut self, process: &mut CpuSpace<C>, request: Request<'_>) -> io::Result<u64> {
        let space = &*process.space;
        let protect = |address, len, protection| {
            space
                .protect(Address::new(address), len as u64, protection)
                .map(|()| address)
        };
        let advise = |address, len, advice| {
            space
                .advise(Address::new(address), len as u64, advice)
                .map(|()| address)
        };
        let remap = |address, len, new_len, how| {
            space
                .remap(Address::new(address), len as u64, new_len as u64, how)
                .map(Address::get)
        };
        Ok(match request {
            Request::Protect {
                address,
                len,
                access,
            } => match access {
                Access::ReadOnly => protect(address, len, Protection::READ)?,
                Access::ReadWrite => protect(address, len, Protection::READ_WRITE)?,
            },
            Request::ProtectNone { address, len } => protect(address, len, Protection::NONE)?,
            Request::Remap { address, len } => {
                let target = process.map(Placement::Anywhere, len as u64, Mapping::Private)?;
                remap(address, len, len, Remap::To(target))?
            }
            Request::Grow {
                address,
                len,
                new_len,
            } => remap(address, len, new_len, Remap::MayMove)?,
            Request::Unmap { address, len } => {
                space.unmap(Address::new(address), len as u64)?;
                address
            }
            Request::Discard { address, len } => advise(address, len, Advice::DontNeed)?,
            Request::FreeLazily { address, len } => {
                advise(address, len, lazy_free().ok_or(io::ErrorKind::Unsupported)?)?
            }
            Request::DontFork { address, len } => advise(address, len, Advice::DontFork)?,
            Request::DoFork { address, len } => advise(address, len, Advice::DoFork)?,
            // To the manager, a heap is a private mapping.
            Request::GrowHeap { len } => self.map(process, len, Backing::Base)?,
            Request::MapFile { contents, sharing } => {
                process.map_file(self.manager, contents, sharing)?.get()
            }
            Request::Store { address, bytes, by } => {
                match by {
                    Storer::Kernel => space.write(Address::new(address), bytes)?,
                    // They share the address space, so the manager cannot tell them from the process.
                    Storer::Thread | Storer::VforkChild => self.write(process, address, bytes)?,
                }
                address
            }
            Request::LimitMemory { .. } | Request::MapDevice { .. } => space.arrange(request)?,
            Request::StartFork => {
                process.start_fork((self.new_cpu)()?)?;
                0
            }
        })
    }
}

impl<C: Cpu, F: FnMut() -> io::Result<C>> Subject for OnCpus<'_, F> {
    type Pin = Pin;

    fn unpin(&mut self, pin: Pin) -> io::Result<()> {
        drop(pin);
        Ok(())
    }

    fn identity(&self) -> Identity {
        self.manager.identity().clone()
    }

    fn pin(
        &mut self,
        process: &mut CpuSpace<C>,
        address: u64,
        len: usize,
        access: Access,
    ) -> io::Result<Pin> {
        Ok((process.space).pin(Address::new(address), len as u64, access)?)
    }

    fn device_read(&mut self, pin: &mut Pin, offset: usize, bytes: &mut [u8]) -> io::Result<()> {
        Ok(pin.read_as_driver(offset as u64, bytes)?)
    }

    fn device_write(&mut self, pin: &mut Pin, offset: usize, bytes: &[u8]) -> io::Result<()> {
        Ok(pin.write_as_driver(offset as u64, bytes)?)
    }
}

/// Keeps the error as the cause, and has the kind of its errno.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(Self::from_raw_os_error(error.errno()).kind(), error)
    }
}
