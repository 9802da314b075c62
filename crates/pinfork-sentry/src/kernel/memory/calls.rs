//! `mmap` and its relatives.

use pinfork_mm::manager::{
    Address, Advice, Fault, Mapping, PAGE_SIZE, Placement, Protection, Remap,
};

use super::{MapRequest, Memory};
use crate::kernel::Task;
use crate::kernel::abi::{int, size};
use crate::kernel::errno::{Errno, Result, require};
use crate::kernel::file::Mappable;

pub(super) const HUGE_PAGE_SIZE: u64 = 2 << 20;
/// Advice that Linux is free to ignore, or that changes nothing that a guest can observe.
const HINTS: [i32; 12] = [
    libc::MADV_NORMAL,
    libc::MADV_RANDOM,
    libc::MADV_SEQUENTIAL,
    libc::MADV_WILLNEED,
    libc::MADV_FREE,
    libc::MADV_MERGEABLE,
    libc::MADV_UNMERGEABLE,
    libc::MADV_NOHUGEPAGE,
    libc::MADV_DONTDUMP,
    libc::MADV_DODUMP,
    libc::MADV_COLD,
    libc::MADV_PAGEOUT,
];
/// The bits of a NUMA policy that are flags, and the last policy that there is.
const MPOL_MODE_FLAGS: i32 = 7 << 13;
const MPOL_WEIGHTED_INTERLEAVE: i32 = 6;
const MPOL_F_MEMS_ALLOWED: u64 = 4;

fn protection(bits: u64) -> Result<Protection> {
    Protection::from_bits(int(bits).cast_unsigned()).ok_or(Errno::EINVAL)
}

fn check_aligned(address: u64) -> Result<()> {
    require(address.is_multiple_of(PAGE_SIZE), Errno::EINVAL)
}

impl Memory {
    pub(super) fn map(&self, request: MapRequest, mapping: Mapping<'_>) -> Result<Address> {
        Ok(self
            .space()
            .map(request.placement, request.len, request.protection, mapping)?)
    }

    pub(super) fn map_zeros(&self, request: MapRequest) -> Result<Address> {
        self.map(
            request,
            if request.is_shared {
                Mapping::Shared
            } else {
                Mapping::Private
            },
        )
    }

    /// Maps what is to be of huge pages: whole ones, at their alignment.
    ///
    /// They come from the manager like any others, so they need no pool on the host.
    pub(super) fn map_huge(
        &self,
        mut request: MapRequest,
        map: impl FnOnce(MapRequest) -> Result<Address>,
    ) -> Result<Address> {
        request.len = request
            .len
            .checked_next_multiple_of(HUGE_PAGE_SIZE)
            .ok_or(Errno::ENOMEM)?;
        require(request.len > 0, Errno::EINVAL)?;
        let space = self.space();
        let address = match request.placement {
            Placement::Fixed(address) | Placement::FixedIfFree(address) => {
                require(address.get().is_multiple_of(HUGE_PAGE_SIZE), Errno::EINVAL)?;
                map(request)?
            }
            anywhere => {
                let room_len = request.len.saturating_add(HUGE_PAGE_SIZE);
                let room = space.map(anywhere, room_len, Protection::NONE, Mapping::Private)?;
                let lead = room.get().next_multiple_of(HUGE_PAGE_SIZE) - room.get();
                request.placement = Placement::Fixed(room + lead);
                let address = map(request).inspect_err(|_| drop(space.unmap(room, room_len)))?;
                if lead > 0 {
                    space.unmap(room, lead)?;
                }
                space.unmap(address + request.len, HUGE_PAGE_SIZE - lead)?;
                address
            }
        };
        space.advise(address, request.len, Advice::HugePage)?;
        Ok(address)
    }

    /// `ENOMEM` if a range has a hole.
    fn check_mapped(&self, address: u64, len: u64) -> Result<()> {
        require(
            self.accessible_len(address, len, Protection::NONE) == len,
            Errno::ENOMEM,
        )
    }

    fn has_device(&self, address: u64, len: u64) -> bool {
        self.regions_from(address, len)
            .any(|region| region.is_device())
    }
}

