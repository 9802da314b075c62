//! A memory manager with copy-on-write. It keeps the two rules that make pins safe across fork:
//!
//! 1. A private page that is pinned is never shared. See [`Space::pin`] and [`Space::fork`].
//! 2. No page leaves a pinned frame unless the guest unmaps it. Only a store to a write-protected
//!    page moves one, and a pinned page is never write-protected.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::{io, mem};

use nix::fcntl::{FallocateFlags, fallocate};
use nix::sys::memfd::{MFdFlags, memfd_create};
use pinfork_sandbox::{Access, Errno, Pinned};

use crate::sys::View;

pub(crate) const PAGE_SIZE: usize = 4096;
pub(crate) const PAGE: u64 = PAGE_SIZE as u64;
/// The guest addresses that this manager has.
pub(crate) const MANAGED: Range<u64> = 0x1000_0000_0000..0x2000_0000_0000;
/// The file of frames is sparse, and so long that no offset is used twice.
const FILE_LEN: u64 = 1 << 60;
const MAX_MAPPING: u64 = 1 << 30;

/// The frames of all guests. They lie in a file, so that they can be mapped anywhere.
pub(crate) struct Manager {
    pub(crate) file: File,
    next_offset: AtomicU64,
    has_broken_pin: bool,
}

struct Frame {
    manager: Arc<Manager>,
    offset: u64,
    pins: AtomicUsize,
}

/// An entry of a page table.
#[derive(Clone)]
struct Page {
    frame: Arc<Frame>,
    is_shared: bool,
    /// False while the frame may be another process's too, so that a store faults.
    is_writable: bool,
}

/// An address space.
pub(crate) struct Space {
    manager: Arc<Manager>,
    pages: BTreeMap<u64, Page>,
    next_address: u64,
    /// The pages whose new entries the CPU has not been given yet.
    changed: BTreeSet<u64>,
}

/// What the CPU is to show at some pages.
pub(crate) struct Change {
    pub(crate) address: u64,
    pub(crate) len: u64,
    /// Where their frames start in the file, or `None` if they were unmapped.
    pub(crate) offset: Option<u64>,
    pub(crate) is_writable: bool,
}

/// Holds a frame in place for a device. It may outlive its mapping, and its process.
struct Pin(Arc<Frame>);

impl Manager {
    pub(crate) fn new(has_broken_pin: bool) -> io::Result<Arc<Self>> {
        // Guests inherit it.
        let file = File::from(memfd_create("frames", MFdFlags::empty())?);
        file.set_len(FILE_LEN)?;
        Ok(Arc::new(Self {
            file,
            next_offset: AtomicU64::new(0),
            has_broken_pin,
        }))
    }

    fn new_frame(self: &Arc<Self>) -> Arc<Frame> {
        Arc::new(Frame {
            manager: Arc::clone(self),
            offset: self.next_offset.fetch_add(PAGE, Ordering::Relaxed),
            pins: AtomicUsize::new(0),
        })
    }
}

impl Frame {
    fn copy(&self) -> io::Result<Arc<Self>> {
        let mut bytes = [0; PAGE_SIZE];
        self.manager.file.read_exact_at(&mut bytes, self.offset)?;
        let copy = self.manager.new_frame();
        self.manager.file.write_all_at(&bytes, copy.offset)?;
        Ok(copy)
    }
}

impl Drop for Frame {
    fn drop(&mut self) {
        let free = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        let (offset, len) = (self.offset.cast_signed(), PAGE.cast_signed());
        fallocate(&self.manager.file, free, offset, len).expect("a memfd can have holes");
    }
}

