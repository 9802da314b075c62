//! A guest's pin, backed by a real one on the host.

use std::sync::Arc;

use super::error::Result;
use super::sys::Pinned;
use super::{Error, Pin};
use crate::Access;
use crate::host::{HostPin, PinSources, Provenance, Span};

/// A [`Pin`] whose frames the host kernel has pinned too, so that a real device can reach them.
///
/// Dropping it releases the host's pin before the frames. In the other order, freeing the frames
/// would leave the device on pages that are nobody's.
#[derive(Debug)]
pub struct Mirror {
    host: HostPin,
    pinned: Arc<Pinned>,
}

impl Mirror {
    /// Pins the frames of `pin` on the host, with the first of `sources` that works.
    ///
    /// The mirror takes one of [`Limit::HostMappings`](super::Limit::HostMappings) for each of the
    /// pin's extents. On an error the pin is released.
    pub fn new(pin: Pin, sources: &PinSources) -> Result<Self> {
        let (len, access) = (index(pin.size()), pin.access());
        let pinned = Arc::new(Pinned::new(pin)?);
        let span = Span::new(pinned.clone(), 0..len).map_err(Error::host("pin frames"))?;
        let host = sources.pin(span, access).map_err(Error::HostPin)?;
        Ok(Self { host, pinned })
    }

    /// The guest's pin.
    pub fn pin(&self) -> &Pin {
        self.pinned.pin()
    }

    /// Which source pinned it on the host, and what that source lacks.
    pub fn provenance(&self) -> &Provenance {
        self.host.provenance()
    }

    /// Has the source's device read from `offset` bytes into the range.
    pub fn read(&mut self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        self.pin().locate(offset, bytes.len(), Access::ReadOnly)?;
        self.host
            .read(index(offset), bytes)
            .map_err(Error::host("read through the host's pin"))
    }

    /// Has the source's device write from `offset` bytes into the range.
    pub fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.pin().locate(offset, bytes.len(), Access::ReadWrite)?;
        self.host
            .write(index(offset), bytes)
            .map_err(Error::host("write through the host's pin"))
    }
}

/// Whatever does not fit is out of range.
fn index(offset: u64) -> usize {
    usize::try_from(offset).unwrap_or(usize::MAX)
}
