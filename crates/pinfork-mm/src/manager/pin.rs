//! The guard that keeps frames where a device expects them.

use std::ptr::NonNull;
use std::sync::{Arc, OnceLock};

use super::error::Result;
use super::shared::Shared;
use super::state::{SpaceId, Table, read_pieces, write_pieces};
use super::sys::View;
use super::{Address, Error, PAGE_SIZE};
use crate::Access;

/// A hold on the frames behind a range of guest memory, until it is dropped.
///
/// While the guest keeps those pages mapped, it and the device see the same bytes, through any
/// number of forks. The frames follow a remap, and outlive an unmap and the process's exit.
#[derive(Debug)]
pub struct Pin {
    shared: Arc<Shared>,
    charged_to: SpaceId,
    table: Table,
    /// Where the first byte is in the first page.
    start: u16,
    len: u64,
    access: Access,
    view: OnceLock<View>,
}

impl Pin {
    pub(super) fn new(
        shared: &Arc<Shared>,
        charged_to: SpaceId,
        table: Table,
        address: Address,
        len: u64,
        access: Access,
    ) -> Self {
        let start = (address.get() % PAGE_SIZE) as u16;
        Self {
            shared: Arc::clone(shared),
            charged_to,
            table,
            start,
            len,
            access,
            view: OnceLock::new(),
        }
    }

    /// The length of the range in bytes, as it was asked for.
    pub fn size(&self) -> u64 {
        self.len
    }

    /// What a device may do to it.
    pub fn access(&self) -> Access {
        self.access
    }

    /// Reads as a device does, from `offset` bytes into the range. This takes no lock.
    pub fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        let start = self.locate(offset, bytes.len(), Access::ReadOnly)?;
        read_pieces(
            self.shared.memory()?,
            self.table.pieces(start, bytes.len()),
            bytes,
        )
    }

    /// Writes as a device does, from `offset` bytes into the range. This takes no lock.
    pub fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let start = self.locate(offset, bytes.len(), Access::ReadWrite)?;
        write_pieces(
            self.shared.memory()?,
            self.table.pieces(start, bytes.len()),
            bytes,
        )
    }

    /// Where the range is in this process, contiguous, for a device proxy to give to a real driver.
    ///
    /// The address is valid until the pin is dropped. **Make the driver release its own pin
    /// first**, or the device is silently left on pages that are no longer the guest's. The memory
    /// is writable whatever the pin's [`access`](Self::access), which the proxy must pass on. A
    /// guest can change it at any moment, so never form a Rust reference over it.
    pub fn host_address(&self) -> Result<NonNull<u8>> {
        let memory = self.shared.memory()?;
        let contiguous = self.table.len() == 1 && self.view.get().is_none();
        let first_page = match self.table.extents().next() {
            Some((_, frame)) if contiguous => memory.address(&(frame..frame + self.pages())),
            _ => self.view()?.address(),
        };
        Ok(first_page.map_addr(|address| address.saturating_add(self.start.into())))
    }

    /// A mapping of its own.
    pub(super) fn view(&self) -> Result<&View> {
        if let Some(view) = self.view.get() {
            return Ok(view);
        }
        let mut state = self.shared.lock()?;
        if let Some(view) = self.view.get() {
            return Ok(view);
        }
        let memory = self.shared.memory()?;
        state.take_host_mappings(self.table.len())?;
        let view = View::new(memory, self.pages(), self.table.extents())
            .inspect_err(|_| state.return_host_mappings(self.table.len()))
            .map_err(Error::host("map a pin's frames side by side"))?;
        Ok(self.view.get_or_init(|| view))
    }

    /// Checks a transfer, and returns its offset from the start of the first page.
    pub(super) fn locate(&self, offset: u64, len: usize, access: Access) -> Result<u64> {
        self.shared.memory()?;
        if offset
            .checked_add(len as u64)
            .is_none_or(|end| end > self.len)
        {
            return Err(Error::refused(
                libc::EFAULT,
                "the transfer goes past the end of the pin",
            ));
        }
        if access == Access::ReadWrite && self.access == Access::ReadOnly {
            return Err(Error::refused(libc::EACCES, "the pin is read-only"));
        }
        Ok(u64::from(self.start) + offset)
    }

    fn pages(&self) -> u64 {
        (u64::from(self.start) + self.len).div_ceil(PAGE_SIZE)
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let pages = self.pages();
        let Ok(mut state) = self.shared.lock() else {
            return;
        };
        if self.view.take().is_some() {
            state.return_host_mappings(self.table.len());
        }
        state.unpin(self.charged_to, &mut self.table, pages);
    }
}
