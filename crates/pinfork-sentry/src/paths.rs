//! `open`, `access` and `stat`. The sentry's own devices come first, and the host's files if they are shared.

use pinfork_sandbox::CharDevice;

use crate::dma::{self, Dma};
use crate::kernel::Kernel;
use crate::netlink;
use crate::share;
use crate::task::{CallError, CallResult, Task};

enum Target {
    Dma,
    Uverbs(CharDevice),
    Host,
}

impl Kernel {
    fn look_up(&self, path: &[u8]) -> CallResult<Target> {
        let target = match path.strip_prefix(netlink::FOLDER) {
            Some(name) => self
                .sandbox
                .nodes()
                .into_iter()
                .find(|node| node.name().as_bytes() == name)
                .map(Target::Uverbs),
            None if path == dma::PATH => Some(Target::Dma),
            None => self.share.as_ref().map(|_| Target::Host),
        };
        target.ok_or(CallError::Errno(libc::ENOENT))
    }

    pub(crate) fn open(&self, task: &Task, folder: i32, path: u64, flags: i32) -> CallResult {
        let path = task.read_path(path)?;
        match self.look_up(&path)? {
            Target::Dma => task.descriptors.open(Dma::new(&self.pin_sources), flags),
            Target::Uverbs(node) => task.open_device(&node, flags),
            Target::Host => share::open(task, folder, &path, flags),
        }
    }

    /// `faccessat`. Every guest may read and write the sentry's own devices.
    pub(crate) fn access(&self, task: &Task, folder: i32, path: u64, mode: i32) -> CallResult {
        let path = task.read_path(path)?;
        match self.look_up(&path)? {
            Target::Host => share::access(task, folder, &path, mode),
            _ if mode & libc::X_OK != 0 => Err(CallError::Errno(libc::EACCES)),
            _ => Ok(0),
        }
    }

    /// `newfstatat`.
    pub(crate) fn stat(
        &self,
        task: &Task,
        folder: i32,
        path: u64,
        status_at: u64,
        flags: i32,
    ) -> CallResult {
        let path = task.read_path(path)?;
        if path.is_empty() && flags & libc::AT_EMPTY_PATH != 0 {
            return task.fstat(folder, status_at);
        }
        let status = match self.look_up(&path)? {
            Target::Dma => dma::STATUS,
            Target::Uverbs(node) => netlink::status(&node),
            Target::Host => share::stat(task, folder, &path, flags)?,
        };
        task.write_words(status_at, status)
    }
}

impl Task {
    pub(crate) fn fstat(&self, fd: i32, status_at: u64) -> CallResult {
        self.write_words(status_at, self.descriptors.get(fd)?.file.status()?)
    }
}
