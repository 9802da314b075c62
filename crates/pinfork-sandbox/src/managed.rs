//! pinfork's own memory manager as a sandbox's kernel.

use std::io;

use pinfork_mm::manager::{Address, AddressSpace, Cpu, Manager, Platform};
use pinfork_mm::{Access, Identity};
use pinfork_provider::Errno;
use pinfork_uverbs::{PinMemory, Pinned};

use crate::kernel::Sealed;
use crate::{Kernel, Trial, TrialResult};

/// The [`Kernel`] of a sandbox that takes its memory from pinfork's [`Manager`].
///
/// A guest's [`space`](crate::Guest::space) is an [`AddressSpace`], which takes its `mmap`, its
/// page faults and the like. You supply only the [`Machine`] that guests run on.
#[derive(Debug)]
pub struct Managed<M> {
    manager: Manager,
    machine: M,
}

/// What the guests of a [`Managed`] sandbox run on: host processes, a vCPU, or an [`Interpreter`].
pub trait Machine: Sized {
    /// The page tables of one address space. The experiment and every guest get this same type.
    type Platform: Platform;

    /// Gives the experiment processes to work on, by [`Trial::on_probe_guest`] or
    /// [`Trial::on_cpus`].
    fn experiment(&self, trial: Trial<'_, Managed<Self>>) -> io::Result<TrialResult>;
}

impl<M: Machine> Managed<M> {
    /// The guests of `manager`, running on `machine`.
    pub fn new(manager: Manager, machine: M) -> Self {
        Self { manager, machine }
    }

    /// The manager, for its frames, files and counters.
    pub fn manager(&self) -> &Manager {
        &self.manager
    }

    /// The machine.
    pub fn machine(&self) -> &M {
        &self.machine
    }
}

impl<M: Machine> Kernel for Managed<M> {
    type Space = AddressSpace;
    type Platform = M::Platform;

    fn new_space(&self, platform: M::Platform) -> Result<AddressSpace, Errno> {
        Ok(self.manager.address_space(platform)?)
    }

    fn fork(&self, parent: &AddressSpace, platform: M::Platform) -> Result<AddressSpace, Errno> {
        Ok(parent.fork(platform)?)
    }

    fn pin(
        &self,
        space: &AddressSpace,
        address: u64,
        len: u64,
        access: Access,
    ) -> Result<Pinned, Errno> {
        PinMemory::pin(space, address, len, access)
    }

    fn experiment(&self, trial: Trial<'_, Self>) -> io::Result<TrialResult> {
        self.machine.experiment(trial)
    }

    /// The manager's guard refutes this identity if it ever has to stop a change.
    fn identity(&self, _: Sealed) -> Identity {
        self.manager.identity().clone()
    }
}

/// A [`Machine`] with no page tables, as an emulator is.
///
/// Its guests' every load and store is a call of [`AddressSpace::read`] or
/// [`AddressSpace::write`], and their platform is `()`.
#[derive(Clone, Copy, Debug)]
pub struct Interpreter;

impl Machine for Interpreter {
    type Platform = ();

    fn experiment(&self, trial: Trial<'_, Managed<Self>>) -> io::Result<TrialResult> {
        Ok(trial.on_cpus(|| Ok(Self)))
    }
}

impl Cpu for Interpreter {
    type Platform = ();

    fn platform(&self) {}

    fn load(&mut self, space: &AddressSpace, address: Address, bytes: &mut [u8]) -> io::Result<()> {
        Ok(space.read(address, bytes)?)
    }

    fn store(&mut self, space: &AddressSpace, address: Address, bytes: &[u8]) -> io::Result<()> {
        Ok(space.write(address, bytes)?)
    }
}
