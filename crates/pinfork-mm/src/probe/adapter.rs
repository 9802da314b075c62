//! The experiment's operations as the guest's system calls.

use alloc::vec::Vec;

use super::guest::{Guest, LAUNCHER, Result, system_call};
use super::linux::{
    ENOMEM, MADV_DOFORK, MADV_DONTFORK, MADV_DONTNEED, MADV_FREE, MADV_HUGEPAGE, MAP_FIXED,
    MAP_HUGE_SHIFT, MAP_HUGETLB, MAP_PRIVATE, MAP_PRIVATE_ANONYMOUS, MAP_SHARED, MREMAP_FIXED,
    MREMAP_MAYMOVE, PROT_NONE, PROT_READ, PROT_READ_WRITE,
};
use super::sys::{DATA, DATA_LEN, number};
use super::{Pinner, ProbeError, Runner, survey};
use crate::{Access, Backing, Feature, Identity, Processes, Request, Sharing, Subject};

const NO_FILE: u64 = u64::MAX;

/// A running probe guest, as a subject of the experiment. Dropping it ends the guest.
#[derive(Debug)]
pub struct Probe<S: Runner> {
    guest: Guest<S>,
    has_hugetlb: bool,
    lacking: Vec<Feature>,
}

/// One of the probe guest's processes.
#[derive(Debug)]
pub struct ProbeSpace {
    seat: usize,
    pid: u32,
}

impl ProbeSpace {
    /// The id that the guest knows it by.
    pub fn pid(&self) -> u32 {
        self.pid
    }
}

impl<S: Runner> Probe<S> {
    /// Takes over the guest that has just been launched, and finds out which calls it has.
    pub fn new(runner: S) -> core::result::Result<Self, ProbeError<S::Error>> {
        let mut probe = Self {
            guest: Guest::new(runner)?,
            has_hugetlb: true,
            lacking: Vec::new(),
        };
        probe.has_hugetlb = probe.finds_hugetlb()?;
        probe.lacking = survey::lacking(&mut probe)?;
        Ok(probe)
    }

    /// The kernel that runs the guest.
    pub fn runner(&self) -> &S {
        &self.guest.runner
    }

    /// As [`runner`](Self::runner). The guest's input and output are not yours to use.
    pub fn runner_mut(&mut self) -> &mut S {
        &mut self.guest.runner
    }

    pub(super) fn space(&self, seat: usize) -> ProbeSpace {
        ProbeSpace {
            seat,
            pid: self.guest.pid(seat),
        }
    }

    fn map_file(&mut self, seat: usize, contents: &[u8], sharing: Sharing) -> Result<S, u64> {
        let create = system_call(number::MEMFD_CREATE, [DATA, 0]);
        let file = self.guest.call(seat, "memfd_create", create, b"probe\0")?;
        let flags = match sharing {
            Sharing::Private => MAP_PRIVATE,
            Sharing::Shared => MAP_SHARED,
        };
        let filled = self.fill(seat, file, contents);
        let mapped = filled.and_then(|()| self.mmap(seat, 0, contents.len(), flags, file));
        self.call(seat, "close", number::CLOSE, [file])?;
        mapped
    }

    /// Whether the kernel takes `MAP_HUGETLB`. From outside, ignoring the flag can look just like
    /// honouring it, so such a kernel is tried on whatever it gives.
    fn finds_hugetlb(&mut self) -> Result<S, bool> {
        let Some(huge) = self.page_size(Backing::Hugetlb) else {
            return Ok(false);
        };
        match self.mmap(LAUNCHER, 0, huge, hugetlb_flags(huge), NO_FILE) {
            Err(ProbeError::Call { errno, .. }) => Ok(errno == ENOMEM),
            mapped => self.munmap(LAUNCHER, mapped?, huge).map(|()| true),
        }
    }

    /// Maps `len` bytes at a multiple of `page`, where the kernel would not by itself.
    fn mmap_aligned(&mut self, seat: usize, len: usize, page: usize, flags: u64) -> Result<S, u64> {
        let room = self.mmap(seat, 0, len + page, flags, NO_FILE)?;
        Ok(room.checked_next_multiple_of(page as u64).unwrap_or(room))
    }

