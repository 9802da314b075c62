//! A process whose memory is resident and partly pinned: one of Linux's, and one of the manager's.

use std::any::Any;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use pinfork_mm::Access;
use pinfork_mm::manager::{
    AddressSpace, Advice, Error, Fault, Manager, Mapping, Options, Pin, Placement, Protection,
};

use crate::Result;
use crate::report::{Bench, timed};
use crate::sys::{Arena, Child, GUEST_START, Ring, Window, without_huge_pages};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum PageSize {
    Small,
    Huge,
}

pub(crate) trait Contestant {
    fn memory(&self) -> &Arena;

    /// Returns the child, which lives until it is dropped.
    fn fork(&self) -> Result<Box<dyn Any>>;

    /// Forks a child that reads every page and exits, and waits for it.
    fn run_reader(&self) -> Result<()>;

    /// Times a fork of memory that is all mapped and writable.
    fn time_fork(&self) -> Result<Duration> {
        self.memory().touch(Fault::Write);
        Ok(timed(|| self.fork())?.0)
    }

    /// Times a fork, and the parent's store to every page while the child lives.
    fn time_fork_and_stores(&self) -> Result<Duration> {
        self.memory().touch(Fault::Write);
        Ok(timed(|| self.fork().inspect(|_| self.memory().touch(Fault::Write)))?.0)
    }

    fn time_checkpoint(&self) -> Result<Duration> {
        Ok(timed(|| {
            self.run_reader()
                .map(|()| self.memory().touch(Fault::Write))
        })?
        .0)
    }
}

pub(crate) struct Linux {
    _pins: Vec<Ring>,
    memory: Arena,
}

impl Linux {
    pub(crate) fn new(bench: &Bench, pins: &[Range<u64>], pages: PageSize) -> Result<Self> {
        let memory = Arena::anonymous(bench.size, pages == PageSize::Huge)?;
        memory.touch(Fault::Write);
        let ring = |pins| Ring::new().and_then(|ring| ring.pin(&memory, pins).map(|()| ring));
        let rings: io::Result<_> = pins.chunks(Ring::MAX_BUFFERS).map(ring).collect();
        let rings = rings.map_err(|error| {
            format!("cannot pin with io_uring: {error}; run as root, on a host that allows it")
        })?;
        Ok(Self {
            _pins: rings,
            memory,
        })
    }
}

impl Contestant for Linux {
    fn memory(&self) -> &Arena {
        &self.memory
    }

    fn fork(&self) -> Result<Box<dyn Any>> {
        Ok(Box::new(Child::fork(None)?))
    }

    fn run_reader(&self) -> Result<()> {
        Ok(Child::fork(Some(&self.memory))?.wait()?)
    }
}

/// An address space that runs on live host mappings.
pub(crate) struct Guest {
    pub(crate) space: Arc<AddressSpace>,
    pub(crate) memory: Arena,
}

impl Guest {
    fn on_window(
        manager: &Manager,
        len: u64,
        make: impl FnOnce(Window) -> Result<AddressSpace, Error>,
    ) -> Result<Self> {
        let memory = Arena::reserved(len)?;
        let space = Arc::new(make(Window::new(
            &memory,
            manager.frames()?.try_clone_to_owned()?,
        ))?);
        memory.send_faults_to(&space);
        Ok(Self { space, memory })
    }

    /// With `len` bytes of private memory, untouched.
    pub(crate) fn new(manager: &Manager, len: u64) -> Result<Self> {
        let guest = Self::on_window(manager, len, |window| manager.address_space(window))?;
        let placement = Placement::Fixed(GUEST_START);
        (guest.space).map(placement, len, Protection::READ_WRITE, Mapping::Private)?;
        Ok(guest)
    }

    pub(crate) fn fork(&self, manager: &Manager) -> Result<Self> {
        Self::on_window(manager, self.memory.len(), |window| self.space.fork(window))
    }
}

pub(crate) struct Ours {
    _pins: Vec<Pin>,
    pub(crate) guest: Guest,
    pub(crate) manager: Manager,
}

impl Ours {
    pub(crate) fn new(
        bench: &Bench,
        options: Options,
        pins: &[Range<u64>],
        pages: PageSize,
    ) -> Result<Self> {
        let manager = Manager::new(options)?;
        let guest = Guest::new(&manager, bench.size)?;
        if pages == PageSize::Huge {
            guest
                .space
                .advise(GUEST_START, bench.size, Advice::HugePage)?;
            guest.memory.touch(Fault::Write);
        } else {
            // Left alone it would get huge pages, and a fork has less to do for those.
            without_huge_pages(|| guest.memory.touch(Fault::Write));
        }
        let pin = |range: &Range<u64>| {
            (guest.space).pin(
                GUEST_START + range.start,
                range.end - range.start,
                Access::ReadWrite,
            )
        };
        let pins = pins.iter().map(pin).collect::<Result<_, _>>()?;
        Ok(Self {
            _pins: pins,
            guest,
            manager,
        })
    }
}

impl Contestant for Ours {
    fn memory(&self) -> &Arena {
        &self.guest.memory
    }

    fn fork(&self) -> Result<Box<dyn Any>> {
        Ok(Box::new(self.guest.fork(&self.manager)?))
    }

    fn run_reader(&self) -> Result<()> {
        self.guest.fork(&self.manager)?.memory.touch(Fault::Read);
        Ok(())
    }
}
