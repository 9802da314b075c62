//! The experiment: what a fork does to memory that a GPU driver has pinned.

use std::fmt;

use pinfork_mm::host::Fallback;

use crate::sys::{Child, Memory, failed};
use crate::{Gpu, Result};

/// The parent stores to one half and the GPU to the other. Each is far more than the 64 KiB that
/// CUDA may copy with the CPU, which would follow the parent to a new page as no GPU does.
const HALF: usize = 1 << 20;

const BEFORE_FORK: u8 = 0x11;
const FROM_PARENT: u8 = 0x22;
const FROM_GPU: u8 = 0x33;

/// A kind of memory that the CPU and a GPU share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MemoryKind {
    /// The program's own, page-locked by `cuMemHostRegister`.
    Registered,
    /// The runtime's own, from `cuMemHostAlloc`.
    Allocated,
    /// The GPU's, mapped for the CPU by GDRCopy.
    Gdrcopy,
}

impl MemoryKind {
    /// Every kind.
    pub const ALL: &[Self] = &[Self::Registered, Self::Allocated, Self::Gdrcopy];

    /// A name that never changes, such as `registered`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Registered => "registered",
            Self::Allocated => "allocated",
            Self::Gdrcopy => "gdrcopy",
        }
    }
}

impl fmt::Display for MemoryKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Registered => "registered host memory (cuMemHostRegister)",
            Self::Allocated => "the runtime's page-locked memory (cuMemHostAlloc)",
            Self::Gdrcopy => "a GDRCopy mapping",
        })
    }
}

/// What a forked child has where its parent has the memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ChildGets {
    /// The bytes as they were at the fork.
    Snapshot,
    /// Pages that change under it when the parent or the GPU writes.
    Shared,
    /// No mapping, or one without the parent's bytes.
    Nothing,
}

impl ChildGets {
    /// `snapshot`, `shared` or `none`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Snapshot => "snapshot",
            Self::Shared => "shared",
            Self::Nothing => "none",
        }
    }
}

/// What a fork did to one kind of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AfterFork {
    parent_and_gpu_agree: bool,
    child_gets: ChildGets,
}

impl AfterFork {
    /// Whether the parent and the GPU still saw each other's stores.
    pub fn parent_and_gpu_agree(&self) -> bool {
        self.parent_and_gpu_agree
    }

    /// What the child had.
    pub fn child_gets(&self) -> ChildGets {
        self.child_gets
    }
}

impl Gpu {
    /// Forks while holding 2 MiB of this kind of memory, and finds out who then sees what.
    ///
    /// The fork is the C library's, so fork handlers run, as they would in a job. The child makes
    /// only system calls, and is gone when this returns.
    ///
    /// # Errors
    ///
    /// If there is no such memory to be had, or the GPU did not see it even before the fork.
    pub fn examine_fork(&self, kind: MemoryKind) -> Result<AfterFork> {
        let mut memory = self.memory_of(kind)?;
        memory.store(0, &vec![BEFORE_FORK; 2 * HALF])?;
        if !is_all(&memory.gpu_load(0, 2 * HALF)?, BEFORE_FORK) {
            return Err(failed(
                "the GPU did not see the CPU's stores even before the fork",
            ));
        }
        let child = Child::fork(&memory)?;
        // A store by the parent ends copy-on-write sharing, so only the GPU's half could show it.
        memory.store(0, &vec![FROM_PARENT; HALF])?;
        memory.gpu_store(HALF, &vec![FROM_GPU; HALF])?;
        let mut seen = vec![0; HALF];
        memory.load(HALF, &mut seen)?;
        let gpu_saw_parent = is_all(&memory.gpu_load(0, HALF)?, FROM_PARENT);
        let inherited = child.read_memory()?;
        let child_gets = if inherited.contains(&FROM_PARENT) || inherited.contains(&FROM_GPU) {
            ChildGets::Shared
        } else if inherited.len() == 2 * HALF && is_all(&inherited, BEFORE_FORK) {
            ChildGets::Snapshot
        } else {
            ChildGets::Nothing
        };
        Ok(AfterFork {
            parent_and_gpu_agree: gpu_saw_parent && is_all(&seen, FROM_GPU),
            child_gets,
        })
    }

    fn memory_of(&self, kind: MemoryKind) -> Result<Memory> {
        self.context.check_owner()?;
        match kind {
            MemoryKind::Registered => Memory::host_registered(&self.context, 2 * HALF),
            MemoryKind::Allocated => Memory::host_allocated(&self.context, 2 * HALF),
            MemoryKind::Gdrcopy => {
                self.gdr()?;
                let mut chain = Fallback::new(&[]);
                let memory = self.map_device_memory(&mut chain, 2 * HALF, false)?;
                memory.ok_or_else(|| chain.exhausted())
            }
        }
    }
}

fn is_all(bytes: &[u8], value: u8) -> bool {
    bytes.iter().all(|&byte| byte == value)
}
