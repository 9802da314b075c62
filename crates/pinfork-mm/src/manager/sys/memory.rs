//! The sparse memfd that holds every frame.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags, SeekFrom};
use rustix::io::{Errno, retry_on_intr};
use rustix::mm::Advice;
use rustix::process::{Resource, getrlimit};

use super::{bytes, copy, size};
use crate::host::Owner;
use crate::manager::PAGE_SIZE;
use crate::manager::address::{BLOCK, Pages, block_of, count, in_blocks, moved_to, whole_blocks};
use crate::sys::Mapping;

/// From Linux 6.1. rustix lacks it, and so does the `libc` crate for musl.
const MADV_COLLAPSE: libc::c_int = 25;
/// A host that is out of huge pages compacts memory before it says so. After a refusal, it is not
/// asked again for this many times as long as that took.
const HUGE_PAUSE: u32 = 16;

/// All frames, and one mapping of them in this process.
///
/// Guests and devices change frames at any moment, so bytes reach Rust buffers only through
/// atomics, `pread` and `pwrite`. The mapping is not inherited by a forked child, which must
/// therefore call nothing here but [`is_inherited`](Self::is_inherited) and drop.
#[derive(Debug)]
pub(in crate::manager) struct Memory {
    file: File,
    direct: Mapping,
    frames: u64,
    /// Whether the host makes a huge page of any first touch of a block, as it does with
    /// `transparent_hugepage/shmem_enabled` at `always`, unless the mapping is advised against it.
    always_huge: bool,
    owner: Owner,
    no_huge_pages_until: Mutex<Instant>,
}

impl Memory {
    pub(in crate::manager) fn new(frames: u64) -> io::Result<Self> {
        if rustix::param::page_size() != size(1) {
            return Err(io::Error::other("this host's pages are not 4 KiB"));
        }
        let len = frames.next_multiple_of(BLOCK) + BLOCK;
        let file = sealed_memfd(len.saturating_mul(PAGE_SIZE))?;
        let room = Mapping::reserve(size(frames + BLOCK)).map_err(blame_rlimit_as)?;
        let memory = Self {
            always_huge: file.metadata()?.blksize() > PAGE_SIZE,
            file,
            direct: room.aligned(size(BLOCK), size(frames)),
            frames,
            owner: Owner::new(),
            no_huge_pages_until: Mutex::new(Instant::now()),
        };
        memory.map_afresh(&(0..frames))?;
        Ok(memory)
    }

    /// The most frames that this process's limits allow, with half of its addresses left over.
    pub(in crate::manager) fn frames_within_rlimits() -> u64 {
        let pages = |resource| getrlimit(resource).current.unwrap_or(u64::MAX) / PAGE_SIZE;
        let most = (pages(Resource::As) / 2).min(pages(Resource::Fsize).saturating_sub(2 * BLOCK));
        // With less than one, `new` says which limit is in the way.
        most.max(1)
    }

    /// The frames that can be given out.
    pub(in crate::manager) fn frames(&self) -> Pages {
        0..self.frames
    }

    /// A block past those, which nobody writes. Platforms show it where there is no frame to read.
    pub(in crate::manager) fn zeros(&self) -> Pages {
        block_of(self.frames.next_multiple_of(BLOCK))
    }

    /// Maps `frames` here, which also frees the host's page tables for the whole blocks among them.
    /// Punching a hole only empties those. Nobody who is using the frames can tell.
    pub(in crate::manager) fn map_afresh(&self, frames: &Pages) -> io::Result<()> {
        let (direct, offset) = (&self.direct, frames.start * PAGE_SIZE);
        direct.overlay(bytes(frames), self.file(), offset)?;
        direct.advise_part(bytes(frames), Advice::LinuxDontFork)?;
        // A core dump would read, and so allocate, every hole.
        let _ = direct.advise_part(bytes(frames), Advice::LinuxDontDump);
        if self.always_huge {
            direct.advise_part(bytes(frames), Advice::LinuxNoHugepage)?;
        }
        Ok(())
    }

    pub(in crate::manager) fn is_inherited(&self) -> bool {
        !self.owner.is_here()
    }

    pub(in crate::manager) fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    pub(in crate::manager) fn address(&self, frames: &Pages) -> NonNull<u8> {
        self.direct.part(bytes(frames)).cast()
    }

