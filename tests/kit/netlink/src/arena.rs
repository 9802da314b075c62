//! A guest's memory in a vector: writable pages, a read-only one, and nothing around them.

use std::cell::{Cell, RefCell};

use pinfork_provider::{Errno, GuestMemory};

pub const START: u64 = 0x10_0000;
pub const PAGE: u64 = 4096;
/// What untouched memory holds.
pub const FILL: u8 = 0xee;

pub struct Arena {
    pub bytes: RefCell<Vec<u8>>,
    used: Cell<u64>,
}

impl Arena {
    pub fn new(writable: u64) -> Self {
        let len = writable.next_multiple_of(PAGE) + PAGE;
        Self {
            bytes: vec![FILL; len.try_into().unwrap()].into(),
            used: Cell::new(0),
        }
    }

    /// The first address that is not mapped.
    pub fn end(&self) -> u64 {
        START + self.bytes.borrow().len() as u64
    }

    pub fn read_only(&self) -> u64 {
        self.end() - PAGE
    }

    /// The address of so many untouched bytes.
    pub fn reserve(&self, len: u64) -> u64 {
        START + self.used.replace(self.used.get() + len.next_multiple_of(8))
    }

    /// The address of a copy of `bytes`.
    pub fn put(&self, bytes: &[u8]) -> u64 {
        let address = self.reserve(bytes.len() as u64);
        self.write(address, bytes).unwrap();
        address
    }

    pub fn put_words(&self, words: &[u64]) -> u64 {
        let words: Vec<_> = words.iter().map(|word| word.to_ne_bytes()).collect();
        self.put(words.as_flattened())
    }

    pub fn get(&self, address: u64, len: u64) -> Vec<u8> {
        let mut bytes = vec![0; len.try_into().unwrap()];
        self.read(address, &mut bytes).unwrap();
        bytes
    }
}

fn range(address: u64, len: usize, end: u64) -> Result<std::ops::Range<usize>, Errno> {
    let fits = address >= START && address.checked_add(len as u64).is_some_and(|to| to <= end);
    let start = usize::try_from(address.wrapping_sub(START)).unwrap();
    fits.then(|| start..start + len).ok_or(Errno::EFAULT)
}

impl GuestMemory for Arena {
    fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), Errno> {
        bytes.copy_from_slice(&self.bytes.borrow()[range(address, bytes.len(), self.end())?]);
        Ok(())
    }

    fn write(&self, address: u64, bytes: &[u8]) -> Result<(), Errno> {
        let range = range(address, bytes.len(), self.read_only())?;
        self.bytes.borrow_mut()[range].copy_from_slice(bytes);
        Ok(())
    }
}
