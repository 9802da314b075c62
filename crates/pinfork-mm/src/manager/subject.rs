//! The manager as a subject of the experiment.

use std::io;

use super::cpu::SoftwareCpu;
use super::{
    Address, AddressSpace, Advice, Cpu, Error, Manager, Mapping, PAGE_SIZE, Pin, Placement,
    Protection, Remap,
};
use crate::{Access, Backing, Experiment, Gap, Identity, Report, Sharing, Subject};

/// What a guest gets for [`Advice::HugePage`].
const HUGE_PAGE_SIZE: u64 = 2 << 20;

impl Manager {
    /// Runs the [brief](Experiment::brief) experiment on this manager alone, with page tables in software.
    ///
    /// That leaves out your [`Platform`](super::Platform), so the evidence is not
    /// [complete](crate::Evidence::is_complete). Use [`subject`](Self::subject) or the
    /// probe guest to cover it.
    ///
    /// Its forks count in the [`counters`](Self::counters) and draw on the reserve, as a guest's do.
    pub fn confirm(&self) -> Report {
        let mut subject = self.subject(|| Ok(SoftwareCpu::new(self)));
        let mut findings = Experiment::default().brief().findings(&mut subject);
        let why = "no load or store went through the Platform that guests run on";
        findings.gaps.left_out.push(Gap::new(None, why));
        findings.judge(self.identity().clone())
    }

    /// This manager on your platform, for [`confirm`](crate::confirm). Each of the experiment's
    /// address spaces runs on a CPU from `new_cpu`.
    pub fn subject<C: Cpu>(
        &self,
        new_cpu: impl FnMut() -> io::Result<C>,
    ) -> impl Subject<Error = io::Error> {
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

struct OnCpus<'a, F> {
    manager: &'a Manager,
    has_huge_pages: bool,
    new_cpu: F,
}

/// The space comes first, so that it is gone before its CPU.
struct Running<C> {
    space: AddressSpace,
    cpu: C,
}

impl<C> Running<C> {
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

impl<C: Cpu, F: FnMut() -> io::Result<C>> Subject for OnCpus<'_, F> {
    type Space = Running<C>;
    type Pin = Pin;
    type Error = io::Error;

    fn identity(&self) -> Option<Identity> {
        Some(self.manager.identity().clone())
    }

    fn page_size(&self, backing: Backing) -> Option<usize> {
        match backing {
            Backing::Base => PAGE_SIZE.try_into().ok(),
            Backing::TransparentHuge if self.has_huge_pages => HUGE_PAGE_SIZE.try_into().ok(),
            Backing::TransparentHuge | Backing::Hugetlb => None,
        }
    }

    fn new_space(&mut self) -> io::Result<Running<C>> {
        let cpu = (self.new_cpu)()?;
        let space = self.manager.address_space(cpu.platform())?;
        Ok(Running { space, cpu })
    }

    fn map(&mut self, process: &mut Running<C>, len: usize, backing: Backing) -> io::Result<u64> {
        let address = match backing {
            Backing::Base => process.map(Placement::Anywhere, len as u64, Mapping::Private)?,
            _ => map_huge(&process.space, len as u64)?,
        };
        Ok(address.get())
    }

    fn read(&mut self, process: &mut Running<C>, address: u64, bytes: &mut [u8]) -> io::Result<()> {
        (process.cpu).load(&process.space, Address::new(address), bytes)
    }

    fn write(&mut self, process: &mut Running<C>, address: u64, bytes: &[u8]) -> io::Result<()> {
        (process.cpu).store(&process.space, Address::new(address), bytes)
    }

    fn fork(&mut self, parent: &mut Running<C>) -> io::Result<Running<C>> {
        let cpu = (self.new_cpu)()?;
        let space = parent.space.fork(cpu.platform())?;
        Ok(Running { space, cpu })
    }

    fn pin(
        &mut self,
        process: &mut Running<C>,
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

    fn replace(&mut self, process: &mut Running<C>, at: u64, len: usize) -> io::Result<Option<()>> {
        let placement = Placement::Fixed(Address::new(at));
        process.map(placement, len as u64, Mapping::Private)?;
        Ok(Some(()))
    }

    fn protect(
        &mut self,
        process: &mut Running<C>,
        address: u64,
        len: usize,
        access: Access,
    ) -> io::Result<Option<()>> {
        let protection = match access {
            Access::ReadOnly => Protection::READ,
            Access::ReadWrite => Protection::READ_WRITE,
        };
        (process.space).protect(Address::new(address), len as u64, protection)?;
        Ok(Some(()))
    }

    fn remap(&mut self, process: &mut Running<C>, at: u64, len: usize) -> io::Result<Option<u64>> {
        let len = len as u64;
        let target = process.map(Placement::Anywhere, len, Mapping::Private)?;
        let moved = (process.space).remap(Address::new(at), len, len, Remap::To(target))?;
        Ok(Some(moved.get()))
    }

    fn map_file(
        &mut self,
        process: &mut Running<C>,
        contents: &[u8],
        sharing: Sharing,
    ) -> io::Result<Option<u64>> {
        let file = self.manager.file()?;
        file.write(0, contents)?;
        let mapping = match sharing {
            Sharing::Private => Mapping::PrivateFile(&file, 0),
            Sharing::Shared => Mapping::SharedFile(&file, 0),
        };
        let address = process.map(Placement::Anywhere, contents.len() as u64, mapping)?;
        Ok(Some(address.get()))
    }

    fn limit_memory(
        &mut self,
        of: &mut Running<C>,
        pages: Option<usize>,
    ) -> io::Result<Option<()>> {
        let bytes = pages.map(|pages| pages as u64 * PAGE_SIZE);
        Ok(Some(of.space.set_fork_copy_limit(bytes)?))
    }
}

/// Keeps the error as the cause, and has the kind of its errno.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(Self::from_raw_os_error(error.errno()).kind(), error)
    }
}
