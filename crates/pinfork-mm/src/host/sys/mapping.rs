//! The kinds of memory that the experiment pins, and what it does to them.

use std::fs::File;
use std::io::{self, Write};
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::ptr::NonNull;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm::{self, Advice, MapFlags, MprotectFlags, MremapFlags, ProtFlags};
use rustix::param::page_size;
use rustix::process::{Resource, getrlimit};

use super::check;
use super::span::Mapped;
use crate::sys::Mapping;
use crate::{Access, Sharing};

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// A mapping that can be pinned.
#[derive(Debug)]
pub(in crate::host) struct Pinnable(Mapping);

// SAFETY: it is mapped until `drop`, and hands out no reference. It is writable but for the spells
// that `protect`'s caller answers for.
unsafe impl Mapped for Pinnable {
    fn memory(&self) -> NonNull<[u8]> {
        self.0.whole()
    }
}

impl Pinnable {
    /// Private memory in ordinary pages.
    pub(in crate::host) fn private(len: usize) -> io::Result<Self> {
        let mapping = Self(Mapping::anonymous(len, MapFlags::PRIVATE)?);
        mapping.keep_pages_small();
        Ok(mapping)
    }

    /// Memory that no fork makes copy-on-write, even on a kernel that loses private pins.
    pub(in crate::host) fn shared(len: usize) -> io::Result<Self> {
        let mapping = Self(Mapping::anonymous(len, MapFlags::SHARED)?);
        mapping.keep_pages_small();
        Ok(mapping)
    }

    /// One transparent huge page of `len` bytes, or an error if the kernel gave ordinary ones.
    pub(in crate::host) fn transparent_huge(len: usize) -> io::Result<Self> {
        let mapping = Self(Mapping::anonymous(2 * len, MapFlags::PRIVATE)?.aligned(len, len));
        mapping.0.advise(Advice::LinuxHugepage)?;
        // Under `mlockall`, ordinary pages are all there before the touch.
        let was_resident = mapping.is_resident()?;
        mapping.touch()?;
        match mapping.is_resident()? && !was_resident {
            true => Ok(mapping),
            false => Err(io::Error::other("the kernel gave no huge page")),
        }
    }

    fn is_resident(&self) -> io::Result<bool> {
        let len = self.0.whole().len();
        let mut resident = vec![0; len.div_ceil(page_size())];
        // SAFETY: `resident` has a byte for each page.
        check(unsafe { libc::mincore(self.start(), len, resident.as_mut_ptr()) })?;
        Ok(resident.iter().all(|page| page & 1 == 1))
    }

    /// One hugetlb page of `len` bytes.
    pub(in crate::host) fn hugetlb(len: usize) -> io::Result<Self> {
        let huge = MapFlags::hugetlb_with_size_log2(len.ilog2());
        let flags = MapFlags::PRIVATE | huge.ok_or(io::ErrorKind::InvalidInput)?;
        let mapping = Self(Mapping::anonymous(len, flags)?);
        if !mapping.start().addr().is_multiple_of(len) {
            return Err(io::Error::other("the kernel ignored MAP_HUGETLB"));
        }
        mapping.touch()?;
        Ok(mapping)
    }

    /// A new file of `contents`.
    pub(in crate::host) fn file(contents: &[u8], sharing: Sharing) -> io::Result<Self> {
        // Going ahead would kill the process with SIGXFSZ.
        if (getrlimit(Resource::Fsize).current).is_some_and(|limit| contents.len() as u64 > limit) {
            return Err(io::Error::from_raw_os_error(libc::EFBIG));
        }
        let mut file = File::from(memfd_create("pinfork-experiment", MemfdFlags::CLOEXEC)?);
        file.write_all(contents)?;
        let mapping = Self(Mapping::anonymous(contents.len(), MapFlags::PRIVATE)?);
        let flags = match sharing {
            Sharing::Private => MapFlags::PRIVATE | MapFlags::FIXED,
            Sharing::Shared => MapFlags::SHARED | MapFlags::FIXED,
        };
        // SAFETY: the range is ours, and is readable and writable afterwards.
        unsafe { mm::mmap(mapping.start(), contents.len(), READ_WRITE, flags, file, 0) }?;
        Ok(mapping)
    }

    /// Undoes `MADV_DONTFORK`.
    pub(in crate::host) fn let_children_inherit(&self) -> io::Result<()> {
        self.0.advise(Advice::LinuxDoFork)
    }

    /// Puts new, zeroed, private pages at `range`.
    pub(in crate::host) fn replace(&self, range: Range<usize>) -> io::Result<()> {
        let (part, flags) = (self.0.part(range), MapFlags::PRIVATE | MapFlags::FIXED);
        // SAFETY: the range is ours, and is readable and writable afterwards.
        unsafe { mm::mmap_anonymous(part.as_ptr().cast(), part.len(), READ_WRITE, flags) }?;
        self.keep_pages_small();
        Ok(())
    }

    /// Sets what the CPU may do to `range`. A store there while it is read-only kills the process.
    pub(in crate::host) fn protect(&self, range: Range<usize>, access: Access) -> io::Result<()> {
        let part = self.0.part(range);
        let flags = match access {
            Access::ReadOnly => MprotectFlags::READ,
            Access::ReadWrite => MprotectFlags::READ | MprotectFlags::WRITE,
        };
        // SAFETY: the range is ours, and lies behind no reference.
        Ok(unsafe { mm::mprotect(part.as_ptr().cast(), part.len(), flags) }?)
    }

    /// Moves the pages of `range` to the start of a new mapping.
    ///
    /// The range stays mapped. In a hole, another thread could map what our `drop` then unmapped.
    pub(in crate::host) fn move_out(&self, range: Range<usize>) -> io::Result<Self> {
        let (part, flags) = (
            self.0.part(range),
            MremapFlags::MAYMOVE | MremapFlags::DONTUNMAP,
        );
        // The spare page keeps the moved ones from ever continuing another mapping.
        let (target, len) = (Self::private(part.len() + page_size())?, part.len());
        // A call that fails may have unmapped the target, so its addresses are then given up.
        let target = ManuallyDrop::new(target);
        // SAFETY: both ranges are ours, and both are mapped afterwards.
        unsafe { mm::mremap_fixed(part.as_ptr().cast(), len, len, flags, target.start()) }?;
        Ok(ManuallyDrop::into_inner(target))
    }

    fn start(&self) -> *mut libc::c_void {
        self.0.whole().as_ptr().cast()
    }

    /// io_uring would charge a huge page whole. A kernel that refuses the advice has none.
    fn keep_pages_small(&self) {
        let _ = self.0.advise(Advice::LinuxNoHugepage);
    }

    /// Has the kernel store to the first bytes. Where a cgroup allows no hugetlb page, that is
    /// `EFAULT`, while a store of our own would be `SIGBUS`.
    fn touch(&self) -> io::Result<()> {
        // SAFETY: the mapping is larger than a `utsname`.
        check(unsafe { libc::uname(self.start().cast()) }).map(drop)
    }
}
