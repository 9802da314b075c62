//! The guard that keeps frames where a device expects them.

use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::address::moved_to;
use super::error::Result;
use super::shared::Shared;
use super::state::{Hold, read_pieces, write_pieces};
use super::sys::View;
use super::{Address, Error, Limit, PAGE_SIZE};
use crate::Access;

/// A hold on the frames behind a range of guest memory, until it is dropped.
///
/// While the guest keeps those pages mapped, it and the device see the same bytes, through any
/// number of forks. The frames follow a remap, and outlive an unmap and the process's exit.
#[derive(Debug)]
pub struct Pin {
    shared: Arc<Shared>,
    hold: Hold,
    /// Where the first byte is in the first page.
    start: u16,
    len: u64,
    access: Access,
    view: Mutex<Option<View>>,
}

impl Pin {
    pub(super) fn new(
        shared: &Arc<Shared>,
        hold: Hold,
        address: Address,
        len: u64,
        access: Access,
    ) -> Self {
        let start = (address.get() % PAGE_SIZE) as u16;
        Self {
            shared: Arc::clone(shared),
            hold,
            start,
            len,
            access,
            view: Mutex::new(None),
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
            self.hold.table.pieces(start, bytes.len()),
            bytes,
        )
    }

    /// Writes as a device does, from `offset` bytes into the range. This takes no lock.
    pub fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let start = self.locate(offset, bytes.len(), Access::ReadWrite)?;
        write_pieces(
            self.shared.memory()?,
            self.hold.table.pieces(start, bytes.len()),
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
        let (memory, table) = (self.shared.memory()?, &self.hold.table);
        let in_one_piece = table.len() == 1;
        #[cfg(test)]
        let in_one_piece =
            in_one_piece || super::state::bugs::Bug::HostAddressIsThatOfTheFirstExtent.is_planted();
        let first_page = match table.extents().next() {
            Some((pages, frame)) if in_one_piece && self.view().is_none() => {
                memory.address(&moved_to(frame, &pages))
            }
            _ => self.map_view()?,
        };
        Ok(first_page.map_addr(|address| address.saturating_add(self.start.into())))
    }

    fn view(&self) -> MutexGuard<'_, Option<View>> {
        self.view.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Gives it a mapping of its own, if it has none, and returns where that is.
    pub(super) fn map_view(&self) -> Result<NonNull<u8>> {
        let (state, memory) = (self.shared.state()?, self.shared.memory()?);
        let (mut view, Hold { table, pages, .. }) = (self.view(), &self.hold);
        if let Some(view) = &*view {
            return Ok(view.address());
        }
        let unpaid = self.hold.unpaid_host_mappings();
        state.take(Limit::HostMappings, unpaid)?;
        let mapped = View::new(memory, *pages, table.extents())
            .inspect_err(|_| state.give_back(Limit::HostMappings, unpaid))
            .map_err(Error::host("map a pin's frames side by side"))?;
        Ok(view.insert(mapped).address())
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
}

impl Drop for Pin {
    fn drop(&mut self) {
        let Ok(state) = self.shared.state() else {
            return;
        };
        if self.view().take().is_some() {
            state.give_back(Limit::HostMappings, self.hold.unpaid_host_mappings());
        }
        state.unpin(&mut self.hold);
    }
}
