//! `flock` and the locks of `fcntl`. All are the host's, so other sandboxes respect them too.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::fs::{FlockOperation, OFlags, flock};

use super::{HostFile, OpenFile, reopen};
use crate::kernel::Task;
use crate::kernel::errno::{Errno, Result, require};
use crate::kernel::process::Id;
use crate::kernel::sys::{self, RangeLock};

/// The host cannot be asked to wake us for a lock, so a waiting call tries again after so long.
const RETRY: Duration = Duration::from_millis(5);

/// A process, and a file's device and inode.
type Holder = (Id, (u64, u64));

/// The host sees one process, the sentry. So each guest process holds its locks on a file through an
/// open file of its own.
#[derive(Default)]
pub(in crate::kernel) struct Locks(Mutex<BTreeMap<Holder, Arc<OwnedFd>>>);

impl Locks {
    fn file_of(&self, pid: Id, open: &OpenFile) -> Result<Arc<OwnedFd>> {
        let holder = (pid, open.file.status()?.identity());
        let mut files = self.0.lock();
        if let Some(file) = files.get(&holder) {
            return Ok(Arc::clone(file));
        }
        let access = match (open.can_read(), open.can_write()) {
            (true, true) => OFlags::RDWR,
            (false, true) => OFlags::WRONLY,
            (_, false) => OFlags::RDONLY,
        };
        // Its later locks may come through a descriptor that was opened in another way.
        let is_fixed = (open.as_a::<HostFile>()).is_some_and(|file| !file.can_change());
        let widest = if is_fixed { access } else { OFlags::RDWR };
        let lockable = open.file.lockable()?;
        let file = Arc::new(reopen(lockable, widest).or_else(|_| reopen(lockable, access))?);
        files.insert(holder, Arc::clone(&file));
        Ok(file)
    }

    /// A process loses its locks on a file when it closes any descriptor of that file.
    pub(super) fn release(&self, pid: Id, closed: &OpenFile) {
        let mut files = self.0.lock();
        if !files.is_empty()
            && let Ok(status) = closed.file.status()
        {
            files.remove(&(pid, status.identity()));
        }
    }

    pub(in crate::kernel) fn release_process(&self, pid: Id) {
        self.0.lock().retain(|&(holder, _), _| holder != pid);
    }
}

impl Task {
    fn retry(&self, waits: bool, mut attempt: impl FnMut() -> Result<()>) -> Result {
        loop {
            match attempt() {
                Err(Errno::EAGAIN) if waits => self.sleep(&[], Some(RETRY))?,
                result => return result.map(|()| 0),
            }
        }
    }

    pub(in crate::kernel) fn flock(&self, fd: i32, operation: i32) -> Result {
        let open = self.file(fd)?;
        let host_operation = match operation & !libc::LOCK_NB {
            libc::LOCK_SH => FlockOperation::NonBlockingLockShared,
            libc::LOCK_EX => FlockOperation::NonBlockingLockExclusive,
            libc::LOCK_UN => FlockOperation::NonBlockingUnlock,
            _ => return Err(Errno::EINVAL),
        };
        let file = open.file.lockable()?;
        self.retry(operation & libc::LOCK_NB == 0, || {
            Ok(flock(file, host_operation)?)
        })
    }

    pub(super) fn lock_range(&self, open: &OpenFile, command: i32, lock_at: u64) -> Result {
        let mut lock: RangeLock = self.read(lock_at)?;
        let start = match lock.whence.into() {
            libc::SEEK_SET => 0,
            libc::SEEK_CUR => open.file.seek(0, libc::SEEK_CUR)?,
            libc::SEEK_END => open.file.status()?.size,
            _ => return Err(Errno::EINVAL),
        };
        lock.start = lock
            .start
            .checked_add_unsigned(start)
            .ok_or(Errno::EINVAL)?;
        (lock.whence, lock.pid) = (0, 0);

        let is_the_process = [libc::F_GETLK, libc::F_SETLK, libc::F_SETLKW].contains(&command);
        let own = is_the_process
            .then(|| self.kernel.locks.file_of(self.pid, open))
            .transpose()?;
        let file = match &own {
            Some(own) => own.as_fd(),
            None => open.file.lockable()?,
        };
        if [libc::F_GETLK, libc::F_OFD_GETLK].contains(&command) {
            return self.write(lock_at, &sys::test_lock(file, lock)?);
        }
        match lock.kind.into() {
            libc::F_RDLCK => require(open.can_read(), Errno::EBADF)?,
            libc::F_WRLCK => require(open.can_write(), Errno::EBADF)?,
            _ => {}
        }
        let waits = [libc::F_SETLKW, libc::F_OFD_SETLKW].contains(&command);
        self.retry(waits, || sys::set_lock(file, lock))
    }
}