    /// Returns the address of the new pages, or `None` if the heap did not grow.
    pub(super) fn grow_heap(&mut self, seat: usize, len: usize) -> Result<S, Option<u64>> {
        let page = self.page_size(Backing::Base).unwrap_or(1) as u64;
        let old_end = self.call(seat, "brk", number::BRK, [0])?;
        let start = old_end.checked_next_multiple_of(page).unwrap_or(old_end);
        let end = start.saturating_add(len as u64);
        let new_end = self.call(seat, "brk", number::BRK, [end])?;
        Ok((new_end == end).then_some(start))
    }

    fn mprotect(&mut self, seat: usize, at: u64, len: usize, protection: u64) -> Result<S, u64> {
        self.call(
            seat,
            "mprotect",
            number::MPROTECT,
            [at, len as u64, protection],
        )
    }

    fn madvise(&mut self, seat: usize, at: u64, len: usize, advice: u64) -> Result<S, u64> {
        self.call(seat, "madvise", number::MADVISE, [at, len as u64, advice])
    }

    fn munmap(&mut self, seat: usize, at: u64, len: usize) -> Result<S> {
        (self.call(seat, "munmap", number::MUNMAP, [at, len as u64])).map(drop)
    }

    fn call<const N: usize>(
        &mut self,
        seat: usize,
        name: &'static str,
        number: i64,
        arguments: [u64; N],
    ) -> Result<S, u64> {
        (self.guest).call(seat, name, system_call(number, arguments), &[])
    }

    fn mmap(&mut self, seat: usize, at: u64, len: usize, flags: u64, file: u64) -> Result<S, u64> {
        let arguments = [at, len as u64, PROT_READ_WRITE, flags, file, 0];
        self.call(seat, "mmap", number::MMAP, arguments)
    }

    fn fill(&mut self, seat: usize, file: u64, mut contents: &[u8]) -> Result<S> {
        while !contents.is_empty() {
            let part = &contents[..contents.len().min(DATA_LEN)];
            let write = system_call(number::WRITE, [file, DATA, part.len() as u64]);
            let written = self.guest.call(seat, "write", write, part)?;
            // Whatever count the kernel gives, the loop ends. A short file then shows in its bytes.
            let written = usize::try_from(written).map_or(1, |n| n.clamp(1, part.len()));
            contents = &contents[written..];
        }
        Ok(())
    }
}

fn hugetlb_flags(page_size: usize) -> u64 {
    MAP_PRIVATE_ANONYMOUS | MAP_HUGETLB | u64::from(page_size.trailing_zeros()) << MAP_HUGE_SHIFT
}

impl<S: Runner> Processes for Probe<S> {
    type Space = ProbeSpace;
    type Error = ProbeError<S::Error>;

    fn lacks(&self, feature: Feature) -> bool {
        self.lacking.contains(&feature)
    }

    fn page_size(&self, backing: Backing) -> Option<usize> {
        (self.guest.runner.page_size(backing))
            .filter(|_| backing != Backing::Hugetlb || self.has_hugetlb)
    }

    fn new_space(&mut self) -> Result<S, ProbeSpace> {
        match self.lacks(Feature::Fork) {
            true => Ok(self.space(LAUNCHER)),
            false => self.guest.fork(LAUNCHER).map(|seat| self.space(seat)),
        }
    }

    fn map(&mut self, process: &mut ProbeSpace, len: usize, backing: Backing) -> Result<S, u64> {
        let (seat, page) = (process.seat, self.page_size(backing).unwrap_or(1));
        match backing {
            Backing::Base => self.mmap(seat, 0, len, MAP_PRIVATE_ANONYMOUS, NO_FILE),
            Backing::Hugetlb => match self.mmap(seat, 0, len, hugetlb_flags(page), NO_FILE)? {
                start if start.is_multiple_of(page as u64) => Ok(start),
                unaligned => {
                    self.munmap(seat, unaligned, len)?;
                    self.mmap_aligned(seat, len, page, hugetlb_flags(page))
                }
            },
            Backing::TransparentHuge => {
                let start = self.mmap_aligned(seat, len, page, MAP_PRIVATE_ANONYMOUS)?;
                // A kernel that refuses the advice gives what it gives any large mapping.
                match self.madvise(seat, start, len, MADV_HUGEPAGE) {
                    Ok(_) | Err(ProbeError::Call { .. }) => Ok(start),
                    Err(error) => Err(error),
                }
            }
        }
    }

