//! Files that guests can map.

use std::sync::Arc;

use super::Error;
use super::error::Result;
use super::shared::Shared;
use super::state::FileId;

/// A file whose pages are the manager's frames, like one on tmpfs. Mappings keep it alive.
///
/// To let a guest map a file from disk, load it into one of these.
#[derive(Debug)]
#[doc(alias = "memfd")]
pub struct MemoryFile {
    shared: Arc<Shared>,
    id: FileId,
}

impl MemoryFile {
    pub(super) fn new(shared: &Arc<Shared>, id: FileId) -> Self {
        Self {
            shared: Arc::clone(shared),
            id,
        }
    }

    pub(super) fn id_in(&self, manager: &Arc<Shared>) -> Result<FileId> {
        if !Arc::ptr_eq(&self.shared, manager) {
            return Err(Error::refused(
                libc::EBADF,
                "the file belongs to another manager",
            ));
        }
        Ok(self.id)
    }

    /// Its length in bytes.
    pub fn size(&self) -> Result<u64> {
        Ok(self.shared.lock()?.file_len(self.id))
    }

    /// Extends it with zeros or truncates it. Pages that are cut off leave every mapping, private
    /// copies included, while pins keep their frames.
    #[doc(alias = "ftruncate")]
    pub fn resize(&self, len: u64) -> Result<()> {
        self.shared.lock()?.resize_file(self.id, len)
    }

    /// Reads from `offset` and returns the number of bytes, which is short only at the end.
    #[doc(alias = "pread")]
    pub fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<usize> {
        self.shared.lock()?.read_file(self.id, offset, bytes)
    }

    /// Writes all of `bytes` at `offset`, extending the file if need be.
    #[doc(alias = "pwrite")]
    pub fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.shared.lock()?.write_file(self.id, offset, bytes)
    }
}

impl Drop for MemoryFile {
    fn drop(&mut self) {
        if let Ok(mut state) = self.shared.lock() {
            state.close_file(self.id);
        }
    }
}
