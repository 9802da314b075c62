//! System V shared memory, which is the sandbox's own.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use pinfork_mm::manager::{Address, MemoryFile, PAGE_SIZE, Placement, Protection};
use zerocopy::{Immutable, IntoBytes};

use super::MapRequest;
use super::files::{Keeps, MappedFile};
use crate::kernel::Task;
use crate::kernel::abi::Status;
use crate::kernel::errno::{Errno, Result, require};
use crate::kernel::process::Id;

/// Linux's `SHMMNI`.
const MAX_SEGMENTS: usize = 4096;
/// In the mode of a segment that goes once nobody has it attached.
const SHM_DEST: u32 = 0o1000;

pub(super) struct Segment {
    frames: MemoryFile,
    key: i32,
    len: u64,
    flags: i32,
    creator: Id,
}

/// `struct shmid64_ds`.
#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
struct SegmentStatus {
    key: i32,
    /// The user and the group of its owner, and of its creator.
    owners: [u32; 4],
    mode: u32,
    unused: [u64; 3],
    len: u64,
    times: [u64; 3],
    creator: Id,
    last_user: Id,
    attachments: u64,
    reserved: [u64; 2],
}

/// `struct shminfo64`.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct SegmentLimits {
    max_len: u64,
    min_len: u64,
    segments: u64,
    segments_of_a_process: u64,
    pages: u64,
    reserved: [u64; 4],
}

#[derive(Default)]
pub(in crate::kernel) struct Segments {
    /// As on Linux, one that has been removed can still be attached while anybody has it.
    all: BTreeMap<i32, Weak<Segment>>,
    not_removed: BTreeMap<i32, Arc<Segment>>,
    last_id: i32,
}

impl Segments {
    fn get(&self, id: i32) -> Result<Arc<Segment>> {
        self.all
            .get(&id)
            .and_then(Weak::upgrade)
            .ok_or(Errno::EINVAL)
    }
}

impl Task {
    pub(in crate::kernel) fn shmget(&self, key: i32, len: u64, flags: i32) -> Result {
        let mut segments = self.kernel.segments.lock();
        if key != libc::IPC_PRIVATE {
            if let Some((id, segment)) = segments
                .not_removed
                .iter()
                .find(|(_, segment)| segment.key == key)
            {
                let exclusive = libc::IPC_CREAT | libc::IPC_EXCL;
                require(flags & exclusive != exclusive, Errno::EEXIST)?;
                require(len <= segment.len, Errno::EINVAL)?;
                return Ok(id.unsigned_abs().into());
            }
            require(flags & libc::IPC_CREAT != 0, Errno::ENOENT)?;
        }
        segments.all.retain(|_, segment| segment.strong_count() > 0);
        require(segments.all.len() < MAX_SEGMENTS, Errno::ENOSPC)?;
        let unit = if flags & libc::SHM_HUGETLB == 0 {
            PAGE_SIZE
        } else {
            super::calls::HUGE_PAGE_SIZE
        };
        let rounded = len.checked_next_multiple_of(unit).filter(|&len| len > 0);
        let frames = self.kernel.embedding.manager().file()?;
        frames
            .resize(rounded.ok_or(Errno::EINVAL)?)
            .map_err(|_| Errno::EINVAL)?;

        let id = segments.last_id.checked_add(1).ok_or(Errno::ENOSPC)?;
        let segment = Arc::new(Segment {
            frames,
            key,
            len,
            flags,
            creator: self.pid,
        });
        segments.last_id = id;
        segments.all.insert(id, Arc::downgrade(&segment));
        segments.not_removed.insert(id, segment);
        Ok(id.unsigned_abs().into())
    }

    pub(in crate::kernel) fn shmat(&self, id: i32, address: u64, flags: i32) -> Result {
        let segment = self.kernel.segments.lock().get(id)?;
        let has = |flag| flags & flag != 0;
        let address = if has(libc::SHM_RND) {
            address - address % PAGE_SIZE
        } else {
            address
        };
        let mut protection = if has(libc::SHM_RDONLY) {
            Protection::READ
        } else {
            Protection::READ_WRITE
        };
        if has(libc::SHM_EXEC) {
            protection = protection | Protection::EXECUTE;
        }
        let request = MapRequest {
            placement: match address {
                0 => Placement::Anywhere,
                _ if has(libc::SHM_REMAP) => Placement::Fixed(Address::new(address)),
                _ => Placement::FixedIfFree(Address::new(address)),
            },
            len: segment.frames.size()?,
            protection,
            is_shared: true,
            offset: 0,
        };
        let file = MappedFile {
            name: format!("/SYSV{:08x} (deleted)", segment.key).into(),
            identity: (0, id.unsigned_abs().into()),
            is_writable: !has(libc::SHM_RDONLY),
            keeps: Keeps::Segment(Arc::clone(&segment)),
        };
        let memory = &self.resources.memory;
        let map = |request| memory.map_frames(&segment.frames, request, file);
        let mapped = match segment.flags & libc::SHM_HUGETLB {
            0 => map(request),
            _ => memory.map_huge(request, map),
        };
        match mapped {
            Err(Errno::EEXIST) => Err(Errno::EINVAL),
            mapped => mapped.map(Address::get),
        }
    }

    pub(in crate::kernel) fn shmdt(&self, address: u64) -> Result {
        let (memory, address) = (&self.resources.memory, Address::new(address));
        let region = self
            .space()
            .region_at(address)?
            .filter(|region| region.range().start == address);
        let region = region.ok_or(Errno::EINVAL)?;
        let (Some(Keeps::Segment(segment)), Some((id, 0))) = (
            memory.mapped_file(&region).map(|file| file.keeps),
            region.file(),
        ) else {
            return Err(Errno::EINVAL);
        };
        let parts = memory.regions_from(address.get(), segment.frames.size()?);
        let last = parts
            .take_while(|part| part.file().is_some_and(|(other, _)| other == id))
            .last();
        let end = last.unwrap_or(region).range().end;
        memory.unmap(address, end.get() - address.get()).map(|()| 0)
    }

    pub(in crate::kernel) fn shmctl(&self, id: i32, command: i32, answer_at: u64) -> Result {
        if command == libc::IPC_INFO {
            let limits = SegmentLimits {
                max_len: i64::MAX as u64,
                min_len: 1,
                segments: MAX_SEGMENTS as u64,
                segments_of_a_process: MAX_SEGMENTS as u64,
                pages: i64::MAX as u64 / PAGE_SIZE,
                reserved: [0; _],
            };
            return self.write(answer_at, &limits);
        }
        let mut segments = self.kernel.segments.lock();
        let segment = segments.get(id)?;
        let is_kept = segments.not_removed.contains_key(&id);
        match command {
            libc::IPC_RMID => drop(segments.not_removed.remove(&id)),
            libc::SHM_LOCK | libc::SHM_UNLOCK => {}
            libc::IPC_STAT => {
                let Status { user, group, .. } = Status::new(0);
                let status = SegmentStatus {
                    key: if is_kept {
                        segment.key
                    } else {
                        libc::IPC_PRIVATE
                    },
                    owners: [user, group, user, group],
                    mode: segment.flags.cast_unsigned() & 0o777
                        | if is_kept { 0 } else { SHM_DEST },
                    len: segment.len,
                    creator: segment.creator,
                    attachments: (Arc::strong_count(&segment) - 1 - usize::from(is_kept)) as u64,
                    ..SegmentStatus::default()
                };
                self.write(answer_at, &status)?;
            }
            _ => return Err(Errno::EINVAL),
        }
        Ok(0)
    }
}
