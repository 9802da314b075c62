//! An io_uring that does nothing but hold registered buffers and copy through them.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::{io, ptr};

use io_uring::{IoUring, opcode, squeue, types};

use super::span::Span;
use super::uninterrupted;

const EMPTY: libc::iovec = libc::iovec {
    iov_base: ptr::null_mut(),
    iov_len: 0,
};

pub(in crate::host) struct Ring {
    ring: IoUring,
    /// What each slot holds. Without a table there is one slot.
    slots: Vec<Option<Span>>,
    has_table: bool,
    /// A request could be neither completed nor taken back, so no other may follow it.
    stuck: bool,
}

impl Ring {
    pub(in crate::host) fn new() -> io::Result<Self> {
        Ok(Self {
            // The queues are shared memory, so a child that had them could corrupt ours.
            ring: IoUring::builder().dontfork().build(1)?,
            slots: vec![None],
            has_table: false,
            stuck: false,
        })
    }

    /// Registers a table of empty slots.
    #[doc(alias = "IORING_REGISTER_BUFFERS2")]
    pub(in crate::host) fn make_table(&mut self, slots: u16) -> io::Result<()> {
        // Spelled out, because IORING_RSRC_REGISTER_SPARSE is six releases younger than the call.
        let (buffers, tags) = (vec![EMPTY; slots.into()], vec![0; slots.into()]);
        // SAFETY: empty buffers refer to no memory.
        unsafe { self.ring.submitter().register_buffers2(&buffers, &tags) }?;
        self.slots.resize(slots.into(), None);
        self.has_table = true;
        Ok(())
    }

    /// Pins `span` in the empty slot `index`.
    pub(in crate::host) fn register(&mut self, index: u16, span: Span) -> io::Result<()> {
        let (submitter, buffer) = (self.ring.submitter(), [span.iovec()]);
        // SAFETY: a span may be written at any time, and its slot keeps it mapped.
        unsafe {
            match self.has_table {
                true => submitter.register_buffers_update(index.into(), &buffer, None),
                false => submitter.register_buffers(&buffer),
            }
        }?;
        self.slots[usize::from(index)] = Some(span);
        Ok(())
    }

    pub(in crate::host) fn unregister(&mut self, index: u16) -> io::Result<()> {
        let submitter = self.ring.submitter();
        uninterrupted(|| match self.has_table {
            // SAFETY: an empty buffer refers to no memory.
            true => unsafe { submitter.register_buffers_update(index.into(), &[EMPTY], None) },
            false => submitter.unregister_buffers(),
        })?;
        self.slots[usize::from(index)] = None;
        Ok(())
    }

    /// Copies from a file into the pinned frames of slot `index`.
    pub(in crate::host) fn read_fixed(
        &mut self,
        file: BorrowedFd<'_>,
        index: u16,
        offset: usize,
        len: usize,
    ) -> io::Result<usize> {
        let (address, len) = self.locate(index, offset, len)?;
        self.complete(
            &opcode::ReadFixed::new(types::Fd(file.as_raw_fd()), address, len, index).build(),
        )
    }

    /// Copies from the pinned frames of slot `index` into a file.
    pub(in crate::host) fn write_fixed(
        &mut self,
        file: BorrowedFd<'_>,
        index: u16,
        offset: usize,
        len: usize,
    ) -> io::Result<usize> {
        let (address, len) = self.locate(index, offset, len)?;
        self.complete(
            &opcode::WriteFixed::new(types::Fd(file.as_raw_fd()), address, len, index).build(),
        )
    }

    fn locate(&self, index: u16, offset: usize, len: usize) -> io::Result<(*mut u8, u32)> {
        let span = self.slots[usize::from(index)].as_ref();
        let span = span.ok_or(io::ErrorKind::NotFound)?;
        span.check(offset, len)?;
        let len = u32::try_from(len).map_err(io::Error::other)?;
        Ok((span.as_ptr().wrapping_add(offset), len))
    }

    fn complete(&mut self, request: &squeue::Entry) -> io::Result<usize> {
        if self.stuck {
            return Err(io::Error::other("an earlier io_uring_enter failed"));
        }
        // SAFETY: the request names only a registered buffer, whose frames the kernel holds.
        unsafe { self.ring.submission().push(request) }.map_err(io::Error::other)?;
        loop {
            uninterrupted(|| self.ring.submit_and_wait(1)).inspect_err(|_| self.stuck = true)?;
            if let Some(result) = self.ring.completion().next().map(|done| done.result()) {
                return usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result));
            }
        }
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // Before Linux 6.4 an emptied slot lets go of its pages later; this waits for it. Closing
        // would not, and would do nothing at all while a forked child has the descriptor.
        if self.has_table {
            let _ = uninterrupted(|| self.ring.submitter().unregister_buffers());
        }
    }
}
