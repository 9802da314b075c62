//! Linux's long-term pin, by way of io_uring.

#![allow(unsafe_code)]

use std::error::Error;
use std::time::{Duration, Instant};

use io_uring::IoUring;
use pinfork_mm::manager::Pin;

pub(crate) struct Ring(IoUring);

impl Ring {
    pub(crate) fn new() -> std::io::Result<Self> {
        IoUring::new(1).map(Self)
    }

    /// How long Linux takes to pin the frames of `pin`. It needs a memlock limit of that size.
    pub(crate) fn time_pin(&self, pin: &Pin) -> Result<Duration, Box<dyn Error>> {
        let buffer = libc::iovec {
            iov_base: pin.host_address()?.as_ptr().cast(),
            iov_len: pin.size().try_into()?,
        };
        let started = Instant::now();
        // SAFETY: the ring never does I/O, and `pin` keeps the memory mapped.
        unsafe { self.0.submitter().register_buffers(&[buffer]) }?;
        let elapsed = started.elapsed();
        self.0.submitter().unregister_buffers()?;
        Ok(elapsed)
    }
}
