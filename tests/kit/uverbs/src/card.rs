//! The mock driver's state, and the check that all memory that it uses has its pin.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd, IntoRawFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use pinfork_provider::{CharDevice, Errno};

use crate::{RXE, linux, sys};

/// Memory of the host that is pinned or registered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub address: u64,
    pub len: u64,
    pub writable: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Object {
    /// From `enum uverbs_default_objects`.
    pub kind: u16,
    /// A region's memory, or the entries of one of mlx5's queues.
    pub memory: Option<Extent>,
    pub doorbell: Option<Extent>,
    pub iova: u64,
    /// The region that a window is bound to, which cannot be destroyed meanwhile.
    pub bound_to: Option<u32>,
    /// The multicast groups of a queue pair, which cannot be destroyed while it is in any.
    pub groups: BTreeSet<([u8; 16], u16)>,
    pub entries: u64,
    pub segments: u32,
    /// What the driver allocated for a queue, and the offset at which that is mapped.
    pub kernel_bytes: u64,
    pub key: u64,
}

impl Object {
    pub(crate) fn new(kind: u16) -> Self {
        Self {
            kind,
            ..Self::default()
        }
    }
}

/// How the driver answers the next requests.
#[derive(Clone, Copy, Default)]
pub enum Mood {
    #[default]
    Well,
    /// It fails, and does nothing.
    Failing(Errno),
    /// A destroy does its work, and then fails.
    FailingLate(Errno),
}

/// One request as the driver got it: a command's own input, and the driver's.
#[derive(Clone, Default)]
pub struct Seen {
    pub ids: Vec<u16>,
    pub core_in: Vec<u8>,
    pub driver_in: Vec<u8>,
    /// Indices into the card's event files.
    pub event_files: Vec<usize>,
    pub took: Duration,
}

#[derive(Default)]
pub struct State {
    /// By file and handle. Closing a file destroys none, as when a copy of it is open elsewhere.
    pub objects: BTreeMap<(u32, u32), Object>,
    /// The guest's pins, if it reports them.
    pub pins: Option<Vec<Extent>>,
    pub mood: Mood,
    /// Whether its mood made a destroy fail, after which a pin may stay for ever.
    pub failed_a_destroy: bool,
    /// It then lacks the methods that open a context. Otherwise it is Linux 7.2.
    pub is_linux_5_3: bool,
    pub has_controlled_qkey: bool,
    pub requests: usize,
    pub last: Seen,
    files: u32,
    keys: u64,
    /// The inode that the proxy got, and the driver's end.
    pub(crate) event_files: Vec<(u64, UnixStream)>,
}

impl State {
    /// Panics unless each region, queue and doorbell has a pin of its own, with the access that it needs.
    pub(crate) fn check_pins(&self) {
        let Some(pins) = &self.pins else { return };
        let regions = || {
            self.objects
                .values()
                .flat_map(|object| [object.memory, object.doorbell])
                .flatten()
        };
        for region in regions() {
            let alike = |other: &Extent| {
                (other.address, other.len) == (region.address, region.len)
                    && other.writable >= region.writable
            };
            assert!(
                regions().filter(alike).count() <= pins.iter().copied().filter(alike).count(),
                "the driver has {region:x?}, and the pins are {pins:x?}"
            );
        }
    }

    /// An offset at which nothing has been mapped.
    pub(crate) fn next_key(&mut self) -> u64 {
        self.keys += 1;
        self.keys << 12
    }

    pub(crate) fn work(&self) -> Result<(), Errno> {
        match self.mood {
            Mood::Failing(errno) => Err(errno),
            _ => Ok(()),
        }
    }

    /// Like Linux, it gives the lowest free handle.
    pub(crate) fn create(&mut self, file: u32, object: Object) -> u32 {
        let handle = (0..).find(|&handle| !self.objects.contains_key(&(file, handle)));
        self.objects.insert((file, handle.unwrap()), object);
        self.check_pins();
        handle.unwrap()
    }

    pub(crate) fn find(&mut self, file: u32, kind: u16, handle: u64) -> Result<&mut Object, Errno> {
        let key = (file, handle.try_into().or(Err(Errno::ENOENT))?);
        let object = self.objects.get_mut(&key).ok_or(Errno::ENOENT)?;
        (object.kind == kind).then_some(object).ok_or(Errno::EINVAL)
    }

    pub(crate) fn destroy(&mut self, file: u32, kind: u16, handle: u64) -> Result<(), Errno> {
        self.failed_a_destroy |= !matches!(self.mood, Mood::Well);
        self.work()?;
        if !self.find(file, kind, handle)?.groups.is_empty() {
            return Err(Errno::EBUSY);
        }
        let handle = handle.try_into().unwrap();
        let mut others = self.objects.range((file, 0)..(file + 1, 0));
        if others.any(|(_, other)| other.bound_to == Some(handle)) {
            return Err(Errno::EINVAL);
        }
        self.objects.remove(&(file, handle));
        match self.mood {
            Mood::FailingLate(errno) => Err(errno),
            _ => Ok(()),
        }
    }

    pub(crate) fn new_event_file(&mut self) -> i32 {
        let (theirs, ours) = UnixStream::pair().unwrap();
        let descriptor = theirs.into_raw_fd();
        let inode = sys::inode(descriptor).unwrap();
        self.event_files.push((inode, ours));
        descriptor
    }

    /// Panics unless `descriptor` is an open event file of this card.
    pub(crate) fn use_event_file(&mut self, descriptor: i64) {
        let inode = descriptor.try_into().ok().and_then(sys::inode);
        let index = (self.event_files.iter()).position(|(ours, _)| Some(*ours) == inode);
        let index = index.unwrap_or_else(|| panic!("the driver got the descriptor {descriptor}"));
        self.last.event_files.push(index);
    }
}

/// A device, which outlives its files.
#[derive(Clone, Default)]
pub struct Card(Arc<Mutex<State>>);

impl Card {
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn open(&self, driver: u32) -> (CardFile, CharDevice) {
        let mut state = self.state();
        state.files += 1;
        let file = CardFile {
            card: self.clone(),
            driver,
            number: state.files - 1,
            stand_in: std::io::stdin(),
        };
        let abi = if driver == RXE { 2 } else { 1 };
        let node = CharDevice::new("uverbs0", 231, 192, abi).with_driver_id(driver);
        (file, node)
    }

    /// Queues an event on the `index`th event file that it made.
    pub fn raise(&self, index: usize, event: &[u8]) {
        self.state().event_files[index].1.write_all(event).unwrap();
    }

    /// Stores `bytes` at `iova` in a region of its first file, as a peer's write does.
    pub fn dma(&self, handle: u32, iova: u64, bytes: &[u8]) {
        let state = self.state();
        let region = &state.objects[&(0, handle)];
        let (extent, first) = (region.memory.unwrap(), region.iova);
        let end = iova - first + bytes.len() as u64;
        assert!(state.pins.is_none() && extent.writable && end <= extent.len);
        sys::copy_to_user(extent.address + (iova - first), bytes);
    }
}

pub struct CardFile {
    card: Card,
    pub(crate) driver: u32,
    pub(crate) number: u32,
    /// Nothing is mapped from it.
    stand_in: std::io::Stdin,
}

impl CardFile {
    pub(crate) fn serve(&self, request: &mut [u8]) -> Result<(), Errno> {
        let started = Instant::now();
        let state = &mut *self.card.state();
        state.requests += 1;
        let result = linux::ioctl(state, self, request);
        state.last.took = started.elapsed();
        result
    }
}

impl AsFd for CardFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stand_in.as_fd()
    }
}
