//! A guest's calls on the only kind of file that there is without a host: a socket.

use alloc::sync::Arc;
use core::time::Duration;

use pinfork_provider::syscall::{self, Arch, Outcome};
use pinfork_provider::{CharDevice, Errno, Sender, Socket};
use spin::mutex::{SpinMutex, SpinMutexGuard};

use super::Guest;
use crate::Mapping;
use crate::failure::{Failure, Result};
use crate::sys::calls::Progress;
use crate::sys::runtime::now;
use crate::sys::task::Descriptors;

const S_IFSOCK: u32 = 0o140_000;

#[derive(Clone, Debug)]
pub(crate) struct File(Arc<SpinMutex<Socket>>);

impl File {
    pub(crate) fn mode(&self) -> u32 {
        S_IFSOCK | 0o777
    }

    pub(crate) fn node(&self) -> Option<&CharDevice> {
        None
    }

    /// Its holder may sleep in a callback, so to spin for it could hang a kernel.
    fn lock(&self) -> Result<SpinMutexGuard<'_, Socket>> {
        let message = "without std, a file takes one call at a time; guard it with a lock";
        let socket = self.0.try_lock();
        socket.ok_or_else(|| Failure::new(Errno::EBUSY, message))
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Call {
    /// `None` if pinfork has nothing to do with such calls.
    decoded: Option<syscall::Call>,
    waiting_since: Option<Duration>,
}

impl Call {
    pub(crate) fn new(arch: Arch, number: u64, arguments: [u64; 6]) -> Self {
        Self {
            decoded: syscall::Call::decode(arch, number, arguments),
            waiting_since: None,
        }
    }

    pub(crate) fn interrupted(&self) -> core::result::Result<u64, Errno> {
        match &self.decoded {
            Some(decoded) => decoded.interrupted(),
            None => Err(Errno::EINTR),
        }
    }
}

pub(crate) fn syscall(guest: &Guest, call: &mut Call, task: &mut Descriptors) -> Result<Progress> {
    let Some(decoded) = &mut call.decoded else {
        return Ok(Progress::NotOurs);
    };
    let Some(descriptor) = decoded.descriptor() else {
        let result = open_socket(guest, decoded, task);
        return Ok(Progress::Done { result, wake: 0 });
    };
    let Some(file) = task.file(descriptor) else {
        return Ok(Progress::NotOurs);
    };
    if let Some(since) = call.waiting_since.take() {
        decoded.waited(now().saturating_sub(since));
    }
    // The provider of another sandbox tells this sender 0.
    let sender = Sender::new(task.pid(), guest.sandbox.identity());
    let outcome = file.lock()?.call(decoded, sender, guest.space());
    Ok(match outcome {
        Outcome::Done { result, wake, .. } => Progress::Done { result, wake },
        Outcome::Wait { timeout, .. } => {
            call.waiting_since = Some(now());
            Progress::Wait { timeout }
        }
    })
}

fn open_socket(
    guest: &Guest,
    call: &syscall::Call,
    task: &mut Descriptors,
) -> core::result::Result<u64, Errno> {
    let socket = guest.sandbox.0.provider.open(call)?;
    let file = File(Arc::new(SpinMutex::new(socket)));
    let descriptor = task.install(file, call.closes_on_exec())?;
    u64::try_from(descriptor).or(Err(Errno::EBADF))
}

pub(crate) fn poll(file: &File) -> Result<i16> {
    Ok(file.lock()?.poll())
}

pub(crate) fn readiness(_: &File) -> Result<i32> {
    let message = "this library was built without std, and has no descriptors; use call->wake";
    Err(Failure::new(Errno::EOPNOTSUPP, message))
}

pub(crate) fn mmap(_: &File, _flags: i32, _offset: u64) -> Result<(i32, Mapping)> {
    Err(Errno::ENODEV.into())
}
