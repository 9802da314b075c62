//! Page tables that hold the manager to the platform's contract, and a CPU that runs on them.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use pinfork_mm::manager::{
    Address, AddressSpace, DeviceMapping, DevicePlatform, Error, Fault, Platform, Protection,
};
use rustix::fs::{MemfdFlags, memfd_create};

use super::op::PAGE;

#[derive(Clone, Debug)]
struct Entry {
    /// Where the page is in the memfd, or in its device's file.
    offset: u64,
    protection: Protection,
    device: Option<Arc<File>>,
}

type Entries = Arc<Mutex<BTreeMap<u64, Entry>>>;

/// One entry for each page. Like a host process, it gets a device once, or from its parent.
#[derive(Clone, Debug, Default)]
pub(crate) struct Cpu {
    entries: Entries,
    parents: Entries,
    /// Every so many calls fail, as the host's do at `vm.max_map_count`.
    fail_every: Option<u32>,
    calls: u32,
    faults: Arc<AtomicU32>,
}

fn pages(range: Range<Address>) -> Range<u64> {
    let (start, end) = (range.start.get(), range.end.get());
    assert!(
        start < end && start % PAGE == 0 && end % PAGE == 0,
        "{range:?}"
    );
    start / PAGE..end / PAGE
}

impl Cpu {
    pub(crate) fn new(fail_every: Option<u32>) -> Self {
        Self {
            fail_every,
            ..Self::default()
        }
    }

    pub(crate) fn child(&self) -> Self {
        Self {
            parents: self.entries.clone(),
            ..Self::new(self.fail_every)
        }
    }

    pub(crate) fn faults(&self) -> u32 {
        self.faults.load(Relaxed)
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
            let entry = self
                .entries
                .lock()
                .unwrap()
                .get(&(at.get() / PAGE))
                .cloned();
            entry.filter(|entry| entry.protection.contains(needs))
        };
        while !bytes.is_empty() {
            if translate(at).is_none() {
                self.faults.fetch_add(1, Relaxed);
                space.fault(at, fault)?;
            }
            let entry = translate(at).expect("a fault that succeeds maps its page");
            let (file, offset) = (entry.device.as_deref(), entry.offset + at.get() % PAGE);
            let (part, rest) =
                bytes.split_at_mut(bytes.len().min((PAGE - at.get() % PAGE) as usize));
            match fault {
                Fault::Write => file.unwrap_or(frames).write_all_at(part, offset).unwrap(),
                _ => file.unwrap_or(frames).read_exact_at(part, offset).unwrap(),
            }
            (at, bytes) = (at + part.len() as u64, rest);
        }
        Ok(())
    }

    fn call(&mut self, range: Range<Address>) -> io::Result<Range<u64>> {
        self.calls += 1;
        match self.fail_every {
            Some(period) if self.calls.is_multiple_of(period) => {
                Err(io::ErrorKind::OutOfMemory.into())
            }
            _ => Ok(pages(range)),
        }
    }

    fn enter(&self, pages: Range<u64>, first: &Entry) {
        let mut entries = self.entries.lock().unwrap();
        for (page, index) in pages.zip(0..) {
            let offset = first.offset + index * PAGE;
            let old = entries.insert(
                page,
                Entry {
                    offset,
                    ..first.clone()
                },
            );
            assert!(
                old.is_none_or(|old| old.device.is_none() && first.device.is_none()),
                "a device neither replaces nor is replaced"
            );
        }
    }

    fn device_at(&self, address: Address) -> (Arc<File>, u64) {
        let entry = self.entries.lock().unwrap()[&(address.get() / PAGE)].clone();
        (entry.device.unwrap(), entry.offset + address.get() % PAGE)
    }
}

impl Platform for Cpu {
    fn map(
        &mut self,
        range: Range<Address>,
        offset: u64,
        protection: Protection,
    ) -> io::Result<()> {
        let pages = self.call(range)?;
        self.enter(
            pages,
            &Entry {
                offset,
                protection,
                device: None,
            },
        );
        Ok(())
    }

    fn unmap(&mut self, range: Range<Address>) -> io::Result<()> {
        for page in self.call(range)? {
            let entry = self.entries.lock().unwrap().remove(&page);
            entry.expect("only what is mapped is unmapped");
        }
        Ok(())
    }

    fn clear(&mut self) {
        self.entries.lock().unwrap().clear();
    }

    fn protect(&mut self, range: Range<Address>, protection: Protection) -> io::Result<()> {
        let pages = self.call(range)?;
        let mut entries = self.entries.lock().unwrap();
        for page in pages {
            let entry = entries.get_mut(&page);
            entry.expect("only what is mapped is protected").protection = protection;
        }
        Ok(())
    }

    fn devices(&mut self) -> Option<&mut dyn DevicePlatform> {
        Some(self)
    }
}

impl DevicePlatform for Cpu {
    fn map_device(&mut self, mapping: &DeviceMapping<'_>) -> io::Result<()> {
        let pages = self.call(mapping.range())?;
        let first = Entry {
            offset: mapping.offset(),
            protection: mapping.protection(),
            device: Some(Arc::new(mapping.file().try_clone_to_owned()?.into())),
        };
        self.enter(pages, &first);
        Ok(())
    }

    fn move_device(&mut self, from: Range<Address>, to: Address) -> io::Result<()> {
        for (from, to) in self.call(from)?.zip(to.get() / PAGE..) {
            let entry = self.entries.lock().unwrap().remove(&from).unwrap();
            self.enter(to..to + 1, &entry);
        }
        Ok(())
    }

    fn inherit(&mut self, mappings: &[DeviceMapping<'_>]) -> io::Result<()> {
        for mapping in mappings {
            for (page, index) in pages(mapping.range()).zip(0..) {
                let entry = self.parents.lock().unwrap()[&page].clone();
                let told = (mapping.offset() + index * PAGE, mapping.protection());
                assert_eq!((entry.offset, entry.protection), told);
                self.enter(page..page + 1, &entry);
            }
        }
        Ok(())
    }

    fn clear_range(&mut self, range: Range<Address>) {
        let (pages, mut entries) = (pages(range), self.entries.lock().unwrap());
        entries.retain(|page, _| !pages.contains(page));
    }

    fn read_device(&mut self, address: Address, bytes: &mut [u8]) -> io::Result<()> {
        let (file, offset) = self.device_at(address);
        file.read_exact_at(bytes, offset)
    }

    fn write_device(&mut self, address: Address, bytes: &[u8]) -> io::Result<()> {
        let (file, offset) = self.device_at(address);
        file.write_all_at(bytes, offset)
    }
}

/// A driver's file of `len` zeros.
pub(crate) fn queue(len: u64) -> File {
    let file = File::from(memfd_create("queue", MemfdFlags::CLOEXEC).unwrap());
    file.set_len(len).unwrap();
    file
}
