//! The host kernel as the experiment's subject: this process is the parent, and its fork is real.
//!
//! Only this process maps, pins and forks. Its children load and store.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use rustix::param::page_size;
use rustix::process::{Resource, getrlimit};

use super::sys::child::Child;
use super::sys::mapping::Pinnable;
use super::{HostPin, Mapped, PinError, PinSources, Span};
use crate::{Access, Backing, Feature, Identity, Processes, Request, Subject};

/// How long to wait for the user's other processes to give back locked memory.
const MEMLOCK_PATIENCE: Duration = Duration::from_secs(3);
/// Below this limit, in pages, the experiment is short of room even when it is alone.
const MEMLOCK_NEEDED: u64 = 8;
/// The step on a huge page zeroes it and copies it. With 64 KiB pages, it would be 512 MiB.
const MAX_HUGE_PAGE: usize = 32 << 20;
/// x86-64 has hugetlb pages of this size, and so has arm64 whatever its ordinary pages are.
const HUGETLB_PAGE: usize = 2 << 20;

#[derive(Debug, thiserror::Error)]
pub(super) enum Error {
    #[error(transparent)]
    Pin(#[from] PinError),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("the pin source follows addresses instead of holding frames, so it can show nothing")]
    FollowsAddresses,
    #[error("this process's next child would be the init of a new PID namespace, and end it")]
    NamespaceWithoutInit,
}

type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub(super) fn raw_os_error(&self) -> Option<i32> {
        match self {
            Self::Pin(error) => error.raw_os_error(),
            Self::Io(error) => error.raw_os_error(),
            Self::FollowsAddresses | Self::NamespaceWithoutInit => None,
        }
    }
}

pub(super) struct Host {
    /// Narrowed to the one source under test.
    pub(super) sources: PinSources,
    pub(super) patience: Patience,
}

/// This process's mappings for one script, or a child's copies of them.
#[derive(Default)]
pub(super) struct Space {
    /// With `None` for that of a file.
    mappings: Vec<(Arc<Pinnable>, Option<Backing>)>,
    child: Option<Child>,
}

/// Some bytes of a mapping.
struct Found<'a> {
    mapping: &'a Arc<Pinnable>,
    backing: Option<Backing>,
    range: Range<usize>,
}

impl Found<'_> {
    fn span(self) -> io::Result<Span> {
        Span::new(self.mapping.clone(), self.range)
    }
}

impl Space {
    fn add(&mut self, mapping: Pinnable, backing: Option<Backing>) -> u64 {
        let address = mapping.memory().addr().get();
        self.mappings.push((Arc::new(mapping), backing));
        address as u64
    }

    fn find(&self, address: u64, len: usize) -> io::Result<Found<'_>> {
        let found = self.mappings.iter().find_map(|&(ref mapping, backing)| {
            let memory = mapping.memory();
            let start = (usize::try_from(address).ok()?).checked_sub(memory.addr().get())?;
            (start.checked_add(len)? <= memory.len()).then_some(Found {
                mapping,
                backing,
                range: start..start + len,
            })
        });
        found.ok_or_else(|| io::Error::from_raw_os_error(libc::EFAULT))
    }
}

/// The size of a huge page of `backing`, where ordinary ones have `page` bytes.
fn huge_page_size(backing: Backing, page: usize) -> usize {
    // What one page of 8-byte entries maps. Where that is wrong, no such page can be had.
    let table = page * (page / 8);
    table.min(match backing {
        Backing::Hugetlb => HUGETLB_PAGE,
        _ => 1 << 30,
    })
}

fn huge_page(backing: Backing, len: usize) -> io::Result<Pinnable> {
    match backing {
        _ if len > MAX_HUGE_PAGE => Err(io::Error::other(format!("one has {} MiB", len >> 20))),
        Backing::Hugetlb => Pinnable::hugetlb(len),
        _ => Pinnable::transparent_huge(len),
    }
}

impl Processes for Host {
    type Space = Space;
    type Error = Error;

    fn page_size(&self, backing: Backing) -> Option<usize> {
        Some(match backing {
            Backing::Base => page_size(),
            huge => huge_page_size(huge, page_size()),
        })
    }

    fn new_space(&mut self) -> Result<Space> {
        Ok(Space::default())
    }

    fn map(&mut self, space: &mut Space, len: usize, backing: Backing) -> Result<u64> {
        let mapping = match backing {
            Backing::Base => Pinnable::private(len),
            huge => huge_page(huge, len),
        };
        Ok(space.add(mapping?, Some(backing)))
    }

    fn read(&mut self, space: &mut Space, address: u64, bytes: &mut [u8]) -> Result<()> {
        let span = space.find(address, bytes.len())?.span()?;
        Ok(match &mut space.child {
            Some(child) => child.load(&span, bytes),
            None => span.load(0, bytes),
        }?)
    }

