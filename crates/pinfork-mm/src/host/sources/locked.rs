//! Locked memory: resident, but free to be migrated or copied on write. It is no pin.

use std::io;
use std::sync::atomic::Ordering::Relaxed;

use crate::Access;
use crate::host::{DevicePin, PinError, PinSource, Property, Span};

pub(in crate::host) struct LockedMemory;

impl PinSource for LockedMemory {
    fn name(&self) -> &str {
        "locked_memory"
    }

    fn has(&self, property: Property) -> bool {
        matches!(property, Property::ReadOnly | Property::SharedDescriptors)
    }

    fn pin(&self, span: Span, _: Access) -> Result<Box<dyn DevicePin>, PinError> {
        span.lock().map_err(|e| PinError::failed("mlock", &e))?;
        Ok(Box::new(Locked(span)))
    }
}

/// The "device" goes through the page tables, which is why this can never be evidence.
struct Locked(Span);

impl DevicePin for Locked {
    fn read(&mut self, offset: usize, bytes: &mut [u8]) -> io::Result<()> {
        for (from, to) in self.0.atomic(offset, bytes.len())?.iter().zip(bytes) {
            *to = from.load(Relaxed);
        }
        Ok(())
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        for (to, from) in self.0.atomic(offset, bytes.len())?.iter().zip(bytes) {
            to.store(*from, Relaxed);
        }
        Ok(())
    }
}

impl Drop for Locked {
    fn drop(&mut self) {
        self.0.unlock();
    }
}
