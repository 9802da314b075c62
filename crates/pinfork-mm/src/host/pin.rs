//! A pin taken through the chain, and where it came from.

use std::sync::{Arc, Mutex, PoisonError};
use std::{fmt, io, mem};

use super::{DevicePin, Owner, PinError, Property, Span};
use crate::Access;

/// Which source served a request, what it lacks, and why earlier ones did not serve it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Provenance {
    pub(super) source: Option<String>,
    pub(super) lost: Vec<Property>,
    pub(super) passed_over: Vec<PassedOver>,
}

impl Provenance {
    /// The source at which the chain stopped. `None` if it passed over them all.
    pub fn source(&self) -> Option<&str> {
        self.source.as_deref()
    }

    /// Every property that the source lacks.
    pub fn lost(&self) -> &[Property] {
        &self.lost
    }

    /// Whether the pins are mere locked memory, or otherwise lack [`Property::HoldsFrames`] or
    /// [`Property::DeviceMemory`].
    pub fn is_degraded(&self) -> bool {
        self.lost.contains(&Property::HoldsFrames) || self.lost.contains(&Property::DeviceMemory)
    }

    /// The sources ahead of it in the chain.
    pub fn passed_over(&self) -> &[PassedOver] {
        &self.passed_over
    }
}

/// A source that was not used.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PassedOver {
    pub(super) source: String,
    pub(super) reason: PinError,
}

impl PassedOver {
    /// Its name.
    pub fn source(&self) -> &str {
        &self.source
    }

    /// Why not.
    pub fn reason(&self) -> &PinError {
        &self.reason
    }
}

impl fmt::Display for PassedOver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.source, self.reason)
    }
}

/// A long-term pin on this process's memory, which it also keeps mapped.
///
/// In a forked child it refuses to be used, and dropping it leaves the parent's pin alone.
pub struct HostPin {
    /// `None` only during `drop`. Declared first, to be released before the memory is unmapped.
    /// The mutex is never locked: it lets a pin be `Sync` without asking that of a source.
    device: Option<Mutex<Box<dyn DevicePin>>>,
    span: Span,
    access: Access,
    provenance: Provenance,
    owner: Arc<Owner>,
}

impl HostPin {
    pub(super) fn new(
        device: Box<dyn DevicePin>,
        span: Span,
        access: Access,
        provenance: Provenance,
        owner: Arc<Owner>,
    ) -> Self {
        Self {
            device: Some(Mutex::new(device)),
            span,
            access,
            provenance,
            owner,
        }
    }

    /// Which source took it, and what that source lacks.
    pub fn provenance(&self) -> &Provenance {
        &self.provenance
    }

    /// Has the device read from `offset` bytes after the pin's first byte.
    pub fn read(&mut self, offset: usize, bytes: &mut [u8]) -> io::Result<()> {
        self.device(offset, bytes.len())?.read(offset, bytes)
    }

    /// Has the device write from `offset` bytes after the pin's first byte.
    pub fn write(&mut self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        if self.access == Access::ReadOnly {
            return Err(io::Error::from_raw_os_error(libc::EACCES));
        }
        self.device(offset, bytes.len())?.write(offset, bytes)
    }

    fn device(&mut self, offset: usize, len: usize) -> io::Result<&mut Box<dyn DevicePin>> {
        let device = self.device.as_mut().filter(|_| self.owner.is_here());
        let device = device.ok_or_else(|| io::Error::other(PinError::inherited()))?;
        self.span.check(offset, len)?;
        Ok(device.get_mut().unwrap_or_else(PoisonError::into_inner))
    }
}

impl Drop for HostPin {
    fn drop(&mut self) {
        if !self.owner.is_here() {
            // Its release would go through a descriptor that the parent shares, and through locks
            // that one of the parent's threads may have held at the fork.
            mem::forget(self.device.take());
        }
    }
}

impl fmt::Debug for HostPin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HostPin")
            .field("span", &self.span)
            .field("access", &self.access)
            .field("source", &self.provenance().source())
            .finish_non_exhaustive()
    }
}