    fn write(&mut self, space: &mut Space, address: u64, bytes: &[u8]) -> Result<()> {
        let span = space.find(address, bytes.len())?.span()?;
        Ok(match &mut space.child {
            Some(child) => child.store(&span, bytes),
            None => span.store(0, bytes),
        }?)
    }

    fn fork(&mut self, parent: &mut Space) -> Result<Space> {
        Ok(Space {
            mappings: parent.mappings.clone(),
            child: Some(Child::fork()?),
        })
    }

    fn lacks(&self, feature: Feature) -> bool {
        use Feature::{Fork, PrivateFiles, Protect, Remap, SharedFiles};
        !matches!(feature, Fork | Protect | Remap | SharedFiles | PrivateFiles)
    }

    fn exit(&mut self, space: Space) -> Result<()> {
        drop(space);
        Ok(())
    }

    fn replace(&mut self, space: &mut Space, address: u64, len: usize) -> Result<()> {
        let found = space.find(address, len)?;
        Ok(found.mapping.replace(found.range)?)
    }

    fn request(&mut self, space: &mut Space, request: Request<'_>) -> Result<u64> {
        match request {
            Request::Protect {
                address,
                len,
                access,
            } => {
                let found = space.find(address, len)?;
                found.mapping.protect(found.range, access)?;
                Ok(address)
            }
            Request::Remap { address, len } => {
                let found = space.find(address, len)?;
                let (moved, backing) = (found.mapping.move_out(found.range)?, found.backing);
                Ok(space.add(moved, backing))
            }
            Request::MapFile { contents, sharing } => {
                Ok(space.add(Pinnable::file(contents, sharing)?, None))
            }
            _ => Err(io::Error::from(io::ErrorKind::Unsupported).into()),
        }
    }
}

impl Subject for Host {
    type Pin = HostPin;

    fn identity(&self) -> Identity {
        Identity::HOST
    }

    fn unpin(&mut self, pin: HostPin) -> Result<()> {
        drop(pin);
        Ok(())
    }

    fn pin(&mut self, space: &mut Space, at: u64, len: usize, access: Access) -> Result<HostPin> {
        let found = space.find(at, len)?;
        let (mapping, backing, span) = (found.mapping, found.backing, found.span()?);
        let pin = match backing {
            Some(Backing::Base) => (self.patience).retry(|| self.sources.pin(span.clone(), access)),
            // A huge page is charged whole, so ranks that waited for room would start one by one.
            // A file may be on huge pages too.
            _ => self.sources.pin(span, access),
        }?;
        // With RDMAV_FORK_SAFE set, libibverbs has just hidden the pages from children. It is the
        // kernel that is on trial, not that workaround. Recent kernels refuse the advice for
        // hugetlb, and if it was needed, the child's load says so.
        match mapping.let_children_inherit() {
            Err(error) if backing != Some(Backing::Hugetlb) => Err(error.into()),
            _ => Ok(pin),
        }
    }

    fn device_read(&mut self, pin: &mut HostPin, at: usize, bytes: &mut [u8]) -> Result<()> {
        Ok(pin.read(at, bytes)?)
    }

    fn device_write(&mut self, pin: &mut HostPin, at: usize, bytes: &[u8]) -> Result<()> {
        Ok(pin.write(at, bytes)?)
    }
}

/// The soft `RLIMIT_MEMLOCK` in bytes, or `None` if there is none.
pub(super) fn memlock_limit() -> Option<u64> {
    getrlimit(Resource::Memlock).current
}

/// The time that one experiment may still spend waiting for locked memory.
///
/// io_uring charges `RLIMIT_MEMLOCK` to the user, not the process, and frees a closed ring some
/// tens of milliseconds later. So `ENOMEM` may only mean that other ranks of the job are starting.
#[derive(Default)]
pub(super) struct Patience(Duration);

impl Patience {
    pub(super) fn new() -> Self {
        let needed = MEMLOCK_NEEDED * page_size() as u64;
        match memlock_limit() {
            Some(limit) if limit >= needed => Self(MEMLOCK_PATIENCE),
            _ => Self(Duration::ZERO),
        }
    }

    pub(super) fn retry(
        &mut self,
        mut pin: impl FnMut() -> std::result::Result<HostPin, PinError>,
    ) -> std::result::Result<HostPin, PinError> {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn with_64_kib_pages_no_step_touches_512_mib() {
        let transparent = huge_page_size(Backing::TransparentHuge, 64 << 10);
        let refusal = huge_page(Backing::TransparentHuge, transparent).unwrap_err();
        assert_eq!(refusal.to_string(), "one has 512 MiB");
        assert_eq!(huge_page_size(Backing::Hugetlb, 64 << 10), 2 << 20);
    }
}
