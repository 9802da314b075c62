//! What a link in the chain of pin sources provides.

use std::{fmt, io};

use super::{PinError, Span};
use crate::Access;

/// A driver that takes long-term pins on this process's memory.
///
/// Implement it to add your own to [`PinSources`](super::PinSources). In a forked child it is not
/// asked to pin, its pins are not used, and neither it nor they are dropped.
pub trait PinSource: Send + Sync {
    /// What reports and [`PinSources::only`](super::PinSources::only) call it.
    fn name(&self) -> &str;

    /// Whether its pins have `property`. Say no to one that you do not know.
    fn has(&self, property: Property) -> bool;

    /// Pins `span`. A source without [`Property::ReadOnly`] pins for writing regardless.
    ///
    /// # Errors
    ///
    /// [`PinError::unavailable`] if the source cannot work on this host, which moves on to the
    /// next one. Any other error is the caller's answer.
    fn pin(&self, span: Span, access: Access) -> Result<Box<dyn DevicePin>, PinError>;
}

/// A source's pin, through which a device reads and writes. Dropping it releases the pages.
///
/// Offsets count from the span's first byte. Callers stay inside the span, and never write through
/// a read-only pin.
pub trait DevicePin: Send {
    /// Has the device read the pinned pages into `bytes`.
    fn read(&mut self, offset: usize, bytes: &mut [u8]) -> io::Result<()>;

    /// Has the device write `bytes` to the pinned pages.
    fn write(&mut self, offset: usize, bytes: &[u8]) -> io::Result<()>;
}

/// Something that the best pins have and that a fallback may lose.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Property {
    /// The pin holds the frames themselves, whatever becomes of the mapping. Only such a pin can
    /// give evidence.
    HoldsFrames,
    /// Memory can be pinned for reading alone.
    ReadOnly,
    /// A pin does not cost a file descriptor of its own.
    SharedDescriptors,
    /// The memory is on a GPU. Only a chain of GPU memory can have or lack this.
    DeviceMemory,
    /// The CPU reaches a GPU's memory through PCIe, even where there is a coherent link. Only a
    /// chain of GPU memory can have or lack this.
    ForcePcie,
}

impl Property {
    /// Those that a host pin can have.
    pub(super) const ALL: [Self; 3] = [Self::HoldsFrames, Self::ReadOnly, Self::SharedDescriptors];

    /// A name that never changes, such as `read-only`.
    pub fn name(self) -> &'static str {
        match self {
            Self::HoldsFrames => "holds-frames",
            Self::ReadOnly => "read-only",
            Self::SharedDescriptors => "shared-descriptors",
            Self::DeviceMemory => "device-memory",
            Self::ForcePcie => "force-pcie",
        }
    }
}

impl fmt::Display for Property {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::HoldsFrames => "pins that hold their frames",
            Self::ReadOnly => "read-only pins",
            Self::SharedDescriptors => "many pins on one descriptor",
            Self::DeviceMemory => "memory on the GPU itself",
            Self::ForcePcie => "mappings forced through PCIe",
        })
    }
}
