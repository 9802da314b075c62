//! A guest's open `/dev/infiniband/uverbsN`.

use std::fmt;
use std::mem::offset_of;
use std::os::fd::AsFd;
use std::sync::Arc;

use pinfork_provider::Errno;
use zerocopy::IntoBytes;

use crate::abi::commands::GET_CONTEXT;
use crate::abi::methods::invoke_write::CORE_OUT;
use crate::abi::methods::{MethodId, alloc_async_event, get_context};
use crate::abi::structures::GetContextResponse;
use crate::abi::{Attribute, DRIVER_IN, DRIVER_OUT, VALID_OUTPUT, VERBS_IOCTL};
use crate::context::{Context, Made};
use crate::guest_request::GuestRequest;
use crate::mappings::Mapping;
use crate::schema::Rule;
use crate::translate::translate;
use crate::{Caller, PinMemory};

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
        caller: &mut impl Caller,
        request: u32,
        argument: u64,
    ) -> Result<(), Errno> {
        if request != VERBS_IOCTL {
            return Err(Errno::ENOTTY);
        }
        let asked = GuestRequest::from_ioctl(self.context.driver, memory, argument)?;
        self.serve(asked, memory, caller)
    }

    /// The guest's `write` of one command, which returns `len`.
    pub fn write(
        &self,
        memory: &impl PinMemory,
        caller: &mut impl Caller,
        address: u64,
        len: u64,
    ) -> Result<u64, Errno> {
        if caller.id() != self.opener {
            return Err(Errno::EACCES);
        }
        let asked = GuestRequest::from_write(self.context.driver, memory, address, len)?;
        self.serve(asked, memory, caller).map(|()| len)
    }

    /// What the guest's `read` gets. Events come through an [`EventFile`](crate::EventFile).
    pub fn read(&self) -> Errno {
        Errno::EINVAL
    }

    /// The events that the guest's `poll` finds, which never change.
    pub fn poll(&self) -> i16 {
        libc::POLLIN | libc::POLLOUT | libc::POLLRDNORM | libc::POLLWRNORM
    }

    /// The host's file for the guest's `mmap` with these `flags` at this `offset`.
    ///
    /// Map it shared, once, where the guest runs, at that same offset: the driver checks it.
    /// Keep the result while any page of it is mapped, as `AddressSpace::map_device` does. A
    /// mapping keeps the device open, and so its objects and pins, as on Linux. It also keeps its
    /// queue's share of [`Limit::QueueBytes`](crate::Limit::QueueBytes).
    ///
    /// A private mapping gets `EINVAL`, since a store would part it from the queue.
    pub fn mmap(&self, flags: i32, offset: u64) -> Result<Arc<dyn AsFd + Send + Sync>, Errno> {
        match flags & libc::MAP_TYPE {
            libc::MAP_SHARED | libc::MAP_SHARED_VALIDATE => {
                Ok(Arc::new(Mapping::new(&self.context, offset)?))
            }
            _ => Err(Errno::EINVAL),
        }
    }

    fn serve(
        &self,
        asked: GuestRequest,
        memory: &impl PinMemory,
        caller: &mut impl Caller,
    ) -> Result<(), Errno> {
        match asked.rule {
            Rule::Command(command) if command.number == GET_CONTEXT => {
                self.get_context_by_methods(asked, memory, caller)
            }
            _ => self.run(asked, memory, caller).map(drop),
        }
    }

    /// Returns the descriptor that it gave the guest, if any.
    fn run(
        &self,
        asked: GuestRequest,
        memory: &impl PinMemory,
        caller: &mut impl Caller,
    ) -> Result<Option<i32>, Errno> {
        let context = &*self.context;
        let mut request = translate(&asked, context, memory, caller)?;
        // As on Linux, what a guest cannot be told of is undone.
        match context.run(&mut request)? {
            Made::Nothing => request.deliver(asked, memory)?,
            Made::Object(object, handle) => request.deliver(asked, memory).inspect_err(|_| {
                // If this fails too, the object is still tracked, and goes with the file.
                let _ = context.destroy(object, handle);
            })?,
            Made::EventFile(file) => {
                let descriptor = caller.install(file)?;
                (request.set_descriptor(descriptor))
                    .and_then(|()| request.deliver(asked, memory))
                    .inspect_err(|_| caller.close(descriptor))?;
                return Ok(Some(descriptor));
            }
        }
        Ok(None)
    }

    /// The command GET_CONTEXT, as the two methods that do its work. Inside an ioctl, Linux 7.2
    /// takes the command's number for the method's FD_ARR, which has the same id.
    fn get_context_by_methods(
        &self,
        mut asked: GuestRequest,
        memory: &impl PinMemory,
        caller: &mut impl Caller,
    ) -> Result<(), Errno> {
        let response = asked.attribute(CORE_OUT).ok_or(Errno::ENOSPC)?.data;
        let field = |offset: usize| response.checked_add(offset as u64).ok_or(Errno::EFAULT);
        let vectors = field(offset_of!(GetContextResponse, num_comp_vectors))?;
        let async_fd = field(offset_of!(GetContextResponse, async_fd))?;

        let mut attributes = vec![Attribute::mandatory(
            get_context::NUM_COMP_VECTORS,
            4,
            vectors,
        )];
        attributes.extend(asked.attribute(DRIVER_IN));
        attributes.extend(asked.attribute(DRIVER_OUT));
        match self.run(
            self.method(get_context::METHOD, attributes)?,
            memory,
            caller,
        ) {
            // Linux has these methods from 5.6.
            Err(Errno::EPROTONOSUPPORT) => return self.run(asked, memory, caller).map(drop),
            result => result?,
        };

        let attributes = vec![Attribute::mandatory(alloc_async_event::FD_HANDLE, 0, 0)];
        let events = self.method(alloc_async_event::METHOD, attributes)?;
        let descriptor = self.run(events, memory, caller)?.ok_or(Errno::EIO)?;

        for attribute in &mut asked.attributes {
            if matches!(attribute.id, CORE_OUT | DRIVER_OUT) {
                attribute.flags |= VALID_OUTPUT;
            }
        }
        let mut told = memory.write(async_fd, descriptor.as_bytes());
        if let (Ok(()), Some(address)) = (told, asked.address) {
            told = memory.write(address, asked.attributes.as_bytes());
        }
        told.inspect_err(|_| caller.close(descriptor))
    }

    /// A call that the proxy makes on the guest's behalf.
    fn method(&self, id: MethodId, attributes: Vec<Attribute>) -> Result<GuestRequest, Errno> {
        Ok(GuestRequest {
            rule: Rule::Method(self.context.driver.method(id)?),
            attributes,
            address: None,
        })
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
