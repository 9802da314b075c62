//! The sparse memfd that holds every frame.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd};
use std::os::unix::fs::FileExt;
use std::ptr::NonNull;

use super::bytes;
use super::mapping::HostMapping;
use crate::host::{Owner, check, uninterrupted};
use crate::manager::PAGE_SIZE;
use crate::manager::address::{Pages, count, moved_to};

/// The most buffers that Linux takes in one `pwritev`.
const UIO_MAXIOV: usize = 1024;
/// From Linux 6.1. The `libc` crate lacks it for musl.
const MADV_COLLAPSE: libc::c_int = 25;

/// All frames, and one mapping of them in this process.
///
/// Guests and devices change frames at any moment, so bytes reach Rust buffers only through
/// `pread` and `pwrite`. The mapping is not inherited by a forked child, which must therefore call
/// nothing here but [`is_inherited`](Self::is_inherited) and drop.
#[derive(Debug)]
pub(in crate::manager) struct Memory {
    file: File,
    direct: HostMapping,
    owner: Owner,
}

impl Memory {
    /// The frames in one of the host's huge pages.
    pub(in crate::manager) const HUGE: u64 = 512;

    pub(in crate::manager) fn new(frames: u64) -> io::Result<Self> {
        // SAFETY: sysconf takes no pointers.
        if u64::try_from(unsafe { libc::sysconf(libc::_SC_PAGESIZE) }) != Ok(PAGE_SIZE) {
            return Err(io::Error::other("this host's pages are not 4 KiB"));
        }
        let file = sealed_memfd(bytes(frames)?)?;
        let mut direct = HostMapping::reserve_aligned(frames, Self::HUGE)?;
        direct.overlay(&(0..frames), file.as_fd(), 0)?;
        direct.advise(&(0..frames), libc::MADV_DONTFORK)?;
        // A core dump would read, and so allocate, every hole.
        let _ = direct.advise(&(0..frames), libc::MADV_DONTDUMP);
        Ok(Self {
            file,
            direct,
            owner: Owner::new(),
        })
    }

    pub(in crate::manager) fn is_inherited(&self) -> bool {
        !self.owner.is_here()
    }

    pub(in crate::manager) fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    pub(in crate::manager) fn address(&self, frames: &Pages) -> NonNull<u8> {
        self.direct.span(frames).0
    }

    pub(in crate::manager) fn read(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.file.read_exact_at(bytes, offset)
    }