    pub(in crate::manager) fn read(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.file.read_exact_at(bytes, offset)
    }

    pub(in crate::manager) fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all_at(bytes, offset)
    }

    /// Reads from byte `start` of `frame` with no system call, which pays for a few bytes.
    pub(in crate::manager) fn load(&self, frame: u64, start: usize, bytes: &mut [u8]) {
        copy::load(self.words(&(frame..frame + 1)), start, bytes);
    }

    /// As [`load`](Self::load), to write.
    pub(in crate::manager) fn store(&self, frame: u64, start: usize, bytes: &[u8]) {
        copy::store(self.words(&(frame..frame + 1)), start, bytes);
    }

    /// Gives `frames` back to the host. They read as zeros afterwards.
    pub(in crate::manager) fn discard(&self, frames: &Pages) -> io::Result<()> {
        self.fallocate(
            FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
            frames,
        )
    }

    /// Whether the host has a page for any of `frames`.
    pub(in crate::manager) fn is_allocated(&self, frames: &Pages) -> bool {
        let next = fs::seek(&self.file, SeekFrom::Data(frames.start * PAGE_SIZE));
        next.is_ok_and(|offset| offset < frames.end * PAGE_SIZE)
    }

    /// Has the host allocate `frames`, as small pages.
    pub(in crate::manager) fn allocate(&self, frames: &Pages) -> io::Result<()> {
        if self.always_huge {
            return self.fault_in(frames);
        }
        #[cfg(test)]
        crate::manager::tests::host_allocation()?;
        self.fallocate(FallocateFlags::empty(), frames)
    }

    /// Has the host allocate `frames`, and map them here so that copying from them takes no faults.
    pub(in crate::manager) fn fault_in(&self, frames: &Pages) -> io::Result<()> {
        self.populate(frames, Advice::LinuxPopulateRead)
    }

    /// As [`fault_in`](Self::fault_in), for copying to them.
    pub(in crate::manager) fn fault_in_for_writing(&self, frames: &Pages) -> io::Result<()> {
        self.populate(frames, Advice::LinuxPopulateWrite)
    }

    /// Has the host allocate the whole blocks among `frames`, which nobody uses, as huge pages.
    /// Returns whether it gave them all. Each call waits for every busy CPU, so ask for many at once.
    ///
    /// This works whatever `transparent_hugepage/shmem_enabled` says, unless that is `deny`.
    pub(in crate::manager) fn fault_in_huge(&self, frames: &Pages) -> bool {
        let blocks = whole_blocks(frames);
        if blocks.is_empty() {
            return false;
        }
        let pause = || {
            self.no_huge_pages_until
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
        };
        let asked = Instant::now();
        if asked < *pause() {
            return false;
        }
        let refused = self.collapse(&blocks).err();
        // EAGAIN is about a page that was busy just then.
        if (refused.as_ref()).is_some_and(|error| error.kind() != io::ErrorKind::WouldBlock) {
            *pause() = Instant::now() + asked.elapsed() * HUGE_PAUSE;
        }
        refused.is_none()
    }

    fn collapse(&self, blocks: &Pages) -> io::Result<()> {
        #[cfg(test)]
        crate::manager::tests::host_allocation()?;
        if self.always_huge {
            return self.fallocate(FallocateFlags::empty(), blocks);
        }
        // Linux does not collapse a block that has no page at all.
        for block in in_blocks(blocks.clone()) {
            self.fallocate(FallocateFlags::empty(), &(block.start..block.start + 1))?;
        }
        let part = self.direct.part(bytes(blocks));
        // SAFETY: the range is within the mapping, and this advice changes no byte.
        match unsafe { libc::madvise(part.as_ptr().cast(), part.len(), MADV_COLLAPSE) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    fn populate(&self, frames: &Pages, advice: Advice) -> io::Result<()> {
        #[cfg(test)]
        crate::manager::tests::host_allocation()?;
        // A block at a time, because no thread of this process can map anything during the call.
        in_blocks(frames.clone()).try_for_each(|frames| {
            match self.direct.advise_part(bytes(&frames), advice) {
                // Linux before 5.14, and gVisor.
                Err(error) if Errno::from_io_error(&error) == Some(Errno::INVAL) => {
                    self.fallocate(FallocateFlags::empty(), &frames)
                }
                result => result,
            }
        })
    }

    fn fallocate(&self, mode: FallocateFlags, frames: &Pages) -> io::Result<()> {
        let (offset, len) = (frames.start * PAGE_SIZE, count(frames) * PAGE_SIZE);
        Ok(retry_on_intr(|| {
            fs::fallocate(&self.file, mode, offset, len)
        })?)
    }

    fn words(&self, frames: &Pages) -> &[AtomicU64] {
        // SAFETY: the mapping lasts as long as `self`, and its file cannot shrink.
        unsafe { copy::words(self.direct.part(bytes(frames))) }
    }

    pub(in crate::manager) fn is_zero(&self, frame: u64) -> bool {
        copy::is_zero(self.words(&(frame..frame + 1)))
    }

    /// Copies `source` to the frames from `first`, which have been faulted in for writing.
    pub(in crate::manager) fn copy(&self, source: &Pages, first: u64) {
        copy::copy(self.words(source), self.words(&moved_to(first, source)));
    }

    /// Copies `sources`, end to end and a block at most, to the frames from `first`, which the host
    /// has not allocated.
    ///
    /// `pwritev` fills each new page without zeroing or mapping it first, which a copy through the
    /// mapping would do. rustix's takes slices of plain bytes, which frames must never be.
    pub(in crate::manager) fn write_from<'a>(
        &self,
        sources: impl Iterator<Item = &'a Pages> + Clone,
        first: u64,
    ) -> io::Result<()> {
        if self.always_huge {
            // A write to a hole would take a whole huge page.
            self.fault_in(&(first..first + sources.clone().map(count).sum::<u64>()))?;
        }
        let buffer = |frames| {
            let part = self.direct.part(bytes(frames));
            libc::iovec {
                iov_base: part.as_ptr().cast(),
                iov_len: part.len(),
            }
        };
        let mut buffers: Vec<_> = sources.map(buffer).collect();
        let mut left = buffers.as_mut_slice();
        let mut offset = libc::off_t::try_from(first * PAGE_SIZE).map_err(io::Error::other)?;
        while !left.is_empty() {
            let len = libc::c_int::try_from(left.len()).map_err(io::Error::other)?;
            // SAFETY: the kernel only reads the buffers, which lie within the mapping.
            match unsafe { libc::pwritev(self.file.as_raw_fd(), left.as_ptr(), len, offset) } {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                ..0 => match io::Error::last_os_error() {
                    error if error.kind() == io::ErrorKind::Interrupted => {}
                    error => return Err(error),
                },
                done => {
                    left = advance(left, done.unsigned_abs());
                    offset += done as libc::off_t;
                }
            }
        }
        #[cfg(test)]
        crate::manager::tests::host_allocation()?;
        Ok(())
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if self.is_inherited() {
            self.direct.abandon();
        }
    }
}