impl Task {
    /// Returns the break, which is the old one if it cannot move.
    pub(in crate::kernel) fn brk(&self, wanted: u64) -> u64 {
        let mut heap = self.resources.memory.heap.lock();
        let old = heap.end.next_multiple_of(PAGE_SIZE);
        let has_moved = match wanted.checked_next_multiple_of(PAGE_SIZE) {
            Some(new) if new > old => {
                let placement = Placement::FixedIfFree(Address::new(old));
                self.space()
                    .map(
                        placement,
                        new - old,
                        Protection::READ_WRITE,
                        Mapping::Private,
                    )
                    .is_ok()
            }
            Some(new) if wanted >= heap.start => {
                new == old || self.space().unmap(Address::new(new), old - new).is_ok()
            }
            _ => false,
        };
        if has_moved {
            heap.end = wanted;
        }
        heap.end
    }

    pub(in crate::kernel) fn mmap(
        &self,
        [address, len, bits, flags, fd, offset]: [u64; 6],
    ) -> Result {
        let has = |flag| int(flags) & flag != 0;
        check_aligned(offset)?;
        let request = MapRequest {
            placement: match Address::new(address) {
                address if has(libc::MAP_FIXED_NOREPLACE) => Placement::FixedIfFree(address),
                address if has(libc::MAP_FIXED) => Placement::Fixed(address),
                address => Placement::Hint(address),
            },
            len,
            protection: protection(bits)?,
            is_shared: match int(flags) & libc::MAP_TYPE {
                libc::MAP_PRIVATE => false,
                libc::MAP_SHARED | libc::MAP_SHARED_VALIDATE => true,
                _ => return Err(Errno::EINVAL),
            },
            offset,
        };
        let memory = &self.resources.memory;
        let address = if !has(libc::MAP_ANONYMOUS) {
            require(!has(libc::MAP_SYNC), Errno::EOPNOTSUPP)?;
            let open = self.file(int(fd))?;
            // UCX tries this flag on any file, with a length that the file does not have.
            let is_huge = || matches!(open.file.mappable(&request), Ok(Mappable::HugeFrames(_)));
            require(!has(libc::MAP_HUGETLB) || is_huge(), Errno::EINVAL)?;
            memory.map_file(&self.kernel, &open, request)?
        } else if has(libc::MAP_HUGETLB) {
            let size_bits = int(flags) & libc::MAP_HUGE_MASK << libc::MAP_HUGE_SHIFT;
            require([0, libc::MAP_HUGE_2MB].contains(&size_bits), Errno::EINVAL)?;
            memory.map_huge(request, |request| memory.map_zeros(request))?
        } else {
            memory.map_zeros(request)?
        };
        Ok(address.get())
    }

    pub(in crate::kernel) fn munmap(&self, address: u64, len: u64) -> Result {
        self.resources
            .memory
            .unmap(Address::new(address), len)
            .map(|()| 0)
    }

    pub(in crate::kernel) fn mprotect(&self, address: u64, len: u64, bits: u64) -> Result {
        // The first stack is all there from the start, so there is no more of it to grow into.
        let protection = protection(bits & !(libc::PROT_GROWSDOWN as u64))?;
        if protection.contains(Protection::WRITE) {
            self.resources.memory.check_writable(address, len)?;
        }
        self.space()
            .protect(Address::new(address), len, protection)?;
        Ok(0)
    }

    pub(in crate::kernel) fn mremap(
        &self,
        [address, old_len, new_len, flags, to, _]: [u64; 6],
    ) -> Result {
        let to = (int(flags) & libc::MREMAP_FIXED != 0).then_some(Address::new(to));
        let how = match int(flags) & !libc::MREMAP_FIXED {
            0 if to.is_none() => Remap::InPlace,
            libc::MREMAP_MAYMOVE => to.map_or(Remap::MayMove, Remap::To),
            flags if flags == libc::MREMAP_MAYMOVE | libc::MREMAP_DONTUNMAP => Remap::KeepOld(to),
            _ => return Err(Errno::EINVAL),
        };
        self.resources
            .memory
            .remap(Address::new(address), old_len, new_len, how)
    }