    pub(in crate::manager) fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all_at(bytes, offset)
    }

    /// Gives `frames` back to the host. They read as zeros afterwards.
    pub(in crate::manager) fn discard(&self, frames: &Pages) -> io::Result<()> {
        self.fallocate(
            libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE,
            frames,
        )
    }

    /// Has the host allocate `frames`, and map them here so that copying from them takes no faults.
    pub(in crate::manager) fn fault_in(&self, frames: &Pages) -> io::Result<()> {
        self.populate(frames, libc::MADV_POPULATE_READ)
    }

    /// As [`fault_in`](Self::fault_in), for copying to them.
    pub(in crate::manager) fn fault_in_for_writing(&self, frames: &Pages) -> io::Result<()> {
        self.populate(frames, libc::MADV_POPULATE_WRITE)
    }

    /// Has the host allocate `frames`, an aligned block that nobody uses, as one huge page.
    ///
    /// This works whatever `transparent_hugepage/shmem_enabled` says, unless that is `deny`.
    pub(in crate::manager) fn fault_in_huge(&self, frames: &Pages) -> io::Result<()> {
        // Linux does not collapse a range that has no page at all.
        self.fallocate(0, &(frames.start..frames.start + 1))?;
        self.direct.advise(frames, MADV_COLLAPSE)
    }

    fn populate(&self, frames: &Pages, advice: libc::c_int) -> io::Result<()> {
        #[cfg(test)]
        crate::manager::tests::host_allocation()?;
        match self.direct.advise(frames, advice) {
            // Linux before 5.14, and gVisor.
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => self.fallocate(0, frames),
            result => result,
        }
    }

    fn fallocate(&self, mode: libc::c_int, frames: &Pages) -> io::Result<()> {
        let (offset, len) = (bytes(frames.start)?, bytes(count(frames))?);
        // SAFETY: fallocate takes no pointers.
        let call = || check(unsafe { libc::fallocate(self.file.as_raw_fd(), mode, offset, len) });
        uninterrupted(call).map(drop)
    }

    /// Whether `frame`, which has been faulted in, holds only zeros.
    pub(in crate::manager) fn is_zero(&self, frame: u64) -> bool {
        let (page, len) = self.direct.span(&(frame..frame + 1));
        let words = page.cast::<u64>();
        // SAFETY: the words are aligned and within the page. Any bits are a valid u64, and a
        // volatile read assumes nothing about what a device does meanwhile.
        (0..len / size_of::<u64>()).all(|word| unsafe { words.add(word).read_volatile() } == 0)
    }

    /// Copies `sources`, end to end, to the frames from `first`, which the host has not allocated.
    ///
    /// `pwritev` fills each new page without zeroing or mapping it first, which a copy through the
    /// mapping would do.
    pub(in crate::manager) fn gather(&self, sources: &[Pages], first: u64) -> io::Result<()> {
        let buffer = |frames| {
            let (at, iov_len) = self.direct.span(frames);
            libc::iovec {
                iov_base: at.as_ptr().cast(),
                iov_len,
            }
        };
        let mut buffers: Vec<_> = sources.iter().map(buffer).collect();
        let mut left = buffers.as_mut_slice();
        let mut offset: libc::off_t = bytes(first)?;
        while !left.is_empty() {
            let batch = libc::c_int::try_from(left.len().min(UIO_MAXIOV)).unwrap_or(1);
            let done = uninterrupted(|| {
                // SAFETY: the kernel only reads the buffers, which lie within the mapping.
                check(unsafe { libc::pwritev(self.file.as_raw_fd(), left.as_ptr(), batch, offset) })
            })?;
            if done == 0 {
                return Err(io::ErrorKind::WriteZero.into());
            }
            left = advance(left, done.unsigned_abs());
            offset += done as libc::off_t;
        }
        #[cfg(test)]
        crate::manager::tests::host_allocation()?;
        Ok(())
    }

    /// Copies `source` to the frames from `first`, which have been faulted in for writing.
    pub(in crate::manager) fn copy(&self, source: &Pages, first: u64) {
        let (from, len) = self.direct.span(source);
        let (to, _) = self.direct.span(&moved_to(first, source));
        // SAFETY: both ranges lie within the mapping, whose file cannot shrink. A device may write
        // the source meanwhile and tear the copy, as it may on Linux; no Rust value is made of it.
        unsafe { to.copy_from(from, len) };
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

/// A memfd whose size nobody can change, since platforms pass it on to less trusted processes.
fn sealed_memfd(len: u64) -> io::Result<File> {
    let mut limit = libc::rlimit64 {
        rlim_cur: 0,
        rlim_max: 0,
    };
    // SAFETY: `limit` is a valid place for the answer.
    check(unsafe { libc::getrlimit64(libc::RLIMIT_FSIZE, &raw mut limit) })?;
    if len > limit.rlim_cur {
        // Going ahead would kill the process with SIGXFSZ.
        return Err(io::Error::other(
            "Limit::Memory exceeds RLIMIT_FSIZE; lower one or raise the other",
        ));
    }
    let flags = libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING;
    // SAFETY: the name is a C string.
    let fd = check(unsafe { libc::memfd_create(c"pinfork-frames".as_ptr(), flags) })?;
    // SAFETY: the descriptor is new, so nobody else owns it.
    let file = unsafe { File::from_raw_fd(fd) };
    file.set_len(len)?;
    let seals = libc::F_SEAL_SHRINK | libc::F_SEAL_GROW | libc::F_SEAL_SEAL;
    // SAFETY: F_ADD_SEALS takes an integer.
    check(unsafe { libc::fcntl(fd, libc::F_ADD_SEALS, seals) })?;
    Ok(file)
}
