//! The manager as a subject of the experiment.

use std::io;

use super::{
    Address, AddressSpace, Advice, Cpu, Error, Manager, Mapping, PAGE_SIZE, Pin, Placement,
    Protection, Remap,
};
use crate::{Access, Backing, Feature, Identity, Processes, Request, Sharing, Subject};

/// What a guest gets for [`Advice::HugePage`].
const HUGE_PAGE_SIZE: u64 = 2 << 20;

impl Manager {
    /// This manager on your platform, for [`confirm`](crate::confirm). Each of the experiment's
    /// address spaces runs on a CPU from `new_cpu`.
    pub fn subject<C: Cpu, F: FnMut() -> io::Result<C>>(&self, new_cpu: F) -> OnCpus<'_, F> {
        // The manager's options may leave no guest room for one. That there is no address space to
        // spare just now proves nothing.
        let space = self.address_space(()).ok();
        OnCpus {
            manager: self,
            has_huge_pages: space.is_none_or(|space| map_huge(&space, HUGE_PAGE_SIZE).is_ok()),
            new_cpu,
        }
    }
}

/// A manager on an embedder's CPUs, from [`Manager::subject`].
#[derive(Debug)]
pub struct OnCpus<'a, F> {
    manager: &'a Manager,
    has_huge_pages: bool,
    new_cpu: F,
}

/// One of the experiment's address spaces, with the CPU that runs it.
#[derive(Debug)]
pub struct CpuSpace<C> {
    /// It comes first, so that it is gone before its CPU.
    space: AddressSpace,
    cpu: C,
}

impl<C> CpuSpace<C> {
    /// The address space, for whoever supplies pins of their own.
    pub fn address_space(&self) -> &AddressSpace {
        &self.space
    }

    fn map(&self, placement: Placement, len: u64, mapping: Mapping<'_>) -> io::Result<Address> {
        let mapped = (self.space).map(placement, len, Protection::READ_WRITE, mapping);
        Ok(mapped?)
    }
}

fn map_huge(space: &AddressSpace, len: u64) -> Result<Address, Error> {
    let (room, protection) = (len + HUGE_PAGE_SIZE, Protection::READ_WRITE);
    let room = space.map(Placement::Anywhere, room, protection, Mapping::Private)?;
    let start = Address::new(room.get().next_multiple_of(HUGE_PAGE_SIZE));
    space.advise(start, len, Advice::HugePage)?;
    Ok(start)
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
        Ok(CpuSpace { space, cpu })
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
        let cpu = (self.new_cpu)()?;
        let space = parent.space.fork(cpu.platform())?;
        Ok(CpuSpace { space, cpu })
    }

    fn lacks(&self, _: Feature) -> bool {
        false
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
        let space = &process.space;
        match request {
            Request::Protect {
                address,
                len,
                access,
            } => {
                let protection = match access {
                    Access::ReadOnly => Protection::READ,
                    Access::ReadWrite => Protection::READ_WRITE,
                };
                space.protect(Address::new(address), len as u64, protection)?;
                Ok(address)
            }
            Request::Remap { address, len } => {
                let len = len as u64;
                let target = process.map(Placement::Anywhere, len, Mapping::Private)?;
                Ok(space
                    .remap(Address::new(address), len, len, Remap::To(target))?
                    .get())
            }
            Request::MapFile { contents, sharing } => {
                let file = self.manager.file()?;
                file.write(0, contents)?;
                let mapping = match sharing {
                    Sharing::Private => Mapping::PrivateFile(&file, 0),
                    Sharing::Shared => Mapping::SharedFile(&file, 0),
                };
                Ok(process
                    .map(Placement::Anywhere, contents.len() as u64, mapping)?
                    .get())
            }
            Request::LimitMemory { pages } => {
                space.set_fork_copy_limit(pages.map(|pages| pages as u64 * PAGE_SIZE))?;
                Ok(0)
            }
        }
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
        Ok(pin.read(offset as u64, bytes)?)
    }

    fn device_write(&mut self, pin: &mut Pin, offset: usize, bytes: &[u8]) -> io::Result<()> {
        Ok(pin.write(offset as u64, bytes)?)
    }
}

/// Keeps the error as the cause, and has the kind of its errno.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(Self::from_raw_os_error(error.errno()).kind(), error)
    }
}