    fn read(&mut self, process: &mut ProbeSpace, address: u64, bytes: &mut [u8]) -> Result<S> {
        self.guest.load(process.seat, address, bytes)
    }

    fn write(&mut self, process: &mut ProbeSpace, address: u64, bytes: &[u8]) -> Result<S> {
        self.guest.store(process.seat, address, bytes)
    }

    fn fork(&mut self, parent: &mut ProbeSpace) -> Result<S, ProbeSpace> {
        self.guest.fork(parent.seat).map(|seat| self.space(seat))
    }

    fn exit(&mut self, process: ProbeSpace) -> Result<S> {
        match process.seat {
            LAUNCHER => Ok(()),
            seat => self.guest.exit(seat),
        }
    }

    fn replace(&mut self, process: &mut ProbeSpace, address: u64, len: usize) -> Result<S> {
        let flags = MAP_PRIVATE_ANONYMOUS | MAP_FIXED;
        self.mmap(process.seat, address, len, flags, NO_FILE)
            .map(drop)
    }

    fn request(&mut self, process: &mut ProbeSpace, request: Request<'_>) -> Result<S, u64> {
        let seat = process.seat;
        match request {
            Request::Protect {
                address,
                len,
                access,
            } => match access {
                Access::ReadOnly => self.mprotect(seat, address, len, PROT_READ),
                Access::ReadWrite => self.mprotect(seat, address, len, PROT_READ_WRITE),
            },
            Request::ProtectNone { address, len } => self.mprotect(seat, address, len, PROT_NONE),
            Request::Remap { address, len } => {
                let target = self.mmap(seat, 0, len, MAP_PRIVATE_ANONYMOUS, NO_FILE)?;
                let flags = MREMAP_MAYMOVE | MREMAP_FIXED;
                let arguments = [address, len as u64, len as u64, flags, target];
                self.call(seat, "mremap", number::MREMAP, arguments)
            }
            Request::Grow {
                address,
                len,
                new_len,
            } => {
                let arguments = [address, len as u64, new_len as u64, MREMAP_MAYMOVE];
                self.call(seat, "mremap", number::MREMAP, arguments)
            }
            Request::Unmap { address, len } => self.munmap(seat, address, len).map(|()| address),
            Request::Discard { address, len } => self.madvise(seat, address, len, MADV_DONTNEED),
            Request::FreeLazily { address, len } => self.madvise(seat, address, len, MADV_FREE),
            Request::DontFork { address, len } => self.madvise(seat, address, len, MADV_DONTFORK),
            Request::DoFork { address, len } => self.madvise(seat, address, len, MADV_DOFORK),
            Request::GrowHeap { len } => {
                let (call, errno) = ("brk", ENOMEM);
                self.grow_heap(seat, len)?
                    .ok_or(ProbeError::Call { call, errno })
            }
            Request::MapFile { contents, sharing } => self.map_file(seat, contents, sharing),
            Request::Store { address, bytes, by } => self
                .guest
                .store_by(by, seat, address, bytes)
                .map(|()| address),
            Request::StartFork => self.guest.start_fork(seat).map(|()| 0),
            Request::LimitMemory { .. } | Request::MapDevice { .. } => self
                .runner_mut()
                .request(process.pid, request)
                .map_err(ProbeError::Runner),
        }
    }
}

impl<S: Pinner> Subject for Probe<S> {
    type Pin = S::Pin;

    fn identity(&self) -> Identity {
        self.guest.runner.identity()
    }

    fn pin(
        &mut self,
        of: &mut ProbeSpace,
        at: u64,
        len: usize,
        access: Access,
    ) -> Result<S, S::Pin> {
        let pid = self.guest.pid(of.seat);
        (self.guest.runner.pin(pid, at, len, access)).map_err(ProbeError::Runner)
    }

    fn device_read(&mut self, pin: &mut S::Pin, offset: usize, bytes: &mut [u8]) -> Result<S> {
        (self.guest.runner.device_read(pin, offset, bytes)).map_err(ProbeError::Runner)
    }

    fn device_write(&mut self, pin: &mut S::Pin, offset: usize, bytes: &[u8]) -> Result<S> {
        (self.guest.runner.device_write(pin, offset, bytes)).map_err(ProbeError::Runner)
    }

    fn unpin(&mut self, pin: S::Pin) -> Result<S> {
        self.guest.runner.unpin(pin).map_err(ProbeError::Runner)
    }
}
