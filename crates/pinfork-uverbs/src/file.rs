//! A guest's open `/dev/infiniband/uverbsN`.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use pinfork_provider::Errno;

use crate::abi::VERBS_IOCTL;
use crate::call::Call;
use crate::context::{Context, Made};
use crate::limits::Charge;
use crate::translate::translate;
use crate::{Limit, PinMemory, Process};

/// An open device, whose methods are the guest's system calls. A clone is a `dup`, or the copy
/// that a forked child gets. Any thread may call it, and no call waits for an event.
///
/// Dropping the last clone is the last `close`. Once no [mapping](Self::mmap) is left either, the
/// proxy destroys the file's objects in the driver, and then releases their pins. That can happen
/// in any `drop`, so drop these with no lock held that releasing a pin takes.
#[derive(Clone)]
pub struct DeviceFile {
    context: Arc<Context>,
    opener: u64,
}

/// One mapping. It counts as an object, since it keeps a queue's memory even once that is destroyed.
struct Queue {
    context: Arc<Context>,
    _charge: Charge,
}

impl AsFd for Queue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.context.as_fd()
    }
}

impl DeviceFile {
    pub(crate) fn new(context: Context, opener: u64) -> Self {
        Self {
            context: Arc::new(context),
            opener,
        }
    }

    /// The guest's `ioctl`, which returns 0 if this succeeds.
    pub fn ioctl(
        &self,
        memory: &impl PinMemory,
        process: &mut impl Process,
        request: u32,
        argument: u64,
    ) -> Result<(), Errno> {
        if request != VERBS_IOCTL {
            return Err(Errno::ENOTTY);
        }
        let call = Call::from_ioctl(self.context.driver, memory, argument)?;
        self.serve(call, memory, process)
    }

    /// The guest's `write` of one command, which returns `len`.
    pub fn write(
        &self,
        memory: &impl PinMemory,
        process: &mut impl Process,
        address: u64,
        len: u64,
    ) -> Result<u64, Errno> {
        if process.id() != self.opener {
            return Err(Errno::EACCES);
        }
        let call = Call::from_write(self.context.driver, memory, address, len)?;
        self.serve(call, memory, process).map(|()| len)
    }

    /// What the guest's `read` gets. Events come through an [`EventFile`](crate::EventFile).
    pub fn read(&self) -> Errno {
        Errno::EINVAL
    }

    /// The events that the guest's `poll` finds, which never change.
    pub fn poll(&self) -> i16 {
        libc::POLLIN | libc::POLLOUT | libc::POLLRDNORM | libc::POLLWRNORM
    }

    /// The host's file for the guest's `mmap` of a queue with these `flags`.
    ///
    /// Map it shared, once, where the guest runs, at the guest's offset: the driver checks that.
    /// Keep the result while any page of it is mapped, as `AddressSpace::map_device` does. A
    /// mapping keeps the device open, and so its objects and pins, as on Linux.
    ///
    /// A private mapping gets `EINVAL`, since a store would part it from the queue.
    pub fn mmap(&self, flags: i32) -> Result<Arc<dyn AsFd + Send + Sync>, Errno> {
        match flags & libc::MAP_TYPE {
            libc::MAP_SHARED | libc::MAP_SHARED_VALIDATE => Ok(Arc::new(Queue {
                context: self.context.clone(),
                _charge: self.context.budget.charge(Limit::Objects, 1)?,
            })),
            _ => Err(Errno::EINVAL),
        }
    }

    fn serve(
        &self,
        call: Call,
        memory: &impl PinMemory,
        process: &mut impl Process,
    ) -> Result<(), Errno> {
        let context = &*self.context;
        let mut request = translate(&call, context.driver, &context.budget, memory, process)?;
        // As on Linux, what a guest cannot be told of is undone.
        match context.run(&mut request)? {
            Made::Nothing => request.deliver(call, memory),
            Made::Object(object, handle) => request.deliver(call, memory).inspect_err(|_| {
                // If this fails too, the object is still tracked, and goes with the file.
                let _ = context.destroy(object, handle);
            }),
            Made::EventFile(file) => {
                let descriptor = process.install(file)?;
                (request.set_descriptor(descriptor))
                    .and_then(|()| request.deliver(call, memory))
                    .inspect_err(|_| process.close(descriptor))
            }
        }
    }
}

impl fmt::Debug for DeviceFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("DeviceFile"))
            .field("host", &self.context.as_fd())
            .field("opener", &self.opener)
            .finish_non_exhaustive()
    }
}
