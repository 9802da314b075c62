//! A kernel that the sandbox takes for an embedder's own, with the faults that once gave a false 1.

use std::cell::{Cell, RefCell};
use std::io;

use pinfork_sandbox::manager::{Address, AddressSpace, Mapping, Options, Placement, Protection};
use pinfork_sandbox::{
    Access, Backing, Errno, Feature, Guest, GuestMemory, Interpreter, Kernel, Managed, Pinned,
    Processes, Request, Sandbox, Trial, TrialResult,
};

use crate::process::managed;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    ForkSharesPinnedPages,
    PinIsACopy,
    PinIsTooShort,
    PinStartsAtItsPage,
    /// A mapping over pinned pages changes what is at the pin's address.
    DeviceFollowsAddresses,
    /// It does not declare that it lacks what it has not implemented.
    ClaimsEveryFeature,
    ExperimentCannotStart,
    /// Its fork shares pinned pages, and it tells the experiment that it has none.
    HidesItsFork,
}

pub(crate) struct OwnKernel {
    pub(crate) fault: Cell<Option<Fault>>,
    /// If it is set, the experiment is given the guests of this sandbox in place of its own.
    pub(crate) stand_in: RefCell<Option<Sandbox<Self>>>,
    pub(crate) experiments: Cell<usize>,
    sound: Managed<Interpreter>,
    plain_cow: Managed<Interpreter>,
}

impl OwnKernel {
    pub(crate) fn new(fault: Option<Fault>) -> Self {
        Self {
            fault: Cell::new(fault),
            stand_in: RefCell::new(None),
            experiments: Cell::new(0),
            sound: managed(Options::default()),
            plain_cow: managed(Options::default().plain_copy_on_write()),
        }
    }

    fn has(&self, fault: Fault) -> bool {
        self.fault.get() == Some(fault)
    }
}

impl Kernel for OwnKernel {
    type Space = AddressSpace;
    type Platform = ();

    fn new_space(&self, (): ()) -> Result<AddressSpace, Errno> {
        if self.has(Fault::ForkSharesPinnedPages) || self.has(Fault::HidesItsFork) {
            self.plain_cow.new_space(())
        } else {
            self.sound.new_space(())
        }
    }

    fn fork(&self, parent: &AddressSpace, (): ()) -> Result<AddressSpace, Errno> {
        Ok(parent.fork(())?)
    }

    fn pin(
        &self,
        space: &AddressSpace,
        address: u64,
        len: u64,
        access: Access,
    ) -> Result<Pinned, Errno> {
        let pin = |space: &AddressSpace, address, len| self.sound.pin(space, address, len, access);
        match self.fault.get() {
            Some(Fault::PinIsACopy) => pin(&space.fork(())?, address, len),
            Some(Fault::PinIsTooShort) => pin(space, address, len.div_ceil(2)),
            Some(Fault::PinStartsAtItsPage) => pin(space, address - address % 4096, len),
            _ => pin(space, address, len),
        }
    }

    fn experiment(&self, trial: Trial<'_, Self>) -> io::Result<TrialResult> {
        self.experiments.update(|count| count + 1);
        if self.has(Fault::ExperimentCannotStart) {
            return Err(io::Error::other("there is no CPU to spare"));
        }
        let stand_in = self.stand_in.borrow().clone();
        let sandbox = stand_in.unwrap_or_else(|| trial.sandbox().clone());
        Ok(trial.on(Calls(sandbox)))
    }
}

struct Calls(Sandbox<OwnKernel>);

type Space = Guest<OwnKernel>;

fn map(space: &Space, placement: Placement, len: usize) -> Result<u64, Errno> {
    let (space, writable) = (space.space(), Protection::READ_WRITE);
    let start = space.map(placement, len as u64, writable, Mapping::Private)?;
    Ok(start.get())
}

impl Processes for Calls {
    type Space = Space;
    type Error = Errno;

    fn lacks(&self, feature: Feature) -> bool {
        match self.0.kernel().fault.get() {
            Some(Fault::ClaimsEveryFeature) => false,
            Some(Fault::HidesItsFork) => true,
            _ => feature != Feature::Fork,
        }
    }

    fn page_size(&self, backing: Backing) -> Option<usize> {
        (backing == Backing::Base).then_some(4096)
    }

    fn new_space(&mut self) -> Result<Space, Errno> {
        self.0.spawn(())
    }

    fn map(&mut self, space: &mut Space, len: usize, _: Backing) -> Result<u64, Errno> {
        map(space, Placement::Anywhere, len)
    }

    fn read(&mut self, space: &mut Space, address: u64, bytes: &mut [u8]) -> Result<(), Errno> {
        space.read(address, bytes)
    }

    fn write(&mut self, space: &mut Space, address: u64, bytes: &[u8]) -> Result<(), Errno> {
        space.write(address, bytes)
    }

    fn fork(&mut self, parent: &mut Space) -> Result<Space, Errno> {
        if self.lacks(Feature::Fork) {
            return Err(Errno::ENOSYS);
        }
        parent.fork(())
    }

    fn exit(&mut self, _: Space) -> Result<(), Errno> {
        Ok(())
    }

    fn replace(&mut self, space: &mut Space, address: u64, len: usize) -> Result<(), Errno> {
        if self.0.kernel().has(Fault::DeviceFollowsAddresses) {
            return space.write(address, &vec![0; len]);
        }
        map(space, Placement::Fixed(Address::new(address)), len).map(drop)
    }

    fn request(&mut self, _: &mut Space, _: Request<'_>) -> Result<u64, Errno> {
        Err(Errno::ENOSYS)
    }
}