impl Pin {
    fn new(frame: &Arc<Frame>) -> Self {
        frame.pins.fetch_add(1, Ordering::Relaxed);
        Self(Arc::clone(frame))
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.0.pins.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Space {
    pub(crate) fn new(manager: &Arc<Manager>) -> Self {
        Self {
            manager: Arc::clone(manager),
            pages: BTreeMap::new(),
            next_address: MANAGED.start,
            changed: BTreeSet::new(),
        }
    }

    /// Pins a range, and shows its frames side by side in this process, as a driver needs them.
    pub(crate) fn pin(&mut self, address: u64, len: u64, access: Access) -> Result<Pinned, Errno> {
        // Even a device that only reads needs a frame that no later store moves away from.
        self.make_writable(address, len)?;
        let frames = pages_of(address, len)?.map(|page| &self.pages[&page].frame);
        let mut pins: Vec<Pin> = frames.map(Pin::new).collect();
        let offsets: Vec<u64> = pins.iter().map(|pin| pin.0.offset).collect();
        let view = View::new(&self.manager.file, &offsets)?;
        if self.manager.has_broken_pin {
            pins.clear();
        }
        view.into_pinned(address % PAGE, len, access, pins)
    }

    pub(crate) fn fork(&mut self) -> Result<Self, Errno> {
        let mut child = Self::new(&self.manager);
        child.next_address = self.next_address;
        for (&address, page) in &mut self.pages {
            let is_pinned = page.frame.pins.load(Ordering::Relaxed) > 0;
            let inherited = if page.is_shared {
                page.clone()
            } else if is_pinned {
                // The cure: the child gets its copy now, and the parent stays with the device.
                let frame = page.frame.copy()?;
                child.changed.insert(address);
                Page { frame, ..*page }
            } else {
                if mem::take(&mut page.is_writable) {
                    self.changed.insert(address);
                }
                page.clone()
            };
            child.pages.insert(address, inherited);
        }
        // The child's CPU starts with what the parent's had.
        child.changed.extend(&self.changed);
        Ok(child)
    }

    /// What a store does first, be it the guest's or ours: it breaks copy-on-write.
    pub(crate) fn make_writable(&mut self, address: u64, len: u64) -> Result<(), Errno> {
        for address in pages_of(address, len)? {
            let page = self.pages.get_mut(&address).ok_or(Errno::EFAULT)?;
            if !page.is_writable {
                if Arc::strong_count(&page.frame) > 1 {
                    page.frame = page.frame.copy()?;
                }
                page.is_writable = true;
                self.changed.insert(address);
            }
        }
        Ok(())
    }

    /// Maps zeros at `fixed`, in place of what was there, or else at a new address.
    pub(crate) fn map(&mut self, fixed: Option<u64>, len: u64, shared: bool) -> Result<u64, Errno> {
        let start = fixed.unwrap_or(self.next_address);
        for address in pages_of(start, len).or(Err(Errno::ENOMEM))? {
            let page = Page {
                frame: self.manager.new_frame(),
                is_shared: shared,
                is_writable: true,
            };
            self.pages.insert(address, page);
            self.changed.insert(address);
            self.next_address = self.next_address.max(address + PAGE);
        }
        Ok(start)
    }

    pub(crate) fn unmap(&mut self, address: u64, len: u64) -> Result<(), Errno> {
        for address in pages_of(address, len).or(Err(Errno::EINVAL))? {
            self.pages.remove(&address);
            self.changed.insert(address);
        }
        Ok(())
    }

    pub(crate) fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), Errno> {
        for (part, offset) in self.locate(address, bytes.len())? {
            self.manager.file.read_exact_at(&mut bytes[part], offset)?;
        }
        Ok(())
    }

    pub(crate) fn write(&mut self, address: u64, bytes: &[u8]) -> Result<(), Errno> {
        self.make_writable(address, bytes.len() as u64)?;
        for (part, offset) in self.locate(address, bytes.len())? {
            self.manager.file.write_all_at(&bytes[part], offset)?;
        }
        Ok(())
    }

    /// Cuts a buffer at the guest's pages, and says where each part lies in the file.
    fn locate(&self, address: u64, len: usize) -> Result<Vec<(Range<usize>, u64)>, Errno> {
        let mut parts = Vec::new();
        let mut start = 0;
        for page_address in pages_of(address, len as u64)? {
            let page = self.pages.get(&page_address).ok_or(Errno::EFAULT)?;
            let end = len.min(usize::try_from(page_address + PAGE - address).unwrap_or(len));
            let offset = page.frame.offset + address.saturating_sub(page_address);
            parts.push((start..end, offset));
            start = end;
        }
        Ok(parts)
    }

    /// What the CPU must be told before the guest runs again. Neighbours come as one change.
    pub(crate) fn take_changes(&mut self) -> Vec<Change> {
        let mut changes: Vec<Change> = Vec::new();
        for address in mem::take(&mut self.changed) {
            let page = self.pages.get(&address);
            let change = Change {
                address,
                len: PAGE,
                offset: page.map(|page| page.frame.offset),
                is_writable: page.is_some_and(|page| page.is_writable),
            };
            match changes.last_mut() {
                Some(last) if last.is_continued_by(&change) => last.len += PAGE,
                _ => changes.push(change),
            }
        }
        changes
    }
}

impl Change {
    fn is_continued_by(&self, next: &Self) -> bool {
        next.address == self.address + self.len
            && next.offset == self.offset.map(|offset| offset + self.len)
            && next.is_writable == self.is_writable
    }
}

/// The addresses of the pages that a guest's range touches.
fn pages_of(address: u64, len: u64) -> Result<impl Iterator<Item = u64>, Errno> {
    if len > MAX_MAPPING || !MANAGED.contains(&address) || address + len > MANAGED.end {
        return Err(Errno::EFAULT);
    }
    Ok((address - address % PAGE..address + len).step_by(PAGE_SIZE))
}
