//! io_uring's registered buffers, which are true long-term pins (`FOLL_PIN | FOLL_LONGTERM`).
//!
//! `READ_FIXED` and `WRITE_FIXED` reach the pinned frames without the page tables, as DMA does.

use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};

use super::{BUFFERS, BUFFERS2, WhilePinned, lock};
use crate::Access;
use crate::host::sys::pipe::Pipe;
use crate::host::sys::ring::Ring;
use crate::host::{DevicePin, PinError, PinErrorKind, PinSource, Property, Span};

/// The most that one registered buffer holds (`io_buffer_validate`).
/// Unit tests cross a lower one, to fit an ordinary memlock limit.
const BUFFER_LIMIT: usize = if cfg!(test) { 1 << 17 } else { 1 << 30 };
/// The first table is small because the experiment needs no more; the last is the kernel's limit.
const TABLE_SLOTS: [u16; 3] = [16, 1024, 16384];

pub(in crate::host) struct IoUring {
    /// Whether to use `BUFFERS2`, whose table can be changed slot by slot.
    tables: bool,
    rings: WhilePinned<Mutex<Rings>>,
    /// Every further attempt would leave a dead ring charged to the user for a while.
    unavailable: OnceLock<PinError>,
}

impl IoUring {
    pub(in crate::host) fn buffers2() -> Self {
        Self::new(true)
    }

    pub(in crate::host) fn buffers() -> Self {
        Self::new(false)
    }

    fn new(tables: bool) -> Self {
        Self {
            tables,
            rings: WhilePinned::default(),
            unavailable: OnceLock::new(),
        }
    }

    fn register(&self, span: &Span) -> Result<Buffers, PinError> {
        let rings = (self.rings).get_or_open(|| Rings::new(self.tables).map(Mutex::new))?;
        let mut buffers = Buffers {
            rings,
            slots: Vec::new(),
        };
        for part in span.chunks(BUFFER_LIMIT) {
            let slot = lock(&buffers.rings).register(part)?;
            buffers.slots.push(slot);
        }
        Ok(buffers)
    }
}

impl PinSource for IoUring {
    fn name(&self) -> &str {
        if self.tables { BUFFERS2 } else { BUFFERS }
    }

    fn has(&self, property: Property) -> bool {
        match property {
            Property::HoldsFrames => true,
            Property::SharedDescriptors => self.tables,
            _ => false,
        }
    }

    fn pin(&self, span: Span, _: Access) -> Result<Box<dyn DevicePin>, PinError> {
        if let Some(error) = self.unavailable.get() {
            return Err(error.clone());
        }
        match self.register(&span) {
            Ok(buffers) => Ok(Box::new(buffers)),
            Err(error) if error.kind() == PinErrorKind::Unavailable => {
                Err(self.unavailable.get_or_init(|| error).clone())
            }
            Err(error) => Err(error),
        }
    }
}

#[derive(Clone, Copy)]
struct Slot {
    ring: usize,
    index: u16,
}

/// The rings behind a source's live pins. Slots are reused, since the kernel frees rings late.
struct Rings {
    tables: bool,
    rings: Vec<Ring>,
    free: Vec<Slot>,
    pipe: Pipe,
}

impl Rings {
    fn new(tables: bool) -> Result<Self, PinError> {
        Ok(Self {
            tables,
            rings: Vec::new(),
            free: Vec::new(),
            pipe: Pipe::new().map_err(|error| PinError::failed("pipe2", &error))?,
        })
    }

    fn register(&mut self, span: Span) -> Result<Slot, PinError> {
        let slot = match self.free.pop() {
            Some(slot) => slot,
            None => self.grow()?,
        };
        if let Err(error) = self.rings[slot.ring].register(slot.index, span) {
            self.free.push(slot);
            return Err(match error.raw_os_error() {
                // The call itself is forbidden or unknown. The rest are about this memory.
                Some(libc::EPERM | libc::EACCES | libc::ENOSYS | libc::EINVAL | libc::ENOTTY)
                    if !self.tables =>
                {
                    PinError::at_setup("IORING_REGISTER_BUFFERS", &error)
                }
                _ => PinError::failed("registering a buffer", &error),
            });
        }
        Ok(slot)
    }

    /// Adds a ring and returns its first slot.
    fn grow(&mut self) -> Result<Slot, PinError> {
        let mut new = Ring::new().map_err(|error| PinError::at_setup("io_uring_setup", &error))?;
        let ring = self.rings.len();
        if self.tables {
            let slots = TABLE_SLOTS[ring.min(TABLE_SLOTS.len() - 1)];
            // An unknown call and a bad argument are both EINVAL. An empty table has no bad one.
            new.make_table(slots)
                .map_err(|error| PinError::at_setup("IORING_REGISTER_BUFFERS2", &error))?;
            (self.free).extend((1..slots).rev().map(|index| Slot { ring, index }));
        }
        self.rings.push(new);
        Ok(Slot { ring, index: 0 })
    }
}

/// One pin: a slot for each [`BUFFER_LIMIT`] bytes.
struct Buffers {
    rings: Arc<Mutex<Rings>>,
    slots: Vec<Slot>,
}

impl Buffers {
    /// Calls `transfer` with a ring, an index, an offset in that buffer and the next part of the
    /// caller's bytes, which fits that buffer and the pipe, until `len` bytes have moved.
    fn each_part(
        &self,
        offset: usize,
        len: usize,
        mut transfer: impl FnMut(&mut Ring, &Pipe, u16, usize, Range<usize>) -> io::Result<usize>,
    ) -> io::Result<()> {
        let Rings { rings, pipe, .. } = &mut *lock(&self.rings);
        let mut done = 0;
        while done < len {
            let at = offset + done;
            let Slot { ring, index } = self.slots[at / BUFFER_LIMIT];
            let at = at % BUFFER_LIMIT;
            let part = done..done + (len - done).min(BUFFER_LIMIT - at).min(pipe.capacity());
            match transfer(&mut rings[ring], pipe, index, at, part) {
                Ok(moved @ 1..) => done += moved,
                failure => {
                    // What is left in the pipe would turn up in the next transfer.
                    pipe.drain();
                    return Err(failure.err().unwrap_or(io::ErrorKind::WriteZero.into()));
                }
            }
        }
        Ok(())
    }
}

impl DevicePin for Buffers {
    fn read(&mut self, offset: usize, bytes: &mut [u8]) -> io::Result<()> {
        self.each_part(offset, bytes.len(), |ring, pipe, index, at, part| {
            let moved = ring.write_fixed(pipe.writer(), index, at, part.len())?;
            pipe.take(&mut bytes[part][..moved])?;
            Ok(moved)
        })
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        self.each_part(offset, bytes.len(), |ring, pipe, index, at, part| {
            let len = part.len();
            pipe.put(&bytes[part])?;
            match ring.read_fixed(pipe.reader(), index, at, len)? {
                moved if moved == len => Ok(len),
                _ => Err(io::ErrorKind::UnexpectedEof.into()),
            }
        })
    }
}

impl Drop for Buffers {
    fn drop(&mut self) {
        let mut rings = lock(&self.rings);
        for &slot in &self.slots {
            match rings.rings[slot.ring].unregister(slot.index) {
                Ok(()) => rings.free.push(slot),
                Err(error) => tracing::warn!(%error, "a host pin stays until its ring is closed"),
            }
        }
    }
}