    pub(in crate::kernel) fn madvise(&self, address: u64, len: u64, number: i32) -> Result {
        let memory = &self.resources.memory;
        if let Some(advice) = Advice::from_number(number) {
            if advice == Advice::Remove {
                memory.check_writable(address, len)?;
            }
            self.space().advise(Address::new(address), len, advice)?;
            return Ok(0);
        }
        check_aligned(address)?;
        match number {
            libc::MADV_POPULATE_READ => self.populate(address, len, Protection::READ, Fault::Read),
            libc::MADV_POPULATE_WRITE => {
                self.populate(address, len, Protection::WRITE, Fault::Write)
            }
            _ if HINTS.contains(&number) => memory.check_mapped(address, len).map(|()| 0),
            _ => Err(Errno::EINVAL),
        }
    }

    fn populate(&self, address: u64, len: u64, access: Protection, fault: Fault) -> Result {
        let memory = &self.resources.memory;
        memory.check_mapped(address, len)?;
        let is_allowed = memory.accessible_len(address, len, access) == len;
        require(
            is_allowed && !memory.has_device(address, len),
            Errno::EINVAL,
        )?;
        for page in (address..address + len).step_by(size(PAGE_SIZE)) {
            require(!self.is_interrupted(), Errno::RESTART)?;
            self.space().fault(Address::new(page), fault)?;
        }
        Ok(0)
    }

    /// Only a shared mapping of a host's file has a disk to be written to.
    pub(in crate::kernel) fn msync(&self, address: u64, len: u64, flags: i32) -> Result {
        check_aligned(address)?;
        let both = libc::MS_ASYNC | libc::MS_SYNC;
        require(
            flags & !(both | libc::MS_INVALIDATE) == 0 && flags & both != both,
            Errno::EINVAL,
        )?;
        let memory = &self.resources.memory;
        memory.check_mapped(address, len)?;
        if flags & libc::MS_SYNC != 0 {
            memory.sync(address, len)?;
        }
        Ok(0)
    }

    /// The sentry has no swap, so every page counts as resident.
    pub(in crate::kernel) fn mincore(&self, address: u64, len: u64, answer_at: u64) -> Result {
        check_aligned(address)?;
        self.resources.memory.check_mapped(address, len)?;
        let (pages, resident) = (len.div_ceil(PAGE_SIZE), [1u8; size(PAGE_SIZE)]);
        for first in (0..pages).step_by(resident.len()) {
            let part = &resident[..size(pages - first).min(resident.len())];
            self.write(answer_at.wrapping_add(first), part)?;
        }
        Ok(0)
    }

    /// For the same reason, locking only checks its arguments.
    pub(in crate::kernel) fn mlock(&self, address: u64, len: u64) -> Result {
        let limit = self.limit(libc::RLIMIT_MEMLOCK);
        require(limit > 0, Errno::EPERM)?;
        require(len <= limit, Errno::ENOMEM)?;
        self.munlock(address, len)
    }

    pub(in crate::kernel) fn munlock(&self, address: u64, len: u64) -> Result {
        self.resources.memory.check_mapped(address, len).map(|()| 0)
    }

    /// A policy is taken and has no effect: the host places the frames.
    pub(in crate::kernel) fn set_mempolicy(&self, mode: i32) -> Result {
        let policies = libc::MPOL_DEFAULT..=MPOL_WEIGHTED_INTERLEAVE;
        require(policies.contains(&(mode & !MPOL_MODE_FLAGS)), Errno::EINVAL).map(|()| 0)
    }

    pub(in crate::kernel) fn mbind(&self, address: u64, len: u64, mode: i32) -> Result {
        check_aligned(address)?;
        self.set_mempolicy(mode)?;
        self.munlock(address, len).map_err(|_| Errno::EFAULT)
    }

    /// It reports the default policy, and node 0.
    pub(in crate::kernel) fn get_mempolicy(
        &self,
        [mode_at, nodes_at, max_node, _, flags, _]: [u64; 6],
    ) -> Result {
        require(max_node <= PAGE_SIZE * 8, Errno::EINVAL)?;
        if nodes_at != 0 {
            let mut nodes = vec![0u64; size(max_node.saturating_sub(1).div_ceil(u64::BITS.into()))];
            *nodes.first_mut().ok_or(Errno::EINVAL)? = u64::from(flags & MPOL_F_MEMS_ALLOWED != 0);
            self.write(nodes_at, &nodes[..])?;
        }
        self.write_if_asked(mode_at, &libc::MPOL_DEFAULT)
    }
}
