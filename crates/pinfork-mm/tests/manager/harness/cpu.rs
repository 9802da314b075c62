//! Page tables that hold the manager to the platform's contract, and a CPU that runs on them.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use pinfork_mm::manager::{Address, AddressSpace, Error, Fault, Platform, Protection};

use super::op::PAGE;

/// One entry for each page: where its frame is in the memfd, and what it allows.
#[derive(Clone, Debug, Default)]
pub(crate) struct Cpu {
    entries: Arc<Mutex<BTreeMap<u64, (u64, Protection)>>>,
    /// Every so many calls fail, as the host's do at `vm.max_map_count`.
    fail_every: Option<u32>,
    calls: u32,
}

impl Cpu {
    pub(crate) fn new(fail_every: Option<u32>) -> Self {
        Self {
            fail_every,
            ..Self::default()
        }
    }

    pub(crate) fn mapped_pages(&self) -> usize {
        self.entries.lock().unwrap().len()
    }

    /// Loads or stores `bytes` in ascending order, and faults where the page tables say so.
    pub(crate) fn access(
        &self,
        frames: &File,
        space: &AddressSpace,
        mut at: Address,
        mut bytes: &mut [u8],
        fault: Fault,
    ) -> Result<(), Error> {
        let needs = if fault == Fault::Write {
            Protection::WRITE
        } else {
            Protection::READ
        };
        let translate = |at: Address| {
            let (offset, protection) = *self.entries.lock().unwrap().get(&(at.get() / PAGE))?;
            protection
                .contains(needs)
                .then_some(offset + at.get() % PAGE)
        };
        while !bytes.is_empty() {
            if translate(at).is_none() {
                space.fault(at, fault)?;
            }
            let offset = translate(at).expect("a fault that succeeds maps its page");
            let (part, rest) =
                bytes.split_at_mut(bytes.len().min((PAGE - at.get() % PAGE) as usize));
            match fault {
                Fault::Write => frames.write_all_at(part, offset).unwrap(),
                _ => frames.read_exact_at(part, offset).unwrap(),
            }
            (at, bytes) = (at + part.len() as u64, rest);
        }
        Ok(())
    }

    fn call(&mut self, range: Range<Address>) -> io::Result<Range<u64>> {
        let (start, end) = (range.start.get(), range.end.get());
        assert!(
            start < end && start % PAGE == 0 && end % PAGE == 0,
            "{range:?}"
        );
        self.calls += 1;
        match self.fail_every {
            Some(period) if self.calls.is_multiple_of(period) => {
                Err(io::ErrorKind::OutOfMemory.into())
            }
            _ => Ok(start / PAGE..end / PAGE),
        }
    }
}

impl Platform for Cpu {
    fn map(
        &mut self,
        range: Range<Address>,
        offset: u64,
        protection: Protection,
    ) -> io::Result<()> {
        for (page, index) in self.call(range)?.zip(0..) {
            self.entries
                .lock()
                .unwrap()
                .insert(page, (offset + index * PAGE, protection));
        }
        Ok(())
    }

    fn unmap(&mut self, range: Range<Address>) -> io::Result<()> {
        for page in self.call(range)? {
            self.entries
                .lock()
                .unwrap()
                .remove(&page)
                .expect("only what is mapped is unmapped");
        }
        Ok(())
    }

    fn clear(&mut self) {
        self.entries.lock().unwrap().clear();
    }

    fn protect(&mut self, range: Range<Address>, protection: Protection) -> io::Result<()> {
        for page in self.call(range)? {
            self.entries
                .lock()
                .unwrap()
                .get_mut(&page)
                .expect("only what is mapped is protected")
                .1 = protection;
        }
        Ok(())
    }
}
