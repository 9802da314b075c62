//! The caller's process id and descriptors, which are the sandbox kernel's to keep.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;

use pinfork_provider::Errno;

use crate::File;

/// The thread that makes a call: its process id, and its table of descriptors.
pub trait Task {
    /// What `getpid` gives it.
    fn pid(&self) -> u32;

    /// Gives `file` the lowest free descriptor, or fails with `EMFILE`.
    fn install(&mut self, file: File, close_on_exec: bool) -> Result<i32, Errno>;

    /// The file behind `descriptor`, if that is open and is one of pinfork's.
    fn file(&self, descriptor: i32) -> Option<File>;

    /// A copy of the host's descriptor behind `descriptor`, if the guest may register that with a
    /// card as a dma-buf, as GPUDirect jobs do. Linux checks that it is one.
    ///
    /// The default is for a kernel whose guests have none.
    fn dma_buf(&self, descriptor: i32) -> Option<OwnedFd> {
        let _ = descriptor;
        None
    }

    /// Takes back what [`install`](Self::install) gave, when the guest could not be told of it.
    fn close(&mut self, descriptor: i32);
}

/// A [`Task`] that has only pinfork's files, for a first embedding or a test.
///
/// Its descriptors run from 3 to 1,023. A real kernel implements [`Task`] on its own table.
#[derive(Clone, Debug)]
pub struct SimpleTask {
    pid: u32,
    files: BTreeMap<i32, File>,
}

impl SimpleTask {
    /// The process `pid`, with no file open.
    pub fn new(pid: u32) -> Self {
        Self {
            pid,
            files: BTreeMap::new(),
        }
    }

    /// Its child `pid`, which has the same files.
    pub fn fork(&self, pid: u32) -> Self {
        Self {
            pid,
            files: self.files.clone(),
        }
    }
}

impl Task for SimpleTask {
    fn pid(&self) -> u32 {
        self.pid
    }

    /// It has no `exec`, so nothing is closed on that.
    fn install(&mut self, file: File, _close_on_exec: bool) -> Result<i32, Errno> {
        let free = (3..1024).find(|descriptor| !self.files.contains_key(descriptor));
        let descriptor = free.ok_or(Errno::EMFILE)?;
        self.files.insert(descriptor, file);
        Ok(descriptor)
    }

    fn file(&self, descriptor: i32) -> Option<File> {
        self.files.get(&descriptor).cloned()
    }

    fn close(&mut self, descriptor: i32) {
        self.files.remove(&descriptor);
    }
}
