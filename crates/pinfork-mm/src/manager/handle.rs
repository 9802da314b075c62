//! The manager itself: where address spaces, files and evidence come from.

use std::fs::File;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use super::error::Result;
use super::shared::Shared;
use super::{AddressSpace, Counters, Limit, MemoryFile, Options, PAGE_SIZE, Platform};
use crate::Identity;

/// The memory of one sandbox. Clones are handles to the same one.
///
/// It lasts until its last address space, file and pin are dropped too.
#[derive(Clone, Debug)]
pub struct Manager {
    shared: Arc<Shared>,
    identity: Identity,
}

impl Manager {
    /// Makes a manager with no memory in use.
    pub fn new(options: Options) -> Result<Self> {
        let identity = Identity::unique();
        Ok(Self {
            shared: Arc::new(Shared::new(options, identity.clone())?),
            identity,
        })
    }

    /// What evidence about this manager names, and what to tie its guests' providers to.
    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    /// Makes an empty address space with no memlock limit.
    pub fn address_space(&self, platform: impl Platform) -> Result<AddressSpace> {
        AddressSpace::new(&self.shared, Box::new(platform))
    }

    /// Makes an empty file.
    pub fn file(&self) -> Result<MemoryFile> {
        MemoryFile::new(&self.shared, None)
    }

    /// Makes a file that starts as a copy of a regular `file` of the host's, such as a library.
    ///
    /// Each page is read when it is first touched, so the copy shows changes that `file` has had by
    /// then. Nothing is ever written to `file`. The copy cannot be truncated or have holes punched.
    pub fn file_from_host(&self, file: File) -> Result<MemoryFile> {
        MemoryFile::new(&self.shared, Some(file))
    }

    /// The memfd that a [`Platform`] maps. Whoever has it can reach all guests' memory.
    ///
    /// It is longer than [`Limit::Memory`], and its length never changes.
    pub fn frames(&self) -> Result<BorrowedFd<'_>> {
        Ok(self.shared.memory()?.file())
    }

    /// Fills or trims the reserve to `bytes` of frames that the host has already allocated.
    ///
    /// A fork copies pinned pages into the reserve several times faster than into new frames.
    /// Nothing refills it by itself: call this again from a thread that has time, which does not
    /// hold up the others. Guests get the reserve as ordinary memory when there is no other.
    pub fn reserve(&self, bytes: u64) -> Result<()> {
        (self.shared.state()?.frames).set_reserve(bytes.div_ceil(PAGE_SIZE))
    }

    /// Gives the reserve and the [recycled](Options::recycle) frames back to the host.
    pub fn trim(&self) -> Result<()> {
        self.shared.state()?.frames.trim();
        Ok(())
    }

    /// The value of a limit. That of [`Limit::Memory`], if it was not set, is what would fit in the
    /// host and the cgroup if nothing else were there.
    pub fn limit(&self, limit: Limit) -> Result<u64> {
        Ok(self.shared.state()?.frames.options.get(limit))
    }

    /// What is in use now, and what has been copied so far.
    pub fn counters(&self) -> Result<Counters> {
        Ok(self.shared.state()?.frames.counters())
    }

    #[cfg(test)]
    pub(super) fn shared(&self) -> &Shared {
        &self.shared
    }
}
