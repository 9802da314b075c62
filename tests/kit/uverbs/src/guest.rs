//! A guest's memory and descriptors, with numbers that mean nothing in this process.

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::sync::{LazyLock, Mutex};

use pinfork_mm::Access;
use pinfork_provider::{Errno, GuestMemory};
use pinfork_uverbs::{Caller, EventFile, PinMemory, Pinned};

use crate::card::{Card, Extent};
use crate::sys;

/// The guest's first byte. No process has such an address.
pub const BASE: u64 = 0x6e57_0000_0000_0000;
pub const SIZE: u64 = 16 * 4096;
/// Its last page, which it can only read.
pub const READ_ONLY: u64 = BASE + SIZE - 4096;
/// Where [`BASE`] is said to be in this process.
pub const HOST_BASE: u64 = 0x7000_0000;
/// Its first free descriptor. No process has so many.
pub const FIRST_DESCRIPTOR: i32 = 0x7000_0000;

/// The one descriptor behind which it has a dma-buf.
pub const DMA_BUF_DESCRIPTOR: i32 = FIRST_DESCRIPTOR - 1;

/// What stands in for that dma-buf in this process, and its inode.
pub(crate) static DMA_BUF: LazyLock<(OwnedFd, u64)> = LazyLock::new(|| {
    let file = OwnedFd::from(UnixDatagram::unbound().unwrap());
    let inode = sys::inode(file.as_raw_fd()).unwrap();
    (file, inode)
});

pub struct Memory {
    bytes: Mutex<Vec<u8>>,
    card: Option<Card>,
}

impl Memory {
    /// Memory that reports its pins to `card`.
    pub fn new(card: &Card) -> Self {
        card.state().pins.get_or_insert_default();
        Self {
            card: Some(card.clone()),
            ..Self::unwatched()
        }
    }

    /// Memory whose pins cost nothing, and may go past its end.
    pub fn unwatched() -> Self {
        Self {
            bytes: Mutex::new(vec![0; SIZE.try_into().unwrap()]),
            card: None,
        }
    }

    fn locate(address: u64, len: u64, access: Access) -> Result<Range<usize>, Errno> {
        let limit = match access {
            Access::ReadOnly => BASE + SIZE,
            _ => READ_ONLY,
        };
        let index = |address: u64| usize::try_from(address - BASE).unwrap();
        match address.checked_add(len) {
            _ if len == 0 => Ok(0..0),
            Some(end) if address >= BASE && end <= limit => Ok(index(address)..index(end)),
            _ => Err(Errno::EFAULT),
        }
    }
}

impl GuestMemory for Memory {
    fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), Errno> {
        let range = Self::locate(address, bytes.len() as u64, Access::ReadOnly)?;
        bytes.copy_from_slice(&self.bytes.lock().unwrap()[range]);
        Ok(())
    }

    fn write(&self, address: u64, bytes: &[u8]) -> Result<(), Errno> {
        let range = Self::locate(address, bytes.len() as u64, Access::ReadWrite)?;
        self.bytes.lock().unwrap()[range].copy_from_slice(bytes);
        Ok(())
    }
}

impl PinMemory for Memory {
    fn pin(&self, address: u64, len: u64, access: Access) -> Result<Pinned, Errno> {
        assert!(len > 0 && address.checked_add(len).is_some());
        let Some(card) = &self.card else {
            return Ok(sys::pinned(address - BASE + HOST_BASE, len, access, ()));
        };
        Self::locate(address, len, access)?;
        let extent = Extent {
            address: address - BASE + HOST_BASE,
            len,
            writable: access == Access::ReadWrite,
        };
        card.state().pins.as_mut().unwrap().push(extent);
        let guard = Pin(card.clone(), extent);
        Ok(sys::pinned(extent.address, len, access, guard))
    }
}

struct Pin(Card, Extent);

impl Drop for Pin {
    fn drop(&mut self) {
        if std::thread::panicking() {
            return;
        }
        let mut state = self.0.state();
        let pins = state.pins.as_mut().unwrap();
        pins.swap_remove(pins.iter().position(|pin| *pin == self.1).unwrap());
        state.check_pins();
    }
}

#[derive(Clone, Default)]
pub struct Descriptors {
    pub id: u64,
    pub open: BTreeMap<i32, EventFile>,
    pub full: bool,
}

impl Caller for Descriptors {
    fn id(&self) -> u64 {
        self.id
    }

    fn install(&mut self, file: EventFile) -> Result<i32, Errno> {
        let free = (FIRST_DESCRIPTOR..).find(|number| !self.open.contains_key(number));
        let number = free.filter(|_| !self.full).ok_or(Errno::EMFILE)?;
        self.open.insert(number, file);
        Ok(number)
    }

    fn event_file(&self, descriptor: i32) -> Option<EventFile> {
        self.open.get(&descriptor).cloned()
    }

    fn dma_buf(&self, descriptor: i32) -> Option<OwnedFd> {
        (descriptor == DMA_BUF_DESCRIPTOR).then(|| DMA_BUF.0.try_clone().unwrap())
    }

    fn close(&mut self, descriptor: i32) {
        self.open.remove(&descriptor);
    }
}
