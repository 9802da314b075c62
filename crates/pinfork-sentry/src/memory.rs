//! Page faults and the mapping calls: Linux's flags in, the manager's answers out.

use std::io;

use pinfork_mm::manager::{
    Address, Advice, Fault, Mapping, PAGE_SIZE, Placement, Protection, Remap,
};

use crate::task::{Reply, Stop, Task};

const SEGV_MAPERR: i32 = 1;
const SEGV_ACCERR: i32 = 2;
const INVALID: Stop = Stop::Errno(libc::EINVAL);

fn protection(bits: i32) -> Reply<Protection> {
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

    pub(crate) fn mmap(&self, address: u64, len: u64, bits: i32, flags: i32) -> Reply {
        let mapping = match flags & (libc::MAP_TYPE | libc::MAP_HUGETLB) {
            _ if flags & libc::MAP_ANONYMOUS == 0 => return Err(Stop::Errno(libc::ENODEV)),
            libc::MAP_PRIVATE => Mapping::Private,
            libc::MAP_SHARED => Mapping::Shared,
            _ => return Err(INVALID),
        };
        let placement = match Address::new(address) {
            address if flags & libc::MAP_FIXED_NOREPLACE != 0 => Placement::FixedIfFree(address),
            address if flags & libc::MAP_FIXED != 0 => Placement::Fixed(address),
            address => Placement::Hint(address),
        };
        Ok(self
            .space
            .map(placement, len, protection(bits)?, mapping)?
            .get())
    }

    pub(crate) fn munmap(&self, address: u64, len: u64) -> Reply {
        Ok(self.space.unmap(Address::new(address), len).map(|()| 0)?)
    }

    pub(crate) fn mprotect(&self, address: u64, len: u64, bits: i32) -> Reply {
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
    ) -> Reply {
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

    pub(crate) fn madvise(&self, address: u64, len: u64, number: i32) -> Reply {
        match Advice::from_number(number) {
            Some(advice) => Ok(self
                .space
                .advise(Address::new(address), len, advice)
                .map(|()| 0)?),
            None if (libc::MADV_NORMAL..=libc::MADV_WILLNEED).contains(&number) => Ok(0),
            None => Err(INVALID),
        }
    }
}
