//! The host kernel as the experiment's subject: this process is the parent, and its fork is real.

use std::io;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use super::sys::child::Child;
use super::sys::mapping::Mapping;
use super::{HostPin, Mapped, PinError, PinSources, Span, sys};
use crate::experiment::steps::PAGES;
use crate::{Access, Backing, Subject};

/// How long to wait for the user's other processes to give back locked memory.
const MEMLOCK_PATIENCE: Duration = Duration::from_secs(3);
/// Below this limit, in pages, the experiment is short of room even when it is alone.
const MEMLOCK_NEEDED: u64 = 8;

#[derive(Debug, thiserror::Error)]
pub(super) enum Error {
    #[error(transparent)]
    Pin(#[from] PinError),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("the pin source follows addresses instead of holding frames, so it can show nothing")]
    FollowsAddresses,
}

impl Error {
    pub(super) fn raw_os_error(&self) -> Option<i32> {
        match self {
            Self::Pin(error) => error.raw_os_error(),
            Self::Io(error) => error.raw_os_error(),
            Self::FollowsAddresses => None,
        }
    }
}

pub(super) struct Host {
    /// Narrowed to the one source under test.
    pub(super) sources: PinSources,
    pub(super) patience: Patience,
}

/// This process's mappings for one trial, or a child's copies of them.
#[derive(Default)]
pub(super) struct Space {
    mappings: Vec<(Arc<Mapping>, Backing)>,
    child: Option<Child>,
}

impl Space {
    fn find(&self, address: u64, len: usize) -> io::Result<(Span, &Mapping, Backing)> {
        let found = self.mappings.iter().find_map(|(mapping, backing)| {
            let offset = usize::try_from(address)
                .ok()?
                .checked_sub(mapping.as_ptr().addr())?;
            let span = Span::new(mapping.clone(), offset..offset.checked_add(len)?).ok()?;
            Some((span, &**mapping, *backing))
        });
        found.ok_or_else(|| io::Error::from_raw_os_error(libc::EFAULT))
    }
}

impl Subject for Host {
    type Space = Space;
    type Pin = HostPin;
    type Error = Error;

    fn page_size(&self, backing: Backing) -> Option<usize> {
        let page = sys::page_size();
        Some(match backing {
            Backing::Base => page,
            // What one page of 8-byte entries maps. Where that is wrong, no such page can be had.
            Backing::TransparentHuge | Backing::Hugetlb => (page * (page / 8)).min(1 << 30),
        })
    }

    fn new_space(&mut self) -> Result<Space, Error> {
        Ok(Space::default())
    }

    fn map(&mut self, space: &mut Space, len: usize, backing: Backing) -> Result<u64, Error> {
        let mapping = match backing {
            Backing::Base => Mapping::private(len),
            Backing::TransparentHuge => Mapping::transparent_huge(len),
            Backing::Hugetlb => Mapping::hugetlb(len),
        }?;
        let address = mapping.memory().addr().get();
        space.mappings.push((Arc::new(mapping), backing));
        Ok(address as u64)
    }

    fn read(&mut self, space: &mut Space, address: u64, bytes: &mut [u8]) -> Result<(), Error> {
        let (span, ..) = space.find(address, bytes.len())?;
        Ok(match &mut space.child {
            Some(child) => child.load(&span, bytes),
            None => span.load(0, bytes),
        }?)
    }

    fn write(&mut self, space: &mut Space, address: u64, bytes: &[u8]) -> Result<(), Error> {
        let (span, ..) = space.find(address, bytes.len())?;
        Ok(match &mut space.child {
            Some(child) => child.store(&span, bytes),
            None => span.store(0, bytes),
        }?)
    }

    fn fork(&mut self, parent: &mut Space) -> Result<Space, Error> {
        Ok(Space {
            mappings: parent.mappings.clone(),
            child: Some(Child::fork(PAGES * sys::page_size())?),
        })
    }

    fn pin(
        &mut self,
        space: &mut Space,
        address: u64,
        len: usize,
        access: Access,
    ) -> Result<HostPin, Error> {
        let (span, mapping, backing) = space.find(address, len)?;
        let pin = match backing {
            Backing::Base => self
                .patience
                .retry(|| self.sources.pin(span.clone(), access)),
            // A huge page is charged whole, so ranks that waited for room would start one by one.
            _ => self.sources.pin(span, access),
        }?;
        // With RDMAV_FORK_SAFE set, libibverbs has just hidden the pages from children. It is the
        // kernel that is on trial, not that workaround.
        mapping.let_children_inherit()?;
        Ok(pin)
    }

    fn device_read(&mut self, pin: &mut HostPin, at: usize, bytes: &mut [u8]) -> Result<(), Error> {
        Ok(pin.read(at, bytes)?)
    }

    fn device_write(&mut self, pin: &mut HostPin, at: usize, bytes: &[u8]) -> Result<(), Error> {
        Ok(pin.write(at, bytes)?)
    }
}

/// The time that one experiment may still spend waiting for locked memory.
///
/// io_uring charges `RLIMIT_MEMLOCK` to the user, not the process, and frees a closed ring some
/// tens of milliseconds later. So `ENOMEM` may only mean that other ranks of the job are starting.
#[derive(Default)]
pub(super) struct Patience(Duration);

impl Patience {
    pub(super) fn new() -> Self {
        let needed = MEMLOCK_NEEDED * sys::page_size() as u64;
        match sys::memlock_limit() {
            Some(limit) if limit >= needed => Self(MEMLOCK_PATIENCE),
            _ => Self(Duration::ZERO),
        }
    }

    pub(super) fn retry(
        &mut self,
        mut pin: impl FnMut() -> Result<HostPin, PinError>,
    ) -> Result<HostPin, PinError> {
        let mut pause = Duration::from_millis(1);
        loop {
            match pin() {
                Err(error) if error.raw_os_error() == Some(libc::ENOMEM) && !self.0.is_zero() => {}
                pinned => return pinned,
            }
            thread::sleep(pause);
            self.0 = self.0.saturating_sub(pause);
            pause = (2 * pause).min(Duration::from_millis(64));
        }
    }
}
