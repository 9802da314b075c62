//! Files that guests can map.

use std::sync::Arc;
use std::{fmt, fs};

use super::Error;
use super::error::Result;
use super::shared::Shared;
use super::state::File;

/// A file whose pages are the manager's frames, like one on tmpfs. Mappings keep it alive.
///
/// To let a guest map a file from disk, see [`Manager::file_from_host`](super::Manager::file_from_host).
#[doc(alias = "memfd")]
pub struct MemoryFile {
    shared: Arc<Shared>,
    id: u64,
    /// `None` only while being dropped.
    file: Option<Arc<File>>,
}

impl MemoryFile {
    pub(super) fn new(shared: &Arc<Shared>, original: Option<fs::File>) -> Result<Self> {
        let file = match original {
            Some(original) => shared.state()?.create_copy(original)?,
            None => shared.state()?.create_file(0)?,
        };
        Ok(Self {
            id: file.number(),
            file: Some(file),
            shared: Arc::clone(shared),
        })
    }

    /// The file, if it belongs to `manager` and that to this process.
    pub(super) fn file_of(&self, manager: &Arc<Shared>) -> Result<&Arc<File>> {
        let file = self
            .file
            .as_ref()
            .filter(|_| Arc::ptr_eq(&self.shared, manager));
        let file = file.ok_or(Error::refused(
            libc::EBADF,
            "the file belongs to another manager",
        ))?;
        manager.state().map(|_| file)
    }

    fn file(&self) -> Result<&Arc<File>> {
        self.file_of(&self.shared)
    }

    /// A number that no other file of this manager ever has.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Its length in bytes.
    pub fn size(&self) -> Result<u64> {
        Ok(self.file()?.len())
    }

    /// Extends it with zeros or truncates it. Pages that are cut off leave every mapping, private
    /// copies included, while pins keep their frames.
    #[doc(alias = "ftruncate")]
    pub fn resize(&self, len: u64) -> Result<()> {
        self.shared.state()?.resize_file(self.file()?, len)
    }

    /// Reads from `offset` and returns the number of bytes, which is short only at the end.
    #[doc(alias = "pread")]
    pub fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<usize> {
        self.shared.state()?.read_file(self.file()?, offset, bytes)
    }

    /// Writes all of `bytes` at `offset`, extending the file if need be.
    #[doc(alias = "pwrite")]
    pub fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.shared.state()?.write_file(self.file()?, offset, bytes)
    }
}

impl Drop for MemoryFile {
    fn drop(&mut self) {
        if let (Ok(state), Some(file)) = (self.shared.state(), self.file.take()) {
            state.close_file(file);
        }
    }
}

impl fmt::Debug for MemoryFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryFile").finish_non_exhaustive()
    }
}
