//! The negative control: a pipe that refers to our pages without pinning them.
//!
//! The pipe sees the CPU's stores until a fork makes the pages copy-on-write, just as an RDMA card
//! did before Linux 5.9. An experiment that confirms this source is broken.

use std::io;

use super::VMSPLICE;
use crate::Access;
use crate::host::sys::pipe::Pipe;
use crate::host::{DevicePin, PinError, PinSource, Property, Span};

pub(in crate::host) struct Vmsplice;

impl PinSource for Vmsplice {
    fn name(&self) -> &str {
        VMSPLICE
    }

    fn has(&self, property: Property) -> bool {
        property == Property::HoldsFrames
    }

    fn pin(&self, span: Span, _: Access) -> Result<Box<dyn DevicePin>, PinError> {
        let pipe = Pipe::new().map_err(|error| PinError::failed("pipe2", &error))?;
        (pipe.refer_to(&span)).map_err(|error| PinError::at_setup("vmsplice", &error))?;
        let len = span.len();
        Ok(Box::new(Spliced { pipe, len }))
    }
}

struct Spliced {
    pipe: Pipe,
    len: usize,
}

impl DevicePin for Spliced {
    fn read(&mut self, offset: usize, bytes: &mut [u8]) -> io::Result<()> {
        let mut all = vec![0; self.len];
        self.pipe.duplicate(self.len)?.take(&mut all)?;
        bytes.copy_from_slice(&all[offset..][..bytes.len()]);
        Ok(())
    }

    fn write(&mut self, _: usize, _: &[u8]) -> io::Result<()> {
        let why = "a pipe cannot write to the pages that it refers to";
        Err(io::Error::new(io::ErrorKind::Unsupported, why))
    }
}
