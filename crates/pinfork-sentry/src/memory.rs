//! Page faults and the mapping calls: Linux's flags in, the manager's answers out.

use std::io;

use pinfork_mm::manager::{
    Address, Advice, Error, Fault, Manager, Mapping, PAGE_SIZE, Placement, Protection, Remap,
};

use crate::task::{CallError, CallResult, INVALID, Task, capped, int};

const SEGV_MAPERR: i32 = 1;
const SEGV_ACCERR: i32 = 2;
/// Advice that changes nothing that a guest can observe.
const HINTS: [i32; 7] = [
    libc::MADV_NORMAL,
    libc::MADV_RANDOM,
    libc::MADV_SEQUENTIAL,
    libc::MADV_WILLNEED,
    libc::MADV_NOHUGEPAGE,
    libc::MADV_DONTDUMP,
    libc::MADV_DODUMP,
];

/// The arguments of `mmap`, checked.
#[derive(Clone, Copy)]
pub(crate) struct MapRequest {
    pub(crate) placement: Placement,
    pub(crate) len: u64,
    pub(crate) protection: Protection,
    pub(crate) shared: bool,
    pub(crate) offset: u64,
}

fn protection(bits: i32) -> CallResult<Protection> {
    Protection::from_bits(bits.cast_unsigned()).ok_or(INVALID)
}

impl Task {
    /// Handles the stub's SIGSEGV, and returns the signal that kills the guest, if it must die.
    ///
    /// ptrace does not tell what kind of access faulted. A page that the stub lacks is mapped for
    /// reading; if the access then violates its protection, it was a store or a fetch; and if it
    /// does so again, it is not allowed.
    pub(crate) fn page_fault(
        &mut self,
        last_violation: Option<(u64, u64)>,
    ) -> io::Result<Option<i32>> {
        let (code, address) = self.stub.tracee.fault()?;
        let violation = Some((self.registers.rip, address));
        let likely = match code {
            SEGV_MAPERR => Fault::Read,
            SEGV_ACCERR if violation != last_violation => Fault::Write,
            _ => return Ok(Some(libc::SIGSEGV)),
        };
        self.last_violation = violation.filter(|_| code == SEGV_ACCERR);
        let address = Address::new(address);
        let Err(error) = self.space.fault(address, likely) else {
            return Ok(None);
        };
        let Some((signal, _)) = error.signal() else {
            eprintln!("pinfork-sentry: {error}");
            return Ok(Some(libc::SIGKILL));
        };
        Ok(self
            .space
            .fault(address, Fault::Execute)
            .err()
            .map(|_| signal))
    }

    /// Returns the break, which is the old one if it cannot move.
    pub(crate) fn brk(&mut self, wanted: u64) -> u64 {
        let old = self.heap.end.next_multiple_of(PAGE_SIZE);
        let moved = match wanted.checked_next_multiple_of(PAGE_SIZE) {
            Some(new) if new > old => {
                let placement = Placement::FixedIfFree(Address::new(old));
                self.space
                    .map(
                        placement,
                        new - old,
                        Protection::READ_WRITE,
                        Mapping::Private,
                    )
                    .is_ok()
            }
            Some(new) if wanted >= self.heap.start => {
                new == old || self.munmap(new, old - new).is_ok()
            }
            _ => false,
        };
        if moved {
            self.heap.end = wanted;
        }
        self.heap.end
    }

    pub(crate) fn mmap(&self, manager: &Manager, arguments: [u64; 6]) -> CallResult {
        let [address, len, bits, flags, fd, offset] = arguments;
        let flags = int(flags);
        let request = MapRequest {
            placement: match Address::new(address) {
                address if flags & libc::MAP_FIXED_NOREPLACE != 0 => {
                    Placement::FixedIfFree(address)
                }
                address if flags & libc::MAP_FIXED != 0 => Placement::Fixed(address),
                address => Placement::Hint(address),
            },
            len,
            protection: protection(int(bits))?,
            shared: match flags & (libc::MAP_TYPE | libc::MAP_HUGETLB) {
                libc::MAP_PRIVATE => false,
                libc::MAP_SHARED => true,
                _ => return Err(INVALID),
            },
            offset,
        };
        let address = match (flags & libc::MAP_ANONYMOUS, request.shared) {
            (0, _) => self
                .descriptors
                .get(int(fd))?
                .file
                .map(manager, self, request),
            (_, true) => self.map(request, Mapping::Shared),
            (_, false) => self.map(request, Mapping::Private),
        };
        Ok(address?.get())
    }

    pub(crate) fn map(&self, request: MapRequest, mapping: Mapping<'_>) -> CallResult<Address> {
        Ok(self
            .space
            .map(request.placement, request.len, request.protection, mapping)?)
    }

    pub(crate) fn munmap(&self, address: u64, len: u64) -> CallResult {
        Ok(self.space.unmap(Address::new(address), len).map(|()| 0)?)
    }

    pub(crate) fn mprotect(&self, address: u64, len: u64, bits: i32) -> CallResult {
        Ok(self
            .space
            .protect(Address::new(address), len, protection(bits)?)
            .map(|()| 0)?)
    }

    pub(crate) fn mremap(
        &self,
        address: u64,
        old_len: u64,
        new_len: u64,
        flags: i32,
        to: u64,
    ) -> CallResult {
        let to = (flags & libc::MREMAP_FIXED != 0).then_some(Address::new(to));
        let how = match flags & !libc::MREMAP_FIXED {
            0 if to.is_none() => Remap::InPlace,
            libc::MREMAP_MAYMOVE => to.map_or(Remap::MayMove, Remap::To),
            flags if flags == libc::MREMAP_MAYMOVE | libc::MREMAP_DONTUNMAP => Remap::KeepOld(to),
            _ => return Err(INVALID),
        };
        Ok(self
            .space
            .remap(Address::new(address), old_len, new_len, how)?
            .get())
    }

    pub(crate) fn madvise(&self, address: u64, len: u64, number: i32) -> CallResult {
        match Advice::from_number(number) {
            Some(advice) => Ok(self
                .space
                .advise(Address::new(address), len, advice)
                .map(|()| 0)?),
            None if HINTS.contains(&number) => Ok(0),
            None => Err(INVALID),
        }
    }

    /// There is no disk to write back to, so this only looks for a hole.
    pub(crate) fn msync(&self, address: u64, len: u64) -> CallResult {
        if !address.is_multiple_of(PAGE_SIZE) {
            return Err(INVALID);
        }
        let is_hole = |page: u64| {
            let read = self
                .space
                .read(Address::new(address) + page * PAGE_SIZE, &mut [0]);
            matches!(read, Err(Error::Unmapped(_)))
        };
        if (0..(capped(len) as u64).div_ceil(PAGE_SIZE)).any(is_hole) {
            return Err(CallError::Errno(libc::ENOMEM));
        }
        Ok(0)
    }
}