/// What is left of `buffers` once `done` bytes of them are written.
fn advance(mut buffers: &mut [libc::iovec], mut done: usize) -> &mut [libc::iovec] {
    while let Some(first) = buffers.first_mut() {
        if first.iov_len > done {
            first.iov_base = first.iov_base.wrapping_byte_add(done);
            first.iov_len -= done;
            break;
        }
        done -= first.iov_len;
        buffers = &mut buffers[1..];
    }
    buffers
}

/// Linux says only that it cannot allocate memory.
fn blame_rlimit_as(error: io::Error) -> io::Error {
    match getrlimit(Resource::As).current {
        Some(limit) if error.kind() == io::ErrorKind::OutOfMemory => io::Error::new(
            error.kind(),
            format!(
                "it does not fit in RLIMIT_AS, which is {} MiB; lower Limit::Memory, or raise ulimit -v",
                limit >> 20
            ),
        ),
        _ => error,
    }
}

/// A memfd whose size nobody can change, since platforms pass it on to less trusted processes.
fn sealed_memfd(len: u64) -> io::Result<File> {
    if (getrlimit(Resource::Fsize).current).is_some_and(|limit| len > limit) {
        // Going ahead would kill the process with SIGXFSZ.
        return Err(io::Error::other(
            "Limit::Memory exceeds RLIMIT_FSIZE; lower one or raise the other",
        ));
    }
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = File::from(fs::memfd_create("pinfork-frames", flags)?);
    file.set_len(len)?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}
