//! An embedder's processes and the kernel's one pin, joined into a subject of the experiment.

use std::fmt::Display;

use pinfork_mm::{Access, Backing, Feature, Identity, Processes, Request, Subject};
use pinfork_provider::Errno;
use pinfork_uverbs::Pinned;

/// The smallest page of any host. A driver takes a pin's place in its first page from the host
/// address, and the card takes it from the guest's.
const HOST_PAGE: u64 = 4096;

pub(super) struct WithKernelPins<P, F> {
    processes: P,
    identity: Identity,
    pin: F,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum PinError {
    #[error(transparent)]
    Refused(Errno),
    #[error("the process to pin in has ended")]
    NoSuchProcess,
    #[error("the process to pin in is a guest of another sandbox")]
    OtherSandbox,
    #[error("the pin is shorter than was asked for, or allows less")]
    TooSmall,
    #[error("the pin's address does not lie as far into its page as the guest's")]
    Misaligned,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Failure<E: Display> {
    #[error("{0}")]
    Processes(E),
    #[error(transparent)]
    Pin(#[from] PinError),
}

type Result<T, P> = std::result::Result<T, Failure<<P as Processes>::Error>>;

impl<P, F> WithKernelPins<P, F> {
    pub(super) fn new(processes: P, identity: Identity, pin: F) -> Self {
        Self {
            processes,
            identity,
            pin,
        }
    }
}

impl<P: Processes, F> Processes for WithKernelPins<P, F> {
    type Space = P::Space;
    type Error = Failure<P::Error>;

    fn lacks(&self, feature: Feature) -> bool {
        self.processes.lacks(feature)
    }

    fn page_size(&self, backing: Backing) -> Option<usize> {
        self.processes.page_size(backing)
    }

    fn new_space(&mut self) -> Result<P::Space, P> {
        self.processes.new_space().map_err(Failure::Processes)
    }

    fn map(&mut self, space: &mut P::Space, len: usize, backing: Backing) -> Result<u64, P> {
        let mapped = self.processes.map(space, len, backing);
        mapped.map_err(Failure::Processes)
    }

    fn read(&mut self, space: &mut P::Space, address: u64, bytes: &mut [u8]) -> Result<(), P> {
        let loaded = self.processes.read(space, address, bytes);
        loaded.map_err(Failure::Processes)
    }

    fn write(&mut self, space: &mut P::Space, address: u64, bytes: &[u8]) -> Result<(), P> {
        let stored = self.processes.write(space, address, bytes);
        stored.map_err(Failure::Processes)
    }

    fn fork(&mut self, parent: &mut P::Space) -> Result<P::Space, P> {
        self.processes.fork(parent).map_err(Failure::Processes)
    }

    fn exit(&mut self, space: P::Space) -> Result<(), P> {
        self.processes.exit(space).map_err(Failure::Processes)
    }

    fn replace(&mut self, space: &mut P::Space, address: u64, len: usize) -> Result<(), P> {
        let replaced = self.processes.replace(space, address, len);
        replaced.map_err(Failure::Processes)
    }

    fn request(&mut self, space: &mut P::Space, request: Request<'_>) -> Result<u64, P> {
        let done = self.processes.request(space, request);
        done.map_err(Failure::Processes)
    }
}

impl<P, F> Subject for WithKernelPins<P, F>
where
    P: Processes,
    F: Fn(&P, &P::Space, u64, u64, Access) -> std::result::Result<Pinned, PinError>,
{
    type Pin = Pinned;

    fn identity(&self) -> Identity {
        self.identity.clone()
    }

    /// It checks the pin as the proxy does before it gives a driver the address.
    fn pin(
        &mut self,
        space: &mut P::Space,
        address: u64,
        len: usize,
        access: Access,
    ) -> Result<Pinned, P> {
        let len = len as u64;
        let pinned = (self.pin)(&self.processes, space, address, len, access)?;
        let host_address = pinned.address_for(len, access).ok_or(PinError::TooSmall)?;
        if host_address % HOST_PAGE != address % HOST_PAGE {
            return Err(PinError::Misaligned.into());
        }
        Ok(pinned)
    }

    fn device_read(&mut self, pin: &mut Pinned, offset: usize, bytes: &mut [u8]) -> Result<(), P> {
        Ok(pin.read(offset, bytes).map_err(PinError::Refused)?)
    }

    fn device_write(&mut self, pin: &mut Pinned, offset: usize, bytes: &[u8]) -> Result<(), P> {
        Ok(pin.write(offset, bytes).map_err(PinError::Refused)?)
    }

    fn unpin(&mut self, pin: Pinned) -> Result<(), P> {
        drop(pin);
        Ok(())
    }
}
