//! The buffer that a chain hands out.

use crate::sys::Memory;
use crate::{Provenance, Result};

/// Memory that the CPU and a GPU can both touch. It behaves the same whatever its source.
///
/// Nothing orders the CPU's accesses against the GPU's: wait for the GPU's work before reading its
/// results, and before dropping the buffer.
#[derive(Debug)]
pub struct Buffer {
    memory: Memory,
    provenance: Provenance,
}

impl Buffer {
    /// Neither of CUDA's allocators clears what it returns.
    pub(crate) fn zeroed(mut memory: Memory, provenance: Provenance) -> Result<Self> {
        let zeros = [0; 4096];
        for offset in (0..memory.size()).step_by(zeros.len()) {
            memory.store(offset, &zeros[..zeros.len().min(memory.size() - offset)])?;
        }
        Ok(Self { memory, provenance })
    }

    /// Its length in bytes, as it was asked for.
    pub fn size(&self) -> usize {
        self.memory.size()
    }

    /// Which source it came from, what that lacks, and why earlier ones were passed over.
    pub fn provenance(&self) -> &Provenance {
        &self.provenance
    }

    /// Its address for the GPU.
    #[doc(alias = "CUdeviceptr")]
    pub fn device_address(&self) -> Result<u64> {
        self.memory.device_address()
    }

    /// Has the CPU read `bytes` from `offset`.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.memory.load(offset, bytes)
    }

    /// Has the CPU write `bytes` at `offset`. GPU work that is started afterwards sees them.
    pub fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.memory.store(offset, bytes)
    }
}
